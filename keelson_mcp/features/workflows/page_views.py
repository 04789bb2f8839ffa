"""The Runs page: the latest runs, one run with its graph and a node's output, and the form to start one."""

import time
from collections.abc import Iterator, Sequence

from keelson_mcp.contract.json import to_text
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    MAX_PARTS,
    MAX_ROWS,
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Card,
    Cards,
    Cell,
    Graph,
    Link,
    Log,
    Node,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
    View,
)
from keelson_mcp.features.workflows.api import log_pages
from keelson_mcp.features.workflows.api.reports import abridged, inputs_of, result_of
from keelson_mcp.features.workflows.catalog import WorkflowEntry
from keelson_mcp.features.workflows.engine.logs import StoredLog
from keelson_mcp.features.workflows.engine.views import NodeView, RunView
from keelson_mcp.features.workflows.questions import question_cards
from keelson_mcp.system.terminal_text import without_escapes
from keelson_mcp.view_parts import code, moment, trace_link

_TONES: dict[str, Tone] = {
    "running": "busy",
    "paused": "warn",
    "succeeded": "ok",
    "failed": "error",
    "cancelled": "warn",
}
_MAX_EXTRAS = MAX_PARTS - 10


def link(id: str, node: str | None = None) -> Link:
    return Link(surface="runs-one", params={"id": id, "node": node} if node else {"id": id})


def listing(runs: Sequence[RunView]) -> Table:
    rows = [
        TableRow(
            cells=[
                run.workflow,
                _run_badge(run),
                code(run.checkout),
                run.actor,
                _took(run),
                moment(run.started),
            ],
            link=link(run.id),
        )
        for run in runs
    ]
    columns = ["Workflow", "Status", "In", "Started by", "Took", "When"]
    return Table(columns=columns, rows=[*rows], empty="No runs yet. Start one of the workflows below.")


def workflows(entries: Sequence[WorkflowEntry]) -> Rows:
    rows = [
        Row(
            title=entry.name,
            badge=Text(text=entry.scope, tone="muted"),
            note=entry.workflow.description.partition("\n")[0],
            link=Link(surface="runs-new", params={"name": entry.name}),
        )
        if entry.workflow
        else Row(title=entry.name, badge=Text(text="broken", tone="error"), note=_fit(str(entry.errors[0])))
        for entry in entries[:MAX_ROWS]
    ]
    return Rows(items=rows)


def start_form(entry: WorkflowEntry, checkout: str | None) -> Board:
    assert entry.workflow
    fields: dict[str, Cell] = {"File": code(entry.path), "Runs in": code(checkout)}
    about = Card(title=entry.name, body=_fit(entry.workflow.description), fields=fields)
    start = Action(
        name="start", arguments={"name": entry.name}, schemas={"inputs": entry.workflow.input_schema()}
    )
    return Board(sections=[Cards(items=[about]), Actions(items=[start]), _log("Definition", entry.text)])


def selected_node(run: RunView, node: str) -> NodeView:
    """Return the requested node, or else a failed, running or cancelled one, or the last with output."""
    wanted = [n for n in (*run.nodes, *run.listed_items) if n.id == node]
    notable = [n for status in ("failed", "running", "cancelled") for n in run.nodes if n.status == status]
    return next(iter(wanted or notable), max(run.nodes, key=lambda n: (bool(n.output), n.ended or 0)))


def log_text(run: RunView, node: NodeView, logs: Sequence[StoredLog]) -> str:
    """The end of what the node's attempts printed, or nothing if that is only its output."""
    page = log_pages.page(logs, -MAX_TEXT // 2, MAX_TEXT)
    if "".join(part["text"] for part in page["logs"]).strip() in ("", node.output.strip()):
        return ""
    cut = f"[cut: `keelson-mcp workflow logs {run.id} {node.id}` shows the start]\n" if page["offset"] else ""
    return cut + "".join(
        f"{log_pages.heading(part)}\n{without_escapes(part['text'])}" for part in page["logs"]
    )


def detail(run: RunView, node: NodeView, printed: str, files: dict[str, str]) -> Board:
    """`files` are the artifacts that its approvals name."""
    fields: dict[str, Cell] = {
        "Run": code(run.id),
        "In": code(run.checkout),
        "Started by": run.actor,
        "When": moment(run.started),
        "Took": _took(run),
        "Ledger": Text(text="Its calls", link=trace_link(run.trace)),
    }
    verbs = ["resume", "rerun"] if run.resumable else ["rerun"] if run.over else ["cancel"]
    actions = [Action(name=f"controls/{verb}", arguments={"id": run.id}) for verb in verbs]
    about = Card(title=run.workflow, badge=_run_badge(run), fields=fields, actions=actions)
    questions = [Cards(items=[card]) for card in question_cards(run)]
    extras = [*questions, *_items(run), *(_log(path, text) for path, text in files.items())]
    remarks = "\n".join(filter(None, [run.error, *run.warnings, *run.notes]))
    output = "\n".join(filter(None, [node.output, node.error]))
    result = result_of(run)
    logs = {
        "Remarks": remarks,
        "Inputs": (inputs := inputs_of(run)) and to_text(inputs, indent=2),
        f"Output of {node.id}": output or ("" if printed else f"It is {node.status}, and has no output."),
        f"Log of {node.id}": printed,
        "Result": result if isinstance(result, str) else result and to_text(result, indent=2),
    }
    shown = [_log(title, text) for title, text in logs.items() if text]
    return Board(sections=[Cards(items=[about]), *extras[:_MAX_EXTRAS], _nodes(run), *shown])


def _items(run: RunView) -> Iterator[View]:
    for node in run.nodes:
        if node.items:
            rows = [
                Row(title=n.id, badge=_badge(n.status), note=abridged(n.value), link=link(run.id, n.id))
                for n in node.items.listed
            ]
            title = f"Items of {node.id}: {node.items.summary}"
            yield Rows(title=title, items=rows) if rows else Cards(items=[Card(title=title)])


def _nodes(run: RunView) -> View:
    edges = [(other, node.id) for node in run.nodes for other in node.depends_on]
    if len(run.nodes) <= MAX_ITEMS and len(edges) <= MAX_ROWS:
        nodes = [
            Node(id=n.id, state=_state(n), tone=_TONES.get(n.status, "muted"), link=link(run.id, n.id))
            for n in run.nodes
        ]
        return Graph(nodes=nodes, edges=edges)
    rows = [
        Row(
            title=n.id,
            badge=Text(text=_state(n), tone=_TONES.get(n.status, "muted")),
            link=link(run.id, n.id),
        )
        for n in run.nodes[:MAX_ROWS]
    ]
    return Rows(title=f"Too large to draw: {len(rows):,} of its {len(run.nodes):,} nodes", items=rows)


def _log(title: str, text: str) -> Log:
    cut = f" (the last {MAX_TEXT:,} of {len(text):,} characters)" if len(text) > MAX_TEXT else ""
    return Log(title=title + cut, text=text[-MAX_TEXT:])


def _fit(text: str) -> str:
    return text if len(text) <= MAX_TEXT else f"[…] {text[4 - MAX_TEXT :]}"


def _badge(status: str) -> Text:
    return Text(text=status, tone=_TONES.get(status, "muted"))


def _run_badge(run: RunView) -> Text:
    return Text(text="succeeded with failures", tone="warn") if run.despite else _badge(run.status)


def _state(node: NodeView) -> str:
    state = "rejected" if node.code == "rejected" else node.status
    return f"{state}, waived" if node.waived else state


def _took(run: RunView) -> str:
    return f"{(run.ended or time.time()) - run.started:.1f} s"

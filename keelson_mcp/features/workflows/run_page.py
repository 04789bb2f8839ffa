"""One run's page: its state, what it waits for, its graph, and the chosen node's items, log and output."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.views import (
    MAX_ITEMS,
    MAX_PARTS,
    MAX_ROWS,
    MAX_TEXT,
    Action,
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
    Text,
    View,
)
from keelson_mcp.features.workflows.api import artifacts, log_pages
from keelson_mcp.features.workflows.api.reports import abridged, inputs_of, result_of
from keelson_mcp.features.workflows.engine.logs import StoredLog
from keelson_mcp.features.workflows.engine.runs import Runs
from keelson_mcp.features.workflows.engine.views import ItemView, NodeView, RunView
from keelson_mcp.features.workflows.page_views import cut_at, exact_text, link, run_badge, tone, took
from keelson_mcp.features.workflows.questions import question_cards
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.system.terminal_text import without_escapes
from keelson_mcp.view_parts import clipped, code, moment, offset_paging, trace_link

LOG_PART_BYTES = 200_000
ITEMS_PER_PAGE = 20
MAX_CHILDREN = 50
_ERROR_CHARACTERS = 240
_HEADING = "\x1bc\x1b[1m{}\x1b[0m\n"
"""Bold, after a reset of the terminal, so that no attempt colours or overwrites another."""


async def detail(service: WorkflowService, run: RunView, wanted: str, part: int, offset: int) -> Board:
    """`wanted` names a node or an item, `part` is a part of its log, and `offset` pages a node's items."""
    files = await asyncio.to_thread(_named_files, run)
    logs, children = service.runs.logs(run), service.runs.children(run)
    node = _chosen_node(run, wanted, logs)
    awaited = [] if run.over else [child for child in children if not child.over]
    others = [child for child in children if run.over or child.over]
    waits = [*_held_calls(service, run), *map(_child, awaited)]
    asking: list[View] = [Cards(items=[card]) for card in question_cards(run)]
    asking += [exact_text(path, text) for path, text in files.items()]
    whole = next(n for n in run.nodes if n.id == node.node) if isinstance(node, ItemView) else node
    chosen = [*_items(service.runs, run, whole, offset), *_printed(run, node, logs, part, offset)]
    nodes = _nodes(run, whole.id)
    sections = [
        Cards(items=[_about(run)]),
        *_group("Questions", asking),
        *_some_rows("Waiting for", waits),
        *([nodes, *chosen] if isinstance(nodes, Graph) else [*chosen, nodes]),
        *_values(run),
        *_some_rows("Runs that it started", [*map(_child, others)]),
    ]
    return Board(subject=f"{run.workflow} {run.id[:8]}", sections=sections)


def _chosen_node(run: RunView, wanted: str, logs: Sequence[StoredLog]) -> NodeView:
    """The wanted one, else one that failed, runs, was cancelled or waits, else the last with output."""
    printed = {log.key.node for log in logs if log.size}
    notable = [
        *(n for n in (*run.nodes, *run.listed_items) if n.id == wanted),
        *(n for status in ("failed", "running", "cancelled") for n in run.nodes if n.status == status),
        *(n for n in run.nodes if n.status == "paused" and (n.items or n.id in printed)),
    ]
    return notable[0] if notable else max(run.nodes, key=lambda n: (bool(n.output), n.ended or 0))


def _about(run: RunView) -> Card:
    fields: dict[str, Cell] = {
        "Run": code(run.id),
        "In": code(run.checkout),
        "Started by": Text(text=run.actor, link=link(run.parent)) if run.parent else run.actor,
        "When": moment(run.started),
        "Took": took(run),
        "Ledger": Text(text="Its calls", link=trace_link(run.trace)),
    }
    if run.error:
        fields["Why"] = clipped(without_escapes(run.error).partition("\n")[0], _ERROR_CHARACTERS)
    verbs = ["resume", "rerun"] if run.resumable else ["rerun"] if run.over else ["cancel"]
    actions = [Action(name=f"controls/{verb}", arguments={"id": run.id}) for verb in verbs]
    return Card(title=run.workflow, badge=run_badge(run), fields=fields, actions=actions)


def _named_files(run: RunView) -> dict[str, str]:
    files = {}
    for path in (path for pause in run.pauses for path in artifacts.mentioned_in(run, pause.message)):
        with suppress(Refusal, UnicodeDecodeError):  # The message still shows the path.
            files[path] = artifacts.read(run, path).decode()
    return files


def _held_calls(service: WorkflowService, run: RunView) -> list[Row]:
    def is_own(caller: Caller) -> bool:
        return isinstance(caller.session_key, RunOwner) and caller.session_key.run == run.id

    badge, approvals = Text(text="needs approval", tone="warn"), Link(surface="approvals")
    return [
        Row(title=held.tool, badge=badge, note=code(held.id), link=approvals)
        for held in service.core.approvals.questions_of(is_own)
    ]


def _child(run: RunView) -> Row:
    note = f"{run.pauses[0].node} needs an answer" if run.pauses else took(run)
    return Row(title=run.workflow, badge=run_badge(run), note=note, link=link(run.id))


def _some_rows(title: str, rows: list[Row]) -> Iterator[Rows]:
    if rows:
        yield Rows(title=title, key=title, items=rows[:MAX_CHILDREN], paging=cut_at(MAX_CHILDREN, len(rows)))


def _group(name: str, views: list[View]) -> Iterator[Board]:
    if views:
        cut = f"{name} and their files: the first {MAX_PARTS} of {len(views):,}"
        yield Board(title=cut if views[MAX_PARTS:] else None, sections=views[:MAX_PARTS])


def _nodes(run: RunView, chosen: str) -> Graph | Rows:
    edges = [(other, node.id) for node in run.nodes for other in node.depends_on]
    if len(run.nodes) <= MAX_ITEMS and len(edges) <= MAX_ROWS:
        nodes = [
            Node(id=n.id, state=_state(n), tone=tone(n.status), link=link(run.id, node=n.id))
            for n in run.nodes
        ]
        return Graph(nodes=nodes, edges=edges, chosen=chosen)
    rows = [
        Row(
            title=n.id,
            badge=_badge(n),
            note="shown" if n.id == chosen else None,
            link=link(run.id, node=n.id),
        )
        for n in run.nodes[:MAX_ROWS]
    ]
    paging = cut_at(MAX_ROWS, len(run.nodes))
    return Rows(title="Its nodes, which are too many to draw", key="nodes", items=rows, paging=paging)


def _items(runs: Runs, run: RunView, node: NodeView, offset: int) -> Iterator[Rows]:
    if node.items:
        rows = [
            Row(
                title=n.id,
                badge=_badge(n),
                note=abridged(n.value),
                link=link(run.id, node=n.id, offset=offset),
            )
            for n in runs.items(run, node.id, offset, ITEMS_PER_PAGE)
        ]
        paging = offset_paging(offset, ITEMS_PER_PAGE, node.items.total)
        yield Rows(title=f"Items of {node.id}: {node.items.summary}", key="items", items=rows, paging=paging)


def _printed(run: RunView, node: NodeView, logs: Sequence[StoredLog], part: int, offset: int) -> list[View]:
    """The node's log, error and output. An output that is all of the log takes its place, and its key."""
    own = [log for log in logs if node.id in (log.key.node, str(log.key))]
    pieces, part, count = log_pages.numbered(own, part, LOG_PART_BYTES)
    key = f"log {node.id} {part}"
    views: list[View] = []
    if (
        count > 1
        or own[1:]
        or any(piece["text"].strip() not in ("", node.output.strip()) for piece in pieces)
    ):
        text = "".join(_HEADING.format(log_pages.heading(piece)) + piece["text"] for piece in pieces)
        targets = {"First": 1, "Earlier": part - 1} if part > 1 else {}
        targets |= {"Later": part + 1, "Last": 0} if part < count else {}
        links = [
            Text(text=name, link=link(run.id, node=node.id, part=target, offset=offset))
            for name, target in targets.items()
        ]
        log = _log(f"Log of {node.id}" + (f", part {part} of {count}" if count > 1 else ""), text, key)
        views.append(log.model_copy(update={"links": links, "from_start": part < count or None}))
        key = f"output {node.id}"
    if node.error:
        views.append(_log(f"Error of {node.id}", node.error))
    if node.output or not views:
        title, text = f"Output of {node.id}", node.output or f"It is {node.status}, and has no output."
        views.append(_log(title, text, key) if node.kind in ("bash", "script") else exact_text(title, text))
    return views


def _values(run: RunView) -> Iterator[View]:
    if inputs := inputs_of(run):
        yield exact_text("Inputs", to_text(inputs, indent=2))
    if (result := result_of(run)) not in (None, ""):
        yield (
            _log("Result", result)
            if isinstance(result, str)
            else exact_text("Result", to_text(result, indent=2))
        )
    is_of_node = any(node.error and node.error in (run.error or "") for node in run.nodes)
    if remarks := "\n".join(filter(None, [None if is_of_node else run.error, *run.warnings, *run.notes])):
        yield _log("Remarks", remarks)


def _log(title: str, text: str, key: str = "") -> Log:
    cut = f" (the last {MAX_TEXT:,} of {len(text):,} characters)" if len(text) > MAX_TEXT else ""
    return Log(title=title + cut, key=key or title, text=text[-MAX_TEXT:])


def _badge(node: NodeView) -> Text:
    return Text(text=_state(node), tone=tone(node.status))


def _state(node: NodeView) -> str:
    words: list[str] = ["rejected" if node.code == "rejected" else node.status]
    if node.waived:
        words.append("waived")
    if node.items:
        words.append(f"{node.items.counts.get('succeeded', 0):,}/{node.items.total:,}")
    elif node.attempts > 1:
        words.append(f"attempt {node.attempts}")
    return ", ".join(words)

"""The Runs page: the runs, the workflows, and the form to start one. `run_page` shows a single run."""

import time
from collections.abc import Sequence

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.views import (
    MAX_ROWS,
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Card,
    Cards,
    Cell,
    Code,
    Link,
    Paging,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
)
from keelson_mcp.features.workflows.catalog import WorkflowEntry
from keelson_mcp.features.workflows.engine.views import RunView
from keelson_mcp.view_parts import clipped, code, moment, offset_paging

RUNS_PER_PAGE = 25
_LISTED_CHARACTERS = 200
_TONES: dict[str, Tone] = {
    "running": "busy",
    "paused": "warn",
    "succeeded": "ok",
    "failed": "error",
    "cancelled": "warn",
}


def link(id: str, **params: str | int) -> Link:
    return Link(surface="runs-one", params={"id": id, **{k: v for k, v in params.items() if v}})


def listing(runs: Sequence[RunView], offset: int, total: int, unfinished: Sequence[RunView]) -> Table:
    paused_children = {run.parent: run for run in unfinished if run.pauses}

    def row(run: RunView) -> TableRow:
        status = run_badge(run)
        if not run.over and (child := paused_children.get(run.id)):
            status = Text(text=f"waits for {child.workflow}", tone="warn", link=link(child.id))
        cells: list[Cell] = [run.workflow, status, code(run.checkout), run.actor]
        return TableRow(cells=[*cells, took(run), moment(run.started)], link=link(run.id))

    return Table(
        columns=["Workflow", "Status", "In", "Started by", "Took", "When"],
        rows=[*map(row, runs)],
        empty="No runs on this page." if total else "No runs yet. Start one of the workflows below.",
        no_match="No run matches.",
        paging=offset_paging(offset, RUNS_PER_PAGE, total),
    )


def workflows(entries: Sequence[WorkflowEntry], ignored: Refusal | None) -> Board:
    """`ignored` says why the project's own workflows are not among the entries."""
    rows = Rows(items=[*map(_workflow, entries[:MAX_ROWS])], paging=cut_at(MAX_ROWS, len(entries)))
    if ignored is None:
        return Board(sections=[rows])
    missing = Card(
        title="This project's workflows are not listed",
        badge=Text(text="not trusted", tone="warn"),
        fields={"Why": ignored.message, "To list them": ignored.remedy},
    )
    return Board(sections=[Cards(items=[missing]), rows])


def _workflow(entry: WorkflowEntry) -> Row:
    if entry.workflow is None:
        return Row(title=entry.name, badge=Text(text="broken", tone="error"), note=_fit(str(entry.errors[0])))
    page = Link(surface="runs-new", params={"name": entry.name})
    whole = " ".join(entry.workflow.description.split())
    short = clipped(whole, _LISTED_CHARACTERS)
    return Row(
        title=entry.name,
        badge=Text(text=entry.scope, tone="muted"),
        note=whole if short == whole else Text(text=short, link=page),
        link=page,
    )


def start_form(entry: WorkflowEntry, checkout: str | None) -> Board:
    assert entry.workflow
    fields: dict[str, Cell] = {"File": code(entry.path), "Runs in": code(checkout)}
    about = Card(title=entry.name, body=_fit(entry.workflow.description), fields=fields)
    start = Action(
        name="start", arguments={"name": entry.name}, schemas={"inputs": entry.workflow.input_schema()}
    )
    return Board(
        subject=f"Start {entry.name}",
        sections=[Cards(items=[about]), Actions(items=[start]), exact_text("Definition", entry.text)],
    )


def exact_text(title: str, text: str) -> Code:
    cut = f" (the first {MAX_TEXT:,} of {len(text):,} characters)" if len(text) > MAX_TEXT else ""
    return Code(title=title + cut, key=title, text=text[:MAX_TEXT])


def cut_at(limit: int, total: int) -> Paging | None:
    return Paging(start=0, total=total) if total > limit else None


def tone(status: str) -> Tone:
    return _TONES.get(status, "muted")


def run_badge(run: RunView) -> Text:
    if run.despite:
        return Text(text="succeeded with failures", tone="warn")
    return Text(text=run.status, tone=tone(run.status))


def took(run: RunView) -> str:
    seconds = (run.ended or time.time()) - run.started
    minutes, rest = divmod(int(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes > 0 else f"{seconds:.1f} s"


def _fit(text: str) -> str:
    return clipped(text, MAX_TEXT - 1)

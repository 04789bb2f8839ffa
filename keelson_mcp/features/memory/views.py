"""The Memory page's views. An entry's text is never Markdown, which could hide part of it."""

from collections.abc import Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.memory import Standing
from keelson_mcp.contract.views import (
    Action,
    Actions,
    Board,
    Card,
    Cards,
    Cell,
    Link,
    Log,
    Table,
    TableRow,
    Text,
    Tone,
)
from keelson_mcp.features.memory.entries import USER, Entry
from keelson_mcp.view_parts import clipped, moment, trace_link

_TONES: dict[Standing, Tone] = {
    "evidence": "muted",
    "instruction": "ok",
    "restricted": "warn",
    "rejected": "error",
}
_LEADS_TO = {"promote": "instruction", "demote": "evidence", "restrict": "restricted", "reject": "rejected"}
_SHOWN_CHARACTERS = 160


def listing(entries: Sequence[Entry], remark: str | None) -> Board:
    def row(entry: Entry) -> TableRow:
        cells: list[Cell] = [
            clipped(entry.text, _SHOWN_CHARACTERS),
            _badge(entry),
            _kind(entry),
            _scope(entry),
            entry.actor,
            moment(entry.updated),
        ]
        return TableRow(cells=cells, link=Link(surface="memory-one", params={"id": entry.id}))

    columns = ["Memory", "Standing", "Type", "Scope", "By", "Last"]
    empty = "No memories here. Agents add them with mcp__mem__remember."
    return Board(sections=[Table(title=remark, columns=columns, rows=list(map(row, entries)), empty=empty)])


def detail(entry: Entry, touches: Sequence[Json]) -> Board:
    """This is the only view that can promote an entry, since it shows the whole text."""
    fields: dict[str, Cell] = {
        "Type": _kind(entry),
        "Scope": _scope(entry),
        "By": entry.actor,
        "Written": moment(entry.created),
        "Repeats": entry.repeats,
        "Confidence": entry.confidence,
        "Stale from": entry.expires and moment(entry.expires),
        "Sources": ", ".join(entry.sources) or None,
    }
    known: dict[str, Cell] = {name: value for name, value in fields.items() if value is not None}
    actions = [*(name for name, standing in _LEADS_TO.items() if standing != entry.standing), "forget"]
    rows: list[list[Cell] | TableRow] = [
        TableRow(
            cells=[moment(touch["time"]), touch["actor"], touch["how"]],
            link=trace_link(touch["trace"]),
        )
        for touch in touches
    ]
    return Board(
        sections=[
            Log(text=entry.text),
            Cards(items=[Card(title=entry.id, badge=_badge(entry), fields=known)]),
            Actions(items=[Action(name=name, arguments={"id": entry.id}) for name in actions]),
            Table(title="Writes and recalls", columns=["Time", "Who", "What"], rows=rows, empty="None yet."),
        ]
    )


def _badge(entry: Entry) -> Text:
    return Text(text=entry.standing, tone=_TONES[entry.standing])


def _kind(entry: Entry) -> str:
    return f"note: {entry.section}" if entry.section else entry.type


def _scope(entry: Entry) -> str:
    return USER if entry.scope == USER else entry.scope.removesuffix("/.git")

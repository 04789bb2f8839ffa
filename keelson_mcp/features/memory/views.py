"""The Memory page's views. An entry's text is never Markdown, which could hide part of it."""

import time
from collections.abc import Sequence

from keelson_mcp.contract.memory import Standing
from keelson_mcp.contract.views import (
    Action,
    Board,
    Card,
    Cards,
    Cell,
    Code,
    Link,
    Markdown,
    Paging,
    Table,
    TableRow,
    Text,
    Tone,
    View,
)
from keelson_mcp.features.memory.entries import USER, Entry
from keelson_mcp.features.memory.listing import Found
from keelson_mcp.features.memory.store import KEPT_TOUCHES, MemoryStore
from keelson_mcp.view_parts import clipped, moment, offset_paging, trace_link

PAGE = 100
_TONES: dict[Standing, Tone] = {
    "evidence": "muted",
    "instruction": "ok",
    "restricted": "warn",
    "rejected": "error",
    "superseded": "warn",
}
_LEADS_TO = {"promote": "instruction", "demote": "evidence", "restrict": "restricted", "reject": "rejected"}
_COLUMNS = ["Memory", "Standing", "Type", "Scope", "By", "Last"]
_SHOWN_CHARACTERS = 160
_SUBJECT_CHARACTERS = 80


def listing(store: MemoryStore, found: Found, offset: int) -> Board:
    table = Table(
        columns=_COLUMNS,
        rows=list(map(_row, store.by_ids(found.ids[offset : offset + PAGE]))),
        empty="No memories yet. Agents add them with mcp__mem__remember.",
        no_match="No memory matches.",
        paging=offset_paging(offset, PAGE, len(found.ids)),
    )
    return Board(sections=[table, Markdown(text=found.note)] if found.note else [table])


def detail(store: MemoryStore, entry: Entry) -> Board:
    """This is the only view that can promote an entry, since it shows the whole text."""
    first, more, _ = entry.text.partition("\n")
    subject, equals = clipped(first, _SUBJECT_CHARACTERS), store.equals(entry)
    names = [*(name for name, standing in _LEADS_TO.items() if standing != entry.standing), "forget"]
    actions = [Action(name=name, arguments={"id": entry.id}) for name in names]
    # A confirmation repeats the card, so the card names the entry and the others that an action may reach.
    title = f"{subject} (and more lines)" if more else subject
    card = Card(title=title, badge=_badge(entry), fields=_fields(entry, equals), actions=actions)
    related = {
        "Superseded by": store.by_ids([entry.superseded_by] if entry.superseded_by else []),
        "Supersedes": store.superseded_by(entry),
        "With the same text": equals,
    }
    sections: list[View] = [
        Code(text=entry.text),
        Cards(items=[card]),
        *(_related(title, found) for title, found in related.items() if found),
        _history(store, entry),
    ]
    return Board(subject=subject, sections=sections)


def _row(entry: Entry) -> TableRow:
    cells: list[Cell] = [
        clipped(entry.text, _SHOWN_CHARACTERS),
        _badge(entry),
        _kind(entry),
        _scope(entry),
        entry.actor,
        moment(entry.updated),
    ]
    return TableRow(cells=cells, link=Link(surface="memory-one", params={"id": entry.id}))


def _related(title: str, found: Sequence[Entry]) -> Table:
    paging = Paging(total=len(found)) if len(found) > PAGE else None
    return Table(title=title, columns=_COLUMNS, rows=list(map(_row, found[:PAGE])), paging=paging)


def _fields(entry: Entry, equals: Sequence[Entry]) -> dict[str, Cell]:
    expires = None if entry.standing == "instruction" else entry.expires
    fields: dict[str, Cell] = {
        "Id": entry.id,
        "Type": _kind(entry),
        "Scope": _scope(entry),
        "By": entry.actor,
        "Written": moment(entry.created),
        "Repeats": entry.repeats,
        "Confidence": entry.confidence,
        "Expired" if entry.is_stale(time.time()) else "Expires": expires and moment(expires),
        "Sources": ", ".join(entry.sources) or None,
        "Same text": ", ".join(f"{other.id} ({other.standing})" for other in equals) or None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _history(store: MemoryStore, entry: Entry) -> Table:
    rows: list[list[Cell] | TableRow] = [
        TableRow(cells=[moment(touch["time"]), touch["actor"], touch["how"]], link=trace_link(touch["trace"]))
        for touch in store.touches(entry)
    ]
    title = "Writes and recalls"
    if len(rows) >= KEPT_TOUCHES:
        title += f": the last {KEPT_TOUCHES}. The ledger has any earlier ones"
    return Table(title=title, columns=["Time", "Who", "What"], rows=rows, empty="None yet.")


def _badge(entry: Entry) -> Text:
    if entry.standing == "evidence" and entry.is_stale(time.time()):
        return Text(text="expired", tone="warn")
    return Text(text=entry.standing, tone=_TONES[entry.standing])


def _kind(entry: Entry) -> str:
    return f"note: {entry.section}" if entry.section else entry.type


def _scope(entry: Entry) -> str:
    return USER if entry.scope == USER else entry.scope.removesuffix("/.git")

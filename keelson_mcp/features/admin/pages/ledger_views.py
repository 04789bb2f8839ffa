"""The Ledger page's views: the chain's status, the newest calls, and one trace as a tree."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.views import (
    MAX_PARTS,
    Board,
    Card,
    Cards,
    Cell,
    Link,
    Log,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
)
from keelson_mcp.view_parts import code, moment, trace_link

CHECKED_ROWS = 50_000
"""The page checks no more than it can in about half a second."""

_TONES: dict[str, Tone] = {
    "ok": "ok",
    "running": "busy",
    "event": "muted",
    "error": "error",
    "timeout": "error",
}
_PAYLOADS = {"intent": "Arguments", "outcome": "Result"}


def verified(summary: Json) -> Rows:
    head = summary["head"]
    title = f"No row is edited or missing, up to row {head['id']}" if head["id"] else "The ledger is empty"
    seal = Text(text=f"seal {head['seal'][:16]}", style="code") if head["id"] else None
    rest = None
    if unchecked := summary["unchecked_through"]:
        title = f"No row is edited or missing from row {unchecked + 1} to row {head['id']}"
        rest = "`keelson-mcp ledger verify` checks the older rows too."
    return Rows(items=[Row(title=title, badge=Text(text="verified", tone="ok"), note=seal, body=rest)])


def broken(refusal: Refusal) -> Rows:
    badge = Text(text="not verified", tone="error")
    return Rows(items=[Row(title=refusal.message, badge=badge, body=refusal.remedy)])


def listing(calls: Sequence[Json], *, filtered: bool) -> Table:
    rows = [
        TableRow(cells=[code(c["name"]), _status(c), c["actor"], _duration(c), _time(c)], link=_link(c))
        for c in calls
    ]
    empty = "No call matches." if filtered else "No calls yet. Each will appear here as it is made."
    return Table(columns=["Call", "Status", "Caller", "Took", "When"], rows=[*rows], empty=empty)


def trace(calls: Sequence[Json], chosen: Json) -> Board:
    tree = [
        Row(title=c["name"], badge=_status(c), note=_duration(c), depth=min(depth, MAX_PARTS), link=_link(c))
        for c, depth in _depth_first(calls)
    ]
    fields: dict[str, Cell] = {
        "Row": chosen["id"],
        "Caller": chosen["actor"],
        "Project": chosen["project"],
        "When": _time(chosen),
        "Trace": code(chosen["trace"]),
    }
    card = Card(title=chosen["name"], badge=_status(chosen), fields={k: v for k, v in fields.items() if v})
    return Board(sections=[Rows(items=tree), Cards(items=[card]), *map(_payload, chosen["rows"])])


def _depth_first(calls: Sequence[Json]) -> Iterator[tuple[Json, int]]:
    """Each call after its parent, with its depth. One whose parent was pruned is a root."""
    ids = {call["id"] for call in calls}
    children = defaultdict(list)
    for call in sorted(calls, key=lambda call: -call["id"]):
        children[call["parent"] if call["parent"] in ids else None].append(call)
    pending = [(call, 0) for call in children[None]]
    while pending:
        call, depth = pending.pop()
        yield call, depth
        pending += [(child, depth + 1) for child in children[call["id"]]]


def _payload(row: Json) -> Log:
    title = _PAYLOADS.get(row["kind"], "Details")
    if row["preview"] is None:
        return Log(title=title, text="The preview was erased.")
    cut = f" (the start of {row['size']:,} bytes)" if row["preview_hash"] else ""
    return Log(title=title + cut, text=row["preview"])


def _link(call: Json) -> Link:
    return trace_link(call["trace"], call["id"])


def _status(call: Json) -> Text:
    return Text(text=call["status"], tone=_TONES.get(call["status"], "warn"))


def _time(call: Json) -> Text | None:
    return moment(call["time"]) if call["time"] else None


def _duration(call: Json) -> str | None:
    if (ms := call["duration_ms"]) is None:
        return None
    return f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"

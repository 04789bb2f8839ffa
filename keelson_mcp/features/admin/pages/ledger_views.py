"""The Ledger page's views: the chain's status, a page of calls, and one trace as a tree."""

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
    Code,
    Link,
    Paging,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
    View,
)
from keelson_mcp.ledger.chain import PREVIEW_BYTES
from keelson_mcp.ledger.previews import formatted
from keelson_mcp.ledger.queries import Calls
from keelson_mcp.system.plural import count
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
    """Claims no more than was checked: not the pruned rows, the erased previews or the older rows."""
    head, erased = summary["head"], summary["erased_previews"]
    pruned, unchecked = summary["pruned_through"], summary["unchecked_through"]
    limits = []
    if pruned:
        spared = f", except {summary['spared']} that are their project's newest" if summary["spared"] else ""
        limits.append(f"Rows up to {pruned} were pruned{spared}.")
    if erased:
        limits.append(f"Previews erased: {erased}. The chain does not show who erased them.")
    if unchecked:
        limits.append(f"Rows up to {unchecked} were not checked here: run `keelson-mcp ledger verify`.")
    title = f"No row is edited or missing, up to row {head['id']}" if head["id"] else "The ledger is empty"
    if limits:
        title = f"The seals of {count(summary['rows'], 'row')} match, up to row {head['id']}"
    badge = Text(text="verified in part", tone="warn") if erased else Text(text="verified", tone="ok")
    seal = Text(text=f"seal {head['seal'][:16]}", style="code") if head["id"] else None
    return Rows(items=[Row(title=title, badge=badge, note=seal, body=" ".join(limits) or None)])


def broken(refusal: Refusal) -> Rows:
    return _warning(refusal.message, refusal.remedy)


def listing(found: Calls, *, searched: bool) -> Table:
    rows = [
        TableRow(cells=[code(c["name"]), _status(c), c["actor"], _duration(c), _time(c)], link=_link(c))
        for c in found.calls
    ]
    limit = f" Only the first {PREVIEW_BYTES:,} bytes of arguments are kept." if searched else ""
    return Table(
        columns=["Call", "Status", "Caller", "Took", "When"],
        rows=[*rows],
        empty="No calls yet. Each will appear here as it is made." if found.newer is None else "No more.",
        no_match=f"No call matches.{limit}",
        paging=_paging(found),
    )


def trace(found: Calls, chosen: Json, before: int) -> Board:
    tree = [
        Row(
            title=call["name"],
            badge=_status(call),
            note=_duration(call),
            depth=min(depth, MAX_PARTS),
            link=_link(call, before),
        )
        for call, depth in _depth_first(found.calls)
    ]
    fields: dict[str, Cell] = {
        "Row": chosen["id"],
        "Caller": chosen["actor"],
        "Project": chosen["project"],
        "When": _time(chosen),
        "Trace": code(chosen["trace"]),
    }
    card = Card(title=chosen["name"], badge=_status(chosen), fields={k: v for k, v in fields.items() if v})
    sections: list[View] = [
        Rows(items=tree, paging=_paging(found), empty="No call of this trace is listed."),
        Cards(items=[card]),
        *map(_payload, chosen["rows"]),
    ]
    if faults := "; ".join(chosen["faults"]):
        remedy = "Do not rely on what is shown of it. `keelson-mcp ledger verify` checks every row."
        sections.insert(0, _warning(f"This record does not verify: {faults}.", remedy))
    return Board(subject=chosen["name"], sections=sections)


def _warning(title: str, remedy: str) -> Rows:
    return Rows(items=[Row(title=title, badge=Text(text="not verified", tone="error"), body=remedy)])


def _paging(found: Calls) -> Paging | None:
    if found.older is None and found.newer is None:
        return None
    return Paging(
        previous={} if found.newer is None else {"before": found.newer},
        next={} if found.older is None else {"before": found.older},
    )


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


def _payload(row: Json) -> Code:
    title = _PAYLOADS.get(row["kind"], "Details")
    if row["preview"] is None:
        return Code(title=title, text="The preview was erased.")
    cut = f" (the start of {row['size']:,} bytes)" if row["preview_hash"] else ""
    return Code(title=title + cut, text=formatted(row["preview"][:PREVIEW_BYTES]))  # A forged one is longer.


def _link(call: Json, before: int = 0) -> Link:
    link = trace_link(call["trace"], call["id"])
    return Link(surface=link.surface, params=link.params | {"before": before}) if before else link


def _status(call: Json) -> Text:
    return Text(text=call["status"], tone=_TONES.get(call["status"], "warn"))


def _time(call: Json) -> Text | None:
    return moment(call["time"]) if call["time"] else None


def _duration(call: Json) -> str | None:
    if (ms := call["duration_ms"]) is None:
        return None
    return f"{ms:.1f} ms" if ms < 1000 else f"{ms / 1000:.1f} s"

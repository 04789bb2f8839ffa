"""Reads the ledger: calls with their outcomes, and pages of whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import apsw

from keelson_mcp.contract.json import Json, encode, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.ledger.chain import COLUMNS, LedgerRow, label

MAX_SEARCH_CHARACTERS = 200
_EPOCH = datetime.fromtimestamp(0, UTC)
_LAST_ID = 2**63 - 1
_SELECT = f"SELECT {COLUMNS} FROM ledger"
_INTENT = "FROM ledger AS intent WHERE intent.id = ledger.closes"
_STARTED = f"iif(kind = 'outcome', coalesce((SELECT intent.at {_INTENT}), at), at)"
_ARGUMENTS = f"iif(kind = 'outcome', (SELECT intent.preview {_INTENT}), preview)"


@dataclass(frozen=True, slots=True)
class Filter:
    """What to list. `tool` and `actor` are glob patterns, and the times are those at which calls began."""

    tool: str | None = None
    actor: str | None = None
    project: str | None = None
    trace: str | None = None
    status: str | None = None
    failed: bool = False
    """Only calls that ended in any way but `ok`."""
    since: datetime | None = None
    until: datetime | None = None
    search: str = ""
    """Words that must all be in the preview of a call's arguments, or of an event."""

    def sql(self) -> tuple[str, list[str | int]]:
        labels = {
            "name GLOB ?": self.tool,
            "actor GLOB ?": self.actor,
            "project = ?": self.project,
            "trace = ?": self.trace,
            "coalesce(status, iif(kind = 'intent', 'running', 'event')) = ?": self.status,
        }
        times = {f"{_STARTED} >= ?": self.since, f"{_STARTED} < ?": self.until}
        given: dict[str, str | int] = {test: label(text) for test, text in labels.items() if text is not None}
        given |= {test: _microseconds(moment) for test, moment in times.items() if moment}
        tests, values = list(given), list(given.values())
        if self.failed:
            tests.append("status != 'ok'")
        for spellings in map(_spellings, self.search.split()):
            tests.append("(" + " OR ".join([f"instr(lower({_ARGUMENTS}), ?)"] * len(spellings)) + ")")
            values += spellings
        return " AND ".join(tests) or "true", values


def _spellings(word: str) -> set[str]:
    """How a word may stand in a preview. That is ASCII JSON, so `lower` misses the letters it escapes."""
    cases = (word, word.lower(), word.upper(), word.title())
    escaped = {encode(case).decode()[1:-1].lower() for case in cases}
    return escaped | {word.lower()} if word.isascii() else escaped


class Calls(NamedTuple):
    """One page of calls, and the values of `before` that give its neighbours."""

    calls: list[Json]
    older: int | None
    """None on the last page."""
    newer: int | None
    """None on the first page, and 0 if that is the newer one."""


def recent(db: apsw.Connection, wanted: Filter, limit: int, running: Sequence[int], before: int = 0) -> Calls:
    """The calls and events that were last written to, newest first, or last before the row `before`."""
    where, values = wanted.sql()
    # An outcome repeats its intent's subject, so one backward pass finds both with no index.
    matching = f"WHERE (kind != 'intent' OR id IN (SELECT value FROM json_each(?))) AND {where}"
    values.insert(0, to_text(running))
    query = f"{_SELECT} {matching} AND id <= ? ORDER BY id DESC LIMIT ?"
    found = db.execute(query, (*values, before - 1 if before else _LAST_ID, limit + 1)).fetchall()
    rows = [LedgerRow._make(row) for row in found[:limit]]
    calls: dict[int, Json] = {}
    for row in rows:
        call = _joined(_row(db, row.closes), row) if row.kind == "outcome" else _joined(row, None)
        calls.setdefault(call["id"], call)
    newer = None
    if before:
        query = f"SELECT id FROM ledger {matching} AND id >= ? ORDER BY id LIMIT 1 OFFSET ?"
        newer = db.execute(query, (*values, before, limit)).get or 0
    older = rows[-1].id if found[limit:] else None
    return Calls([calls[id] for id in sorted(calls, reverse=True)], older, newer)


def show(db: apsw.Connection, id: int) -> Json:
    """One call or event in full. A call is found by either of its rows."""
    row = _row(db, id)
    if row is None:
        raise Refusal("unknown_row", f"The ledger has no row {id}.", "Run `keelson-mcp ledger list`.")
    first: LedgerRow | None = row
    outcome = None
    if row.kind == "outcome":
        first, outcome = _row(db, row.closes), row
    elif row.kind == "intent":
        query = f"{_SELECT} WHERE id > ?1 AND closes = ?1 AND kind = 'outcome' LIMIT 1"
        outcome = next(map(LedgerRow._make, db.execute(query, (id,)).fetchall()), None)
    return _joined(first, outcome) | {"rows": [_whole(each) for each in (first, outcome) if each]}


def page(db: apsw.Connection, after: int, limit: int) -> list[Json]:
    """The rows that follow `after`, with every column."""
    rows = db.execute(f"{_SELECT} WHERE id > ? ORDER BY id LIMIT ?", (after, limit))
    return [_whole(LedgerRow._make(row)) for row in rows]


def last_before(db: apsw.Connection, moment: datetime) -> int:
    """The last id before the first row at or after `moment`."""
    at = _microseconds(moment)
    newer = db.execute("SELECT id FROM ledger WHERE at >= ? ORDER BY id LIMIT 1", (at,)).get
    return int(newer - 1 if newer else db.execute("SELECT coalesce(max(id), 0) FROM ledger").get)


def _microseconds(moment: datetime) -> int:
    """Since the epoch. A naive `moment` is in local time."""
    try:
        return ((moment if moment.tzinfo else moment.astimezone()) - _EPOCH) // timedelta(microseconds=1)
    except (ValueError, OverflowError):
        raise Refusal("bad_arguments", f"The date {moment} is out of range.", "Check its year.") from None


def _row(db: apsw.Connection, id: int | None) -> LedgerRow | None:
    return next(map(LedgerRow._make, db.execute(f"{_SELECT} WHERE id = ?", (id,)).fetchall()), None)


def _joined(first: LedgerRow | None, outcome: LedgerRow | None) -> Json:
    """A call or event as one record. Pruning can leave an outcome without its intent."""
    row = first or outcome
    assert row
    duration = None
    # An interrupted call's outcome is dated when the next host started, not when the call ended.
    if first and outcome and outcome.status != "interrupted":
        duration = max(0, outcome.at - first.at) / 1000
    return {
        "id": row.id,
        "time": _time(row.at),
        "name": row.name,
        "status": outcome.status if outcome else "running" if row.kind == "intent" else "event",
        "duration_ms": duration,
        "actor": row.actor,
        "project": row.project,
        "trace": row.trace,
        "parent": row.parent,
    }


def _whole(row: LedgerRow) -> Json:
    return {name: value.hex() if isinstance(value, bytes) else value for name, value in row._asdict().items()}


def _time(at: int) -> str | None:
    try:
        return (_EPOCH + timedelta(microseconds=at)).isoformat(timespec="milliseconds")
    except OverflowError:
        return None  # An edited row must still be shown.

"""Reads the ledger: calls with their outcomes, and pages of whole rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import apsw

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.ledger.chain import COLUMNS, LedgerRow, label

_EPOCH = datetime.fromtimestamp(0, UTC)
_SELECT = f"SELECT {COLUMNS} FROM ledger"


@dataclass(frozen=True, slots=True)
class Filter:
    """What to list. `tool` and `actor` are glob patterns."""

    tool: str | None = None
    actor: str | None = None
    project: str | None = None
    trace: str | None = None
    status: str | None = None

    def sql(self) -> tuple[str, list[str]]:
        tests = {
            "name GLOB ?": self.tool,
            "actor GLOB ?": self.actor,
            "project = ?": self.project,
            "trace = ?": self.trace,
            "coalesce(status, iif(kind = 'intent', 'running', 'event')) = ?": self.status,
        }
        given = {test: label(value) for test, value in tests.items() if value is not None}
        return " AND ".join(given) or "true", list(given.values())


def recent(db: apsw.Connection, wanted: Filter, limit: int, running: Sequence[int]) -> list[Json]:
    """The calls and events that were last written to, newest first."""
    where, values = wanted.sql()
    # An outcome repeats its intent's subject, so one backward pass finds both with no index.
    query = f"""{_SELECT} WHERE {where} AND (kind != 'intent' OR id IN (SELECT value FROM json_each(?)))
        ORDER BY id DESC LIMIT ?"""
    calls: dict[int, Json] = {}
    for row in map(LedgerRow._make, db.execute(query, (*values, to_text(running), limit)).fetchall()):
        call = _joined(_row(db, row.closes), row) if row.kind == "outcome" else _joined(row, None)
        calls.setdefault(call["id"], call)
    return [calls[id] for id in sorted(calls, reverse=True)]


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
    """The last id before the first row at or after `moment`. A naive `moment` is in local time."""
    at = (moment.astimezone(UTC) - _EPOCH) // timedelta(microseconds=1)
    newer = db.execute("SELECT id FROM ledger WHERE at >= ? ORDER BY id LIMIT 1", (at,)).get
    return int(newer - 1 if newer else db.execute("SELECT coalesce(max(id), 0) FROM ledger").get)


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

"""Checking the ledger's chain, and shortening it without breaking it."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import apsw

from keelson_mcp.contract.payload import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.store.chain import COLUMNS, ORIGIN, Link, Row
from keelson_mcp.store.database import NO_ROOM, connect, read, refusal_for, transaction
from keelson_mcp.store.ledger import Ledger

SHOWN_FAULTS = 10
# One batch holds the event loop for about a millisecond.
BATCH_ROWS = 200
BATCHES_PER_CHECKPOINT = 10
# A snapshot keeps the write-ahead log from starting over, so a walk lets go of it after this many rows.
SNAPSHOT_ROWS = 10_000
LOG_TRIES = 25
_LAST_ID = 2**63 - 1


@dataclass
class Findings:
    """What one walk along the chain saw."""

    rows: int = 0
    erased_previews: int = 0
    pruned_through: int = 0
    last: Link = ORIGIN
    faults: list[str] = field(default_factory=list)
    fault_count: int = 0
    last_faulty: int = 0

    def fault(self, id: int, text: str) -> None:
        self.fault_count += 1
        self.last_faulty = max(self.last_faulty, id)
        if self.fault_count <= SHOWN_FAULTS:
            self.faults.append(text)

    def gap(self, through: int, note: str = "") -> None:
        """The rows after the last one seen, up to `through`, are absent."""
        first = max(self.last.id, self.pruned_through) + 1
        if first <= through:
            rows = f"row {first} is" if first == through else f"rows {first} to {through} are"
            self.fault(through, f"{rows} missing{note}")

    def refusal(self, remedy: str) -> Refusal:
        more = max(0, self.fault_count - SHOWN_FAULTS)
        listed = "; ".join(self.faults) + (f"; and {more} more" if more else "")
        return Refusal("ledger_broken", f"The ledger does not verify: {listed}.", remedy)


async def verify(ledger: Ledger, newest: int | None = None) -> Json:
    """Check every row or only the `newest`, or raise `Refusal` naming those that are wrong."""
    if ledger.anchor.stored() is None:
        raise Refusal(
            "ledger_broken",
            f"The ledger does not verify: {ledger.anchor.loss()}.",
            "Run `keelson-mcp stop`, then `keelson-mcp ledger verify` to check the rows themselves.",
        )
    after = max(0, ledger.anchor.latest.id - newest) if newest else 0
    found = await _inspect(ledger, after=after)
    if found.faults:
        raise found.refusal(
            "Keep a copy with `keelson-mcp ledger export`. To give up the rows as far as the damage, run "
            f"`keelson-mcp ledger prune --before {found.last_faulty + 1} --accept-damage`."
        )
    return {
        "ok": True,
        "rows": found.rows,
        "head": {"id": found.last.id, "seal": found.last.seal.hex()},
        "pruned_through": found.pruned_through,
        "erased_previews": found.erased_previews,
        "unchecked_through": after if after > found.pruned_through else 0,
    }


async def prune(
    ledger: Ledger,
    through: int,
    *,
    previews_only: bool = False,
    accept_damage: bool = False,
    reason: str | None = None,
) -> Json:
    """Remove the rows up to `through`, or only their previews. Calls that still run are kept.

    `reason` is for pruning that nobody asked for. That leaves the log alone, as emptying it holds up calls.
    """
    through = max(0, min(through, ledger.anchor.latest.id, *(id - 1 for id in ledger.running)))
    found = await _inspect(ledger, through)
    if found.faults and not accept_damage:
        how = f"run `keelson-mcp ledger prune --before {through + 1}` with" if reason else "add"
        raise found.refusal(f"Pruning would hide that. To prune all the same, {how} `--accept-damage`.")
    if previews_only:
        change = "UPDATE ledger SET preview = NULL WHERE id BETWEEN ? AND ? AND preview IS NOT NULL"
    else:
        change = "DELETE FROM ledger WHERE id BETWEEN ? AND ?"
        if through > found.pruned_through:
            record = {"through": through, "reason": reason or "asked", "accepted_damage": found.faults}
            ledger.checkpoint(through, encode(record))
    try:
        changed = await _in_batches(ledger, change, through)
        if not reason:
            await empty_log(ledger)
    except apsw.Error as error:
        raise refusal_for(ledger.path, error) from error
    return {"through": through, "erased_previews" if previews_only else "pruned": changed}


async def erase(ledger: Ledger, rows: Sequence[int]) -> int:
    """Erase these rows' previews, and count those that had one. The log holds them until it is emptied."""
    change = (
        "UPDATE ledger SET preview = NULL WHERE id IN (SELECT value FROM json_each(?)) AND preview NOT NULL"
    )
    erased = 0
    for start in range(0, len(rows), BATCH_ROWS):
        ledger.db.execute(change, (json.dumps(rows[start : start + BATCH_ROWS]),))
        erased += ledger.db.changes()
        await asyncio.sleep(0)
    return erased


async def empty_log(ledger: Ledger) -> bool:
    """Whether the write-ahead log was emptied. A reader's snapshot holds it, so this waits a little."""
    for _ in range(LOG_TRIES):
        if await asyncio.to_thread(_empty_log, ledger):
            return True
        await asyncio.sleep(0.1)
    return False


async def _in_batches(ledger: Ledger, change: str, through: int) -> int:
    # This uses the loop's connection: a second writer would make calls wait, or fail, on its lock.
    db, changed, batches = ledger.db, 0, 0
    first = db.execute("SELECT min(id) FROM ledger").get
    while first is not None and first <= through:
        last = min(first + BATCH_ROWS - 1, through)
        changed += ledger.insist(partial(_change, db, change, first, last))
        batches += 1
        if batches % BATCHES_PER_CHECKPOINT and last < through:
            await asyncio.sleep(0)
        else:
            await asyncio.to_thread(_copy_log, ledger)
        first = db.execute("SELECT min(id) FROM ledger WHERE id > ?", (last,)).get
    return changed


def _change(db: apsw.Connection, change: str, first: int, last: int) -> int:
    with transaction(db):
        db.execute(change, (first, last))
        changed = db.changes()
        db.execute(f"PRAGMA incremental_vacuum({2 * BATCH_ROWS})").fetchall()
    return changed


def _copy_log(ledger: Ledger) -> None:
    with suppress(*NO_ROOM), closing(connect(ledger.path)) as db:  # The next batch makes room.
        db.pragma("wal_checkpoint", "PASSIVE")


def _empty_log(ledger: Ledger) -> bool:
    """The write-ahead log still holds what was erased. Copy it out first, so the lock is held briefly."""
    with closing(connect(ledger.path)) as db:
        db.set_busy_timeout(100)
        db.pragma("wal_checkpoint", "PASSIVE")
        busy, _, _ = db.pragma("wal_checkpoint", "TRUNCATE")
        return not busy


async def _inspect(ledger: Ledger, through: int | None = None, after: int = 0) -> Findings:
    # The head is taken before the snapshot, so the snapshot holds it however many calls come between.
    key, head = ledger.anchor.key, ledger.anchor.latest
    try:
        return await read(ledger.path, lambda db: _walk(db, key, head, after, through))
    except Refusal as refusal:
        raise Refusal("ledger_broken", refusal.message, refusal.remedy) from refusal


def _walk(db: apsw.Connection, key: bytes, head: Link, after: int, through: int | None) -> Findings:
    found = Findings(last=Link(after, ORIGIN.seal))
    query = f"SELECT {COLUMNS} FROM ledger WHERE id BETWEEN ? AND ? ORDER BY id LIMIT {SNAPSHOT_ROWS}"
    first, last = after + 1 if after else -_LAST_ID - 1, _LAST_ID if through is None else through
    trusted = not after
    while first <= last:
        found.pruned_through, seen = _pruned_through(db, key), found.rows
        try:
            for row in map(Row._make, db.execute(query, (first, last))):
                trusted = _check(row, found, key, head, trusted)
                first = row.id + 1
        except UnicodeDecodeError:
            id = db.execute("SELECT min(id) FROM ledger WHERE id >= ?", (first,)).get
            found.gap(id - 1)
            found.fault(id, f"row {id} was edited")
            found.last, first, trusted = Link(id, b""), id + 1, False
            continue
        if found.rows - seen < SNAPSHOT_ROWS:
            break
        db.execute("COMMIT")
        time.sleep(0.002)
        db.execute("BEGIN")
    found.gap(min(head.id, last), " from the end" if through is None else "")
    return found


def _pruned_through(db: apsw.Connection, key: bytes) -> int:
    newest_first = "SELECT id FROM ledger WHERE kind = 'checkpoint' ORDER BY closes DESC"
    for (id,) in db.execute(newest_first).fetchall():
        with suppress(UnicodeDecodeError):  # The walk reports it.
            row = Row._make(db.execute(f"SELECT {COLUMNS} FROM ledger WHERE id = ?", (id,)).get)
            if row.is_sealed_by(key):
                return row.closes or 0
    return 0


def _check(row: Row, found: Findings, key: bytes, head: Link, trust_last: bool) -> bool:
    """Note what is wrong with a row. Returns whether its seal is true."""
    sealed, follows = row.is_sealed_by(key), row.id == found.last.id + 1
    if not follows:
        known = found.fault_count
        found.gap(row.id - 1)
        noted = sealed and row.kind == "damage" and row.preview_is_true()
        if noted and row.preview and found.fault_count > known:
            # The cause goes first: a lost key makes every older row look edited.
            found.faults.insert(0, f"when the host started at row {row.id}, {json.loads(row.preview)}")
    if not sealed:
        found.fault(row.id, f"row {row.id} was edited")
    elif follows and trust_last and row.previous != found.last.seal:
        found.fault(row.id - 1, f"row {row.id} does not follow from row {row.id - 1}")
    elif row.id == head.id and row.seal != head.seal:
        found.fault(row.id, f"row {row.id} is not the one that was written")
    elif not row.preview_is_true():
        found.fault(row.id, f"the preview of row {row.id} was edited")
    found.rows += 1
    found.erased_previews += row.preview is None
    found.last = Link(row.id, row.seal)
    return sealed

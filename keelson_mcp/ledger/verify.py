"""Checking the ledger's chain, and shortening it without breaking it."""

import asyncio
import json
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial

import apsw

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import NO_ROOM, connect, read, refusal_for, transaction
from keelson_mcp.ledger import kept_rows as spared
from keelson_mcp.ledger.chain import COLUMNS, ORIGIN, ChainLink, LedgerRow
from keelson_mcp.ledger.ledger import Ledger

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
    spared: Sequence[int] = ()
    """The rows up to `pruned_through` that must still be there."""
    last: ChainLink = ORIGIN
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
        for id in spared.between(self.spared, self.last.id + 1, through):
            self.fault(id, f"row {id} is missing")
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
        "spared": len(found.spared),
        "erased_previews": found.erased_previews,
        "unchecked_through": after if after > found.pruned_through or found.spared else 0,
    }


async def prune(
    ledger: Ledger,
    through: int,
    *,
    previews_only: bool = False,
    accept_damage: bool = False,
    reason: str | None = None,
    spare: Sequence[int] = (),
) -> Json:
    """Remove the rows up to `through`, or only their previews. Calls that still run are kept.

    So are the rows in `spare`, which ascends.
    `reason` is for pruning that nobody asked for. That leaves the log alone, as emptying it holds up calls.
    """
    through = max(0, min(through, ledger.anchor.latest.id, *(id - 1 for id in ledger.running)))
    found = await _inspect(ledger, through)
    if found.faults and not accept_damage:
        how = f"run `keelson-mcp ledger prune --before {through + 1}` with" if reason else "add"
        raise found.refusal(f"Pruning would hide that. To prune all the same, {how} `--accept-damage`.")
    try:
        if previews_only:
            change = "UPDATE ledger SET preview = NULL WHERE preview IS NOT NULL AND"
        else:
            change = "DELETE FROM ledger WHERE"
            _checkpoint(ledger, through, spare, reason or "asked", found.faults)
        changed = await _in_batches(ledger, change, through, spare)
        if not reason:
            await empty_log(ledger)
    except apsw.Error as error:
        raise refusal_for(ledger.path, error) from error
    return {"through": through, "erased_previews" if previews_only else "pruned": changed}


def _checkpoint(ledger: Ledger, through: int, spare: Sequence[int], reason: str, faults: list[str]) -> None:
    """Put on record which rows may be absent. It goes by the latest checkpoint, as prunings can overlap."""
    db = ledger.db
    before, digest = _last_pruning(db, ledger.anchor.key)
    listed = spared.load(db, digest)
    wanted = set(spare)
    ids = [id for id in listed or () if id > through or id in wanted]
    ids += spared.between(spare, before + 1, through)
    if through > before or ids != listed:
        digest = ledger.insist(partial(spared.save, db, ids))
        through = max(through, before)
        record = {"through": through, "spared": len(ids), "reason": reason, "accepted_damage": faults}
        ledger.checkpoint(through, encode(record), digest)
        ledger.insist(partial(spared.drop_others, db, digest))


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


async def require_empty_log(ledger: Ledger, done: str) -> None:
    """Empty the log after a deletion, which `done` states, or raise `Refusal`."""
    if not await empty_log(ledger):
        message = f"{done}, but a reader keeps its old bytes in the write-ahead log."
        raise Refusal("database_busy", message, "`keelson-mcp stop` removes that log.")


async def _in_batches(ledger: Ledger, change: str, through: int, spare: Sequence[int]) -> int:
    # This uses the loop's connection: a second writer would make calls wait, or fail, on its lock.
    db, changed, batches = ledger.db, 0, 0
    first = db.execute("SELECT min(id) FROM ledger").get
    while first is not None and first <= through:
        last = min(first + BATCH_ROWS - 1, through)
        changed += ledger.insist(partial(_change, db, change, first, last, spare))
        batches += 1
        if batches % BATCHES_PER_CHECKPOINT and last < through:
            await asyncio.sleep(0)
        else:
            await asyncio.to_thread(_copy_log, ledger)
        first = db.execute("SELECT min(id) FROM ledger WHERE id > ?", (last,)).get
    return changed


def _change(db: apsw.Connection, change: str, first: int, last: int, spare: Sequence[int]) -> int:
    rows = "id BETWEEN ? AND ? AND id NOT IN (SELECT value FROM json_each(?))"
    with transaction(db):
        db.execute(f"{change} {rows}", (first, last, json.dumps(spared.between(spare, first, last))))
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


def _walk(db: apsw.Connection, key: bytes, head: ChainLink, after: int, through: int | None) -> Findings:
    found = Findings(last=ChainLink(after, ORIGIN.seal))
    query = f"SELECT {COLUMNS} FROM ledger WHERE id BETWEEN ? AND ? ORDER BY id LIMIT {SNAPSHOT_ROWS}"
    first, last = after + 1 if after else -_LAST_ID - 1, _LAST_ID if through is None else through
    trusted, digest = not after, ""
    while first <= last:
        (found.pruned_through, newest), seen = _last_pruning(db, key), found.rows
        if newest != digest:
            if (listed := spared.load(db, digest := newest)) is None:
                found.fault(found.pruned_through, "the list of the rows that pruning spared was edited")
            found.spared = listed or ()
        try:
            for row in map(LedgerRow._make, db.execute(query, (first, last))):
                trusted = _check(row, found, key, head, trusted)
                first = row.id + 1
        except UnicodeDecodeError:
            id = db.execute("SELECT min(id) FROM ledger WHERE id >= ?", (first,)).get
            found.gap(id - 1)
            found.fault(id, f"row {id} was edited")
            found.last, first, trusted = ChainLink(id, b""), id + 1, False
            continue
        if found.rows - seen < SNAPSHOT_ROWS:
            break
        db.execute("COMMIT")
        time.sleep(0.002)
        db.execute("BEGIN")
    found.gap(min(head.id, last), " from the end" if through is None else "")
    return found


def _last_pruning(db: apsw.Connection, key: bytes) -> tuple[int, str]:
    """The last row that it covers, and the digest of those that it spared."""
    newest_first = "SELECT id FROM ledger WHERE kind = 'checkpoint' ORDER BY closes DESC, id DESC"
    for (id,) in db.execute(newest_first).fetchall():
        with suppress(UnicodeDecodeError):  # The walk reports it.
            row = LedgerRow._make(db.execute(f"SELECT {COLUMNS} FROM ledger WHERE id = ?", (id,)).get)
            if row.is_sealed_by(key):
                return row.closes or 0, row.trace
    return 0, ""


def _check(row: LedgerRow, found: Findings, key: bytes, head: ChainLink, trust_last: bool) -> bool:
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
    found.last = ChainLink(row.id, row.seal)
    return sealed

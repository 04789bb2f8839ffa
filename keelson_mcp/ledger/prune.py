"""Removes old rows or their previews from the ledger, in a way that still lets the chain verify."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial

import apsw

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import NO_ROOM, connect, refusal_for, transaction
from keelson_mcp.ledger import kept_rows
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.verify import inspect, last_pruning

# One batch holds the event loop for about a millisecond.
BATCH_ROWS = 200
BATCHES_PER_CHECKPOINT = 10
LOG_TRIES = 25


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

    The rows in `spare`, which is sorted, are kept too. `reason` is given for automatic pruning, which does
    not empty the write-ahead log, because that delays calls.
    """
    through = max(0, min(through, ledger.key_and_head.latest.id, *(id - 1 for id in ledger.running)))
    found = await inspect(ledger, through)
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
    """Record which rows may be absent. This builds on the latest checkpoint, as prunings can overlap."""
    db = ledger.db
    before, digest = last_pruning(db, ledger.key_and_head.key)
    listed = kept_rows.load(db, digest)
    wanted = set(spare)
    ids = [id for id in listed or () if id > through or id in wanted]
    ids += kept_rows.between(spare, before + 1, through)
    if through > before or ids != listed:
        digest = ledger.with_reserve(partial(kept_rows.save, db, ids))
        through = max(through, before)
        record = {"through": through, "spared": len(ids), "reason": reason, "accepted_damage": faults}
        ledger.checkpoint(through, encode(record), digest)
        ledger.with_reserve(partial(kept_rows.drop_others, db, digest))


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
        changed += ledger.with_reserve(partial(_change, db, change, first, last, spare))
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
        db.execute(f"{change} {rows}", (first, last, json.dumps(kept_rows.between(spare, first, last))))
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

"""Checks the ledger's hash chain."""

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import apsw

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import read
from keelson_mcp.ledger import kept_rows, queries
from keelson_mcp.ledger.chain import COLUMNS, ORIGIN, ChainLink, LedgerRow
from keelson_mcp.ledger.ledger import Ledger

SHOWN_FAULTS = 10
# A snapshot keeps the write-ahead log from starting over, so a walk lets go of it after this many rows.
SNAPSHOT_ROWS = 10_000
_LAST_ID = 2**63 - 1


@dataclass
class Findings:
    """The result of one walk along the chain."""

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
        for id in kept_rows.between(self.spared, self.last.id + 1, through):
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
    if ledger.key_and_head.stored() is None:
        raise Refusal(
            "ledger_broken",
            f"The ledger does not verify: {ledger.key_and_head.loss()}.",
            "Run `keelson-mcp stop`, then `keelson-mcp ledger verify` to check the rows themselves.",
        )
    after = max(0, ledger.key_and_head.latest.id - newest) if newest else 0
    found = await inspect(ledger, after=after)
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


async def checked_call(ledger: Ledger, id: int) -> Json:
    """One call or event in full, with `faults`: what is wrong with its own rows."""
    running, newest = ledger.running, ledger.key_and_head.latest.id
    call = await read(ledger.path, lambda db: queries.show(db, id))
    ids = {row["id"] for row in call["rows"]}
    ids |= {row["closes"] for row in call["rows"] if row["kind"] == "outcome" and row["closes"]}
    findings = [await inspect(ledger, through=each, after=each - 1) for each in sorted(ids)]
    faults = [fault for found in findings for fault in found.faults]
    has_ended = findings[0].pruned_through < id <= newest and id not in running
    # While the database refuses rows, an outcome waits in the spool.
    if call["status"] == "running" and has_ended and not ledger.fault:
        faults.append(f"the outcome of row {id} is missing")
    return call | {"faults": faults}


async def inspect(ledger: Ledger, through: int | None = None, after: int = 0) -> Findings:
    """Walk the chain from the row after `after` to `through`, and collect its faults."""
    # The head is taken before the snapshot, so the snapshot holds it however many calls come between.
    key, head = ledger.key_and_head.key, ledger.key_and_head.latest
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
        (found.pruned_through, newest), seen = last_pruning(db, key), found.rows
        if newest != digest:
            if (listed := kept_rows.load(db, digest := newest)) is None:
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


def last_pruning(db: apsw.Connection, key: bytes) -> tuple[int, str]:
    """The last row that the latest checkpoint covers, and the digest of the rows that it kept."""
    newest_first = "SELECT id FROM ledger WHERE kind = 'checkpoint' ORDER BY closes DESC, id DESC"
    for (id,) in db.execute(newest_first).fetchall():
        with suppress(UnicodeDecodeError):  # The walk reports it.
            row = LedgerRow._make(db.execute(f"SELECT {COLUMNS} FROM ledger WHERE id = ?", (id,)).get)
            if row.is_sealed_by(key):
                return row.closes or 0, row.trace
    return 0, ""


def _check(row: LedgerRow, found: Findings, key: bytes, head: ChainLink, trust_last: bool) -> bool:
    """Record a row's faults in `found`. Returns whether its seal is valid."""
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

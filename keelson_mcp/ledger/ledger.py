"""Writes the ledger's intents, outcomes and events, and resumes the chain where the last host left it.

Each row is one commit. If the database refuses an intent, the call does not run. If it refuses an outcome,
the call has already run, so the row waits in the spool.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from time import time_ns
from typing import TypeVar

import apsw

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import disk_reserve
from keelson_mcp.database.connection import NO_ROOM, refusal_for, save_log
from keelson_mcp.ledger.chain import (
    COLUMNS,
    ORIGIN,
    ChainLink,
    Kind,
    LedgerRow,
    Status,
    Subject,
    Summary,
    label,
    seal,
    summarize,
)
from keelson_mcp.ledger.flusher import Flusher
from keelson_mcp.ledger.key_and_head import KeyAndHead
from keelson_mcp.ledger.spool import Spool
from keelson_mcp.settings.home import Home

T = TypeVar("T")

_INSERT = f"INSERT INTO ledger ({COLUMNS}) VALUES ({', '.join('?' * len(LedgerRow._fields))})"
_UNREACHED_ID = 1 << 62
_INTERRUPTED = b'{"error":"The host stopped before this call ended. It may or may not have taken effect."}'


class Ledger:
    """The one writer of a home's ledger. Use it from one thread, and never inside a transaction on `db`."""

    def __init__(self, db: apsw.Connection, home: Home) -> None:
        self.db = db
        self.path = home.database
        self.fault: Refusal | None = None
        """Why the last row could not be written, until a row is written without the reserve."""
        self._home = home
        self._backlog: list[LedgerRow] = []
        """Rows that have their place in the chain, and are not in the database yet."""
        self._on_reserve: set[int] = set()
        """The running intents whose outcomes may use the disk reserve."""
        try:
            self.key_and_head, self._spool = KeyAndHead(home), Spool(home)
            self._running = _unfinished(db)
            self._resume()
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # A file that is refused stays as it is.
            raise refusal_for(self.path, error) from error
        self._flusher = Flusher(self.path, self.key_and_head)
        self._flusher.wake()
        self._interrupt()
        disk_reserve.fill(home)

    @property
    def running(self) -> list[int]:
        """The intents that have no outcome yet, oldest first."""
        return list(self._running)

    def intent(
        self,
        name: str,
        *,
        actor: str,
        project: str | None,
        trace: str,
        parent: int | None,
        payload: bytes | Summary,
        use_reserve: bool = False,
    ) -> int:
        """Record that a call is about to run, or raise `Refusal`. `use_reserve` covers its outcome too."""
        subject = _subject(name, actor, project, trace, parent)
        id = self._record("intent", subject, None, payload, use_reserve)
        self._running[id] = subject
        if use_reserve:
            self._on_reserve.add(id)
        return id

    def outcome(self, intent: int, status: Status, summary: Summary) -> None:
        """Record how a call ended. If the database refuses the row, it is kept in the spool."""
        if not (subject := self._running.pop(intent, None)):
            return  # Only a call's first outcome counts.
        use_reserve = intent in self._on_reserve
        self._on_reserve.discard(intent)
        row = self._queue("outcome", subject, intent, status, summary)
        if self._try_commit(use_reserve):
            self._spool.add(row)

    def event(
        self,
        name: str,
        *,
        actor: str,
        project: str | None,
        trace: str,
        parent: int | None = None,
        payload: bytes,
    ) -> int:
        """Commit an event that is not a call, or raise `Refusal`."""
        return self._record("event", _subject(name, actor, project, trace, parent), None, payload, False)

    def checkpoint(self, through: int, payload: bytes, spared: str = "") -> int:
        """Record that the rows up to `through` may be absent, except those in the list `spared`."""
        return self._record("checkpoint", _own("ledger.pruned", spared), through, payload, True)

    def commit_spooled(self) -> None:
        """Retry the rows that the database refused, so that a reader finds them. It may use the reserve."""
        self._try_commit(use_reserve=True)

    def with_reserve(self, write: Callable[[], T]) -> T:
        """Call `write`. If the disk is full, free the reserve and call it again. Raises `apsw.Error`."""
        try:
            return write()
        except NO_ROOM:
            with disk_reserve.released(self._home):
                self.fold_log()
                return write()

    def fold_log(self) -> None:
        """Truncate the write-ahead log to free disk space, if that is possible now."""
        with suppress(apsw.Error):
            self.db.pragma("wal_checkpoint", "TRUNCATE")

    def explain(self, error: Exception) -> Refusal | None:
        """A refusal for a tool's exception, if its cause is a full disk or a damaged database."""
        return refusal_for(self.path, error) if isinstance(error, (*NO_ROOM, apsw.CorruptError)) else None

    def close(self) -> None:
        """Close the calls still running as interrupted, and wait for the disk. `db` stays open."""
        self._interrupt()
        self._flusher.close()
        self.key_and_head.close()

    def _record(
        self, kind: Kind, subject: Subject, closes: int | None, payload: bytes | Summary, use_reserve: bool
    ) -> int:
        """Commit a row and return its id, or drop it and raise `Refusal`."""
        summary = summarize(payload) if isinstance(payload, bytes) else payload
        row = self._queue(kind, subject, closes, None, summary)
        if cause := self._try_commit(use_reserve):
            self._backlog.pop()
            message = f"{row.name} was refused because the ledger cannot record it. {cause.message}"
            raise Refusal("ledger_unavailable", message, cause.remedy)
        return row.id

    def _queue(
        self, kind: Kind, subject: Subject, closes: int | None, status: Status | None, summary: Summary
    ) -> LedgerRow:
        last = self._backlog[-1] if self._backlog else self.key_and_head.latest
        running = len(self._running) + (kind == "intent")
        at = time_ns() // 1000
        columns = (last.id + 1, at, kind, *subject, closes, status, running, *summary[:3], last.seal)
        self._backlog.append(
            row := LedgerRow._make((*columns, seal(self.key_and_head.key, columns), summary[3]))
        )
        return row

    def _try_commit(self, use_reserve: bool) -> Refusal | None:
        """Commit the backlog. Returns the reason if the database refuses a row."""
        try:
            if use_reserve:
                self.with_reserve(self._commit)
            else:
                self._commit()
        except apsw.Error as error:
            self.fault = refusal_for(self.path, error)
            return self.fault
        if self.fault and not use_reserve:
            self.fault = None
            disk_reserve.fill(self._home)
        return None

    def _commit(self) -> None:
        while self._backlog:
            self.db.execute(_INSERT, row := self._backlog[0])
            del self._backlog[0]
            self.key_and_head.advance(ChainLink(row.id, row.seal))
            self._flusher.wake()
        self._spool.clear()

    def _interrupt(self) -> None:
        for intent in self.running:
            self._queue("outcome", self._running.pop(intent), intent, "interrupted", summarize(_INTERRUPTED))
        self.commit_spooled()

    def _resume(self) -> None:
        """Choose the link to continue from. After damage, leave a gap so that later rows cannot hide it."""
        last = self.db.execute("SELECT id, seal FROM ledger ORDER BY id DESC LIMIT 1").fetchone()
        tail = ChainLink(*last) if last else ORIGIN
        if tail.id >= _UNREACHED_ID or not isinstance(tail.seal, bytes):
            raise apsw.CorruptError(f"the ledger's last row, {tail.id}, is none that a host could write")
        head = self.key_and_head.stored()
        if head is None:
            if tail == ORIGIN and self.key_and_head.is_unused():
                return self.key_and_head.start(ORIGIN, ORIGIN)
            return self._record_damage(ChainLink(tail.id + 1, ORIGIN.seal), self.key_and_head.loss())
        required = self.key_and_head.required_row(head)
        if tail.id < required.id:
            if not self.db.total_changes():  # Otherwise the log is our own, from making a new database.
                save_log(self.path)
            return self._record_damage(
                required, "the database's tail had been cut, or a file replaced or damaged"
            )
        # If that row is absent it was pruned, or it leaves a gap of its own.
        found = self.db.execute("SELECT seal FROM ledger WHERE id = ?", (required.id,)).get
        if found not in (None, required.seal):
            return self._record_damage(
                ChainLink(tail.id + 1, ORIGIN.seal), f"row {required.id} was not the one written"
            )
        self.key_and_head.start(tail, head.durable)
        if tail.id < head.latest.id:
            return self._note("event", "ledger.power_loss", {"rows_lost": head.latest.id - tail.id})
        return self._replay_spool(tail)

    def _replay_spool(self, tail: ChainLink) -> None:
        """Queue the rows that the last host left in the spool. The first release spooled intents too."""
        for row in self._spool.rows(self.key_and_head.key):
            if row.previous == tail.seal:
                self._backlog.append(row)
                tail = ChainLink(row.id, row.seal)
                if row.closes:
                    self._running.pop(row.closes, None)
                else:
                    self._running[row.id] = row.name, row.actor, row.project, row.trace, row.parent

    def _record_damage(self, link: ChainLink, reason: str) -> None:
        self.key_and_head.start(link, link)
        self._note("damage", "ledger.damaged", reason)

    def _note(self, kind: Kind, name: str, payload: object) -> None:
        self._queue(kind, _own(name), None, None, summarize(encode(payload)))


def _subject(name: str, actor: str, project: str | None, trace: str, parent: int | None) -> Subject:
    return label(name), label(actor), project and label(project), label(trace), parent


def _own(name: str, trace: str = "") -> Subject:
    return name, "host:ledger", None, trace, None


def _unfinished(db: apsw.Connection) -> dict[int, Subject]:
    """The intents without an outcome. The last row counts them, so reading back stops at the oldest."""
    count = db.execute("SELECT running FROM ledger ORDER BY id DESC LIMIT 1").get
    found: dict[int, Subject] = {}
    closed: set[int] = set()
    query = "SELECT id, kind, closes, name, actor, project, trace, parent FROM ledger ORDER BY id DESC"
    with closing(db.cursor()) as cursor:
        for row in cursor.execute(query) if count else ():
            id, kind, closes = row[:3]
            if kind == "outcome":
                closed.add(closes)
            elif id in closed:
                closed.remove(id)
            elif kind == "intent":
                found[id] = row[3:]
                if len(found) == count:
                    break
    return dict(reversed(found.items()))

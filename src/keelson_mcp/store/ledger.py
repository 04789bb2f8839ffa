"""Writing the ledger: intents, outcomes and events, and taking up the chain where the last host left it.

Every call passes through here twice, on the event loop, so a row costs one insert and one small write.
"""

from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from time import time_ns
from typing import TypeVar

import apsw

from keelson_mcp.contract.payload import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.store import reserve
from keelson_mcp.store.anchor import Anchor
from keelson_mcp.store.chain import (
    COLUMNS,
    ORIGIN,
    Kind,
    Link,
    Row,
    Status,
    Subject,
    Summary,
    label,
    seal,
    summarize,
)
from keelson_mcp.store.database import NO_ROOM, refusal_for, save_log
from keelson_mcp.store.flusher import Flusher

T = TypeVar("T")

_RESCUES = frozenset({"mcp__host__stop", "mcp__host__doctor", "mcp__host__ledger_prune"})
"""The operator's ways out of a full disk, which may draw on the reserve."""
_INSERT = f"INSERT INTO ledger ({COLUMNS}) VALUES ({', '.join('?' * len(Row._fields))})"
_CUT_OFF = b'{"error":"The host stopped before this call ended. It may or may not have taken effect."}'

_Entry = tuple[int, Kind, Subject, int | None, Status | None, Summary]
"""A row before it has a place in the chain: at, kind, subject, closes, status and payload."""


class Ledger:
    """The one writer of a home's ledger. Use it from one thread, and never inside a transaction on `db`."""

    def __init__(self, db: apsw.Connection, home: Home) -> None:
        self.db = db
        self.path = home.database
        self.fault: Refusal | None = None
        """Why the last row could not be written, until an ordinary one is."""
        self._home = home
        self._insert = db.cursor().execute
        self._backlog: deque[_Entry] = deque()
        try:
            self.anchor = Anchor(home)
            self._running = _unfinished(db)
            self._resume()
        except (apsw.Error, OSError, UnicodeDecodeError) as error:
            db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 1)  # A file that is refused stays as it is.
            raise refusal_for(self.path, error) from error
        self._flusher = Flusher(self.path, self.anchor)
        self._flusher.wake()
        self._interrupt()
        reserve.fill(home)

    @property
    def running(self) -> list[int]:
        """The intents that have no outcome yet, oldest first."""
        return list(self._running)

    def intent(
        self, name: str, *, actor: str, project: str | None, trace: str, parent: int | None, payload: bytes
    ) -> int:
        """Commit that a call is about to run, or raise `Refusal`."""
        return self._record("intent", _subject(name, actor, project, trace, parent), None, payload)

    def outcome(self, intent: int, status: Status, kept: Summary) -> None:
        """Record how a call ended. It has already run, so a row that cannot be written now is kept."""
        if subject := self._running.get(intent):
            self._backlog.append((time_ns() // 1000, "outcome", subject, intent, status, kept))
            try:
                self._drain()
            except apsw.Error as error:
                self.fault = refusal_for(self.path, error)
                if _is_rescue(subject):
                    self._catch_up()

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
        """Commit something that happened and is no call, or raise `Refusal`."""
        return self._record("event", _subject(name, actor, project, trace, parent), None, payload)

    def checkpoint(self, through: int, payload: bytes) -> int:
        """Commit that the rows up to `through` may be absent from now on."""
        return self._record("checkpoint", _own("ledger.pruned"), through, payload)

    def insist(self, write: Callable[[], T]) -> T:
        """Make a write that a full disk must not stop. It may be tried twice. Raises `apsw.Error`."""
        try:
            return write()
        except NO_ROOM:
            with reserve.lent(self._home):
                with suppress(*NO_ROOM):
                    self.db.pragma("wal_checkpoint", "TRUNCATE")
                return write()

    def explain(self, error: Exception) -> Refusal | None:
        """What an error that a tool let through means, if it is the database's disk or damage."""
        return refusal_for(self.path, error) if isinstance(error, (*NO_ROOM, apsw.CorruptError)) else None

    def close(self) -> None:
        """Close the calls still running as interrupted, and wait for the disk. `db` stays open."""
        self._interrupt()
        self._flusher.close()
        self.anchor.close()

    def _record(self, kind: Kind, subject: Subject, closes: int | None, payload: bytes) -> int:
        try:
            if kind == "checkpoint" or _is_rescue(subject):
                return self.insist(lambda: self._write(kind, subject, closes, payload))
            return self._write(kind, subject, closes, payload)
        except apsw.Error as error:
            cause = self.fault = refusal_for(self.path, error)
            message = f"{subject[0]} was refused because the ledger cannot record it. {cause.message}"
            raise Refusal("ledger_unavailable", message, cause.remedy) from error

    def _write(self, kind: Kind, subject: Subject, closes: int | None, payload: bytes) -> int:
        if self._backlog:
            self._drain()
        return self._append(time_ns() // 1000, kind, subject, closes, None, summarize(payload))

    def _append(
        self, at: int, kind: Kind, subject: Subject, closes: int | None, status: Status | None, kept: Summary
    ) -> int:
        last, previous = self.anchor.latest
        id = last + 1
        running = len(self._running) + (kind == "intent") - (kind == "outcome")
        columns = (id, at, kind, *subject, closes, status, running, *kept[:3], previous)
        mark = seal(self.anchor.key, columns)
        self._insert(_INSERT, (*columns, mark, kept[3]))
        if kind == "intent":
            self._running[id] = subject
        elif kind == "outcome" and closes:
            del self._running[closes]
        self.anchor.advance(Link(id, mark), soon=kind == "intent")
        self._flusher.wake()
        if self.fault and not _is_rescue(subject):
            self._recover()
        return id

    def _recover(self) -> None:
        self.fault = None
        reserve.fill(self._home)

    def _drain(self) -> None:
        while self._backlog:
            entry = self._backlog[0]
            # A call has one outcome: the first.
            if entry[1] != "outcome" or entry[3] in self._running:
                self._append(*entry)
            self._backlog.popleft()

    def _catch_up(self) -> None:
        # What stays in the backlog goes before the next row, and no call runs until it has.
        with suppress(apsw.Error):
            self.insist(self._drain)

    def _interrupt(self) -> None:
        now, kept = time_ns() // 1000, summarize(_CUT_OFF)
        for intent, subject in self._running.items():
            self._backlog.append((now, "outcome", subject, intent, "interrupted", kept))
        self._catch_up()

    def _resume(self) -> None:
        """Choose the link to go on from. After damage it leaves a gap, which later rows cannot heal."""
        last = self.db.execute("SELECT id, seal FROM ledger ORDER BY id DESC LIMIT 1").fetchone()
        tail = Link(*last) if last else ORIGIN
        head = self.anchor.stored()
        if head is None:
            if tail == ORIGIN and self.anchor.is_unused():
                return self.anchor.start(ORIGIN, ORIGIN)
            return self._break(Link(tail.id + 1, ORIGIN.seal), self.anchor.loss())
        promised = self.anchor.promised(head)
        if tail.id < promised.id:
            if not self.db.total_changes():  # Otherwise the log is our own, from making a new database.
                save_log(self.path)
            return self._break(promised, "the database's tail had been cut, or a file replaced or damaged")
        # If that row is absent it was pruned, or it leaves a gap of its own.
        found = self.db.execute("SELECT seal FROM ledger WHERE id = ?", (promised.id,)).get
        if found not in (None, promised.seal):
            return self._break(Link(tail.id + 1, ORIGIN.seal), f"row {promised.id} was not the one written")
        if tail.id < head.latest.id:
            self._note("event", "ledger.power_loss", {"rows_lost": head.latest.id - tail.id})
        return self.anchor.start(tail, head.durable)

    def _break(self, link: Link, reason: str) -> None:
        self.anchor.start(link, link)
        self._note("damage", "ledger.damaged", reason)

    def _note(self, kind: Kind, name: str, payload: object) -> None:
        self._backlog.append((time_ns() // 1000, kind, _own(name), None, None, summarize(encode(payload))))


def _subject(name: str, actor: str, project: str | None, trace: str, parent: int | None) -> Subject:
    return label(name), label(actor), project and label(project), label(trace), parent


def _is_rescue(subject: Subject) -> bool:
    return subject[0] in _RESCUES and subject[1].startswith("operator:")


def _own(name: str) -> Subject:
    return name, "host:ledger", None, "", None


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

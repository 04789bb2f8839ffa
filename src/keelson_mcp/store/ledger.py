"""Writing the ledger: intents, outcomes and events, and taking up the chain where the last host left it.

Every call passes through here twice, on the event loop, and a commit is the dearest step of a call. So a
*hurried* row may go on record behind the head, in one small write, and share a commit a moment later.
"""

import asyncio
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import chain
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
    is_label,
    label,
    seal,
    summarize,
)
from keelson_mcp.store.database import NO_ROOM, refusal_for, save_log
from keelson_mcp.store.flusher import Flusher

T = TypeVar("T")

LAG_SECONDS = 0.005
"""The longest that a row waits for its commit, and a committed one for the head to be written."""
ROWS_AT_ONCE = 16

_RESCUES = frozenset({"mcp__host__stop", "mcp__host__doctor", "mcp__host__ledger_prune"})
"""The operator's ways out of a full disk, which may draw on the reserve."""
_VALUES = f"({', '.join('?' * len(Row._fields))})"
_INSERTS = {
    count: f"INSERT INTO ledger ({COLUMNS}) VALUES {', '.join([_VALUES] * count)}"
    for count in range(1, ROWS_AT_ONCE + 1)
}
_CUT_OFF = b'{"error":"The host stopped before this call ended. It may or may not have taken effect."}'


class Ledger:
    """The one writer of a home's ledger. Use it from one thread, and never inside a transaction on `db`."""

    def __init__(self, db: apsw.Connection, home: Home) -> None:
        self.db = db
        self.path = home.database
        self.fault: Refusal | None = None
        """Why the last row could not be written, until an ordinary one is."""
        self._home = home
        self._insert = db.cursor().execute
        self._backlog: list[Row] = []
        """Rows that have their place in the chain, and are not in the database yet."""
        self._lag: asyncio.TimerHandle | None = None
        self._in_burst = False
        """An intent was committed a moment ago."""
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
        self,
        name: str,
        *,
        actor: str,
        project: str | None,
        trace: str,
        parent: int | None,
        payload: bytes,
        hurried: bool = False,
    ) -> int:
        """Record that a call is about to run, or raise `Refusal`.

        It is hurried only on the heels of another, whose commit has shown that the database can be written.
        """
        subject = _subject(name, actor, project, trace, parent)
        row = self._queue("intent", subject, None, None, summarize(payload))
        if not (hurried and self._in_burst and self._hold(row)):
            self._commit_or_refuse(row)
            self._in_burst = True
            self._settle_soon()
        self._running[row.id] = subject
        return row.id

    def outcome(self, intent: int, status: Status, kept: Summary, *, hurried: bool = False) -> None:
        """Record how a call ended. It has already run, so a row that cannot be written now is kept."""
        if not (subject := self._running.pop(intent, None)):
            return  # A call has one outcome: the first.
        row = self._queue("outcome", subject, intent, status, kept)
        if hurried and self._hold(row):
            self._settle_soon()
            return
        self.settle()
        if not self._backlog:
            self._recover(row)
        elif _is_rescue(row):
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

    def settle(self) -> None:
        """Bring the database and the head up to date, if they can be written."""
        try:
            self._commit()
        except apsw.Error as error:
            self.fault = refusal_for(self.path, error)
        self.anchor.save()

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
        if self._lag:
            self._lag.cancel()
        self._interrupt()
        self._flusher.close()
        self.anchor.close()

    def _record(self, kind: Kind, subject: Subject, closes: int | None, payload: bytes) -> int:
        self._commit_or_refuse(row := self._queue(kind, subject, closes, None, summarize(payload)))
        self.anchor.save()
        return row.id

    def _queue(
        self, kind: Kind, subject: Subject, closes: int | None, status: Status | None, kept: Summary
    ) -> Row:
        last = self._backlog[-1] if self._backlog else self.anchor.latest
        running = len(self._running) + (kind == "intent")
        at = time_ns() // 1000
        columns = (last.id + 1, at, kind, *subject, closes, status, running, *kept[:3], last.seal)
        self._backlog.append(row := Row._make((*columns, seal(self.anchor.key, columns), kept[3])))
        return row

    def _hold(self, row: Row) -> bool:
        """Put the newest row behind the head in place of committing it, if that can be done."""
        return not self.fault and len(self._backlog) < ROWS_AT_ONCE and self.anchor.keep(row)

    def _commit_or_refuse(self, newest: Row) -> None:
        try:
            if newest.kind == "checkpoint" or _is_rescue(newest):
                self.insist(self._commit)
            else:
                self._commit()
        except apsw.Error as error:
            self._backlog.pop()
            cause = self.fault = refusal_for(self.path, error)
            message = f"{newest.name} was refused because the ledger cannot record it. {cause.message}"
            raise Refusal("ledger_unavailable", message, cause.remedy) from error
        self._recover(newest)

    def _commit(self) -> None:
        while rows := self._backlog[:ROWS_AT_ONCE]:
            self._insert(_INSERTS[len(rows)], tuple(chain.from_iterable(rows)))
            del self._backlog[:ROWS_AT_ONCE]
            self.anchor.advance(Link(rows[-1].id, rows[-1].seal))
            self._flusher.wake()

    def _settle_soon(self) -> None:
        if self._lag is None:
            try:
                self._lag = asyncio.get_running_loop().call_later(LAG_SECONDS, self._end_lag)
            except RuntimeError:  # There is no loop.
                self._end_lag()

    def _end_lag(self) -> None:
        self._lag, self._in_burst = None, False
        self.settle()

    def _recover(self, committed: Row) -> None:
        if self.fault and not _is_rescue(committed):
            self.fault = None
            reserve.fill(self._home)

    def _catch_up(self) -> None:
        with suppress(apsw.Error):
            self.insist(self._commit)
        self.anchor.save()

    def _interrupt(self) -> None:
        for intent in self.running:
            self._queue("outcome", self._running.pop(intent), intent, "interrupted", summarize(_CUT_OFF))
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
        self.anchor.start(tail, head.durable)
        if tail.id < head.latest.id:
            return self._note("event", "ledger.power_loss", {"rows_lost": head.latest.id - tail.id})
        return self._take_up(tail)

    def _take_up(self, tail: Link) -> None:
        """Queue the rows that the last host put on record, and did not live to commit."""
        for row in self.anchor.waiting():
            if row.previous == tail.seal:
                self._backlog.append(row)
                tail = Link(row.id, row.seal)
                if row.closes:
                    self._running.pop(row.closes, None)
                else:
                    self._running[row.id] = row.name, row.actor, row.project, row.trace, row.parent

    def _break(self, link: Link, reason: str) -> None:
        self.anchor.start(link, link)
        self._note("damage", "ledger.damaged", reason)

    def _note(self, kind: Kind, name: str, payload: object) -> None:
        self._queue(kind, _own(name), None, None, summarize(encode(payload)))


def _subject(name: str, actor: str, project: str | None, trace: str, parent: int | None) -> Subject:
    if is_label(f"{name}{actor}{project}{trace}"):
        return name, actor, project, trace, parent
    return label(name), label(actor), project and label(project), label(trace), parent


def _is_rescue(row: Row) -> bool:
    return row.name in _RESCUES and row.actor.startswith("operator:")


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

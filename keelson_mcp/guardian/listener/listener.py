"""The thread that answers the trapped system calls of one child and its descendants.

Landlock remains the enforcer. The listener sees what Landlock would deny, and performs the calls that are
allowed anyway. A call that would be denied waits while the event loop records it or asks the user.
"""

import asyncio
import contextlib
import errno
import logging
import os
import queue
import select
import threading
from collections.abc import Sequence

from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.denials.harmless import classify
from keelson_mcp.guardian.denials.log import Decision, Denial, DenialLog
from keelson_mcp.guardian.linux.kernel import never_continued
from keelson_mcp.guardian.linux.seccomp import Answer, Descriptor, HiddenMemory, Trap, Traps, WouldBlock
from keelson_mcp.guardian.linux.syscalls import (
    ChangeMetadata,
    FileRequest,
    Open,
    Request,
    SendSignal,
    SyscallReader,
    may_open_to_read,
    number_of,
)
from keelson_mcp.guardian.listener.file_calls import FileCalls
from keelson_mcp.guardian.listener.metadata_calls import change
from keelson_mcp.guardian.listener.rules import AccessRules
from keelson_mcp.guardian.listener.signal_calls import send
from keelson_mcp.guardian.listener.socket_calls import SocketCalls
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.system.tasks import Tasks

MAX_HELD = 256
_RETRY_MS = 10
_MAX_UNDELIVERED = 16
_HIDDEN = Denial("other", "all but its fixed grants to a process that made itself undumpable", probe=True)
_UNNAMED_PIPE = Denial(
    "other", "opening a pipe by its path, in a process that is older than the project's .env"
)
logger = logging.getLogger(__name__)


class Listener:
    """Owns `fd`, the seccomp listener's descriptor. `ports` are those that the child may connect to."""

    def __init__(self, fd: int, plan: Plan, rules: AccessRules, ports: Sequence[int], log: DenialLog) -> None:
        assert plan.profile
        abi = plan.enforcement.abi
        self._traps, self._reader, self._rules = Traps(fd), SyscallReader(), rules
        self._files, self._sockets = FileCalls(rules, plan, abi), SocketCalls(rules, plan.profile, abi, ports)
        self._never_continued = never_continued(abi)
        self._log, self._plan = log, plan
        self._loop, self._tasks = asyncio.get_running_loop(), Tasks()
        self._decided = queue.SimpleQueue[tuple[Trap, Denial, Decision] | None]()
        self._wake = os.eventfd(0, os.EFD_CLOEXEC)
        self._held = 0
        self._later: list[Trap] = []
        self._undelivered: dict[object, Answer] = {}
        """Results of calls that a signal interrupted. Linux before 5.19 restarts them; none may run twice."""
        self._closing = self._reported_hidden = False
        self.ended: asyncio.Future[None] = self._loop.create_future()
        """Done when the thread has ended, after `close` or an error of its own."""
        threading.Thread(target=self._run, name="listener", daemon=True).start()

    async def close(self) -> None:
        self._closing = True
        await self._tasks.close()
        self._wake_thread(None)
        await asyncio.wait([self.ended], timeout=1)  # It may be stuck on a disk that does not answer.
        self.ended.add_done_callback(lambda _: os.close(self._wake))

    def _wake_thread(self, decided: tuple[Trap, Denial, Decision] | None) -> None:
        self._decided.put(decided)
        os.eventfd_write(self._wake, 1)

    def _hold(self, trap: Trap, denial: Denial) -> None:
        if not self._closing:
            self._tasks.start(self._decide(trap, denial))

    async def _decide(self, trap: Trap, denial: Denial) -> None:
        decision = Decision(denial)
        try:
            if self._log.ask:
                decision = await self._log.ask(denial)
        finally:
            self._wake_thread((trap, denial, decision))

    # The rest runs in the thread.

    def _run(self) -> None:
        try:
            supervisor.drop_capabilities()  # Under root too, it can do no more than the child could.
            self._serve()
        except Exception:
            logger.exception("a sandbox's listener failed")
        finally:
            os.close(self._traps.fd)
            self._files.guarded.close()
            for answer in self._undelivered.values():
                _discard(answer)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def _serve(self) -> None:
        poll = select.poll()
        poll.register(self._traps.fd, select.POLLIN)
        poll.register(self._wake, select.POLLIN)
        while True:
            ready = poll.poll(_RETRY_MS if self._later or self._files.guarded.unfinished else None)
            if self._later or self._files.guarded.unfinished:
                self._retry_pending()
            for fd, events in ready:
                if fd == self._wake:
                    if not self._resume():
                        return
                elif not events & select.POLLIN:
                    poll.unregister(fd)
                elif trap := self._traps.receive():
                    self._handle(trap, may_hold=self._held < MAX_HELD)

    def _retry_pending(self) -> None:
        for denial in self._files.guarded.finish():
            self._loop.call_soon_threadsafe(self._log.add, denial)
        later, self._later = self._later, []
        for trap in filter(self._traps.still_waits, later):
            self._handle(trap, may_hold=False)

    def _resume(self) -> bool:
        os.eventfd_read(self._wake)
        while not self._decided.empty():
            if (decided := self._decided.get()) is None:
                return False
            trap, denial, decision = decided
            self._held -= 1
            if decision.grants:
                self._rules.widen(decision.grants)
                self._handle(trap, may_hold=False)
            else:
                self._deny(trap, denial, decision)
        return True

    def _handle(self, trap: Trap, *, may_hold: bool) -> None:
        try:
            self._answer(trap, may_hold)
        except OSError as error:  # For example, the host is out of descriptors. Only this call fails.
            self._traps.answer(trap, error.errno or errno.EIO)

    def _answer(self, trap: Trap, may_hold: bool) -> None:
        request: Request | OSError
        try:
            request = self._reader.read(trap)
        except OSError as error:
            request = error
        if self._undelivered and (key := self._key(trap)) in self._undelivered:
            self._deliver(trap, self._undelivered.pop(key))
        elif isinstance(request, HiddenMemory):
            self._deny(trap, _HIDDEN, Decision(None if self._reported_hidden else _HIDDEN))
            self._reported_hidden = True
        elif isinstance(request, NotADirectoryError):
            self._traps.answer(trap, errno.ENOTDIR)
        elif isinstance(request, FileNotFoundError) and trap.number in map(number_of, ("mkdir", "mkdirat")):
            # Another thread may make the parent before the kernel looks, and Landlock would then deny it.
            self._traps.answer(trap, errno.ENOENT)
        elif isinstance(request, OSError):
            if request.errno == errno.ENXIO and self._could_read_env(trap):
                self._deny(trap, _UNNAMED_PIPE, Decision(_UNNAMED_PIPE))
            else:
                self._continue(trap, request.errno)
        elif self._files.is_allowed_open(request) and not self._could_read_env(trap):
            self._traps.answer(trap, None)
        elif self._traps.still_waits(trap):
            try:
                outcome = self._outcome(trap, request)
            except WouldBlock:
                self._later.append(trap)
                return
            if isinstance(outcome, Denial):
                self._refuse(trap, outcome, may_hold)
            elif outcome is None:
                self._continue(trap)
            else:
                self._deliver(trap, outcome)

    def _outcome(self, trap: Trap, request: Request) -> Answer | Denial:
        try:
            if isinstance(request, Open) and self._could_read_env(trap):
                if trap.number == number_of("openat2"):
                    return errno.ENOSYS  # Callers fall back on `openat`.
                outcome = self._files.answer(request, trap.thread)
                return self._files.emulate_open(request, trap.thread) if outcome is None else outcome
            if isinstance(request, FileRequest):
                return self._files.answer(request, trap.thread)
            if isinstance(request, ChangeMetadata):
                return change(request, trap.thread, self._rules)
            if isinstance(request, SendSignal):
                return send(request, trap.thread, self._rules.owns)
            return self._sockets.answer(request, trap.thread)
        except OSError as error:
            return error.errno or errno.EINVAL

    def _key(self, trap: Trap) -> object:
        return trap.thread, trap.number, trap.args, self._reader.named

    def _deliver(self, trap: Trap, answer: Answer) -> None:
        if not self._traps.answer(trap, answer) and (answer == 0 or isinstance(answer, Descriptor)):
            self._undelivered[self._key(trap)] = answer
            if len(self._undelivered) > _MAX_UNDELIVERED:
                _discard(self._undelivered.pop(next(iter(self._undelivered))))

    def _refuse(self, trap: Trap, found: Denial, may_hold: bool) -> None:
        denial = classify(self._plan, found, trap.thread)
        if denial and may_hold:
            self._held += 1
            self._loop.call_soon_threadsafe(self._hold, trap, denial)
        else:
            self._deny(trap, found, Decision(denial))

    def _deny(self, trap: Trap, denial: Denial, decision: Decision) -> None:
        if decision.record:  # Record it first, so that it is known by the time the child's reply arrives.
            self._loop.call_soon_threadsafe(self._log.add, decision.record)
        if denial.action == "read" and (decision.reads_empty or denial.subject in self._plan.empty):
            if not self._traps.answer(trap, empty := Descriptor(os.open(os.devnull, os.O_RDONLY), True)):
                _discard(empty)
        elif denial.guarded:
            self._traps.answer(trap, errno.EACCES)
        elif denial.action in ("connect", "network"):
            self._traps.answer(trap, errno.EPERM if trap.number in self._never_continued else errno.EACCES)
        else:
            self._continue(trap)

    def _continue(self, trap: Trap, error: int | None = None) -> None:
        """Continue the call in the kernel if Landlock can check it, and otherwise fail it."""
        is_checked = trap.number not in self._never_continued and not self._could_read_env(trap)
        self._traps.answer(trap, None if is_checked else error or errno.EACCES)

    def _could_read_env(self, trap: Trap) -> bool:
        """Whether continuing could read a `.env`. The path is ignored, as another thread can change it."""
        return may_open_to_read(trap) and self._rules.exposes_env()


def _discard(answer: Answer) -> None:
    if isinstance(answer, Descriptor):
        os.close(answer.fd)

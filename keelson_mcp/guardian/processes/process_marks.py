"""Assigns process marks (see `supervisor`), by which the next host finds and ends what a killed one left.

A host draws its marks from one random range, and records that range in the home.
"""

import contextlib
import os
import secrets
import signal
import time

from keelson_mcp.guardian import supervisor
from keelson_mcp.settings.home import Home

FILE = "host.marks"
_SPAN = 1 << 32
_GRACE_SECONDS, _KILLING_SECONDS = 1.0, 2.0


class ProcessMarks:
    def __init__(self, home: Home) -> None:
        self._home = home
        # A limit can only be lowered, and this host may itself be the child of another.
        inherited = supervisor.mark_of(0) if supervisor.LINUX else None
        ceiling = 1 << 62 if inherited is None or inherited < 0 else inherited
        span = max(1, min(_SPAN, ceiling // 4))
        end = ceiling - secrets.randbelow(max(1, ceiling // 4))
        self._range = range(end - span, end)

    def new(self) -> int:
        return self._range[secrets.randbelow(len(self._range))]

    def take_over(self) -> None:
        """End what the last host left, and note this one's range. It blocks, and needs the home's lock."""
        _end(_recorded_range(self._home))
        if len(self._range) < _SPAN:
            return  # Under so low a limit, the range may be another home's too.
        # Overwrite in place, which works on a full disk.
        with (
            contextlib.suppress(OSError),
            open(os.open(self._home.root / FILE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
        ):
            file.write(b"%d %b" % (self._range.start, os.fsencode(self._home.root)))
            file.truncate()


def end_leftovers(home: Home) -> None:
    """End what the home's last host left, if that has ended. It blocks."""
    # Read before the lock is checked, so that it cannot be a later host's range.
    marks = _recorded_range(home)
    if marks and not home.is_locked():
        _end(marks)


def _recorded_range(home: Home) -> range:
    with contextlib.suppress(OSError, ValueError):
        start, _, root = (home.root / FILE).read_bytes().partition(b" ")
        # A copy of a home must spare the children of the original.
        if supervisor.LINUX and root == os.fsencode(home.root):
            return range(int(start), int(start) + _SPAN)
    return range(0)


def _end(marks: range) -> None:
    if not marks:
        return
    kill_at, asked = time.monotonic() + _GRACE_SECONDS, set[int]()
    while (left := _marked_processes(marks)) and time.monotonic() < kill_at + _KILLING_SECONDS:
        is_late = time.monotonic() > kill_at
        for pid in left if is_late else left - asked:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
        asked |= left
        time.sleep(0.02)


def _marked_processes(marks: range) -> set[int]:
    """The running processes that have one of these marks, except this process's own family."""
    own, found = supervisor.mark_of(0), ((pid, supervisor.mark_of(pid)) for pid in supervisor.pids())
    return {
        pid for pid, mark in found if mark and mark != own and mark in marks and supervisor.is_running(pid)
    }

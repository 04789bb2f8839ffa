"""The marks of one host's families, by which the next host ends what it left. `warden` says what a mark is.

A host draws its marks from one random range, and notes that range in the home.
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
        _end(_noted(self._home))
        if len(self._range) < _SPAN:
            return  # Under so low a limit, the range may be another home's too.
        # In place, which a full disk allows.
        with (
            contextlib.suppress(OSError),
            open(os.open(self._home.root / FILE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file,
        ):
            file.write(b"%d %b" % (self._range.start, os.fsencode(self._home.root)))
            file.truncate()


def end_leftovers(home: Home) -> None:
    """End what the home's last host left, if that has ended. It blocks."""
    marks = _noted(home)  # First, so that a range which is read here is no later host's.
    if marks and not home.is_locked():
        _end(marks)


def _noted(home: Home) -> range:
    try:
        start, _, root = (home.root / FILE).read_bytes().partition(b" ")
        # A copy of a home must spare the children of the original.
        return range(
            int(start), int(start) + _SPAN if supervisor.LINUX and root == os.fsencode(home.root) else 0
        )
    except (OSError, ValueError):
        return range(0)


def _end(marks: range) -> None:
    if not marks:
        return
    began, asked = time.monotonic(), set[int]()
    while (left := _bearing(marks)) and (
        waited := time.monotonic() - began
    ) < _GRACE_SECONDS + _KILLING_SECONDS:
        is_late = waited > _GRACE_SECONDS
        for pid in left if is_late else left - asked:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL if is_late else signal.SIGTERM)
        asked |= left
        time.sleep(0.02)


def _bearing(marks: range) -> set[int]:
    """The running processes with one of these marks, but for the family that this process is of."""
    own, found = supervisor.mark_of(0), ((pid, supervisor.mark_of(pid)) for pid in supervisor.pids())
    return {
        pid for pid, mark in found if mark and mark != own and mark in marks and supervisor.is_running(pid)
    }

"""Keeps a child's signals among its own processes, where Landlock is too old to.

The receiver is named in a register, which the child cannot change, so an allowed call is left to the kernel.
"""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.linux.syscalls import SendSignal


def send(request: SendSignal, thread: int, is_own: Callable[[int], bool]) -> int | None:
    """Returns None to allow the signal, or else an errno."""
    if request.receiver == 0 or _namespaces(thread) > _namespaces(os.getpid()):
        return None  # The receiver is its own group, or is in a PID namespace that the child created.
    if request.receiver == -1:
        return errno.EPERM
    receivers = [request.receiver] if request.receiver > 0 else list(_members(-request.receiver))
    if any(map(is_own, receivers)):  # A group lies in one session, and a child shares none with outsiders.
        return None
    return errno.EPERM if any(os.path.exists(f"/proc/{pid}") for pid in receivers) else errno.ESRCH


def _members(group: int) -> Iterator[int]:
    for pid in supervisor.pids():
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == group:
                yield pid


def _namespaces(thread: int) -> int:
    ids = re.search(rb"\nNSpid:(.*)", Path(f"/proc/{thread}/status").read_bytes())
    return len(ids[1].split()) if ids else 1

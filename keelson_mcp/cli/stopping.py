"""Stopping a host: by asking it, or with signals if it is frozen."""

import os
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

from keelson_mcp.cli.host_client import HostClient, within
from keelson_mcp.cli.output import note
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.stdio import host_launcher

_ANSWER_SECONDS, _SIGNAL_SECONDS, _STOP_SECONDS = 10, 5, 30


def stop_host(home: str | None = None) -> int | None:
    """Stop a home's host, if it has one, and return its pid once it and its children have ended."""
    home, pid = home or host_launcher.home_path(os.environ), None
    try:
        with within(_ANSWER_SECONDS, "The host", "End its process."):
            pid = _ask(home)
    except Refusal as refusal:
        if refusal.code == "host_silent":
            note(f"{refusal.message} Ending it with a signal.")
            if not (pid := _end(home)) and host_launcher.is_owned(home):
                raise
        elif refusal.code != "no_host":
            raise
    else:
        if not ends(pid, _STOP_SECONDS) and not _end(home):
            raise _stuck(pid)
    _end_leftovers(home)
    return pid


def _ask(home: str) -> int:
    with HostClient(home, start=False) as link:
        try:
            link.request("stop")
        except Refusal as refusal:
            if refusal.code == "ledger_unavailable":
                link.request("stop_unrecorded")
            elif refusal.code != "host_gone":
                raise
    return link.host_pid


def _end(home: str) -> int | None:
    """Returns the host's pid, or None if it cannot be found."""
    if not (pid := _holder(os.path.join(home, host_launcher.LOCK))):
        return None
    for numbers in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        with suppress(ProcessLookupError):
            for number in numbers:
                os.kill(pid, number)
        if ends(pid, _SIGNAL_SECONDS):
            return pid
    raise _stuck(pid)


def _holder(lock: str) -> int | None:
    """The process that holds this lock. The kernel's word cannot be stale, as a file of pids can."""
    for descriptors in Path("/proc").glob("[0-9]*/fd"):
        with suppress(OSError):
            for fd in descriptors.iterdir():
                with suppress(OSError):
                    if (
                        os.readlink(fd) == lock
                        and fd.samefile(lock)
                        and " WRITE " in (descriptors.parent / "fdinfo" / fd.name).read_text()
                    ):
                        return int(descriptors.parent.name)
    return None


def _stuck(pid: int) -> Refusal:
    remedy = f"If `kill -9 {pid}` does not end it, check that its disk is mounted and healthy."
    return Refusal("host_stuck", f"The host (pid {pid}) is still running after it was told to stop.", remedy)


def _end_leftovers(root: str) -> None:
    from keelson_mcp.guardian.processes.process_marks import end_leftovers
    from keelson_mcp.settings.home import Home

    end_leftovers(Home.at(root))


def ends(pid: int, seconds: float) -> bool:
    with suppress(ProcessLookupError):
        if hasattr(os, "pidfd_open"):
            # Unlike a signal, this sees the end of a process that its parent has yet to collect.
            with open(os.pidfd_open(pid), "rb", buffering=0) as process:
                return bool(select.select([process], [], [], seconds)[0])
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            os.kill(pid, 0)
            with suppress(FileNotFoundError), open(f"/proc/{pid}/stat", "rb") as stat:  # conda has no pidfd.
                if stat.read().rpartition(b") ")[2].startswith(b"Z"):
                    return True
            time.sleep(0.02)
        return False
    return True

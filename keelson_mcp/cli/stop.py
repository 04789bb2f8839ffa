"""`stop`: ask the host to stop, or send it signals if it is frozen."""

import os
import select
import signal
import time
from contextlib import suppress
from pathlib import Path

from keelson_mcp.cli.host_client import HostClient, home_path, time_limit
from keelson_mcp.cli.output import emit, note
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.stdio import host_launcher

_ANSWER_SECONDS, _SIGNAL_SECONDS, _STOP_SECONDS = 10, 5, 30


def stop() -> None:
    """Stop the host and its servers, and wait until they exit."""
    pid = stop_host(home_path())
    text = "No host is running." if pid is None else f"Stopped the host (pid {pid})."
    emit({"stopped": pid is not None, "pid": pid}, text)


def stop_host(home: str) -> int | None:
    """Stop a home's host, if it has one, and return its pid once it and its children have ended."""
    pid = None
    try:
        with time_limit(_ANSWER_SECONDS, "The host", "End its process."):
            pid = _request_stop(home)
    except Refusal as refusal:
        if refusal.code == "host_silent":
            note(f"{refusal.message} Ending it with a signal.")
            if not (pid := _kill(home)) and host_launcher.is_owned(home):
                raise
        elif refusal.code != "no_host":
            raise
    else:
        if not wait_for_exit(pid, _STOP_SECONDS) and not _kill(home):
            raise _stuck(pid)
    _end_leftovers(home)
    return pid


def _request_stop(home: str) -> int:
    with HostClient(home, start=False) as host:
        try:
            host.request("stop")
        except Refusal as refusal:
            if refusal.code == "ledger_unavailable":
                host.request("stop_unrecorded")
            elif refusal.code != "host_gone":
                raise
    return host.pid


def _kill(home: str) -> int | None:
    """Signal the host until it exits. Return its pid, or None if it cannot be found."""
    if not (pid := _lock_holder(os.path.join(home, host_launcher.LOCK))):
        return None
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        with suppress(ProcessLookupError):
            for number in signals:
                os.kill(pid, number)
        if wait_for_exit(pid, _SIGNAL_SECONDS):
            return pid
    raise _stuck(pid)


def _lock_holder(lock: str) -> int | None:
    """The pid that holds this lock. Unlike a pid file, the kernel's answer cannot be stale."""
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


def wait_for_exit(pid: int, seconds: float) -> bool:
    with suppress(ProcessLookupError):
        if hasattr(os, "pidfd_open"):
            # Unlike a signal, this also sees the exit of a process that is still a zombie.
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

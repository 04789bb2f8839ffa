"""The host as a process: it boots, serves the socket and the port, and decides when to exit.

`keelson-mcp serve` calls `run`. For a background host, `transports.stdio.host_launcher` runs this module and
passes it the socket.
"""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import inherited_limits
from keelson_mcp.host import Host
from keelson_mcp.installation import Installation
from keelson_mcp.system.fds import closing
from keelson_mcp.tools.redaction.redactor import MaskedFormatter
from keelson_mcp.transports.http.port import Port
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.startup_cache import StartupCache
from keelson_mcp.transports.stdio import host_launcher
from keelson_mcp.transports.unix_socket import SocketServer, refusal_line, serve_socket
from keelson_mcp.version import VERSION

if TYPE_CHECKING:
    from keelson_mcp.transports.http.app import Viewer
    from keelson_mcp.transports.http.clients import HttpClients

WATCH_SECONDS = 1.0
DRAIN_SECONDS = 0.02
"""How often a superseded host checks whether its calls have ended."""
SWITCH_SECONDS = 0.0002
"""How long a busy thread may block the loop. A call can wait this long after each system call."""

_SUPERSEDED, _UPGRADED = "another host is wanted", "its installation has changed"

Ready = Callable[[Json], None]
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
logger = logging.getLogger("keelson_mcp.daemon")


def run(home: str | os.PathLike[str], *, persistent: bool, ready: Ready | None = None) -> None:
    """Run the home's host until it is stopped, replacing one that was started on demand. Raises `Refusal`.

    `ready` is given the `pid`, `home`, `version` and `url` once the host is serving.
    """
    home = os.path.realpath(home)
    try:
        lock, listener = host_launcher.take_over(home)
    except host_launcher.HostFailed as failure:
        raise Refusal(failure.code, failure.message) from None
    with closing(lock):
        _serve(Path(home), lock, listener, persistent, ready)


def _serve(home: Path, lock: int, listener: socket.socket, persistent: bool, ready: Ready | None) -> None:
    logging.basicConfig(format=LOG_FORMAT)
    logger.setLevel(logging.INFO)
    sys.setswitchinterval(SWITCH_SECONDS)
    installation = Installation()
    with listener:
        try:
            with inherited_limits.host_limits(persistent=persistent), installation.serving_imports():
                upgraded = uvloop.run(_run_host(home, listener, installation, persistent, ready))
            if upgraded is not None:
                env = upgraded.env if upgraded.persistent else os.environ
                inherited = 1, 2, lock, listener.fileno()
                host_launcher.become_host(str(home), inherited, env, persistent=upgraded.persistent)
        except Refusal as refusal:
            _refuse_backlog(listener, refusal)
            raise
        except Exception as error:
            message = f"The host failed with {type(error).__name__}: {error}."
            _refuse_backlog(listener, Refusal("host_crashed", message, f"See {home / host_launcher.LOG}."))
            raise


def _refuse_backlog(listener: socket.socket, refusal: Refusal) -> None:
    """Tell every caller in the backlog why the host did not start."""
    with contextlib.suppress(OSError):
        listener.setblocking(False)
        while True:
            with listener.accept()[0] as connection, contextlib.suppress(OSError):
                connection.sendall(refusal_line(refusal))


async def _run_host(
    home: Path, listener: socket.socket, installation: Installation, persistent: bool, ready: Ready | None
) -> Host | None:
    """Serve until there is a reason to exit.

    Returns the closed host if it was upgraded and must restart by itself, since no caller would start it.
    """
    bound = _inode(home / host_launcher.SOCKET)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # `nohup` asks that a hang-up be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with Host(home, env=os.environ if persistent else None) as host:
        for handler in logging.getLogger().handlers:
            handler.setFormatter(MaskedFormatter(LOG_FORMAT, host.core.redactor))
        # HTTP callers use this environment, and a host that was started on demand was given none.
        host.env.update({name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ})
        shared = SessionShared(host.core)
        cache = StartupCache(shared)
        async with (
            contextlib.AsyncExitStack() as last,
            cache.running(),
            serve_socket(shared, listener, cache, host, lambda: bool(installation.changes())) as server,
            Port(shared, _viewer) as port,
        ):
            last.push_async_callback(shared.tasks.close)
            # These objects live as long as the host, so the collector can skip them.
            gc.freeze()
            logger.info("Host %s is serving %s (pid %d).", VERSION, home, os.getpid())
            if ready:
                ready({"pid": os.getpid(), "home": str(home), "version": VERSION, "url": host.core.http.url})
            reasons = [
                _once(signalled, "it was signalled"),
                _stopped(host, server),
                _superseded(server, port),
                _upgraded(installation, server, port),
                _idle_or_deleted(host, server, port, home, bound),
            ]
            watches = [asyncio.create_task(reason) for reason in reasons]
            done, pending = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
            for watch in pending:
                watch.cancel()
            logger.info("Leaving, because %s.", (reason := done.pop().result()))
    is_upgraded = reason in (_SUPERSEDED, _UPGRADED) and installation.changes() and installation.is_present
    is_stopped = signalled.is_set() or host.core.stopping.is_set()
    return host if (host.persistent or host.has_future_work) and is_upgraded and not is_stopped else None


def _viewer(clients: "HttpClients") -> "Viewer":
    from keelson_mcp.viewer.routes import Routes  # Imported when the first HTTP client connects.

    return Routes(clients)


async def _once(event: asyncio.Event, reason: str) -> str:
    await event.wait()
    return reason


async def _stopped(host: Host, server: SocketServer) -> str:
    await host.core.stopping.wait()
    # The reply to the stop command must still be recorded and sent.
    deadline = time.monotonic() + WATCH_SECONDS
    while server.serving_command and time.monotonic() < deadline:
        await asyncio.sleep(DRAIN_SECONDS / 10)
    return "it was asked to stop"


async def _superseded(server: SocketServer, port: Port) -> str:
    await server.superseded.wait()
    await _drained(server, port)
    return _SUPERSEDED


async def _upgraded(installation: Installation, server: SocketServer, port: Port) -> str:
    """Wait until an installer has finished, or the next host would boot from half an installation."""
    await asyncio.to_thread(installation.keep_sources)
    before, changes = None, await asyncio.to_thread(installation.changes)
    while not (changes and changes == before and installation.is_present):
        await asyncio.sleep(WATCH_SECONDS)
        before, changes = changes, await asyncio.to_thread(installation.changes)
    await _drained(server, port)
    return _UPGRADED


async def _drained(server: SocketServer, port: Port) -> None:
    while server.busy or port.busy:
        await asyncio.sleep(DRAIN_SECONDS)


async def _idle_or_deleted(
    host: Host, server: SocketServer, port: Port, home: Path, bound: tuple[int, int] | None
) -> str:
    loop, last_busy = asyncio.get_running_loop(), 0.0
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if _inode(home / host_launcher.SOCKET) != bound or bound is None:
            return "its home or its socket has been deleted"
        if host.busy or host.has_future_work:
            last_busy = loop.time()
        idle_seconds = (
            0 if server.connections else loop.time() - max(server.last_seen, port.last_seen, last_busy)
        )
        if not host.persistent and idle_seconds > host.core.settings.config.host.idle_minutes * 60:
            return "it has been idle"
        with contextlib.suppress(OSError):
            host_launcher.trim_log(str(home))


def _inode(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _run_spawned(home: str, *flags: str) -> None:
    for fd in (host_launcher.LOCK_FD, host_launcher.LISTENER_FD):
        os.set_inheritable(fd, False)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # Whatever the caller blocked is still blocked.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        listener = socket.socket(fileno=host_launcher.LISTENER_FD)
        _serve(Path(home), host_launcher.LOCK_FD, listener, "--persistent" in flags, None)
    except Refusal as refusal:
        logger.error("Cannot start: %s", refusal)
        sys.exit(1)


if __name__ == "__main__":
    _run_spawned(*sys.argv[1:])

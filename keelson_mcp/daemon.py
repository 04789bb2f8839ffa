"""The host as a process: it boots, serves the socket and the port, and decides when to leave.

`keelson-mcp serve` calls `run`. A host in the background is this module, run by `transports.launch`, which
hands it the socket.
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
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import uvloop

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import inherited_limits
from keelson_mcp.host import Host
from keelson_mcp.installation import Installation
from keelson_mcp.tools.redaction.redactor import MaskedFormatter
from keelson_mcp.transports.http.port import HttpDeps, Port, Viewer
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.startup_cache import StartupCache
from keelson_mcp.transports.stdio import host_launcher
from keelson_mcp.transports.unix_socket import SocketServer, refusal_line, serve_socket
from keelson_mcp.version import VERSION

if TYPE_CHECKING:
    from keelson_mcp.transports.http.clients import HttpClients

WATCH_SECONDS = 1.0
DRAIN_SECONDS = 0.02
"""How often a host that has been superseded looks for a moment with no call in flight."""
SWITCH_SECONDS = 0.0002
"""How long a busy thread may keep the loop waiting. A call waits so after each of its system calls."""

_SUPERSEDED, _UPGRADED = "another host is wanted", "its installation has changed"

Ready = Callable[[Json], None]
LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
logger = logging.getLogger("keelson_mcp.daemon")


def run(home: str | os.PathLike[str], *, persistent: bool, ready: Ready | None = None) -> None:
    """Be the home's host until stopped, in place of one that was started on demand. Raises `Refusal`.

    `ready` is given the `pid`, `home`, `version` and `url` once the host is serving.
    """
    home = os.path.realpath(home)
    try:
        lock, listener = host_launcher.take_over(home)
    except host_launcher.HostFailed as failure:
        raise Refusal(failure.code, failure.message) from None
    try:
        _serve(Path(home), lock, listener, persistent, ready)
    finally:
        os.close(lock)


def _serve(home: Path, lock: int, listener: socket.socket, persistent: bool, ready: Ready | None) -> None:
    logging.basicConfig(format=LOG_FORMAT)
    logger.setLevel(logging.INFO)
    sys.setswitchinterval(SWITCH_SECONDS)
    installation = Installation()
    with listener:
        try:
            with inherited_limits.set_aside(chosen=persistent), installation.serving_imports():
                env = uvloop.run(_live(home, listener, installation, persistent, ready))
            if env is not None:
                host_launcher.become_host(str(home), (1, 2, lock, listener.fileno()), env, persistent=True)
        except Refusal as refusal:
            _tell_waiting(listener, refusal)
            raise
        except Exception as error:
            message = f"The host failed with {type(error).__name__}: {error}."
            _tell_waiting(listener, Refusal("host_crashed", message, f"See {home / host_launcher.LOG}."))
            raise


def _tell_waiting(listener: socket.socket, refusal: Refusal) -> None:
    """Say to everyone in the backlog why there will be no host."""
    with contextlib.suppress(OSError):
        listener.setblocking(False)
        while True:
            with listener.accept()[0] as link, contextlib.suppress(OSError):
                link.sendall(refusal_line(refusal))


async def _live(
    home: Path, listener: socket.socket, installation: Installation, persistent: bool, ready: Ready | None
) -> Mapping[str, str] | None:
    """Returns the environment of a persistent host that has been upgraded: no caller would start it again."""
    bound = _identity(home / host_launcher.SOCKET)
    signalled = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        # `nohup` asks that a hang-up be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, signalled.set)
    async with Host(home, env=os.environ if persistent else None) as host:
        for handler in logging.getLogger().handlers:
            handler.setFormatter(MaskedFormatter(LOG_FORMAT, host.core.redactor))
        gateway = SessionShared(host.core.registry, host.core.executor)
        openings = StartupCache(gateway, home, lambda: host.core.settings.digest)
        async with (
            openings.kept(),
            serve_socket(gateway, listener, openings, host, lambda: bool(installation.changes())) as door,
            _port(host, gateway) as port,
        ):
            # What exists now stays for good. The collector need never walk it again.
            gc.freeze()
            logger.info("Host %s is serving %s (pid %d).", VERSION, home, os.getpid())
            if ready:
                ready({"pid": os.getpid(), "home": str(home), "version": VERSION, "url": host.core.http.url})
            reasons = [
                _once(signalled, "it was signalled"),
                _stopped(host, door),
                _superseded(door, port),
                _upgraded(installation, door, port),
                _unwanted(host, door, port, home, bound),
            ]
            watches = [asyncio.create_task(reason) for reason in reasons]
            done, pending = await asyncio.wait(watches, return_when=asyncio.FIRST_COMPLETED)
            for watch in pending:
                watch.cancel()
            logger.info("Leaving, because %s.", (reason := done.pop().result()))
    is_upgraded = reason in (_SUPERSEDED, _UPGRADED) and installation.changes() and installation.is_present
    is_stopped = signalled.is_set() or host.core.stopping.is_set()
    return host.env if host.persistent and is_upgraded and not is_stopped else None


def _port(host: Host, gateway: SessionShared) -> Port:
    def report(url: str | None, error: str | None) -> None:
        host.core.http.url, host.core.http.error = url, error

    def viewer(site: HttpDeps, clients: "HttpClients") -> Viewer:
        from keelson_mcp.viewer.routes import Routes  # Not before someone connects.

        return Routes(site, clients, host.core)

    # A host that was started on demand has no environment that its user chose.
    host.env.update({name: os.environ[name] for name in ("PATH", "HOME", "LANG") if name in os.environ})
    return Port(
        HttpDeps(gateway, host.core.settings, host.core.token, host.core.project_names, host.env, viewer),
        report,
    )


async def _once(event: asyncio.Event, reason: str) -> str:
    await event.wait()
    return reason


async def _stopped(host: Host, door: SocketServer) -> str:
    await host.core.stopping.wait()
    # The act's own reply has yet to be recorded and sent.
    deadline = time.monotonic() + WATCH_SECONDS
    while door.commanded and time.monotonic() < deadline:
        await asyncio.sleep(DRAIN_SECONDS / 10)
    return "it was asked to stop"


async def _superseded(door: SocketServer, port: Port) -> str:
    await door.superseded.wait()
    await _drained(door, port)
    return _SUPERSEDED


async def _upgraded(installation: Installation, door: SocketServer, port: Port) -> str:
    """It waits for the installer to be done, or the next host would boot from half an installation."""
    await asyncio.to_thread(installation.keep_sources)
    before, changes = None, await asyncio.to_thread(installation.changes)
    while not (changes and changes == before and installation.is_present):
        await asyncio.sleep(WATCH_SECONDS)
        before, changes = changes, await asyncio.to_thread(installation.changes)
    await _drained(door, port)
    return _UPGRADED


async def _drained(door: SocketServer, port: Port) -> None:
    while door.busy or port.busy:
        await asyncio.sleep(DRAIN_SECONDS)


async def _unwanted(
    host: Host, door: SocketServer, port: Port, home: Path, bound: tuple[int, int] | None
) -> str:
    loop, last_busy = asyncio.get_running_loop(), 0.0
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        if _identity(home / host_launcher.SOCKET) != bound or bound is None:
            return "its home or its socket has been deleted"
        if host.busy:
            last_busy = loop.time()
        idle_seconds = 0 if door.connections else loop.time() - max(door.last_seen, port.last_seen, last_busy)
        if not host.persistent and idle_seconds > host.core.settings.config.host.idle_minutes * 60:
            return "it has been idle"
        with contextlib.suppress(OSError):
            host_launcher.trim_log(str(home))


def _identity(path: Path) -> tuple[int, int] | None:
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
        _serve(
            Path(home),
            host_launcher.LOCK_FD,
            socket.socket(fileno=host_launcher.LISTENER_FD),
            "--persistent" in flags,
            None,
        )
    except Refusal as refusal:
        logger.error("Cannot start: %s", refusal)
        sys.exit(1)


if __name__ == "__main__":
    _run_spawned(*sys.argv[1:])

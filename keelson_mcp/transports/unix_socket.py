"""The host's side of its unix socket: a hello, then one session per connection.

`stdio.host_launcher` creates the listener and describes the hello.
"""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, cast

from pydantic import BaseModel, ConfigDict, Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.inherited_limits import InheritedLimits
from keelson_mcp.projects.detect import find_project
from keelson_mcp.protocol.framing import Lines, Malformed
from keelson_mcp.protocol.stream import MessageReader, ReadPauser, write_message
from keelson_mcp.transports.backpressure import DROP_BYTES, PAUSE_BYTES, is_expendable, log_drop
from keelson_mcp.transports.session.session import Session
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.startup_cache import CachedConnection, StartupCache
from keelson_mcp.transports.stdio import host_launcher
from keelson_mcp.version import VERSION

SHUTDOWN_SECONDS = 1.0
"""How long a host that is shutting down waits for clients to read their last replies."""


class Hello(BaseModel):
    """A caller's first line. Unknown fields are ignored, since a newer version may add some."""

    model_config = ConfigDict(frozen=True, strict=True, hide_input_in_errors=True)

    version: str
    role: Literal["client", "operator"]
    cwd: str | None
    env: dict[str, str] = Field(repr=False)
    umask: int | None = Field(None, ge=0, le=0o777)
    open_files: int | None = Field(None, ge=-1, lt=2**63)
    only: str | None = None
    agent: str | None = None
    profile: str | None = None
    start: bool = False
    """Whether the caller would start a host if this one left."""
    persistent: bool = False
    """Whether the caller needs a persistent host. Without `start`, it wants to become that host."""

    def caller(self) -> Caller:
        name = "stdio" if self.role == "client" else "cli"
        folder = Path(self.cwd) if self.cwd else None
        env = self.env | InheritedLimits(self.umask, self.open_files).as_env()
        project = find_project(folder) if folder else None
        return Caller(self.role, name, project, env, folder=folder, agent=self.agent, profile=self.profile)


def is_newer(version: str, than: str) -> bool:
    """Compare release numbers. A pre-release or development build comes before its release."""

    def rank(text: str) -> tuple[list[int], bool, list[int]]:
        release, _, suffix = re.sub(r"\.?([a-z].*)", r" \1", text, count=1).partition(" ")
        numbers = [[int(n) for n in re.findall(r"\d+", part)] for part in (release, suffix)]
        return numbers[0], not suffix or suffix.startswith("post"), numbers[1]

    return rank(version) > rank(than)


class ServedHost(Protocol):
    """The host behind the socket."""

    @property
    def persistent(self) -> bool: ...

    @property
    def busy(self) -> bool:
        """Whether it has work that no caller waits for, such as a workflow's run."""

    def persist(self, env: Mapping[str, str]) -> None: ...


@dataclass
class SocketServer:
    """The state of the socket, from which the daemon decides when to exit."""

    shared: SessionShared
    startup_cache: StartupCache
    host: ServedHost
    is_outdated: Callable[[], bool]
    """Whether the host's installation has changed."""
    connections: set["SocketConnection"]
    last_seen: float
    """The loop's time when a connection last ended."""
    superseded: asyncio.Event
    """Set when a caller wants to replace this host with a newer one, or with itself."""

    @property
    def busy(self) -> bool:
        return self.host.busy or any(connection.busy for connection in self.connections)

    @property
    def serving_command(self) -> bool:
        """Whether an operator's request is being served."""
        return any(connection.serving_command for connection in self.connections)


class SocketConnection(asyncio.Protocol):
    def __init__(self, server: SocketServer) -> None:
        self._server = server
        self._pauser = ReadPauser()
        self._reader = MessageReader(Lines(), self._pauser, self._receive)
        self._session: Session | None = None
        self._cached: CachedConnection | None = None
        self._is_operator = False
        self.ended = asyncio.Event()

    @property
    def busy(self) -> bool:
        """A command counts from its hello to its end, since it cannot reconnect as a shim does."""
        if self._session is None:
            return False
        in_transit = self._reader.parsing is not None or self._transport.get_write_buffer_size() > 0
        return self._is_operator or self._session.busy or in_transit

    @property
    def serving_command(self) -> bool:
        return self._is_operator and self._session is not None and self._session.busy

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=PAUSE_BYTES)
        self._pauser.transport = self._transport
        self._server.connections.add(self)
        if not host_launcher.is_own_user(transport.get_extra_info("socket")):
            self._reject(refusal_line(Refusal("foreign_user", "This host serves only its own user.")))

    def data_received(self, data: bytes) -> None:
        self._reader.feed(data)

    def _receive(self, message: Json | Malformed) -> None:
        if self._transport.is_closing():
            return
        if self._session is None:
            try:
                self._receive_hello(message)
            except Refusal as refusal:
                self._reject(refusal_line(refusal))
            return
        if self._cached:
            self._server.startup_cache.observe(self._cached, message)
        self._session.receive(message)

    def pause_writing(self) -> None:
        self._pauser.pause()

    def resume_writing(self) -> None:
        self._pauser.resume()

    def connection_lost(self, exc: Exception | None) -> None:
        server = self._server
        server.connections.discard(self)
        server.last_seen = asyncio.get_running_loop().time()
        self.ended.set()
        if self._session:
            self._session.close()
        if self._cached:
            server.startup_cache.leave(self._cached)

    def close(self) -> None:
        """Close the connection once the buffered data is sent."""
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def _send(self, message: Json) -> None:
        transport = self._transport
        if transport.is_closing():
            return
        if (unread := transport.get_write_buffer_size()) > PAUSE_BYTES and is_expendable(message):
            return
        if unread > DROP_BYTES:
            log_drop()
            transport.abort()
            return
        write_message(transport, message)

    def _receive_hello(self, message: Json | Malformed) -> None:
        server = self._server
        try:
            hello = Hello.model_validate(message)
            caller = hello.caller()
        except ValueError:
            remedy = "Connect through `keelson-mcp stdio`."
            raise Refusal("bad_hello", "The first line is not a hello.", remedy) from None
        must_persist = hello.persistent and not server.host.persistent
        if (is_newer(hello.version, VERSION) or server.is_outdated()) if hello.start else must_persist:
            server.superseded.set()
        # While calls in flight keep this host here, it serves newer callers too, rather than stall them.
        if server.superseded.is_set() and (must_persist or not server.busy):
            self._reject(b'{"leaving":true}\n')
            return
        if must_persist:
            server.host.persist(caller.env)
        welcome = {"version": VERSION, "pid": os.getpid(), "persistent": server.host.persistent}
        self._send(welcome | ({"profile": hello.profile} if hello.profile else {}))
        self._is_operator = caller.is_operator
        self._session = Session(server.shared, caller, self._send, only=hello.only)
        self._cached = server.startup_cache.enter(caller, hello.cwd, hello.only)

    def _reject(self, line: bytes) -> None:
        self._transport.write(line)
        self._transport.close()


def refusal_line(refusal: Refusal) -> bytes:
    """What a caller gets in place of a welcome."""
    return encode({"error": {"code": refusal.code, "message": str(refusal)}}) + b"\n"


@contextlib.asynccontextmanager
async def serve_socket(
    shared: SessionShared,
    listener: socket.socket,
    startup_cache: StartupCache,
    host: ServedHost,
    is_outdated: Callable[[], bool],
) -> AsyncIterator[SocketServer]:
    """Serve the listener until the block ends, then close every connection. Later callers wait."""
    loop = asyncio.get_running_loop()
    server = SocketServer(shared, startup_cache, host, is_outdated, set(), loop.time(), asyncio.Event())
    # The file is left to the next owner of the lock. uvloop takes this option on every Python.
    options: dict[str, Any] = {"backlog": socket.SOMAXCONN, "cleanup_socket": False}
    accepting = await loop.create_unix_server(
        lambda: SocketConnection(server), sock=listener.dup(), **options
    )
    try:
        yield server
    finally:
        accepting.close()
        connections = list(server.connections)
        for connection in connections:
            connection.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SHUTDOWN_SECONDS):
                for connection in connections:
                    await connection.ended.wait()
        for connection in list(server.connections):
            connection.abort()

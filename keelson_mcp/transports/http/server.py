"""The connections on the port: how many there may be, and how long one may stay without a credential.

uvicorn speaks the protocols. Its own server is not used, as that takes over the process's signals.
"""

import asyncio
import socket
from functools import partial
from typing import Any, cast

from uvicorn import Config
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.transports.http.app import App
from keelson_mcp.transports.http.clients import HttpClients
from keelson_mcp.transports.http.port import HttpDeps
from keelson_mcp.transports.unix_socket import FAREWELL_SECONDS

MAX_CONNECTIONS = 512
MAX_HEAD_BYTES = 64 * 1024
STRANGER_SECONDS = 5.0
"""How long a connection may stay before it has shown a credential."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none sends a call just as we hang up."""


class WebServer:
    def __init__(self, site: HttpDeps) -> None:
        self.clients = HttpClients(site)
        self.state = ServerState()
        self.strangers: dict[asyncio.Transport, asyncio.TimerHandle] = {}
        """Oldest first."""
        self.config = Config(
            App(site, self.clients),
            interface="asgi3",
            http="httptools",
            ws="websockets-sansio",
            lifespan="off",
            log_config=None,
            log_level="error",  # Or anyone could fill the log.
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            # A frame somewhat past the limit is read, so that it fails its own request and no other.
            ws_max_size=2 * MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            # On loopback the kernel says when a client is gone. One that is silent is only suspended.
            ws_ping_timeout=None,
        )

    async def serve(self, listener: socket.socket) -> None:
        """Serve until cancelled, then close the listener and every connection."""
        loop = asyncio.get_running_loop()
        server = await loop.create_server(
            lambda: HttpConnection(self), sock=listener, backlog=socket.SOMAXCONN
        )
        try:
            await self.clients.keep()
        finally:
            server.close()
            try:
                if self.state.tasks:
                    await asyncio.wait(self.state.tasks, timeout=FAREWELL_SECONDS / 4)
            finally:
                for connection in list(self.state.connections):
                    connection.transport.abort()

    def enter(self, transport: asyncio.Transport) -> None:
        """When the pool is full, the oldest stranger makes room, so strangers keep no client out."""
        timer = asyncio.get_running_loop().call_later(STRANGER_SECONDS, self._evict, transport)
        self.strangers[transport] = timer
        if len(self.state.connections) > MAX_CONNECTIONS:
            self._evict(next(iter(self.strangers)))

    def forget(self, transport: asyncio.Transport) -> None:
        """It is a stranger no more: it has shown a credential, or it has left."""
        if timer := self.strangers.pop(transport, None):
            timer.cancel()

    def _evict(self, transport: asyncio.Transport) -> None:
        self.forget(transport)
        transport.abort()


class HttpConnection(HttpToolsProtocol):
    def __init__(self, server: WebServer) -> None:
        super().__init__(server.config, server.state, {})
        self._web = server
        self._head_bytes: int | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.app_state["vouch"] = partial(self._web.forget, transport)
        self._web.enter(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._web.forget(self.transport)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        # The parser would gather headers without end.
        if self._head_bytes is not None and not self.transport.is_closing():
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes, last = None, self.cycle
        super().on_headers_complete()
        if self.cycle is not last:
            self.cycle.transport = cast(asyncio.Transport, _Response(self.transport))


class _Response:
    """The transport as one response sees it: its head leaves in one packet with what follows at once.

    That saves each call a system call, and its client a wake-up. And what is written to a client that has
    just gone is dropped, where uvloop would raise.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head: bytes | None = None
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head is None:
            self._head = data
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            self._flush(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self, data: bytes = b"") -> None:
        data, self._head = (self._head or b"") + data, b""
        if data and not self.is_closing():
            self._transport.write(data)

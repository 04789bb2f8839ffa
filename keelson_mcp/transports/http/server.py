"""Serves the port's connections: how many there may be, and how long one may stay unauthenticated.

uvicorn implements the protocols. Its `Server` is not used, because it takes over the process's signals and
cannot close a single connection.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import h11
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.transports.http.app import App, ViewerFactory
from keelson_mcp.transports.http.clients import HttpClients
from keelson_mcp.transports.session.shared import SessionShared

MAX_CONNECTIONS = 512
MAX_HEAD_BYTES = 64 * 1024
UNAUTHENTICATED_SECONDS = 5.0
"""How long a connection may stay open without a valid credential."""
KEEP_ALIVE_SECONDS = 120
"""Longer than clients keep an idle connection, so that none sends a call just as the host closes it."""
SHUTDOWN_SECONDS = 0.25


class WebServer:
    def __init__(self, shared: SessionShared, make_viewer: ViewerFactory) -> None:
        self.clients = HttpClients(shared)
        self._state = ServerState()
        self._unauthenticated: dict[asyncio.Transport, asyncio.TimerHandle] = {}
        """Oldest first. A connection that closes stays here until its timer fires."""
        self._config = Config(
            App(shared.core, self.clients, make_viewer(self.clients)),
            interface="asgi3",
            http="h11",
            h11_max_incomplete_event_size=MAX_HEAD_BYTES,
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
            # On loopback the kernel says when a client is gone. A silent client is merely suspended.
            ws_ping_timeout=None,
        )

        for name in ("uvicorn.error", "asyncio"):
            logging.getLogger(name).addFilter(_is_worth_logging)

    async def serve(self, listener: socket.socket) -> None:
        """Serve until cancelled, then close the listener and every connection."""
        server = await asyncio.get_running_loop().create_server(
            lambda: _OnConnect(self._accept), sock=listener, backlog=socket.SOMAXCONN
        )
        try:
            await self.clients.run()
        finally:
            server.close()
            try:
                if self._state.tasks:
                    await asyncio.wait(self._state.tasks, timeout=SHUTDOWN_SECONDS)
            finally:
                for connection in list(self._state.connections):
                    connection.transport.abort()

    def _accept(self, transport: asyncio.Transport) -> None:
        """Hand a new connection to uvicorn. The app calls `authenticated` when it sees a valid credential."""
        app_state = {"authenticated": partial(self._cancel_eviction, transport)}
        protocol = H11Protocol(self._config, self._state, app_state)
        transport.set_protocol(protocol)
        protocol.connection_made(cast(asyncio.Transport, _GuardedTransport(transport)))
        loop = asyncio.get_running_loop()
        self._unauthenticated[transport] = loop.call_later(UNAUTHENTICATED_SECONDS, self._evict, transport)
        if len(self._state.connections) > MAX_CONNECTIONS:
            # The oldest unauthenticated connection makes room, so that they cannot lock clients out.
            self._evict(next(each for each in self._unauthenticated if not each.is_closing()))

    def _cancel_eviction(self, transport: asyncio.Transport) -> None:
        if timer := self._unauthenticated.pop(transport, None):
            timer.cancel()

    def _evict(self, transport: asyncio.Transport) -> None:
        self._cancel_eviction(transport)
        transport.abort()


class _OnConnect(asyncio.Protocol):
    def __init__(self, accept: Callable[[asyncio.Transport], None]) -> None:
        self._accept = accept

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._accept(cast(asyncio.Transport, transport))


class _GuardedTransport:
    """Drops what is written to a client that has just disconnected, where uvloop would raise."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(data)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """uvicorn and the app both answer a malformed body, and h11 raises for the second. Anyone can do that."""
    return not (record.exc_info and isinstance(record.exc_info[1], h11.LocalProtocolError))

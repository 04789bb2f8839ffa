"""MCP over WebSocket: one message in each frame, under the subprotocol `mcp`."""

import asyncio
import contextlib
import logging
from typing import Any

from websockets import ConnectionClosed, InvalidStatus, ProxyError, Subprotocol, WebSocketException
from websockets.asyncio.client import ClientConnection, connect
from websockets.frames import CloseCode

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.features.servers.remote.connection import CLOSE_SECONDS, RemoteConnection
from keelson_mcp.features.servers.remote.endpoint import CONNECT_SECONDS, origin_of, status_text
from keelson_mcp.protocol.framing import read, too_large
from keelson_mcp.system.http_client import cause_of, tls_context
from keelson_mcp.version import VERSION

PONG_SECONDS = 120
"""A server that computes on its event loop answers no ping meanwhile."""

logger = logging.getLogger(__name__)
logger.setLevel(logging.WARNING)  # Below that, the library logs headers.


class _ConnectWithinOrigin(connect):
    """The library would follow a redirect anywhere, with every header that it does not know for a secret."""

    def process_redirect(self, exc: Exception) -> Exception | str:
        found = super().process_redirect(exc)
        return found if isinstance(found, str) and origin_of(found) == origin_of(self.uri) else exc


class WebSocketConnection(RemoteConnection):
    transport = "websocket"
    _socket: ClientConnection

    async def open(self) -> "WebSocketConnection":
        self._socket = await self._connect()
        self._outbox: asyncio.Queue[Json] = asyncio.Queue()
        self._tasks.start(self._read())
        self._tasks.start(self._write())
        return self

    async def _connect(self) -> ClientConnection:
        endpoint, headers = self._endpoint, dict(self._endpoint.headers)
        tls: dict[str, Any] = {}
        if endpoint.encrypted:
            tls["ssl"] = await asyncio.to_thread(tls_context, endpoint.trusted, endpoint.certificate)
        if (endpoint.proxy or "").startswith("https:"):
            tls["proxy_ssl"] = await asyncio.to_thread(tls_context, endpoint.trusted)
        try:
            return await _ConnectWithinOrigin(
                endpoint.url,
                subprotocols=[Subprotocol("mcp")],
                user_agent_header=headers.pop("user-agent", f"keelson-mcp/{VERSION}"),
                additional_headers=headers,
                proxy=endpoint.proxy,
                compression=None,
                open_timeout=CONNECT_SECONDS,
                ping_timeout=PONG_SECONDS,
                close_timeout=CLOSE_SECONDS,
                max_size=MAX_MESSAGE_BYTES,
                logger=logger,
                **tls,
            )
        except InvalidStatus as error:
            status, locations = error.response.status_code, error.response.headers.get_all("location")
            retry_after = next(iter(error.response.headers.get_all("retry-after")), None)
            explanation = endpoint.explanation(error.response.body, retry_after)
            if status == 401:
                raise endpoint.unauthorized(explanation) from None
            if locations and 300 <= status < 400:
                raise endpoint.redirected(locations[0]) from None
            raise endpoint.unreachable(f"it answered {status_text(status)}{explanation}") from None
        except ProxyError:
            raise endpoint.unreachable("the proxy refused the connection") from None
        except (WebSocketException, OSError, ValueError, ImportError) as error:
            raise endpoint.unreachable(cause_of(error)) from None

    def _send(self, message: Json) -> None:
        self._outbox.put_nowait(message)

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionClosed):  # The reader reports it.
            while True:
                await self._socket.send(encode(await self._outbox.get()), text=True)

    async def _read(self) -> None:
        try:
            while True:
                self._listener.receive(await read(await self._socket.recv(decode=False)))
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG and not closed.rcvd_then_sent:
                cause = too_large(b"", b"").problem
            else:
                cause = (
                    f"it closed the socket with {closed.rcvd}" if closed.rcvd else "the connection was lost"
                )
            self._lose(self._endpoint.interrupted(cause))

    async def _disconnect(self) -> None:
        await self._socket.close()

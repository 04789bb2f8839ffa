"""The ASGI app: it checks Host, Origin and the credential, then routes the request.

The viewer's routes check the credential themselves, because only they accept the viewer's token.
"""

import re
from collections.abc import Callable
from typing import Protocol

from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.transports.http.clients import HttpClients
from keelson_mcp.transports.http.messages import Headers, headers_of, json_response, refusal_response
from keelson_mcp.transports.http.streamable import Streamable
from keelson_mcp.transports.http.websocket import WebSockets
from keelson_mcp.version import VERSION

HEALTH = "/api/health"
# Any port, since a tunnel may bring a client here from another.
_HOST = re.compile(rb"(?:127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class Viewer(Protocol):
    """The routes other than MCP's, as an ASGI app."""

    def serves(self, scope: Scope) -> bool: ...

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None: ...


ViewerFactory = Callable[[HttpClients], Viewer]


class App:
    def __init__(self, core: Core, clients: HttpClients, viewer: Viewer) -> None:
        self._core = core
        self._viewer = viewer
        streamable, websockets = Streamable(clients), WebSockets(clients)
        routes = [
            Route("/api/mcp", streamable),
            Route("/api/mcp/servers/{only}", streamable),
            WebSocketRoute("/api/mcp/ws", websockets),
            WebSocketRoute("/api/mcp/servers/{only}/ws", websockets),
        ]
        self._router = Router(routes, redirect_slashes=False, default=_no_route)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A route may raise `Refusal` until it has begun to answer."""
        headers = scope["state"]["headers"] = headers_of(scope)
        scope["path"] = scope["path"].rstrip("/") or "/"
        try:
            _check_host_and_origin(headers)
            if scope["path"] == HEALTH and scope.get("method") in ("GET", "HEAD"):
                health = {"status": "ok", "name": "keelson-mcp", "version": VERSION}
                await json_response(health, headers={"connection": "close"})(scope, receive, send)
                return
            await self._core.settings.refresh()
            if self._viewer.serves(scope):
                await self._viewer(scope, receive, send)
                return
            check_token(self._core, bearer(headers))
            scope["state"]["authenticated"]()
            await self._router(scope, receive, send)
        except Refusal as refusal:
            await refusal_response(refusal)(scope, receive, send)


def bearer(headers: Headers) -> bytes:
    scheme, _, presented = headers.get(b"authorization", b"").partition(b" ")
    return presented.strip() if scheme.lower() == b"bearer" else b""


def check_token(core: Core, presented: bytes) -> None:
    """Raise `Refusal` unless the token is right, or none is required."""
    if core.settings.config.http.require_token and not core.token.matches(presented):
        problem = "The token is wrong, or was rotated." if presented else "A token is required."
        remedy = "Send `Authorization: Bearer TOKEN`, with what `keelson-mcp token` prints."
        raise Refusal("unauthorized", problem, remedy)


def _check_host_and_origin(headers: Headers) -> None:
    """Refuse web pages: those that point their own name at loopback, and those on another port."""
    host = _HOST.fullmatch(headers.get(b"host", b""))
    if host is None:
        raise Refusal("forbidden", "The Host header does not name loopback.", "Use 127.0.0.1 or localhost.")
    if (origin := headers.get(b"origin")) is not None:
        page = _HOST.fullmatch(origin[7:]) if origin.startswith(b"http://") else None
        if page is None or page[1] != host[1]:
            raise Refusal("forbidden", "A page from another origin may not call this host.")


async def _no_route(scope: Scope, receive: Receive, send: Send) -> None:
    remedy = "MCP is served at /api/mcp over HTTP, and at /api/mcp/ws over WebSocket."
    raise Refusal("unknown_route", f"Nothing answers this request at {scope['path'][:200]}.", remedy)

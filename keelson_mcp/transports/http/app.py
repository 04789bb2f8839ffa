"""Every route, and the guard that stands before them all: Host, Origin, then a credential.

The viewer's routes check the credential themselves, as they alone also take the viewer's.
"""

import re

from starlette.routing import Route, Router, WebSocketRoute
from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.http.clients import HttpClients
from keelson_mcp.transports.http.messages import Headers, headers_of, refuse, respond
from keelson_mcp.transports.http.port import HttpDeps
from keelson_mcp.transports.http.streamable import Streamable
from keelson_mcp.transports.http.websocket import WebSockets
from keelson_mcp.version import VERSION

HEALTH = "/api/health"
# Any port, since a tunnel may bring a client here from another.
_HOST = re.compile(rb"(?:127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)


class App:
    def __init__(self, site: HttpDeps, clients: HttpClients) -> None:
        self._site = site
        self._viewer = site.viewer(site, clients)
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
            _check_source(headers)
            if scope["path"] == HEALTH and scope.get("method") in ("GET", "HEAD"):
                body = encode({"status": "ok", "name": "keelson-mcp", "version": VERSION})
                await respond(send, 200, body, [(b"connection", b"close")])
                return
            await self._site.settings.refresh()
            if self._viewer.serves(scope):
                await self._viewer(scope, receive, send)
                return
            check_token(self._site, bearer(headers))
            scope["state"]["vouch"]()
            await self._router(scope, receive, send)
        except Refusal as refusal:
            await refuse(scope, send, refusal)


def bearer(headers: Headers) -> bytes:
    scheme, _, presented = headers.get(b"authorization", b"").partition(b" ")
    return presented.strip() if scheme.lower() == b"bearer" else b""


def check_token(site: HttpDeps, presented: bytes) -> None:
    """Let a client in, or raise `Refusal`."""
    if site.settings.config.http.require_token and not site.token.matches(presented):
        problem = "The token is wrong, or was rotated." if presented else "A token is required."
        remedy = "Send `Authorization: Bearer TOKEN`, with what `keelson-mcp token` prints."
        raise Refusal("unauthorized", problem, remedy)


def _check_source(headers: Headers) -> None:
    """Keep web pages out: those that point their own name at loopback, and those on another local port."""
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

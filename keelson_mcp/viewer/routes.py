"""The routes of the page, of blocks and of snapshots. Each serves the viewer and MCP clients alike.

The viewer's token makes its holder the operator. Any other authenticated caller has a client's tools.
"""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import TypeVar
from urllib.parse import urlencode

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.admin.feature import AdminFeature
from keelson_mcp.features.admin.login_tickets import PREFIX
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.snapshots.resources import SOURCE, uri_of
from keelson_mcp.tools import block_provenance
from keelson_mcp.tools.rib_source import FunctionTool
from keelson_mcp.transports.http.app import bearer, check_token
from keelson_mcp.transports.http.clients import HttpClient, HttpClients
from keelson_mcp.transports.http.websocket import GOING_AWAY
from keelson_mcp.viewer import openapi, query, static_files
from keelson_mcp.viewer.json_responses import parameters, read_object, refused, reply
from keelson_mcp.viewer.open_tabs import OpenTabs
from keelson_mcp.viewer.visible_ribs import VisibleRibs

SUBPROTOCOL = "keelson"
TAB_SOCKET = "/api/session/ws"
MAX_ACTION_BYTES = 8 * 1024 * 1024
MAX_TICKET_BYTES = 1024
_API = re.compile(r"/api/(?:session(?:/ws)?|ribs|openapi\.json|snapshots|(?:b|snapshots)/.+)")
T = TypeVar("T")


class Routes:
    def __init__(self, clients: HttpClients) -> None:
        self._clients = clients
        self._core = clients.shared.core
        self._snapshots = self._core.snapshots
        self._ribs = VisibleRibs(clients.shared)
        self._tabs = OpenTabs(self._core)

    def serves(self, scope: Scope) -> bool:
        if static_files.is_file(scope["path"]):
            return scope.get("method") in ("GET", "HEAD")
        return bool(_API.fullmatch(scope["path"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["type"] == "websocket":
                serve = self._hold_tab if scope["path"] == TAB_SOCKET else self._stream
                await serve(scope, receive, send)
                return
            response = await self._answer(Request(scope, receive))
        except Refusal as refusal:
            response = refused(refusal)
        except RpcError as error:
            response = refused(Refusal("tool_failed", str(error)))
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        scope, path = request.scope, request.scope["path"]
        if static_files.is_file(path):
            return await static_files.serve(path)
        parts = path.split("/")[2:]
        method = "POST" if parts == ["session"] or (parts[0] == "b" and len(parts) > 2) else "GET"
        if request.method != method:
            return refused(Refusal("bad_method", f"This route takes {method}."), {"allow": method})
        if parts == ["session"]:
            ticket = (await read_object(request, MAX_TICKET_BYTES)).get("ticket")
            token = self._core.features[AdminFeature].tickets.redeem(
                ticket if isinstance(ticket, str) else ""
            )
            scope["state"]["authenticated"]()
            return reply({"token": token})
        self._authenticate(scope)
        body = await read_object(request, MAX_ACTION_BYTES)
        # Again, since a credential may be withdrawn while a body trickles in.
        with self._connect(scope) as (client, caller):
            client.working = True
            return await _while_connected(self._route(request, parts, body, caller), client, request.receive)

    def _authenticate(self, scope: Scope) -> Caller | None:
        """Return the operator for the viewer's token, or None for a client's. Otherwise refuse."""
        protocols = (name for name in scope.get("subprotocols", ()) if name.startswith("bearer."))
        token = bearer(scope["state"]["headers"]) or next(protocols, "").removeprefix("bearer.").encode()
        operator = None
        if token.startswith(PREFIX.encode()):
            operator = self._core.features[AdminFeature].tickets.holder(token.decode(errors="replace"))
        else:
            check_token(self._core, token)
        scope["state"]["authenticated"]()
        return operator

    @contextlib.contextmanager
    def _connect(self, scope: Scope) -> Iterator[tuple[HttpClient, Caller]]:
        """Count as a stateless client: keep the host from idling, and end when access is revoked."""
        operator = self._authenticate(scope)
        project = [] if operator else [pair for pair in parameters(scope) if pair[0] == "project"]
        client_scope = {"query_string": urlencode(project).encode(), "path_params": {}}
        with self._clients.connect(client_scope, "http", stateless=True) as client, client.listening():
            yield client, operator or client.caller

    async def _route(self, request: Request, parts: list[str], body: Json, caller: Caller) -> Response:
        match parts:
            case ["ribs"]:
                return reply({"ribs": await self._ribs.ribs(caller)})
            case ["openapi.json"]:
                return reply(openapi.document(self._ribs.endpoints(caller).values()))
            case ["snapshots"]:
                frames = map(self._snapshots.latest, self._snapshots.keys(caller))
                return reply({"snapshots": [frame.heading() for frame in frames]})
            case ["snapshots", *key]:
                return reply(await self._frame("/".join(key), caller))
        return await self._block(request, "/".join(parts[1:]), body, caller)

    async def _block(self, request: Request, name: str, body: Json, caller: Caller) -> Response:
        endpoint = self._ribs.endpoint(name, caller)
        declared = () if endpoint.action else query.properties(endpoint.schema)
        given = [pair for pair in parameters(request.scope) if pair[0] != "project" or pair[0] in declared]
        if endpoint.action and given:
            raise Refusal("bad_arguments", "An action takes no query.", "Send its arguments as the body.")
        call = Call(
            endpoint.spec.name, body if endpoint.action else query.arguments(given, endpoint.schema), caller
        )
        try:
            result = await self._core.executor.call(call)
        except Refusal as refusal:
            # A rib's own login failure must not look like the end of the caller's session.
            return refused(refusal, status=422 if refusal.code.startswith("unauthorized") else None)
        data = block_provenance.value_of(result)
        if endpoint.action:
            return reply(
                {"data": data, "meta": block_provenance.stamped(call, result)["_meta"][block_provenance.KEY]}
            )
        meta = result["_meta"][block_provenance.KEY]
        cached = {
            tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")
        }
        if cached & {meta["etag"], "*"}:
            return Response(status_code=304, headers={"etag": meta["etag"]})
        return reply({"data": data, "meta": meta}, headers={"etag": meta["etag"]})

    async def _frame(self, key: str, caller: Caller) -> Json:
        """Read the key's MCP resource, so that the same policies and the same ledger apply."""
        self._snapshots.require(key, caller)
        read = self._core.registry.source(SOURCE, caller).listing(caller).operations["resources/read"]
        # The operator's read is a read-only command: it skips the policies and is not recorded.
        tool = FunctionTool(replace(read.spec, operator_only=True), read.run) if caller.is_operator else read
        result = await self._core.executor.call(Call(read.spec.name, {"uri": uri_of(key)}, caller), tool)
        return dict(decode(result["contents"][0]["text"]))

    async def _stream(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._connect(scope) as (client, caller):
            if not (found := re.fullmatch(r"/api/snapshots/([^/]+)/ws", scope["path"])):
                raise Refusal("unknown_route", "No WebSocket is here.", "Use /api/snapshots/KEY/ws.")
            await receive()
            await _while_connected(self._frame(found[1], caller), client, receive)
            frames = partial(self._send_frames, found[1], caller, send)
            await _serve_socket(frames, client, scope, receive, send)

    async def _hold_tab(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A socket that carries nothing. Its end says that the tab has closed, however that happened."""
        with self._connect(scope) as (client, caller):
            if not caller.is_operator:
                raise Refusal("forbidden", "This WebSocket takes only the viewer's token.")
            await receive()
            with self._tabs.holding(caller):
                await _serve_socket(asyncio.Event().wait, client, scope, receive, send)

    async def _send_frames(self, key: str, caller: Caller, send: Send) -> None:
        """Send frames until the key is gone. A slow client skips to the latest frame."""
        changed = asyncio.Event()
        stop = self._snapshots.watch(key, caller, changed.set)
        try:
            while self._snapshots.shows(key, caller):
                changed.clear()
                frame = self._snapshots.latest(key).to_json(self._core.redactor.results)
                await send({"type": "websocket.send", "text": encode(frame).decode()})
                await changed.wait()
        finally:
            stop()


async def _serve_socket(
    work: Callable[[], Awaitable[object]], client: HttpClient, scope: Scope, receive: Receive, send: Send
) -> None:
    """Accept a WebSocket, and close it when the work ends."""
    subprotocol = SUBPROTOCOL if SUBPROTOCOL in scope["subprotocols"] else None
    with contextlib.suppress(Refusal, OSError):  # Either end has left.
        await send({"type": "websocket.accept", "subprotocol": subprotocol})
        with contextlib.suppress(Refusal):
            await _while_connected(work(), client, receive)
        await send({"type": "websocket.close", "code": GOING_AWAY})


async def _while_connected(work: Awaitable[T], client: HttpClient, receive: Receive) -> T:
    """Await the work, and cancel it if the client disconnects or its access is revoked."""

    async def disconnected() -> None:
        while not (await receive())["type"].endswith(".disconnect"):
            pass

    async def revoked() -> None:
        while client.stream and not client.ended:
            await client.stream.wait()

    task = asyncio.ensure_future(work)
    tasks = [task, asyncio.create_task(disconnected()), asyncio.create_task(revoked())]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for each in tasks:
            each.cancel()
    if task in done:
        return task.result()
    raise Refusal("host_ended", "The request was cancelled: the token was rotated, or the port is closing.")

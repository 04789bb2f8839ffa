"""Streamable HTTP, in both eras.

A request is answered with plain JSON if its reply is the first thing said, and comes soon. Otherwise the
response becomes an event stream. A handshake client has a session, which outlives a dropped response.
A stateless client has none, and cancels by hanging up.
"""

import asyncio
from weakref import WeakValueDictionary

from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import INVALID_REQUEST, RpcError, id_in_use
from keelson_mcp.protocol.framing import Line, Malformed, is_long_line, read
from keelson_mcp.protocol.peer import failure
from keelson_mcp.transports.http import stateless
from keelson_mcp.transports.http.clients import HttpClient, HttpClients
from keelson_mcp.transports.http.messages import Extra, Headers, read_body, respond
from keelson_mcp.transports.http.outbox import Outbox

QUICK_SECONDS = 0.02
"""Most calls end sooner, and are spared the task that watches for a hang-up."""
SILENCE_SECONDS = 10.0
"""No response is silent for longer, so that no client takes a slow call for a dead host."""

_SESSION = b"mcp-session-id"
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache, no-transform")]


class Streamable:
    def __init__(self, clients: HttpClients) -> None:
        self._clients = clients
        self._parsing: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, method = scope["state"]["headers"], scope["method"]
        if method == "POST":
            await self._post(scope, headers, receive, send)
        elif method not in ("GET", "DELETE") or _SESSION not in headers or stateless.is_announced(headers):
            remedy = "Only a session that `initialize` opened has GET and DELETE."
            raise Refusal("bad_method", "Send MCP messages with POST.", remedy)
        elif method == "DELETE":
            self._clients.end(self._clients.session(scope, headers[_SESSION]), "its session was deleted")
            await respond(send, 200)
        else:
            _check_accept(headers, b"text/event-stream")
            with self._clients.session(scope, headers[_SESSION]).listening() as outbox:
                watch = asyncio.create_task(_close_on_hang_up(receive, outbox))
                try:
                    await _stream(outbox, send)
                finally:
                    watch.cancel()

    async def _post(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
            raise Refusal(
                "bad_media_type", "The body must be JSON.", "Send `Content-Type: application/json`."
            )
        _check_accept(headers, b"application/json", b"text/event-stream")
        revocations = self._clients.revocations
        message = await self._parse(await read_body(headers, receive), headers.get(_SESSION))
        if self._clients.revocations != revocations:
            raise Refusal("unauthorized", "Access was withdrawn while the request was arriving.")
        if isinstance(message, Malformed):
            if message.is_reply and _SESSION in headers:
                self._clients.session(scope, headers[_SESSION]).session.receive(message)
            await respond(send, 400, encode(failure(None if message.is_reply else message.id, message.error)))
            return
        try:
            if stateless.is_meant(headers, message):
                await self._post_stateless(scope, headers, message, receive, send)
            else:
                await self._post_in_session(scope, headers, message, receive, send)
        except RpcError as error:
            status = stateless.STATUSES.get(error.code, 400)
            await respond(send, status, encode(failure(message.get("id"), error)))

    async def _parse(self, body: Line, session: bytes | None) -> Json | Malformed:
        """A session's messages keep their order, or a cancellation could overtake its long request."""
        if session is None or not (is_long_line(body) or session in self._parsing):
            return await read(body)
        async with self._parsing.setdefault(session, asyncio.Lock()):
            return await read(body)

    async def _post_stateless(
        self, scope: Scope, headers: Headers, message: Json, receive: Receive, send: Send
    ) -> None:
        stateless.check(headers, message)
        if "id" not in message:
            # Even a cancellation is dropped: its id could be any caller's.
            await respond(send, 202)
            return
        with self._clients.visit(scope, "http", stateless=True) as client:
            params = message["params"]
            if message["method"] == "tools/call" and isinstance(params.get("name"), str):
                schema = await client.session.input_schema(params["name"])
                stateless.check_arguments(headers, schema, params.get("arguments"))
            await _answer(client, message, receive, send, stateless.STATUSES)

    async def _post_in_session(
        self, scope: Scope, headers: Headers, message: Json, receive: Receive, send: Send
    ) -> None:
        method = message.get("method")
        if method == "initialize" and "id" in message:
            client = self._clients.open_session(scope)
            await _answer(client, message, receive, send, {}, [(_SESSION, client.session_id)])
            return
        if _SESSION not in headers:
            raise RpcError(INVALID_REQUEST, "The Mcp-Session-Id header is missing. Send `initialize` first.")
        client = self._clients.session(scope, headers[_SESSION])
        if method is not None and "id" in message:
            await _answer(client, message, receive, send, {})
            return
        client.session.receive(message)
        if method == "notifications/cancelled":
            id = (message.get("params") or {}).get("requestId")
            if isinstance(id, int | str) and id in client.replies:
                client.replies[id].close()
        await respond(send, 202)


def _check_accept(headers: Headers, *kinds: bytes) -> None:
    accepted = headers.get(b"accept", b"*/*").lower()
    if b"*/*" not in accepted and not all(kind in accepted for kind in kinds):
        remedy = f"Send `Accept: {b', '.join(kinds).decode()}`."
        raise Refusal(
            "not_acceptable", "The Accept header rules out a form that the answer may take.", remedy
        )


async def _answer(
    client: HttpClient,
    request: Json,
    receive: Receive,
    send: Send,
    statuses: dict[int, int],
    extra: Extra = (),
) -> None:
    """`statuses` gives the HTTP status of a reply that is an error, by its code."""
    id, outbox, watch = request["id"], Outbox(), None
    status: int | None = None
    if client.ended:
        raise Refusal("unknown_session", "The session has ended.", "Connect again.")
    if id in client.replies:
        raise id_in_use(id)

    def say(message: Json) -> None:
        nonlocal status
        if "method" not in message:
            outbox.put(message)
            outbox.close()
            status = statuses.get(message["error"]["code"], 200) if "error" in message else 200
        elif outbox.closed:
            client.tell(message)
        else:
            outbox.put(message)

    client.replies[id] = outbox
    try:
        client.session.receive(request, say)
        if not (await outbox.wait(QUICK_SECONDS) and status and len(outbox.waiting) == 1):
            watch = asyncio.create_task(_close_on_hang_up(receive, outbox))
            await outbox.wait(SILENCE_SECONDS)
        if status and len(outbox.waiting) == 1:
            await respond(send, status, outbox.take(), extra)
        else:
            await _stream(outbox, send, extra)
    finally:
        del client.replies[id]
        client.last_seen = asyncio.get_running_loop().time()
        outbox.close()
        if watch:
            watch.cancel()


async def _close_on_hang_up(receive: Receive, outbox: Outbox) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    outbox.close()


async def _stream(outbox: Outbox, send: Send, extra: Extra = ()) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": [*_EVENTS, *extra]})
    while outbox.waiting or not outbox.closed:
        if outbox.waiting:
            event = b"event: message\ndata: %b\n\n" % outbox.take()
        elif await outbox.wait(SILENCE_SECONDS):
            continue
        else:
            event = b": keep-alive\n\n"
        await send({"type": "http.response.body", "body": event, "more_body": True})
    await send({"type": "http.response.body"})

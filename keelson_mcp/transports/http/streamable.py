"""Streamable HTTP, for handshake and stateless clients.

A request gets plain JSON if its reply is the first message and comes soon. Otherwise the response is an event
stream. A handshake client has a session, which outlives a dropped response. A stateless client has none, and
cancels by disconnecting.
"""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack
from uuid import uuid4
from weakref import WeakValueDictionary

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol.errors import INVALID_REQUEST, RpcError, id_in_use
from keelson_mcp.protocol.framing import Batch, Line, Malformed, is_long_line, read
from keelson_mcp.protocol.peer import failure, is_request
from keelson_mcp.transports.http import stateless
from keelson_mcp.transports.http.clients import HttpClient, HttpClients
from keelson_mcp.transports.http.messages import Headers, check_content_type, json_response, read_body
from keelson_mcp.transports.http.outbox import Outbox

SILENCE_SECONDS = 10.0
"""No response is silent for longer, so that no client mistakes a slow call for a dead host."""

_SESSION = b"mcp-session-id"
_EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache, no-transform"}


class Streamable:
    def __init__(self, clients: HttpClients) -> None:
        self._clients = clients
        self._parsing: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with ExitStack() as stack:  # Holds what must last until the response is sent.
            response = await self._handle(Request(scope, receive), stack)
            await response(scope, receive, send)

    async def _handle(self, request: Request, stack: ExitStack) -> Response:
        headers, method = request.state.headers, request.method
        if method == "POST":
            return await self._post(request, stack)
        if (
            method not in ("GET", "DELETE")
            or _SESSION not in headers
            or stateless.has_version_header(headers)
        ):
            remedy = "Only a session that `initialize` opened has GET and DELETE."
            raise Refusal("bad_method", "Send MCP messages with POST.", remedy)
        if method == "DELETE":
            self._clients.end(self._client(request), "its session was deleted")
            return Response()
        _check_accept(headers, b"text/event-stream")
        outbox = stack.enter_context(self._client(request).listening())
        stack.callback(asyncio.create_task(_close_on_disconnect(request, outbox)).cancel)
        return StreamingResponse(_events(outbox), headers=_EVENT_HEADERS)

    def _client(self, request: Request) -> HttpClient:
        return self._clients.session(request.scope, request.state.headers[_SESSION])

    async def _post(self, request: Request, stack: ExitStack) -> Response:
        headers = request.state.headers
        check_content_type(request)
        _check_accept(headers, b"application/json", b"text/event-stream")
        revocations = self._clients.revocations
        message = await self._parse(await read_body(request, MAX_MESSAGE_BYTES), headers.get(_SESSION))
        if self._clients.revocations != revocations:
            raise Refusal("unauthorized", "Access was withdrawn while the request was arriving.")
        if isinstance(message, Batch) and _SESSION in headers and self._client(request).session.takes_batches:
            return await _answer_batch(self._client(request), request, message, stack)
        if isinstance(message, Malformed):
            if message.is_reply and _SESSION in headers:
                self._client(request).session.receive(message)
            return json_response(failure(None if message.is_reply else message.id, message.error), 400)
        try:
            post = self._post_stateless if stateless.applies_to(headers, message) else self._post_in_session
            return await post(request, message, stack)
        except RpcError as error:
            return json_response(failure(message.get("id"), error), stateless.STATUSES.get(error.code, 400))

    async def _parse(self, body: Line, session: bytes | None) -> Json | Malformed:
        """A session's messages keep their order, or a cancellation could overtake its long request."""
        if session is None or not (is_long_line(body) or session in self._parsing):
            return await read(body)
        async with self._parsing.setdefault(session, asyncio.Lock()):
            return await read(body)

    async def _post_stateless(self, request: Request, message: Json, stack: ExitStack) -> Response:
        stateless.check(request.state.headers, message)
        if "id" not in message:
            # Even a cancellation is dropped: its id could be any caller's.
            return Response(status_code=202)
        client = stack.enter_context(self._clients.connect(request.scope, "http", stateless=True))
        params = message["params"]
        if message["method"] == "tools/call" and isinstance(params.get("name"), str):
            schema = await client.session.input_schema(params["name"])
            stateless.check_arguments(request.state.headers, schema, params.get("arguments"))
        return await _answer(client, request, message, stack, stateless.STATUSES)

    async def _post_in_session(self, request: Request, message: Json, stack: ExitStack) -> Response:
        method = message.get("method")
        if method == "initialize" and "id" in message:
            client = self._clients.open_session(request.scope)
            response = await _answer(client, request, message, stack)
            response.raw_headers.append((_SESSION, client.session_id))
            return response
        if _SESSION not in request.state.headers:
            raise RpcError(INVALID_REQUEST, "The Mcp-Session-Id header is missing. Send `initialize` first.")
        client = self._client(request)
        if method is not None and "id" in message:
            return await _answer(client, request, message, stack)
        client.session.receive(message)
        _end_cancelled_response(client, message)
        return Response(status_code=202)


def _end_cancelled_response(client: HttpClient, message: Json | Malformed) -> None:
    if isinstance(message, dict) and message.get("method") == "notifications/cancelled":
        id = (message.get("params") or {}).get("requestId")
        if isinstance(id, int | str) and id in client.replies:
            client.replies[id].close()


async def _answer_batch(client: HttpClient, request: Request, batch: Batch, stack: ExitStack) -> Response:
    for member in batch.members:
        _end_cancelled_response(client, member)
    if any(is_request(each) if isinstance(each, dict) else not each.is_reply for each in batch.members):
        return await _answer(client, request, batch, stack)
    client.session.receive(batch)
    return Response(status_code=202)


def _check_accept(headers: Headers, *kinds: bytes) -> None:
    accepted = headers.get(b"accept", b"*/*").lower()
    if b"*/*" not in accepted and not all(kind in accepted for kind in kinds):
        remedy = f"Send `Accept: {b', '.join(kinds).decode()}`."
        raise Refusal(
            "not_acceptable", "The Accept header rules out a form that the answer may take.", remedy
        )


async def _answer(
    client: HttpClient,
    request: Request,
    message: Json | Batch,
    stack: ExitStack,
    statuses: Mapping[int, int] = {},
) -> Response:
    """Run a JSON-RPC request or batch. `statuses` maps the code of an error reply to its HTTP status."""
    outbox = Outbox()
    id = f"batch-{uuid4()}" if isinstance(message, Batch) else message["id"]
    status: int | None = None
    if client.ended:
        raise Refusal("unknown_session", "The session has ended.", "Connect again.")
    if id in client.replies:
        raise id_in_use(id)

    def send(outgoing: Json) -> None:
        nonlocal status
        if "method" not in outgoing:
            outbox.put(outgoing)
            outbox.close()
            status = statuses.get(outgoing["error"]["code"], 200) if "error" in outgoing else 200
        elif outbox.closed:
            client.send(outgoing)
        else:
            outbox.put(outgoing)

    @stack.callback
    def finish() -> None:
        del client.replies[id]
        client.last_seen = asyncio.get_running_loop().time()
        outbox.close()

    client.replies[id] = outbox
    stack.callback(asyncio.create_task(_close_on_disconnect(request, outbox)).cancel)
    if isinstance(message, Batch):  # It gets no reply if all its requests are cancelled.
        client.session.receive_batch(message, send).add_done_callback(lambda _: outbox.close())
    else:
        client.session.receive(message, send)
    await outbox.wait(SILENCE_SECONDS)
    if status and len(outbox.waiting) == 1:
        return Response(outbox.take(), status, media_type="application/json")
    return StreamingResponse(_events(outbox), headers=_EVENT_HEADERS)


async def _close_on_disconnect(request: Request, outbox: Outbox) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    outbox.close()


async def _events(outbox: Outbox) -> AsyncIterator[bytes]:
    while outbox.waiting or not outbox.closed:
        if outbox.waiting:
            yield b"event: message\ndata: %b\n\n" % outbox.take()
        elif not await outbox.wait(SILENCE_SECONDS):
            yield b": keep-alive\n\n"

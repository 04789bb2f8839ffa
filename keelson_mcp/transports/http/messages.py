"""Reading a request and writing a whole response, on bare ASGI, since every call pays for them."""

from collections.abc import Iterable

from starlette.types import Receive, Scope, Send

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from keelson_mcp.protocol.peer import failure

Headers = dict[bytes, bytes]
Extra = Iterable[tuple[bytes, bytes]]

_STATUSES = {
    "bad_arguments": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "bad_method": 405,
    "not_acceptable": 406,
    "too_large": 413,
    "bad_media_type": 415,
}
_EXTRA = {401: [(b"www-authenticate", b'Bearer realm="keelson-mcp"')], 405: [(b"allow", b"POST")]}


def headers_of(scope: Scope) -> Headers:
    """A repeated header becomes a list on separate lines, which matches nothing that is checked."""
    headers: Headers = {}
    for name, value in scope["headers"]:
        name = name.lower()
        headers[name] = headers[name] + b"\n" + value if name in headers else value
    return headers


async def read_body(headers: Headers, receive: Receive) -> bytearray:
    body, declared = bytearray(), int(headers.get(b"content-length", 0))
    while max(declared, len(body)) <= MAX_MESSAGE_BYTES:
        event = await receive()
        if event["type"] != "http.request":
            raise Refusal("bad_arguments", "The request ended early.")
        body += event["body"]
        if not event["more_body"] and len(body) <= MAX_MESSAGE_BYTES:
            return body
    raise Refusal("too_large", f"The message is too large: the limit is {MAX_MESSAGE_BYTES >> 20} MiB.")


async def respond(send: Send, status: int, body: bytes = b"", extra: Extra = (), kind: str = "http") -> None:
    headers = [(b"content-length", b"%d" % len(body)), *extra]
    if body:
        headers.append((b"content-type", b"application/json"))
    await send({"type": f"{kind}.response.start", "status": status, "headers": headers})
    await send({"type": f"{kind}.response.body", "body": body})


async def refuse(scope: Scope, send: Send, refusal: Refusal) -> None:
    """The body is a JSON-RPC error, since that is what MCP clients show to their users."""
    status = 404 if refusal.code.startswith("unknown_") else _STATUSES.get(refusal.code, 503)
    code = INVALID_REQUEST if status < 500 else INTERNAL_ERROR
    body = encode(failure(None, RpcError(code, str(refusal), {"code": refusal.code})))
    kind = "http" if scope["type"] == "http" else "websocket.http"
    await respond(send, status, body, _EXTRA.get(status, ()), kind)

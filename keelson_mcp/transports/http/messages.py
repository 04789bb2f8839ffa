"""Reads the headers and the body of a request, and builds MCP's JSON responses."""

from collections.abc import Mapping

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Scope

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import INTERNAL_ERROR, INVALID_REQUEST, RpcError
from keelson_mcp.protocol.peer import failure

Headers = dict[bytes, bytes]

_STATUSES = {
    "bad_arguments": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "bad_method": 405,
    "not_acceptable": 406,
    "too_large": 413,
    "bad_media_type": 415,
}
_HEADERS = {401: {"www-authenticate": 'Bearer realm="keelson-mcp"'}, 405: {"allow": "POST"}}


def headers_of(scope: Scope) -> Headers:
    """The values of a repeated header are joined by newlines, so that they pass no check."""
    headers: Headers = {}
    for name, value in scope["headers"]:
        headers[name] = headers[name] + b"\n" + value if name in headers else value
    return headers


async def read_body(request: Request, limit: int) -> bytearray:
    body, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= limit:
        try:
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    break
        except ClientDisconnect:
            raise Refusal("bad_arguments", "The request ended early.") from None
    if max(declared, len(body)) > limit:
        size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
        raise Refusal("too_large", f"The message is too large: the limit is {size}.")
    return body


def check_content_type(request: Request) -> None:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise Refusal("bad_media_type", "The body must be JSON.", "Send `Content-Type: application/json`.")


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(value), status, headers, "application/json")


def refusal_response(refusal: Refusal) -> Response:
    """The body is a JSON-RPC error, since that is what MCP clients show to their users."""
    status = 404 if refusal.code.startswith("unknown_") else _STATUSES.get(refusal.code, 503)
    code = INVALID_REQUEST if status < 500 else INTERNAL_ERROR
    error = RpcError(code, str(refusal), {"code": refusal.code})
    return json_response(failure(None, error), status, _HEADERS.get(status))

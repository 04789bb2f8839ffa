"""Reads and writes the JSON of the viewer's routes, and maps each refusal to an HTTP status."""

from collections.abc import Mapping
from urllib.parse import parse_qsl

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Scope

from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.http.messages import check_content_type, json_response, read_body

_STATUSES = {
    400: ("bad_arguments",),
    401: ("unauthorized",),
    403: ("forbidden", "denied"),
    404: ("unknown_",),
    405: ("bad_method",),
    413: ("too_large",),
    415: ("bad_media_type",),
    500: ("tool_failed", "bad_output", "bad_reply", "bad_view", "output_too_large"),
    503: ("host_", "ledger_", "server_", "rib_", "no_sandbox", "spawn_failed"),
    504: ("timeout",),
}
"""Keyed by status, the prefixes of its codes. Any other code is a rib's own, and gets 422."""
_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def reply(value: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return json_response(value, status, {**_HEADERS, **headers})


def refused(refusal: Refusal, headers: Mapping[str, str] = {}, status: int | None = None) -> Response:
    status = status or next(
        (status for status, codes in _STATUSES.items() if refusal.code.startswith(codes)), 422
    )
    challenge = {"www-authenticate": 'Bearer realm="keelson-mcp"'} if status == 401 else {}
    body = {"error": refusal.message, "code": refusal.code, "remedy": refusal.remedy}
    return reply(body, status, {**challenge, **headers})


def parameters(scope: Scope) -> list[tuple[str, str]]:
    try:
        return parse_qsl(scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except UnicodeError:
        raise Refusal("bad_arguments", "The query is not UTF-8.", "Percent-encode it as UTF-8.") from None


async def read_object(request: Request, limit: int) -> Json:
    """An empty body is an object with no members."""
    if body := await read_body(request, limit):
        check_content_type(request)
    try:
        value = decode(body.decode("utf-8-sig") or "{}")
    except (ValueError, RecursionError) as error:
        raise Refusal("bad_arguments", f"The body is not JSON: {error}.") from None
    if not isinstance(value, dict):
        raise Refusal("bad_arguments", "The body must be a JSON object.", 'Write it as {"name": value}.')
    return value

"""Checks a stateless HTTP request: it needs an envelope, and headers that mirror its body.

A proxy may route or allow a request by those headers, so a request whose body disagrees is refused.
"""

import re
from decimal import Decimal

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.errors import (
    HEADER_MISMATCH,
    INVALID_REQUEST,
    METHOD_NOT_FOUND,
    MISSING_CAPABILITY,
    UNSUPPORTED_VERSION,
    RpcError,
    no_envelope,
    unsupported_version,
)
from keelson_mcp.protocol.headers import NAMED_BY, header_text, mirrored
from keelson_mcp.transports.http.messages import Headers

STATUSES = {METHOD_NOT_FOUND: 404, HEADER_MISMATCH: 400, MISSING_CAPABILITY: 400, UNSUPPORTED_VERSION: 400}
"""The errors that have an HTTP status of their own, whoever raised them."""

_VERSION = b"mcp-protocol-version"
_HANDSHAKES = {None, *(version.encode() for version in versions.HANDSHAKE_VERSIONS)}
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def has_version_header(headers: Headers) -> bool:
    """Whether the header names a stateless version. An unknown one counts, to get the right error."""
    return headers.get(_VERSION) not in _HANDSHAKES


def applies_to(headers: Headers, message: Json) -> bool:
    method = message.get("method")
    enveloped = method == "server/discover" or (
        method != "initialize" and versions.VERSION_KEY in _meta(message)
    )
    return enveloped or has_version_header(headers)


def check(headers: Headers, message: Json) -> None:
    """Raise `RpcError` for the first rule that a message breaks, in the order that the protocol gives."""
    if "method" not in message:
        raise RpcError(INVALID_REQUEST, "A stateless client sends only requests and notifications.")
    method, version = message["method"], headers.get(_VERSION, b"").decode("latin-1")
    if "id" in message:
        meta = _meta(message)
        if versions.VERSION_KEY not in meta or not isinstance(meta.get(versions.CAPABILITIES_KEY), dict):
            raise no_envelope()
        if version != meta[versions.VERSION_KEY]:
            raise _mismatch("MCP-Protocol-Version", "the version in _meta")
        if headers.get(b"mcp-method", b"").decode("latin-1") != method:
            raise _mismatch("Mcp-Method", "the method")
        name = message["params"].get(NAMED_BY[method]) if method in NAMED_BY else None
        if name is not None and header_text(headers.get(b"mcp-name")) != name:
            raise _mismatch("Mcp-Name", f"the parameter {NAMED_BY[method]!r}")
    if version != versions.STATELESS:
        raise unsupported_version(version)
    if method == "initialize":
        raise RpcError(METHOD_NOT_FOUND, f"Method not found: {versions.STATELESS} has no initialize.")


def check_arguments(headers: Headers, schema: Json | None, arguments: object) -> None:
    """Each argument that a tool marks with `x-mcp-header` must equal its header, or both must be absent."""
    for name, key, value in mirrored(schema, arguments):
        header = headers.get(name.lower().encode())
        if not (_agree(header_text(header), value) if header is not None else not _is_scalar(value)):
            raise _mismatch(name, f"the argument {key!r}")


def _is_scalar(value: object) -> bool:
    return isinstance(value, str | int | float | Decimal)


def _agree(text: str | None, value: object) -> bool:
    if text is None or not _is_scalar(value):
        return False
    if isinstance(value, bool):
        return text == str(value).lower()
    if isinstance(value, str):
        return text == value
    return bool(_NUMBER.fullmatch(text)) and Decimal(text) == Decimal(str(value))


def _meta(message: Json) -> Json:
    meta = (message.get("params") or {}).get("_meta") if "method" in message else None
    return meta if isinstance(meta, dict) else {}


def _mismatch(header: str, what: str) -> RpcError:
    return RpcError(HEADER_MISMATCH, f"The {header} header is missing, or does not match {what}.")

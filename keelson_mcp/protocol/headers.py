"""Which parts of a stateless request are repeated in HTTP headers, and how their values are written."""

import base64
import re
from collections.abc import Iterator

from keelson_mcp.contract.json import Json

HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
NAMED_BY = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"} | dict.fromkeys(
    ("tasks/get", "tasks/update", "tasks/cancel"), "taskId"
)
"""The parameter that `Mcp-Name` repeats, by method."""
_MARK = "x-mcp-header"
_WRAPPED = re.compile(rb"=\?base64\?(.*)\?=")


def _marked(schema: object, arguments: object) -> Iterator[tuple[str, Json, object]]:
    """Yield (argument name, its schema, value) for each property that is marked `x-mcp-header`."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    for key, inner in properties.items() if isinstance(properties, dict) else ():
        if isinstance(inner, dict):
            value = arguments.get(key) if isinstance(arguments, dict) else None
            if _MARK in inner:
                yield key, inner, value
            yield from _marked(inner, value)


def _fault(marked: Json) -> str | None:
    if not (isinstance(marked[_MARK], str) and HEADER_NAME.fullmatch(marked[_MARK])):
        return "is not a header's name"
    if marked.get("type") not in ("string", "integer", "boolean"):
        return "is not on a string, integer or boolean"
    return None


def mirrored(schema: object, arguments: object) -> Iterator[tuple[str, str, object]]:
    """Yield (header, argument name, value) for each argument that the schema marks `x-mcp-header`."""
    for key, inner, value in _marked(schema, arguments):
        if not _fault(inner):
            yield f"Mcp-Param-{inner[_MARK]}", key, value


def invalid_mark(schema: object) -> str | None:
    """What is wrong with a schema's `x-mcp-header` marks, if anything."""
    seen: set[str] = set()
    for key, inner, _ in _marked(schema, None):
        name = str(inner[_MARK]).lower()
        if fault := _fault(inner) or (name in seen and "repeats another"):
            return f"the {_MARK} of {key!r:.100} {fault}"
        seen.add(name)
    return None


def header_value(text: str) -> str:
    """Encode text for a header: in base64, unless it would arrive unchanged as it is."""
    if (
        text.isascii()
        and text.isprintable()
        and text == text.strip()
        and not _WRAPPED.fullmatch(text.encode())
    ):
        return text
    return f"=?base64?{base64.b64encode(text.encode(errors='replace')).decode()}?="


def header_text(header: bytes | None) -> str | None:
    """Decode a header's value. Returns None if it is absent, repeated or malformed."""
    if header is None or b"\n" in header:
        return None
    try:
        if not (wrapped := _WRAPPED.fullmatch(header)):
            return header.decode("ascii")
        raw = base64.b64decode(wrapped[1], validate=True)
        return raw.decode() if base64.b64encode(raw) == wrapped[1] else None
    except ValueError:
        return None

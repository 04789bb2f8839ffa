"""Lossless JSON, for values that the host relays.

Integers of any size, numbers that a float would round and lone surrogates all survive a round trip.
"""

from decimal import Decimal
from typing import Any

import msgspec
import simplejson

from keelson_mcp.contract.refusal import Refusal

Json = dict[str, Any]
DENIED = "keelson/denied"
"""In a result's `_meta`, what the sandbox denied during the call."""


def _number(text: str) -> float | Decimal:
    value = float(text)
    if repr(value) == text:
        return value
    exact = Decimal(text)
    return value if Decimal(repr(value)) == exact else exact


# msgspec is several times faster, but rejects lone surrogates and the NaN that Python
# peers write. NaN is not JSON, and other peers cannot read it, so it is encoded as null.
_decode = msgspec.json.Decoder(float_hook=_number).decode
_encode = msgspec.json.Encoder(decimal_format="number").encode
_decode_any = simplejson.JSONDecoder(parse_float=_number, allow_nan=True).decode
_encode_any = simplejson.JSONEncoder(
    separators=(",", ":"), ignore_nan=True, namedtuple_as_object=False
).encode


def decode(text: bytes | bytearray | str) -> Any:
    """Parse JSON. Raises `ValueError`, or `RecursionError` for extreme nesting."""
    try:
        try:
            return _decode(text)
        except ValueError:
            return _decode_any(text if isinstance(text, str) else text.decode())
    except ArithmeticError as error:
        raise ValueError("a number's exponent is out of range") from error


def encode(value: object) -> bytes:
    """Compact JSON on one line. It is ASCII, so a given text has one spelling for the redactor to find."""
    try:
        if (encoded := _encode(value)).isascii() and b"\x7f" not in encoded:
            return encoded
    except (ValueError, TypeError):
        pass
    return _encode_any(value).encode()


def size_of(value: object) -> int:
    """The size of the value as compact, unescaped UTF-8 JSON. It never exceeds the size from `encode`."""
    size, waiting = 0, [value]
    while waiting:
        if isinstance(item := waiting.pop(), str):
            size += 2 + (len(item) if item.isascii() else len(item.encode(errors="replace")))
        elif isinstance(item, dict | list | tuple):
            members = [*item, *item.values()] if isinstance(item, dict) else item
            size += 1 + max(1, len(members))
            waiting += members
        else:
            size += len(encode(item))
    return size


def to_text(value: object, indent: int | None = None, *, compact: bool = False) -> str:
    """JSON for a model or a person to read."""
    separators = (",", ":") if compact else None
    return simplejson.dumps(value, ensure_ascii=False, ignore_nan=True, indent=indent, separators=separators)


def well_formed(text: str) -> str:
    """Replace lone surrogates. JSON and file names can hold them, but SQLite and tokenizers refuse them."""
    return text.encode(errors="replace").decode()


def text_result(text: str) -> Json:
    """A tool's result that is only text."""
    return {"content": [{"type": "text", "text": text}]}


def structured_result(value: object) -> Json:
    """A tool result with structured content, and the same as text for clients that read only text."""
    return text_result(to_text(value)) | {"structuredContent": value}


def refusal_result(refusal: Refusal) -> Json:
    """A refusal as a tool result: text for a model, and its fields in `_meta` for programs."""
    parts = {"code": refusal.code, "message": refusal.message, "remedy": refusal.remedy}
    return text_result(str(refusal)) | {"isError": True, "_meta": {"keelson/refusal": parts}}


def text_of(result: Json) -> str:
    """The text parts of a tool's result."""
    return "\n".join(part["text"] for part in result.get("content", ()) if part.get("type") == "text")

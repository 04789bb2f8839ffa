"""From bytes to JSON-RPC messages, within stated limits.

A message that cannot be used becomes a `Malformed`, with its id wherever that can still be read, so
that its own request fails and nothing else does.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.errors import INVALID_REQUEST, PARSE_ERROR, RpcError
from keelson_mcp.protocol.versions import MAX_BATCH, WITH_BATCHES

MAX_DEPTH = 128
EDGE_BYTES = 1024

_SCALAR = rb'(?:"(?:[^"\\]|\\.)*"|[\w.+-]+)'
_MEMBER = rb'\s*"\w+"\s*:\s*' + _SCALAR + rb"\s*"
# A message has one nested member, so its id lies among the plain ones at its start or its end.
_HEAD = re.compile(rb"\s*\{(?:" + _MEMBER + rb',)*(?:\s*"\w+"\s*:)?')
_TAIL = re.compile(rb"(?:," + _MEMBER + rb")+\}\s*\Z")
_BATCH = re.compile(rb"\[\s*\{")
_ID = re.compile(rb'"id"\s*:\s*(' + _SCALAR + rb")")


@dataclass(frozen=True, slots=True)
class Malformed:
    code: int
    problem: str
    id: int | str | None = None
    is_reply: bool = False
    start: bytes = b""
    """How the line began, for a log."""

    @property
    def error(self) -> RpcError:
        """The error to send back."""
        return RpcError(self.code, f"Refused: {self.problem}.")


@dataclass(frozen=True, slots=True)
class Batch(Malformed):
    """An array of messages. It is refused like any malformed message, except where batches are expected."""

    members: tuple[Json | Malformed, ...] = ()


def members_of(message: Json | Malformed) -> tuple[Json | Malformed, ...]:
    return message.members if isinstance(message, Batch) else (message,)


Line = bytes | bytearray | Malformed
"""A message's JSON, or why it was not kept."""


def _salvage(code: int, problem: str, start: bytes, end: bytes) -> Malformed:
    head, tail = _HEAD.match(start), _TAIL.search(end)
    members = head[0] + (tail[0] if tail else b"") if head else b""
    found = _ID.search(members)
    try:
        id = decode(found[1]) if found else None
    except ValueError:
        id = None
    is_reply = b'"result"' in members or b'"error"' in members
    return Malformed(code, problem, id if type(id) in (int, str) else None, is_reply, start)


def too_large(start: bytes, end: bytes) -> Malformed:
    return _salvage(
        INVALID_REQUEST, f"the message is too large: the limit is {MAX_MESSAGE_BYTES >> 20} MiB", start, end
    )


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        level = [inner for group in members for inner in group if isinstance(inner, dict | list)]  # type: ignore[attr-defined]
        if not level:
            return False
    return True


def _shape_problem(message: object) -> str | None:
    if not isinstance(message, dict):
        return "it is not an object"
    if "method" in message:
        if not isinstance(message["method"], str):
            return "its method is not a string"
        if "id" in message and type(message["id"]) not in (int, str):
            return "its id is neither a string nor an integer"
        if not isinstance(message.get("params") or {}, dict):
            return "its params are not an object"
        return None
    if message.get("error") is not None:
        return None
    if "result" not in message:
        return "it has no method, result or error"
    return None if isinstance(message["result"], dict) else "its result is not an object"


def is_long_line(line: Line) -> bool:
    return not isinstance(line, Malformed) and len(line) > large_json.LONG_BYTES


async def read(line: Line) -> Json | Malformed:
    """`parse`, without holding up the event loop."""
    return await large_json.in_thread(parse, line) if is_long_line(line) else parse(line)


def _decode(line: bytes | bytearray) -> object:
    if len(line) > large_json.LONG_BYTES:
        return large_json.decode(line, MAX_DEPTH)
    message = decode(line)
    # Counting brackets lets most lines skip the walk.
    if line.count(b"{") + line.count(b"[") > MAX_DEPTH and _is_too_deep(message):
        raise RecursionError
    return message


def _decode_repairing_replies(line: bytes | bytearray) -> object:
    """Replace invalid UTF-8 with U+FFFD, as clients do. A request is refused, since nothing has run."""
    try:
        return _decode(line)
    except ValueError:
        if (repaired := line.decode(errors="replace").encode()) == line:
            raise
        message = _decode(repaired)
        if isinstance(message, dict) and not message.keys() >= {"method", "id"}:
            return message
        raise


def _checked(message: object, line: bytes | bytearray) -> Json | Malformed:
    if (fault := _shape_problem(message)) is None:
        return cast(Json, message)
    members = message if isinstance(message, dict) else {}
    id = members.get("id") if type(members.get("id")) in (int, str) else None
    is_reply = "method" not in members and "result" in members
    return Malformed(
        INVALID_REQUEST, f"the message is invalid: {fault}", id, is_reply, bytes(line[:EDGE_BYTES])
    )


def parse(line: Line) -> Json | Malformed:
    """Parse one whole message."""
    if isinstance(line, Malformed):
        return line
    try:
        message = _decode_repairing_replies(line)
    except RecursionError:
        code, problem = INVALID_REQUEST, f"the message is nested too deep: the depth limit is {MAX_DEPTH}"
    except ValueError as error:
        code, problem = PARSE_ERROR, f"the message is not valid JSON: {error}"
    else:
        if not isinstance(message, list):
            return _checked(message, line)
        if 0 < len(message) <= MAX_BATCH:
            members = tuple(_checked(member, line) for member in message)
            problem = f"a batch needs a session in protocol version {WITH_BATCHES}"
            return Batch(INVALID_REQUEST, problem, start=bytes(line[:EDGE_BYTES]), members=members)
        code, problem = INVALID_REQUEST, f"a batch must have 1 to {MAX_BATCH} messages"
    return _salvage(code, problem, bytes(line[:EDGE_BYTES]), bytes(line[-EDGE_BYTES:]))


def _start_of_message(line: bytes | bytearray) -> int:
    """Where a message begins in a server's line, or the line's length if it holds none."""
    if line.startswith(b"{") or (_BATCH.match(line) and b'"jsonrpc"' in line):
        return 0
    return line.find(b"{") if b'"jsonrpc"' in line and b"{" in line else len(line)


class Lines:
    """Splits a stream into lines. It keeps only the two ends of a line that is over the limit."""

    def __init__(self, noise: Callable[[bytes], object] | None = None) -> None:
        """`noise` takes the text that a server prints between its messages, or just before one."""
        self._noise = noise
        self._partial = bytearray()
        self._overflowed: bytes | None = None

    def feed(self, data: bytes) -> list[Line]:
        *whole, rest = data.split(b"\n")
        lines: list[Line] = []
        for piece in whole:
            line: bytes | bytearray = piece
            if self._partial or len(piece) > MAX_MESSAGE_BYTES:
                self._buffer(piece)
                line, self._partial = self._partial, bytearray()
            if self._overflowed is not None:
                lines.append(too_large(self._overflowed, bytes(line)))
                self._overflowed = None
            elif self._noise and (start := _start_of_message(line)):
                self._noise(bytes(line[: min(start, EDGE_BYTES)]))
                lines += [line[start:]] if start < len(line) else []
            elif line and not line.isspace():
                lines.append(line)
        if rest:
            self._buffer(rest)
        return lines

    def _buffer(self, piece: bytes) -> None:
        self._partial += piece
        if self._overflowed is None and len(self._partial) > MAX_MESSAGE_BYTES:
            self._overflowed = bytes(self._partial[:EDGE_BYTES])
        if self._overflowed is not None:
            self._partial = self._partial[-EDGE_BYTES:]

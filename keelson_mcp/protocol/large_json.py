"""JSON that is too long to handle on the event loop.

A thread alone would not help: a codec holds the interpreter's lock until it is done, which for 60 MB is
seconds. So the thread cuts the JSON into pieces, and gives the codec one piece at a time.
"""

import asyncio
import io
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from keelson_mcp.contract import json
from keelson_mcp.contract.json import Json

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

LONG_BYTES = 2 * 1024 * 1024
"""Shorter JSON is handled whole on the loop, which is several times faster. At worst that takes 0.1 s."""
PIECE_BYTES = 16 * 1024

_MEMBER_BYTES = 16
"""A rough size for a member's key, punctuation and number."""
_MEMBERS_AT_ONCE = 512
_NESTING_AT_ONCE = 24
# A separate pool, so that long messages cannot take all of the host's threads.
_THREADS = ThreadPoolExecutor(4, "large_json")
_ORDERING_LOCKS: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


def in_thread(work: Callable[[*Arguments], T], *arguments: *Arguments) -> asyncio.Future[T]:
    """Process a long message off the event loop."""
    return asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)


def ordering_lock(owner: object) -> asyncio.Lock:
    """Threads finish in any order. Hold this lock to keep one owner's long messages in order."""
    return _ORDERING_LOCKS.setdefault(owner, asyncio.Lock())


def is_ordering(owner: object) -> bool:
    """Whether a task holds this owner's `ordering_lock`, or waits for it."""
    return owner in _ORDERING_LOCKS


def is_long(value: object, limit: int = LONG_BYTES) -> bool:
    """Estimate whether a value's JSON exceeds `limit` bytes. Stops counting at the limit."""
    found: list[Any] = [value]
    for item in found:
        if (kind := type(item)) is str:
            limit -= len(item)
        elif kind is dict or kind is list or kind is tuple:
            if (limit := limit - _MEMBER_BYTES * len(item)) < 0:
                return True
            found += item.values() if kind is dict else item
    return limit < 0


class Encoded(dict[str, Any]):
    """A long message with its JSON, so that sending it takes no time."""

    def __init__(self, message: Json) -> None:
        super().__init__(message)
        self.json = encode(message)


class EncodedBatch(Encoded):
    """An array of replies, in the form that transports send. It has no members of its own."""

    def __init__(self, replies: Iterable[Json]) -> None:
        self.json = b"[%b]" % b",".join(map(json_of, replies))


def json_of(message: Json) -> bytes:
    return message.json if isinstance(message, Encoded) else json.encode(message)


def encode(value: object, codec: Callable[[object], bytes] = json.encode) -> bytes:
    """Encode a value piece by piece. `codec` must write compact JSON."""
    written = io.BytesIO()
    for piece in _pieces(value, codec):
        written.write(piece)
    return written.getvalue()


def _pieces(value: Any, codec: Callable[[object], bytes]) -> Iterator[bytes]:
    if not is_long(value, PIECE_BYTES):
        yield codec(value)
    elif isinstance(value, str):
        yield b'"'
        for at in range(0, len(value), PIECE_BYTES):
            yield codec(value[at : at + PIECE_BYTES])[1:-1]
        yield b'"'
    else:
        keyed = isinstance(value, dict)
        yield b"{" if keyed else b"["
        for number, members in enumerate(_batches(value.items() if keyed else value)):
            if number:
                yield b","
            if len(members) > 1:
                yield codec(dict(members) if keyed else members)[1:-1]
            elif keyed:
                yield codec({members[0][0]: 0})[1:-2]
                yield from _pieces(members[0][1], codec)
            else:
                yield from _pieces(members[0], codec)
        yield b"}" if keyed else b"]"


def _batches(members: Iterable[Any]) -> Iterator[list[Any]]:
    """Group the members, in order, into batches that fit a piece. A larger member comes alone."""
    rest = iter(members)
    while batch := list(islice(rest, _MEMBERS_AT_ONCE)):
        waiting = [batch]
        while waiting:
            batch = waiting.pop()
            if (half := len(batch) // 2) and is_long(batch, PIECE_BYTES):
                waiting += batch[half:], batch[:half]
            else:
                yield batch


def decode(data: bytes | bytearray, depth: int) -> Any:
    """As `json.decode`, but a `RecursionError` comes for nesting past `depth`."""
    reader = _PiecewiseDecoder(data)
    try:
        value = reader.value(depth)
        reader.expect(b"")
    except ValueError as error:
        raise ValueError(f"there is a fault at byte {reader.at}, or soon after") from error
    return value


# These only find where to cut. Whether a piece is JSON is for the codec to say. Groups are atomic instead of
# possessive, which Python gets wrong before 3.11.5.
_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[\w.+-]*")
_TEXT = re.compile(rb'(?>(?:[^"\\]++|\\u[^"\\]{4}|\\[^u])*)')
_REST_OF_CHARACTER = re.compile(rb"\\u[dD][c-fC-F]\w\w|[\x80-\xbf]{0,3}")


@cache
def _members(nesting: int) -> re.Pattern[bytes]:
    """Matches whole members, each with its comma, that are nested no deeper than this."""
    string, nested = rb'"(?>(?:[^"\\]++|\\.)*)"', b""
    for _ in range(nesting):
        nested = rb'|[\[{](?>(?:[^"\[\]{}]++|%b%b)*)[\]}]' % (string, nested)
    return re.compile(rb'(?>(?:(?>(?:[^"\[\]{},]++|%b%b)*),)*)' % (string, nested))


class _PiecewiseDecoder:
    def __init__(self, data: bytes | bytearray) -> None:
        self._data = data
        self.at = 3 if data.startswith(b"\xef\xbb\xbf") else 0

    def value(self, depth: int) -> Any:
        match self._peek():
            case b'"':
                return self._string()
            case b"[":
                return self._container([], b"[", b"]", depth - 1)
            case b"{":
                return self._container({}, b"{", b"}", depth - 1)
        return self._take(self._end_of(_SCALAR, len(self._data)))

    def expect(self, *marks: bytes) -> bytes:
        if (mark := self._peek()) not in marks:
            raise ValueError
        self.at += len(mark)
        return mark

    def _container(self, members: Any, opener: bytes, closer: bytes, depth: int) -> Any:
        if depth < 0:
            raise RecursionError
        self.expect(opener)
        if self._peek() == closer:
            self.expect(closer)
            return members
        add = members.update if opener == b"{" else members.extend
        while True:
            if (end := self._end_of(_members(min(depth, _NESTING_AT_ONCE)), PIECE_BYTES)) > self.at:
                if not (piece := self._take(end - 1, opener, closer)):
                    raise ValueError
                add(piece)
            elif opener == b"{":
                key = self._string()
                self.expect(b":")
                members[key] = self.value(depth)
            else:
                members.append(self.value(depth))
            if self.expect(b",", closer) == closer:
                return members

    def _string(self) -> str:
        self.expect(b'"')
        pieces = []
        while (end := self._end_of(_TEXT, PIECE_BYTES)) > self.at:
            # No cut falls inside a UTF-8 sequence, or between the escapes of a surrogate pair.
            rest = _REST_OF_CHARACTER.match(self._data, end)
            pieces.append(self._take(rest.end() if rest else end, b'"', b'"'))
        self.expect(b'"')
        return "".join(pieces)

    def _peek(self) -> bytes:
        while (end := self._end_of(_SPACE, PIECE_BYTES)) > self.at:
            self.at = end
        return bytes(self._data[self.at : self.at + 1])

    def _end_of(self, pattern: re.Pattern[bytes], reach: int) -> int:
        found = pattern.match(self._data, self.at, self.at + reach)
        return found.end() if found else self.at

    def _take(self, end: int, before: bytes = b"", after: bytes = b"") -> Any:
        value = json.decode(before + self._data[self.at : end] + after)
        self.at = end
        return value

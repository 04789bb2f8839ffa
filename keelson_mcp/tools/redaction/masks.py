"""Masks secrets in UTF-8 bytes: finds their spans, merges those that overlap, and replaces them."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any, TypeVar, cast
from urllib.parse import quote, quote_plus

from keelson_mcp.contract.json import encode, to_text
from keelson_mcp.protocol import large_json
from keelson_mcp.system.safe_regex import finder, raw
from keelson_mcp.tools.redaction.token_formats import Formats, Span, unfinished_key

MASK = "[REDACTED]"
MIN_LENGTH = 4
"""Masking a shorter value would garble ordinary text, and show the secret by what went missing."""
MAX_HELD_BACK = 16 * 1024
"""The longest line or private key that a stream waits to see whole."""
T = TypeVar("T")

_FEW = 12
_END = 16
_MASKED = re.compile(rb"\[REDACTED(?::([\w-]{1,40}))?\]")
_NAME = re.compile(r"[\w.$@-]+")
_SCHEMAS = ("inputSchema", "outputSchema", "requestedSchema")
_ANNOTATIONS = ("description", "title", "examples")
_PLAIN_URI = re.compile(r"(?!https?:|wss?:)[a-z][\w+.-]*:(?:\{\?|[^@?])*", re.IGNORECASE)
"""A URI that cannot hold credentials: it is not a web address, and has no login or query."""


class _Literals:
    """A set of strings to find. Large sets are searched in one pass by suffix, as tokens share prefixes."""

    def __init__(self, literals: Iterable[bytes]) -> None:
        self.ordered = sorted(set(literals))
        self.longest = max(map(len, self.ordered), default=0)
        self._find = finder(each[-_END:] for each in self.ordered) if self.ordered[_FEW:] else None

    def within(self, data: bytes) -> list[bytes]:
        likely = [self.ordered[at] for at in self._find(data)] if self._find else self.ordered
        return [literal for literal in likely if literal in data]

    def unfinished(self, data: bytes) -> int:
        """The offset of the longest suffix of `data` that is a prefix of one of the strings."""
        for at in range(max(0, len(data) - self.longest), len(data)):
            if self._begins(data[at : at + _END]) and self._begins(data[at:]):
                return at
        return len(data)

    def _begins(self, start: bytes) -> bool:
        at = bisect_left(self.ordered, start)
        return at < len(self.ordered) and self.ordered[at].startswith(start)


class Mask:
    """Hides a set of values, as they are and as JSON and URLs spell them, and whatever has `formats`.

    `latest` gives the mask that has since replaced this one, for a stream that outlasts it.
    `keys` masks the keys of objects. Without it, a key that is a name is left as it is.
    `for_callers` leaves the schemas and resources' URIs in any value, because a caller must send them back.
    """

    def __init__(
        self,
        values: Iterable[str],
        formats: Formats | None = None,
        latest: Callable[[], "Mask"] | None = None,
        keys: "Mask | None" = None,
        *,
        for_callers: bool = False,
    ) -> None:
        self._spellings = [spellings(value) for value in values if len(value) >= MIN_LENGTH]
        self._formats, self._latest, self._keys = formats, latest, keys
        self._for_callers = for_callers

    @cached_property
    def _plain(self) -> _Literals:
        return _Literals(form for forms in self._spellings for form in forms)

    @cached_property
    def _encoded(self) -> _Literals:
        return _Literals(form for forms in self._spellings for form in forms.values())

    def finds(self, encoded: bytes) -> bool:
        """Whether encoded JSON may hold a secret. Most does not, and need not be walked."""
        if self._spellings and self._encoded.within(encoded):
            return True
        return self._formats is not None and self._formats.hinted(encoded)

    def apply(self, value: T) -> T:
        """Text or JSON with the secrets hidden."""
        return cast(T, self._walk(value)) if self._spellings or self._formats else value

    def definition(self, value: T) -> T:
        """As `apply`, but the names and schemas that calls rely on stay, except a schema's annotations."""
        return cast(T, self._describe(value, in_schema=False)) if self._spellings or self._formats else value

    def json(self, value: object, encoded: bytes) -> bytes:
        """A value's JSON with the secrets hidden, given its JSON as it is."""
        return large_json.encode(self.apply(value)) if self.finds(encoded) else encoded

    def stream(self) -> "MaskedStream":
        return MaskedStream(self._latest or (lambda: self))

    def spans(self, data: bytes) -> list[Span]:
        """Sorted, disjoint spans to mask. A known value has no category. Existing masks are skipped."""
        found = [span for form in self._plain.within(data) for span in _occurrences(form, data)]
        if self._formats:
            found += self._formats.spans(data)
        if not found:
            return found
        done = [(*match.span(), (match[1] or b"").decode()) for match in _MASKED.finditer(data)]
        joined: list[Span] = []
        for start, end, category in sorted(done + found, key=lambda span: (span[0], -span[1])):
            if joined and start < joined[-1][1]:
                joined[-1] = joined[-1][0], max(end, joined[-1][1]), joined[-1][2]
            else:
                joined.append((start, end, category))
        already = set(done)
        return [span for span in joined if span not in already]

    def settled(self, data: bytes) -> int:
        """The length of the prefix that cannot be part of a secret that later text completes."""
        cut = len(data)
        if self._formats:
            cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            if (key := unfinished_key(data[:cut])) is not None:
                cut = data.rfind(b"\n", 0, key) + 1
            if len(data) - cut > 2 * MAX_HELD_BACK:
                cut = len(data) - MAX_HELD_BACK
                while 0x80 <= data[cut] < 0xC0:  # Not inside a character.
                    cut -= 1
        return cut and min(cut, self._plain.unfinished(data))

    def _walk(self, value: Any) -> Any:
        if isinstance(value, str):
            spans = self.spans(data := raw(value))
            return _masked(data, spans) if spans else value
        if isinstance(value, dict):
            return {self._key(key): self._member(key, inner) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self._walk(inner) for inner in value]
        return value

    def _member(self, key: Any, value: Any) -> Any:
        if self._for_callers and key in _SCHEMAS and isinstance(value, dict):
            return self._describe(value, in_schema=True)
        return value if self._is_plain_uri(key, value) else self._walk(value)

    def _is_plain_uri(self, key: Any, value: Any) -> bool:
        is_uri = self._for_callers and key in ("uri", "uriTemplate") and isinstance(value, str)
        return is_uri and bool(_PLAIN_URI.fullmatch(value))

    def _key(self, key: Any) -> Any:
        if self._keys:
            return self._keys._walk(key)
        return key if isinstance(key, str) and _NAME.fullmatch(key) else self._walk(key)

    def _describe(self, value: Any, *, in_schema: bool) -> Any:
        def member(key: str, inner: Any) -> Any:
            if in_schema and key in _ANNOTATIONS and not isinstance(inner, dict):
                return self._walk(inner)
            if self._is_plain_uri(key, inner) or (in_schema and key == "enum" and isinstance(inner, list)):
                return inner
            return self._describe(inner, in_schema=in_schema or key in ("name", *_SCHEMAS))

        def is_secret_default(key: str, inner: Any) -> bool:
            """A client would send a masked default back. Without one, the server uses its own."""
            is_default = in_schema and key == "default" and not isinstance(inner, dict)
            return is_default and self._walk(inner) != inner

        if isinstance(value, dict):
            return {k: member(k, inner) for k, inner in value.items() if not is_secret_default(k, inner)}
        if isinstance(value, list | tuple):
            return [self._describe(inner, in_schema=in_schema) for inner in value]
        return value if in_schema else self._walk(value)


class MaskedStream:
    """Masks text that comes in pieces.

    For values it holds back only an end that could be the start of one. For formats it gives whole lines.
    """

    def __init__(self, mask: Callable[[], Mask]) -> None:
        self._mask = mask
        self._held = b""

    def feed(self, piece: str) -> str:
        mask, data = self._mask(), self._held + raw(piece)
        cut = mask.settled(data)
        spans = mask.spans(data) if cut else []
        cut = next((start for start, end, _ in spans if start < cut < end), cut)
        if len(data) - cut > max(4 * MAX_HELD_BACK, 16 * len(piece)) and spans:
            cut = max(cut, spans[-1][1])  # No real secret is this long, so stop searching it again.
        self._held = data[cut:]
        return _masked(data[:cut], [span for span in spans if span[1] <= cut])

    def finish(self) -> str:
        data, self._held = self._held, b""
        return _masked(data, self._mask().spans(data)) if data else ""


def _occurrences(form: bytes, data: bytes) -> Iterator[Span]:
    end = 0
    while (start := data.find(form, end)) >= 0:
        yield start, (end := start + len(form)), ""


def _masked(data: bytes, spans: list[Span]) -> str:
    parts, at = [], 0
    for start, end, category in spans:
        parts += [data[at:start], (f"[REDACTED:{category}]" if category else MASK).encode()]
        at = end
    return b"".join([*parts, data[at:]]).decode(errors="surrogatepass")


@lru_cache(maxsize=8192)
def spellings(value: str) -> dict[bytes, bytes]:
    """Each way to write a value, and how that looks in encoded JSON."""
    data = value.encode(errors="replace")
    # A log is masked line by line, so each line of a key is a secret too.
    lines = [line for line in map(str.strip, value.splitlines()) if len(line) >= 16]
    escaped = encode(value)[1:-1].decode(), to_text(value)[1:-1]
    # Text that holds JSON is escaped again when it becomes a string in other JSON.
    quoted = *escaped, *(to_text(form)[1:-1] for form in escaped), quote(data, safe=""), quote_plus(data)
    return {raw(form): encode(form)[1:-1] for form in (value, *quoted, *lines)}

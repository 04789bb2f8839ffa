"""A ledger row, and the keyed hash that links it to the previous row. This module does no I/O."""

from hashlib import blake2b, sha256
from typing import Literal, NamedTuple

import msgspec

Kind = Literal["intent", "outcome", "event", "checkpoint", "damage"]
Status = Literal["ok", "error", "denied", "refused", "cancelled", "timeout", "interrupted"]

PREVIEW_BYTES = 2000
LABEL_CHARACTERS = 512


class ChainLink(NamedTuple):
    """A place in the chain."""

    id: int
    seal: bytes


ORIGIN = ChainLink(0, bytes(32))


class LedgerRow(NamedTuple):
    """The table's columns, in order. The seal covers every column before it."""

    id: int
    at: int
    """Microseconds since the epoch."""
    kind: Kind
    name: str
    actor: str
    project: str | None
    trace: str
    parent: int | None
    closes: int | None
    """For an outcome, its intent. For a checkpoint, the last row that was pruned."""
    status: Status | None
    running: int
    """How many intents have no outcome once this row is written."""
    size: int
    payload_hash: bytes
    preview_hash: bytes | None
    """None where the preview is the whole payload."""
    previous: bytes
    seal: bytes
    preview: str | None

    def is_sealed_by(self, key: bytes) -> bool:
        return seal(key, self[:-2]) == self.seal

    def preview_is_true(self) -> bool:
        """Whether the preview matches its hash. An erased preview counts as matching."""
        if self.preview is None:
            return True
        return sha256(str(self.preview).encode()).digest() == (self.preview_hash or self.payload_hash)


COLUMNS = ", ".join(LedgerRow._fields)

Subject = tuple[str, str, str | None, str, int | None]
"""Name, actor, project, trace and parent: what an outcome shares with its intent."""

Summary = tuple[int, bytes, bytes | None, str]
"""All that is kept of a payload: its size, its hash, its preview's hash and its preview."""


def seal(key: bytes, columns: tuple[object, ...]) -> bytes:
    """MessagePack keeps types and boundaries apart, and each value has one shortest form in it."""
    return blake2b(msgspec.msgpack.encode(columns), key=key, digest_size=32).digest()


def summarize(payload: bytes) -> Summary:
    preview = payload[:PREVIEW_BYTES].decode("ascii", "replace")
    whole = len(payload) <= PREVIEW_BYTES and preview.isascii()
    preview_hash = None if whole else sha256(preview.encode()).digest()
    return len(payload), sha256(payload).digest(), preview_hash, preview


def printable(text: str) -> str:
    """With an escape for each character that is invisible, or that moves or reorders the others."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def label(text: str) -> str:
    """Text from a client, made safe to store and print. A cut text ends in a hash of the whole."""
    shown = printable(text[: LABEL_CHARACTERS + 1])
    if len(shown) <= LABEL_CHARACTERS:
        return shown
    mark = sha256(text.encode(errors="surrogatepass")).hexdigest()[:12]
    return f"{shown[: LABEL_CHARACTERS - len(mark) - 1]}…{mark}"

"""The ledger's key and head. They lie outside the database, so that whoever can edit only the database
can neither forge a row nor cut the tail unseen.

The head names two rows. The *latest* is noted after a commit, and binds for as long as the machine
stays up. The *durable* one is noted once the disk has it, and binds after a power loss too. Either may
lag behind the database, and neither is ever ahead of what it promises.

Behind the head, a line each, stand the rows that wait for a commit. There they outlive a killed host.
"""

import os
import struct
import threading
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import msgspec

from keelson_mcp.settings.files import replace_file, sync
from keelson_mcp.settings.home import Home
from keelson_mcp.store.chain import ORIGIN, Link, Row

HEAD = "ledger.head"
KEY_BYTES = 32

# Well under one sector, so a single write replaces it whole.
_RECORD = struct.Struct("<36sq32sq32s")
_HEAD_BYTES = _RECORD.size + 32


class Head(NamedTuple):
    boot: bytes
    latest: Link
    durable: Link


def boot_id() -> bytes:
    """What tells this boot of the machine from every other. Empty where the system does not say."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    except OSError:
        return b""


class Anchor:
    """Reads the two files when made; writes them from `start` on."""

    def __init__(self, home: Home) -> None:
        self._key_path = home.root / "ledger.key"
        self._head_path = home.root / HEAD
        self._boot = boot_id()
        self._lock = threading.Lock()
        self._file: int | None = None
        self._kept = len(_contents(self._head_path))
        """Where the waiting rows end, or 0 if there are none. The last host's wait until the first commit."""
        self._used = self._kept
        """Where the file's rows end, counting those that wait no longer."""
        stored = _contents(self._key_path)
        self._key_is_new = len(stored) != KEY_BYTES
        self.key = os.urandom(KEY_BYTES) if self._key_is_new else stored
        self._keyed = blake2b(key=self.key, person=b"head", digest_size=32)
        self.latest = self.durable = ORIGIN

    def stored(self) -> Head | None:
        """The head on disk, if it is there and sealed by our key."""
        with self._lock:
            record = _contents(self._head_path)
        body, mark = record[: _RECORD.size], record[_RECORD.size : _HEAD_BYTES]
        if mark != self._mark(body):
            return None
        boot, *links = _RECORD.unpack(body)
        return Head(boot, Link(*links[:2]), Link(*links[2:]))

    def waiting(self) -> Iterator[Row]:
        """The whole rows behind the head. Some may have been committed since."""
        for line in _contents(self._head_path)[_HEAD_BYTES:].split(b"\n"):
            try:
                row = msgspec.json.decode(line, type=Row)
            except ValueError:
                continue
            if row.is_sealed_by(self.key) and row.preview_is_true():
                yield row

    def promised(self, head: Head) -> Link:
        """The row that the database must hold, whatever crashed since `head` was written."""
        return head.latest if head.boot == self._boot else head.durable

    def loss(self) -> str:
        """Why `stored` found no head."""
        path = self._key_path if self._key_is_new else self._head_path
        return f"{path.name} was missing or altered"

    def is_unused(self) -> bool:
        """Whether no ledger was begun here. The key is saved last, so a head at row 0 may precede it."""
        body = _contents(self._head_path)[: _RECORD.size]
        return self._key_is_new and (len(body) < _RECORD.size or _RECORD.unpack(body)[1] == 0)

    def start(self, latest: Link, durable: Link) -> None:
        self.latest, self.durable = latest, durable
        if self.stored() is None:
            _create(self._head_path, self._record())
        if self._key_is_new:
            _create(self._key_path, self.key)
            self._key_is_new = False
        self._file = os.open(self._head_path, os.O_WRONLY)
        self._write(0)

    def advance(self, latest: Link) -> None:
        """All that waited is committed, up to this row. The file follows at `keep` or `save`."""
        self.latest, self._kept = latest, 0

    def keep(self, row: Row) -> bool:
        """Put a row behind the head, after those that wait there. Returns whether it was written."""
        line, at = msgspec.json.encode(row) + b"\n", self._kept
        self._kept = (at or _HEAD_BYTES) + len(line)
        self._used = max(self._used, self._kept)
        return self._write(at, line)

    def save(self) -> None:
        """Write the head. Rows that wait no longer are wiped, since a preview must be erasable."""
        if self._kept or self._used <= _HEAD_BYTES:
            self._write(0)
        elif self._write(0, b"\n" * (self._used - _HEAD_BYTES)):
            self._used = 0

    def harden(self, durable: Link) -> None:
        self.durable = durable
        self._write(0)

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _record(self) -> bytes:
        body = _RECORD.pack(self._boot, *self.latest, *self.durable)
        return body + self._mark(body)

    def _mark(self, body: bytes) -> bytes:
        mark = self._keyed.copy()
        mark.update(body)
        return mark.digest()

    def _write(self, at: int, data: bytes = b"") -> bool:
        """At the file's start, the head goes before the data."""
        with self._lock:
            data = data if at else self._record() + data
            try:
                return self._file is not None and os.pwrite(self._file, data, at) == len(data)
            except OSError:
                return False  # What is committed stands all the same, and the next write catches up.


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _create(path: Path, contents: bytes) -> None:
    replace_file(path, contents)
    sync(path.parent)

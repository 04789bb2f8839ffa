"""The ledger's key and head. They are stored outside the database, so that someone who can edit only the
database can neither forge a row nor remove the last rows undetected.

The head names two rows. The *latest* is saved after each commit, and must exist until the machine reboots.
The *durable* one is saved after a sync, and must exist even after a power loss. Either may lag behind the
database, but neither is ever ahead of it.
"""

import os
import struct
import threading
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.ledger.chain import ORIGIN, ChainLink
from keelson_mcp.settings.home import Home
from keelson_mcp.system.atomic_write import replace_file, sync

HEAD = "ledger.head"
KEY_BYTES = 32

# Well under one sector, so a single write replaces it whole.
_RECORD = struct.Struct("<36sq32sq32s")


class Head(NamedTuple):
    boot: bytes
    latest: ChainLink
    durable: ChainLink


def boot_id() -> bytes:
    """The unique id of this boot of the machine, or empty if the system has none."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_bytes().strip()
    except OSError:
        return b""


class KeyAndHead:
    """Reads the two files when it is created, and writes them only after `start`."""

    def __init__(self, home: Home) -> None:
        self._key_path = home.root / "ledger.key"
        self._head_path = home.root / HEAD
        self._boot = boot_id()
        self._lock = threading.Lock()
        self._file: int | None = None
        stored = _contents(self._key_path)
        self._key_is_new = len(stored) != KEY_BYTES
        self.key = os.urandom(KEY_BYTES) if self._key_is_new else stored
        self.latest = self.durable = ORIGIN

    def stored(self) -> Head | None:
        """The head on disk, if it is there and sealed by our key."""
        with self._lock:
            record = _contents(self._head_path)
        body, mark = record[: _RECORD.size], record[_RECORD.size :]
        if mark != self._mark(body):
            return None
        boot, *links = _RECORD.unpack(body)
        return Head(boot, ChainLink(*links[:2]), ChainLink(*links[2:]))

    def required_row(self, head: Head) -> ChainLink:
        """The row that the database must hold, even after a crash since `head` was written."""
        return head.latest if head.boot == self._boot else head.durable

    def loss(self) -> str:
        """Why `stored` found no head."""
        path = self._key_path if self._key_is_new else self._head_path
        return f"{path.name} was missing or altered"

    def is_unused(self) -> bool:
        """Whether this home never had a ledger. The key is saved last, so a head at row 0 may exist."""
        body = _contents(self._head_path)[: _RECORD.size]
        return self._key_is_new and (len(body) < _RECORD.size or _RECORD.unpack(body)[1] == 0)

    def start(self, latest: ChainLink, durable: ChainLink) -> None:
        self.latest, self.durable = latest, durable
        if self.stored() is None:
            _create(self._head_path, self._record())
        if self._key_is_new:
            _create(self._key_path, self.key)
            self._key_is_new = False
        self._file = os.open(self._head_path, os.O_WRONLY)
        self._save()

    def advance(self, latest: ChainLink) -> None:
        self.latest = latest
        self._save()

    def mark_durable(self, durable: ChainLink) -> None:
        self.durable = durable
        self._save()

    def close(self) -> None:
        with self._lock:
            if self._file is not None:
                os.close(self._file)
                self._file = None

    def _record(self) -> bytes:
        body = _RECORD.pack(self._boot, *self.latest, *self.durable)
        return body + self._mark(body)

    def _mark(self, body: bytes) -> bytes:
        return blake2b(body, key=self.key, person=b"head", digest_size=32).digest()

    def _save(self) -> None:
        with self._lock:
            try:
                if self._file is not None:
                    os.pwrite(self._file, self._record(), 0)
            except OSError:
                pass  # The row is committed all the same, and the next write catches up.


def _contents(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _create(path: Path, contents: bytes) -> None:
    replace_file(path, contents)
    sync(path.parent)

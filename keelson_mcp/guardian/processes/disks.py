"""Measures the free space of a disk, and what some folders take of it. Every function blocks."""

import contextlib
import ctypes
import os
import stat
import struct
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

_STATX_BTIME, _AT_FDCWD, _BTIME_AT = 0x800, -100, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)


class Space(NamedTuple):
    """A disk is full when it has run out of either."""

    bytes: int
    files: int


_THRESHOLD = Space(64 << 20, 1000)
"""A disk with less free space is nearly full. For a small disk the threshold is a sixteenth of it."""


@dataclass(frozen=True)
class Disk:
    path: str
    device: int
    threshold: Space

    @classmethod
    def of(cls, path: str | os.PathLike[str]) -> "Disk":
        found = os.statvfs(path)
        whole = found.f_blocks * found.f_frsize, found.f_files
        threshold = Space(*(min(most, total // 16) for most, total in zip(_THRESHOLD, whole, strict=True)))
        return cls(os.fspath(path), os.stat(path).st_dev, threshold)

    def free(self) -> Space:
        try:
            found = os.statvfs(self.path)
        except OSError:
            return self.threshold  # The folder is gone, which is no lack of room.
        return Space(found.f_bavail * found.f_frsize, found.f_favail)

    def files(self, places: Iterable[str], seconds: float) -> Iterator[tuple[str, os.stat_result]]:
        """The files of this disk under those paths, each once, as far as they can be found in `seconds`."""
        waiting, seen, deadline = list(places), set[int](), time.monotonic() + seconds
        while waiting and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                found = os.lstat(path := waiting.pop())
                if found.st_dev == self.device and found.st_ino not in seen:
                    seen.add(found.st_ino)
                    yield path, found
                    if stat.S_ISDIR(found.st_mode):
                        waiting += (f"{path}/{name}" for name in os.listdir(path))


def size_on_disk(found: os.stat_result) -> int:
    return found.st_blocks * 512


def birth(path: str) -> float | None:
    """When a file was made, if the system says. Python's `stat` does not."""
    answer = ctypes.create_string_buffer(256)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, answer):
        return None
    (known,) = struct.unpack_from("I", answer)
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_AT)
    return seconds + nanoseconds / 1e9 if known & _STATX_BTIME else None


def format_size(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"

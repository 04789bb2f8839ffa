"""Reads the memory use of processes from Linux's /proc. Other systems report nothing."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path


def measure(host: int, servers: Iterable[int]) -> dict[int, int]:
    """Bytes by pid: the host alone, and each server with its descendants."""
    sizes = {host: _size(host)} | {pid: sum(map(_size, _with_descendants(pid))) for pid in servers}
    return {pid: size for pid, size in sizes.items() if size}


def _with_descendants(pid: int) -> Iterator[int]:
    yield pid
    with contextlib.suppress(OSError):  # It may end at any moment.
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in listing.read_text().split():
                yield from _with_descendants(int(child))


def _size(pid: int) -> int:
    """The proportional set size, which counts a shared page once across all who share it."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith("Pss:"):
                return int(line.split()[1]) * 1024
    return 0

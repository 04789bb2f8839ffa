"""Chooses the entries to evict from a shared store, so that a busy project cannot evict a quiet one."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Generic, NamedTuple, TypeVar

K = TypeVar("K")

FLOOR_COUNT, FLOOR_BYTES = 20, 16 << 20
"""What each project keeps whatever the others do. Its newest entry stays at any size."""


class _Entry(NamedTuple, Generic[K]):
    key: K
    size: int
    rank: int
    """From 1, among its project's entries, newest first."""
    depth: int
    """Its bytes, and those of its project's newer entries."""


def surplus(
    newest_first: Iterable[tuple[K, Hashable, int]], *, each: int, in_all: int, max_bytes: int = 0
) -> list[K]:
    """The keys to drop, given each entry's key, project and size.

    A project keeps at most `each` entries. Past `in_all` or `max_bytes`, the project that holds the most
    loses its oldest, but never its floor.
    """
    counts, sizes = Counter[Hashable](), Counter[Hashable]()
    dropped, kept = list[K](), list[_Entry[K]]()
    for key, project, size in newest_first:
        counts[project] += 1
        sizes[project] += size
        if counts[project] > each:
            dropped.append(key)
        else:
            kept.append(_Entry(key, size, counts[project], sizes[project]))
    count, size = len(kept), sum(entry.size for entry in kept)
    floor_bytes = min(FLOOR_BYTES, max_bytes // 2)
    spare = [e for e in kept if e.rank > FLOOR_COUNT or (e.rank > 1 and e.depth > floor_bytes)]
    spare.sort(key=lambda entry: (entry.depth, entry.rank))
    while spare and size > max_bytes:
        dropped.append((entry := spare.pop()).key)
        count, size = count - 1, size - entry.size
    spare.sort(key=lambda entry: entry.rank)
    while spare and count > in_all:
        dropped.append(spare.pop().key)
        count -= 1
    return dropped

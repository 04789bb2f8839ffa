"""A file's text in blocks of whole lines, indexed so that an edit reads and rewrites only a few of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from keelson_mcp.code.files.text import line_end
from keelson_mcp.system.safe_regex import finder, raw

BLOCK_CHARS = 2048
_INDEXED_CHARS = 64 * 1024
"""A longer block is always searched, which is faster than indexing it again after each edit."""
_KEY_BYTES = 32


class Keys:
    """Short parts of the texts that a transaction will look for. One pass over a block finds them all."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._of = {text: _keys(text) for text in texts}
        self._all = list(set().union(*self._of.values()))

    def of(self, text: str) -> set[bytes]:
        return self._of.get(text, set())

    def found_in(self, block: str) -> Iterator[bytes]:
        return map(self._all.__getitem__, self._find(raw(block)) if self._all else ())

    @cached_property
    def _find(self) -> Callable[[bytes], list[int]]:
        return finder(self._all)


def _keys(text: str) -> set[bytes]:
    """The ends of its first, last and longest lines. With no line end, a key lies within one block."""
    lines = [raw(line) for line in map(str.strip, re.split("[\r\n]", text[:_INDEXED_CHARS])) if line]
    chosen = (lines[0], lines[-1], max(lines, key=len)) if lines else ()
    return {key for line in chosen for key in (line[:_KEY_BYTES], line[-_KEY_BYTES:])}


class Blocks:
    """Blocks keep their places: one that is joined to an earlier one stays, and is empty."""

    def __init__(self, text: str, keys: Keys) -> None:
        self.end, self.size = line_end(text), len(text)
        self.original = list(_cut(text, self.end)) or [""]
        self.current = list(self.original)
        self._keys = keys
        self._holders = defaultdict[bytes, bytearray](lambda: bytearray(len(self.current)))
        """For each key, a flag for each block that has held it."""
        self._unindexed = set[int]()
        for place in range(len(self.current)):
            self._index(place)

    def around(self, text: str) -> list[range]:
        """Separate runs of blocks. Each occurrence of `text`, with the character after it, is inside one."""
        everything, reach = range(len(self.current)), 2 * len(text) + 2  # Its LF may stand for CR LF.
        if not (keys := self._keys.of(text)):
            return [everything]
        flags = min((self._holders[key] for key in keys), key=lambda flags: flags.count(1))
        if (flags.count(1) + len(self._unindexed)) * (reach + 3 * BLOCK_CHARS) > self.size:
            return [everything]
        runs: list[range] = []
        for place in sorted(self._unindexed.union(found.start() for found in re.finditer(b"\1", flags))):
            start, stop = self._beyond(place, -1, reach), self._beyond(place, 1, reach) + 1
            if runs and start <= runs[-1].stop:
                start = runs.pop().start
            runs.append(range(start, stop))
        return runs

    def put(self, places: range, text: str) -> None:
        """Join blocks, and give them a new text."""
        first, stop, empty = places.start, places.stop, [""] * (len(places) - 1)
        self.size += len(text) - sum(map(len, self.current[first:stop]))
        self.original[first:stop] = ["".join(self.original[first:stop]), *empty]
        self.current[first:stop] = [text, *empty]
        self._index(first)

    def _beyond(self, place: int, step: int, chars: int) -> int:
        while chars > 0 and 0 <= place + step < len(self.current):
            place += step
            chars -= len(self.current[place])
        return place

    def _index(self, place: int) -> None:
        if len(self.current) == 1 or len(self.current[place]) > _INDEXED_CHARS:
            self._unindexed.add(place)
        else:
            for key in self._keys.found_in(self.current[place]):
                self._holders[key][place] = 1


def _cut(text: str, end: str) -> Iterator[str]:
    start = 0
    while start < len(text):
        stop = text.find(end, start + BLOCK_CHARS) + 1 or len(text)
        yield text[start:stop]
        start = stop

"""Writes the hunks of a unified diff. Only the blocks that differ are split into lines."""

import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from keelson_mcp.code.files.text import line_end, split

_CONTEXT = 3
_COMPARED_LINES = 500
"""The most that `difflib` is given, as it is quadratic or worse."""
_SPLIT_LINES = 20_000
"""The rest of a longer block is compared as if it were one line."""


@dataclass(frozen=True)
class Comparison:
    """Two texts, cut into the same number of blocks of whole lines."""

    before: Sequence[str]
    after: Sequence[str]
    end_before: str
    end_after: str

    @classmethod
    def of(cls, before: str, after: str) -> "Comparison":
        return cls([before], [after], line_end(before), line_end(after))

    def hunks(self, limit: int) -> Iterator[str]:
        """They stop at the first change past `limit` characters."""
        end, body = self.end_before, list[str]()
        old = new = old_start = new_start = 0
        for same, removed, added in self._changes():
            count, is_last = _count(same, end), limit < 0 or not (removed or added)
            context = min(count, _CONTEXT)
            if body and (is_last or count > 2 * _CONTEXT):
                body.append(_marked(" ", "".join(split(same, end, context)[:context]), end))
                ranges = f"-{_range(old_start, old + context)} +{_range(new_start, new + context)}"
                yield "".join([f"@@ {ranges} @@\n", *body])
                body = []
            if is_last:
                return
            if not body:
                same = end.join(same.rsplit(end, context + 1)[-context - 1 :])
                old_start, new_start = old + count - context, new + count - context
            body += _marked(" ", same, end), _marked("-", removed, end), _marked("+", added, self.end_after)
            limit -= sum(map(len, body[-3:]))
            old, new = old + count + _count(removed, end), new + count + _count(added, self.end_after)

    def _changes(self) -> Iterator[tuple[str, str, str]]:
        """Unchanged lines, then the removed and the added ones. The last has only unchanged lines."""
        same: list[str] = []
        for before, after in zip(self.before, self.after, strict=True):
            if before == after:
                same.append(before)
                continue
            old, new = (
                split(before, self.end_before, _SPLIT_LINES),
                split(after, self.end_after, _SPLIT_LINES),
            )
            a = b = 0
            for y, z in [*sorted(unchanged_lines(old, new)), (len(old), len(new))]:
                if (a, b) != (y, z):
                    yield "".join(same), "".join(old[a:y]), "".join(new[b:z])
                    same = []
                same += old[y : y + 1]
                a, b = y + 1, z + 1
        yield "".join(same), "", ""


def unchanged_lines(before: list[str], after: list[str], *, anchor: bool = True) -> Iterator[tuple[int, int]]:
    """The places of each line that both have. With `anchor`, long texts are cut at their unique lines."""
    first, old, new = 0, len(before), len(after)
    while first < min(old, new) and before[first] == after[first]:
        yield first, first
        first += 1
    while first < min(old, new) and before[old - 1] == after[new - 1]:
        old, new = old - 1, new - 1
        yield old, new
    before, after = before[first:old], after[first:new]
    if max(len(before), len(after)) <= _COMPARED_LINES:
        for a, b, size in difflib.SequenceMatcher(None, before, after).get_matching_blocks():
            yield from ((first + a + step, first + b + step) for step in range(size))
    elif anchor:
        a = b = 0
        for y, z in [*_anchors(before, after), (len(before), len(after))]:
            between = unchanged_lines(before[a : y + 1], after[b : z + 1], anchor=False)
            yield from ((first + a + here, first + b + there) for here, there in between)
            a, b = y + 1, z + 1
    elif old == new:
        yield from ((first + at, first + at) for at, line in enumerate(before) if line == after[at])


def _anchors(before: list[str], after: list[str]) -> Iterator[tuple[int, int]]:
    """The places of lines that each has once, in the same order."""
    old, new, places, last = Counter(before), Counter(after), {line: at for at, line in enumerate(after)}, -1
    for at, line in enumerate(before):
        if old[line] == new[line] == 1 and places[line] > last:
            yield at, (last := places[line])


def _count(lines: str, end: str) -> int:
    return lines.count(end) + (lines[-1:] not in ("", end))


def _range(start: int, stop: int) -> str:
    return f"{start + (stop > start)},{stop - start}"


def _marked(mark: str, lines: str, end: str) -> str:
    if not lines:
        return ""
    shown_end = "\n" if end == "\n" else "\r\n"
    last = shown_end if lines.endswith(end) else "\n\\ No newline at end of file\n"
    return f"{mark}{lines.removesuffix(end).replace(end, shown_end + mark)}{last}"

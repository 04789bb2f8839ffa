"""One file's text while edits are applied to it in memory, and the resulting diff."""

import difflib
from collections.abc import Iterator

from keelson_mcp.code.editor.near_matches import near_misses
from keelson_mcp.code.files.text import line_end, plain, split
from keelson_mcp.contract.refusal import Refusal

_COMPARED_LINES = 500
"""Above this, lines are paired only from both ends, as `difflib` is quadratic or worse."""
_CONTEXT = 3


class FileDraft:
    def __init__(self, name: str, text: str) -> None:
        self.name, self._end = name, line_end(text)
        self._original = split(text, self._end)
        self._lines = list(self._original)
        self._origins: list[int | None] = list(range(len(self._original)))
        """For each line, its place in the first text, if it is untouched."""

    @property
    def text(self) -> str:
        return "".join(self._lines)

    def replace(self, old: str, new: str) -> None:
        """Replace `old`. Line ends follow the file's, unless `old` contains CR and matches literally."""
        raw = self.text
        literal = not old or ("\r" in old and old in raw)
        text, old, new = (raw, old, new) if literal else (plain(raw), plain(old), plain(new))
        at, mark = self._find(text, old), self._end if literal else "\n"
        start, line = text.rfind(mark, 0, at) + 1, text.count(mark, 0, at)
        stop = text.find(mark, at + len(old)) + 1 or len(text)
        before = split(text[start:stop], mark)
        after = split(text[start:at] + new + text[at + len(old) : stop], mark)
        kept = dict(_pairs(before, after))
        lines, origins, end = [], [], self._end_near(line)
        for index, content in enumerate(after):
            if index in kept:
                lines.append(self._lines[line + kept[index]])
                origins.append(self._origins[line + kept[index]])
                continue
            # It replaces a line, so keep that line's end.
            if index == len(after) - 1 or len(after) == len(before):
                end = self._end_near(line + index + len(before) - len(after))
            lines.append(content if literal else content.replace("\n", end))
            origins.append(None)
        self._lines[line : line + len(before)], self._origins[line : line + len(before)] = lines, origins
        if (end := line_end(text := self.text)) != self._end:  # It has gained or lost its only LF.
            self._end, self._lines = end, split(text, end)
            self._origins = [None] * len(self._lines)

    def _end_near(self, line: int) -> str:
        for content in reversed(self._lines[max(line - 1, 0) : line + 1]):
            if content.endswith(self._end):
                return "\r\n" if content.endswith("\r\n") else self._end
        return self._end

    def _find(self, text: str, old: str) -> int:
        if not old and text:
            message = f"{self.name} exists, and an empty `old` only creates a file."
            raise Refusal("file_exists", message, "Give the text to replace as `old`.")
        places = [text.find(old)]
        while places[-1] >= 0 and len(places) <= 10:
            places.append(text.find(old, places[-1] + 1))
        if places[0] < 0:
            near = "".join(near_misses(split(plain(text)), split(old))) or " Nothing in it is close."
            raise Refusal("no_match", f"`old` is not in {self.name}.{near}", "Copy the text exactly.")
        if places[1] >= 0:
            lines = ", ".join(str(text.count(line_end(text), 0, at) + 1) for at in places if at >= 0)
            message = (
                f"`old` is in {self.name} more than once: at lines {lines}{' and on' * (places[-1] >= 0)}."
            )
            raise Refusal("ambiguous_match", message, "Add the lines around it to `old` and `new`.")
        return places[0]

    def diff(self, *, created: bool) -> str:
        """In the unified format."""
        old, new = self._original, self._lines
        pairs = [(origin, index) for index, origin in enumerate(self._origins) if origin is not None]
        parts = [f"--- {'/dev/null' if created else f'a/{self.name}'}\n", f"+++ b/{self.name}\n"]
        for group in _KnownMatches(pairs, len(old), len(new)).get_grouped_opcodes(_CONTEXT):
            (_, a, _, b, _), (_, _, y, _, z) = group[0], group[-1]
            parts.append(f"@@ -{a + (y > a)},{y - a} +{b + (z > b)},{z - b} @@\n")
            for kind, a, y, b, z in group:
                parts += [(" " if kind == "equal" else "-") + line for line in old[a:y]]
                parts += [f"+{line}" for line in new[b:z] if kind != "equal"]
        unended = "\n\\ No newline at end of file\n"
        return "".join(p if p[-1] == "\n" else p + ("\n" if p[-1] == "\r" else unended) for p in parts)


class _KnownMatches(difflib.SequenceMatcher[str]):
    """Groups lines into hunks, given the lines that are known to be unchanged."""

    def __init__(self, pairs: list[tuple[int, int]], old: int, new: int) -> None:
        super().__init__()
        runs: list[list[int]] = []
        for a, b in pairs:
            if runs and a - runs[-1][0] == b - runs[-1][1] == runs[-1][2]:
                runs[-1][2] += 1
            else:
                runs.append([a, b, 1])
        self._blocks = [difflib.Match(*run) for run in [*runs, [old, new, 0]]]

    def get_matching_blocks(self) -> list[difflib.Match]:
        return self._blocks


def _pairs(before: list[str], after: list[str]) -> Iterator[tuple[int, int]]:
    """Each line of `after` that is unchanged, with its place in `before`."""
    first, old, new = 0, len(before), len(after)
    while first < min(old, new) and before[first] == after[first]:
        yield first, first
        first += 1
    while first < min(old, new) and before[old - 1] == after[new - 1]:
        old, new = old - 1, new - 1
        yield new, old
    if max(old, new) - first <= _COMPARED_LINES:
        for a, b, size in difflib.SequenceMatcher(
            None, before[first:old], after[first:new]
        ).get_matching_blocks():
            yield from ((first + b + step, first + a + step) for step in range(size))
    elif old == new:
        yield from ((index, index) for index in range(first, new) if before[index] == after[index])

"""One file's text while edits are applied to it in memory."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, islice

from keelson_mcp.code.editor.blocks import Blocks, Keys
from keelson_mcp.code.editor.diff import Comparison, unchanged_lines
from keelson_mcp.code.editor.near_matches import near_misses
from keelson_mcp.code.files.text import line_end, plain, split
from keelson_mcp.code.files.workspace import MAX_FILE_BYTES
from keelson_mcp.contract.refusal import Refusal

_LISTED_MATCHES = 10


def too_large(name: str) -> Refusal:
    return Refusal("too_large", f"{name} would be over {MAX_FILE_BYTES >> 20} MiB.")


@dataclass(frozen=True)
class _Passage:
    """A run of blocks, with its line ends as they are matched."""

    first: int
    blocks: list[str]
    text: str
    starts: list[int]
    """Of the first two occurrences of `old`, which may overlap."""


class FileDraft:
    def __init__(self, text: str, keys: Keys) -> None:
        self._blocks = Blocks(text, keys)
        self._original_end = self._blocks.end

    @property
    def text(self) -> str:
        return "".join(self._blocks.current)

    @property
    def size(self) -> int:
        """In characters."""
        return self._blocks.size

    def comparison(self) -> Comparison:
        blocks = self._blocks
        return Comparison(blocks.original, blocks.current, self._original_end, blocks.end)

    def replace(self, name: str, old: str, new: str, *, every: bool = False) -> None:
        """Line ends follow the file's, unless `old` contains CR and matches literally."""
        if not old:
            self._fill(name, new)
            return
        passages = self._holding(old, old, literal=True) if "\r" in old else []
        if not (literal := bool(passages)):
            passages, old, new = self._holding(old, plain(old), literal=False), plain(old), plain(new)
        if not passages:
            near = "".join(near_misses(self._views(self._blocks.current), old))
            message = f"`old` is not in {name}.{near or ' Nothing in it is close.'}"
            raise Refusal("no_match", message, "Copy the text exactly.")
        if every:
            count = sum(passage.text.count(old) for passage in passages)
        elif (count := sum(len(passage.starts) for passage in passages)) > 1:
            raise self._ambiguous(name, old, literal)
        # Replaced lines may lose their CRs. The exact size is checked when the text is encoded.
        size = self.size + count * (len(new) - len(old))
        if size > MAX_FILE_BYTES and size - self.text.count("\r") > MAX_FILE_BYTES:
            raise too_large(name)
        # Unless `new` ends a line, it is joined to what follows, which may be in the next block.
        length = len(old) + (not new.endswith(self._blocks.end if literal else "\n"))
        for passage in passages:
            starts = _starts(passage.text, old, len(old)) if every else passage.starts
            for span in _spans(map(len, passage.blocks), starts, length):
                places = range(passage.first + span.start, passage.first + span.stop)
                self._blocks.put(places, self._replaced(places, old, new, literal))
        self._follow_line_end(gained_lf=literal and "\n" in new)

    def _fill(self, name: str, text: str) -> None:
        if self.size:
            message = f"{name} exists, and an empty `old` only creates a file."
            raise Refusal("file_exists", message, "Give the text to replace as `old`.")
        self._put_whole(text)

    def _put_whole(self, text: str) -> None:
        self._blocks.put(range(len(self._blocks.current)), text)
        self._blocks.end = line_end(text)

    def _follow_line_end(self, *, gained_lf: bool) -> None:
        """A file's lines change when it gains its first LF, or loses its last line end."""
        end = self._blocks.end
        may_differ = (gained_lf and end == "\r") or not any(end in block for block in self._blocks.current)
        if may_differ and line_end(text := self.text) != end:
            self._put_whole(text)

    def _views(self, blocks: list[str]) -> list[str]:
        """With LF for every line end."""
        end = "\r" if self._blocks.end == "\r" else "\r\n"
        return [block.replace(end, "\n") if "\r" in block else block for block in blocks]

    def _holding(self, given: str, wanted: str, *, literal: bool) -> list[_Passage]:
        passages = []
        for run in self._blocks.around(given):
            blocks = self._blocks.current[run.start : run.stop]
            blocks = blocks if literal else self._views(blocks)
            if starts := list(islice(_starts(text := "".join(blocks), wanted), 2)):
                passages.append(_Passage(run.start, blocks, text, starts))
        return passages

    def _ambiguous(self, name: str, old: str, literal: bool) -> Refusal:
        text = self.text if literal else plain(self.text)
        places = list(islice(_starts(text, old), _LISTED_MATCHES + 1))
        lines = ", ".join(str(text.count(line_end(text), 0, at) + 1) for at in places)
        message = f"`old` is in {name} more than once: at lines {lines}"
        remedy = "Add the lines around it to `old` and `new`, or set `replace_all`."
        return Refusal("ambiguous_match", f"{message}{' and on' * (len(places) > _LISTED_MATCHES)}.", remedy)

    def _replaced(self, places: range, old: str, new: str, literal: bool) -> str:
        text = "".join(self._blocks.current[places.start : places.stop])
        if literal or not ("\n" in old or "\n" in new):
            return text.replace(old, new)
        if 0 < text.count("\r\n") < text.count("\n"):
            return _replaced_among_mixed_ends(text, old, new)
        # The last line may have no end, and then the line above shows which to use.
        above = (self._blocks.current[place] for place in reversed(range(places.start)))
        sample = text if self._blocks.end in text else next(filter(None, above), "")
        end = "\r\n" if sample.endswith("\r\n") or "\r\n" in text else self._blocks.end
        return text.replace(end, "\n").replace(old, new).replace("\n", end)


def _starts(text: str, old: str, apart: int = 1) -> Iterator[int]:
    at = -apart
    while (at := text.find(old, at + apart)) >= 0:
        yield at


def _spans(sizes: Iterable[int], starts: Iterable[int], length: int) -> Iterator[range]:
    """In a text that is cut into parts of these sizes, the separate runs of parts that the matches touch."""
    ends, first, last = list(accumulate(sizes)), 0, -1
    for at in starts:
        if last < 0 or at >= ends[last]:
            if last >= 0:
                yield range(first, last + 1)
            first = last = bisect_right(ends, at)
        if at + length > ends[last]:
            last = bisect_right(ends, at + length - 1, last, len(ends) - 1)
    if last >= 0:
        yield range(first, last + 1)


def _replaced_among_mixed_ends(text: str, old: str, new: str) -> str:
    """Unchanged lines keep their ends, and new lines get their neighbours'."""
    lines, views, result, done = split(text), split(view := plain(text)), list[str](), 0

    def end_near(place: int) -> str:
        line = lines[place] if lines[place].endswith("\n") else lines[place - 1]
        return "\r\n" if line.endswith("\r\n") else "\n"

    for span in _spans(map(len, views), _starts(view, old, len(old)), len(old) + (not new.endswith("\n"))):
        before = views[span.start : span.stop]
        after = split("".join(before).replace(old, new))
        kept, end = {to: place for place, to in unchanged_lines(before, after)}, end_near(span.start)
        result += lines[done : span.start]
        for index, line in enumerate(after):
            if index in kept:
                result.append(lines[span.start + kept[index]])
                continue
            if index == len(after) - 1 or len(after) == len(before):  # It replaces a line, so keep that end.
                end = end_near(span.stop - len(after) + index)
            result.append(line.replace("\n", end))
        done = span.stop
    return "".join(result + lines[done:])

"""Finds the passages closest to a text that an edit did not find, so that the next try can match."""

import difflib
import heapq
import re
from collections.abc import Iterator
from itertools import accumulate

from keelson_mcp.code.files.text import head, split

_NEAR, _NEAR_LINES, _CANDIDATES = 3, 12, 50
_SEARCHED_BLOCKS = 100
_COMPARED_CHARS = 64 * 1024


def near_misses(blocks: list[str], old: str) -> Iterator[str]:
    """The passages that look most like `old`, each from its first difference. Blocks hold whole lines."""
    wanted = split(old[:_COMPARED_CHARS])
    offset, longest = max(enumerate(wanted), key=lambda each: len(each[1].strip()))
    squeezed = _squeezed(wanted)
    word = longest.strip()[:60]
    pieces = {word[at : at + 3] for at in range(len(word))}
    lines = _likely_lines(blocks, word)
    likely = heapq.nlargest(_CANDIDATES, lines, key=lambda index: sum(map(lines[index].__contains__, pieces)))
    passages = {
        start: [lines[index] for index in range(start, start + len(wanted)) if index in lines]
        for start in (max(index - offset, 0) for index in likely)
        if start in lines
    }
    scores = {
        start: difflib.SequenceMatcher(None, squeezed, _squeezed(passage), autojunk=False).ratio()
        for start, passage in passages.items()
    }
    for start in heapq.nlargest(_NEAR, (s for s in scores if scores[s] > 0.6), key=scores.__getitem__):
        passage = passages[start]
        same = next((n for n, (a, b) in enumerate(zip(wanted, passage, strict=False)) if a != b), 0)
        skipped = same if len(passage) > _NEAR_LINES else 0
        text = "".join(passage[skipped : skipped + _NEAR_LINES])
        yield f"\nClose, at line {start + skipped + 1}:\n{head(text, 1500).rstrip()}"


def _likely_lines(blocks: list[str], word: str) -> dict[int, str]:
    """By their places: the lines in and beside the blocks that hold the most parts of `word`."""
    pieces = {word[at : at + 6] for at in range(0, len(word), 2)}
    likely = heapq.nlargest(
        _SEARCHED_BLOCKS, range(len(blocks)), key=lambda place: sum(map(blocks[place].__contains__, pieces))
    )
    starts = [0, *accumulate(block.count("\n") for block in blocks)]
    places = {near for place in likely for near in range(max(place - 2, 0), min(place + 3, len(blocks)))}
    return {
        index: line
        for place in sorted(places)
        for index, line in enumerate(split(blocks[place]), starts[place])
    }


def _squeezed(lines: list[str]) -> str:
    return re.sub(r"\s+", " ", "".join(lines[:_NEAR_LINES])[:2000]).strip()[:300]

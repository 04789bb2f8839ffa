"""Finds the passages closest to a text that an edit did not find, so that the next try can match."""

import difflib
import heapq
import re
from collections.abc import Iterator

from keelson_mcp.code.files.text import head

_NEAR, _NEAR_LINES, _CANDIDATES = 3, 12, 50


def near_misses(lines: list[str], wanted: list[str]) -> Iterator[str]:
    """The passages that look most like `wanted`, each from its first difference."""
    offset, longest = max(enumerate(wanted), key=lambda each: len(each[1].strip()))
    squeezed = _squeezed(wanted)
    word = longest.strip()[:60]
    pieces = {word[at : at + 3] for at in range(len(word))}
    likely = heapq.nlargest(
        _CANDIDATES, range(len(lines)), key=lambda index: sum(map(lines[index].__contains__, pieces))
    )
    scores = {
        start: difflib.SequenceMatcher(
            None, squeezed, _squeezed(lines[start : start + len(wanted)]), autojunk=False
        ).ratio()
        for start in (max(index - offset, 0) for index in likely)
    }
    for start in heapq.nlargest(_NEAR, (s for s in scores if scores[s] > 0.6), key=scores.__getitem__):
        passage = lines[start : start + len(wanted)]
        same = next((n for n, (a, b) in enumerate(zip(wanted, passage, strict=False)) if a != b), 0)
        skipped = same if len(passage) > _NEAR_LINES else 0
        text = "".join(passage[skipped : skipped + _NEAR_LINES])
        yield f"\nClose, at line {start + skipped + 1}:\n{head(text, 1500).rstrip()}"


def _squeezed(lines: list[str]) -> str:
    return re.sub(r"\s+", " ", "".join(lines[:_NEAR_LINES])[:2000]).strip()[:300]

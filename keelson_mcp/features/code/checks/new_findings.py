"""Decides which findings a change introduced. It does no I/O.

Each earlier finding cancels at most one current finding. It is matched first on the same untouched line, then
on a moved line with the same text, and then within the same run of edited lines.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import SequenceMatcher

from keelson_mcp.contract.code_checks import Diagnostic

Lines = Mapping[str, Sequence[str]]
_NUMBER = re.compile(r"\b\d+\b")
_Key = Callable[[Diagnostic], Hashable]


def introduced(
    now: list[Diagnostic], then: list[Diagnostic], lines: Lines, old_lines: Lines, renamed: Mapping[str, str]
) -> list[int]:
    """The indexes of the new ones. `renamed` gives a file's earlier name by its present one."""
    hunk: dict[tuple[str, int], Hashable] = {}
    old_hunk: dict[tuple[str, int], Hashable] = {}
    untouched: dict[tuple[str, int], tuple[str, int]] = {}
    for path, text in lines.items():
        if (old := renamed.get(path, path)) in old_lines:
            for kind, a, a_end, b, b_end in _alignment(old_lines[old], text):
                if kind == "equal":
                    untouched.update({(path, b + n + 1): (old, a + n + 1) for n in range(b_end - b)})
                else:
                    old_hunk.update({(old, n + 1): (path, b) for n in range(a, a_end)})
                    hunk.update({(path, n + 1): (path, b) for n in range(b, b_end)})
    matchers: list[tuple[_Key, _Key]] = [
        (lambda d: untouched.get((d.path, d.line)), lambda d: (d.path, d.line)),
        (lambda d: _text(lines, d), lambda d: _text(old_lines, d)),
        (lambda d: hunk.get((d.path, d.line)), lambda d: old_hunk.get((d.path, d.line))),
    ]
    new = list(range(len(now)))
    for place, old_place in matchers:
        earlier = defaultdict(list)
        for found in then:
            earlier[_wording(found), old_place(found)].append(found)
        unmatched = []
        for at in new:
            where = place(found := now[at])
            alike = earlier.get((_wording(found), where)) if where else None
            if alike and not _is_worse(found, alike[-1]):
                alike.pop()
            else:
                unmatched.append(at)
        new, then = unmatched, [found for alike in earlier.values() for found in alike]
    return new


def _alignment(old: Sequence[str], new: Sequence[str]) -> Sequence[tuple[str, int, int, int, int]]:
    old, new = [line.strip() for line in old], [line.strip() for line in new]
    return (
        [("equal", 0, len(old), 0, len(new))] if old == new else SequenceMatcher(None, old, new).get_opcodes()
    )


def _text(lines: Lines, found: Diagnostic) -> str:
    return "".join("".join(lines[found.path][found.line - 1 : found.line]).split())


def _wording(found: Diagnostic) -> tuple[str, str]:
    """Without its numbers, which are often those of lines."""
    return found.rule, _NUMBER.sub("", found.message)


def _is_worse(now: Diagnostic, then: Diagnostic) -> bool:
    scores = [[*map(int, _NUMBER.findall(found.message))] for found in (now, then)]
    return now.rule == "complexity" and scores[0] > scores[1]

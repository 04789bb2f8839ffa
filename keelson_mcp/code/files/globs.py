"""Globs and `.gitignore` files, as RE2 expressions: a repository's patterns cannot take exponential time."""

import codecs
import itertools
import os
import re
from collections.abc import Callable, Iterable

import re2  # type: ignore[import-untyped]

from keelson_mcp.contract.refusal import Refusal

_TOKEN = re.compile(
    r"(?P<deep>(?<![^/])\*{2,}+(?:/|$))|\*+|\\.|\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]\\]){0,200}+\]|.", re.DOTALL
)
_IN_CLASS = re.compile(r"\[:\w+:\]|\\?.", re.DOTALL)
_BRACES = {"{": "(?:", ",": "|", "}": ")"}


def _literal(character: str) -> str:
    return f"\\x{{{ord(character):x}}}"


def _translate(glob: str, *, braces: bool = False) -> str:
    parts, depth = [], 0
    for match in _TOKEN.finditer(glob):
        token = match[0]
        if match["deep"]:
            parts.append("(?:.*/)?" if token.endswith("/") else ".+")
        elif token.startswith("*"):
            parts.append("[^/]*")
        elif token == "?":
            parts.append(r"[^/\x00]")
        elif token.startswith("[") and len(token) > 1:
            negated = token[1] in "!^"
            members = _IN_CLASS.findall(token[1 + negated : -1])
            inside = "".join(m if m == "-" or len(m) > 2 else _literal(m[-1]) for m in members)
            inside = f"\\{inside}" if inside.startswith("-") else inside
            parts.append(rf"[^\x00/{inside}]" if negated else f"[{inside}]")
        elif braces and (token == "{" or (depth and token in _BRACES)):
            depth += (token == "{") - (token == "}")
            parts.append(_BRACES[token])
        else:
            parts.append(_literal(token[-1]))
    return "".join(parts)


def _compile(expression: str) -> Callable[[bytes], object] | None:
    options = re2.Options()
    options.log_errors, options.dot_nl, options.never_capture = False, True, True
    try:
        return re2.compile(expression.encode(), options).fullmatch  # type: ignore[no-any-return]
    except re2.error:
        return None


def _subject(path: str) -> bytes:
    return path.encode(errors="replace")


def glob(pattern: str) -> Callable[[str], bool]:
    """Whether a relative path matches. `*` and `?` stay within a name, `**` does not, `{a,b}` is either."""
    if (matches := _compile(_translate(pattern, braces=True))) is None:
        raise Refusal(
            "bad_arguments", f"{pattern[:200]!r} is not a valid glob.", "Check its brackets and braces."
        )
    return lambda path: bool(matches(_subject(path)))


class Ignores:
    """The rules of one `.gitignore`."""

    def __init__(self, data: bytes) -> None:
        rules = _rules(os.fsdecode(data.removeprefix(codecs.BOM_UTF8)).split("\n"))
        # The last matching rule decides, so adjacent rules with the same effect are compiled as one.
        self._runs = [
            (ignored, matches)
            for ignored, run in itertools.groupby(reversed(list(rules)), key=lambda rule: rule[0])
            for matches in _compile_all([expression for _, expression in run])
        ]

    def is_ignored(self, path: str, *, folder: bool) -> bool | None:
        """Whether a path is ignored. None if no rule says."""
        subject = _subject(path) + b"\0" * folder  # No name holds a NUL, and no `?` matches one.
        return next((ignored for ignored, matches in self._runs if matches(subject)), None)


def _rules(lines: Iterable[str]) -> Iterable[tuple[bool, str]]:
    for line in lines:
        line = line.removesuffix("\r")
        bare = line.rstrip(" ")
        line = f"{bare} " if bare.endswith("\\") and bare != line else bare
        pattern = line.removeprefix("!")
        name = pattern.removesuffix("/")
        if name and not line.startswith("#"):
            start, end = "" if "/" in name else "(?:.*/)?", "\\x00" if name != pattern else "\\x00?"
            yield pattern == line, f"{start}{_translate(name.removeprefix('/'))}{end}"


def _compile_all(expressions: list[str]) -> list[Callable[[bytes], object]]:
    """As in git, a malformed rule matches nothing and the others stand."""
    if matches := _compile("|".join(expressions)):
        return [matches]
    half = len(expressions) // 2
    return _compile_all(expressions[:half]) + _compile_all(expressions[half:]) if half else []

"""Edits JSON text, with or without comments, and leaves every other character in place.

The caller must have checked that the text parses. No library edits JSON in place.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Key = str | int
_TOKEN = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:[^"\\]+|\\.)*+"|[{}\[\],:]|[^\s"{}\[\],:/\ufeff]+)', re.S)
_BLANK_REST = re.compile(r"[ \t]*\r?\n")


@dataclass(slots=True)
class _Member:
    """The offsets of an object's key and value, or of a list's item."""

    key: Key
    start: int
    value: int
    end: int
    comma: int | None = None


def is_object(text: str) -> bool:
    first = next(_tokens(text, 0), None)
    return first is None or first[0] == "{"


def source(text: str, keys: Sequence[Key]) -> str:
    """Return the source text of a value."""
    member = _find(text, keys)
    return text[member.value : member.end]


def put(text: str, keys: Sequence[Key], value: object, written: str = "") -> str:
    """Set a key of an existing object, or set or append a list item. `written` is the value's source text."""
    newline = "\r\n" if "\r\n" in text else "\n"
    if next(_tokens(text, 0), None) is None:
        text += f"{newline if text.strip() else ''}{{}}{newline}"
    opening = _find(text, keys[:-1]).value
    members, closing = _members(text, opening)
    unit = found[1] if (found := re.search(r'^([ \t]+)"', text, re.M)) else "  "
    multiline = "\n" in text[opening:closing] or not members
    indent = (_indent(text, members[-1].start) if members else "") or _indent(text, opening) + unit
    if not written:
        written = json.dumps(value, indent=unit if multiline else None, ensure_ascii=False)
        written = written.replace("\n", newline + indent)
    if old := next((member for member in members if member.key == keys[-1]), None):
        return text[: old.value] + written + text[old.end :]

    label = f"{json.dumps(keys[-1], ensure_ascii=False)}: " if isinstance(keys[-1], str) else ""
    added = (newline + indent if multiline else " ") + label + written
    end = len(text[:closing].rstrip())  # After any comment, so that it stays on its own line.
    if not members:
        added += "" if "\n" in text[end:closing] else newline + _indent(text, opening)
        return text[:end] + added + text[end:]
    if (last := members[-1]).comma is not None:
        return f"{text[:end]}{added},{text[end:]}"
    return f"{text[: last.end]},{text[last.end : end]}{added}{text[end:]}"


def remove(text: str, keys: Sequence[Key]) -> str:
    opening = _find(text, keys[:-1]).value
    members, closing = _members(text, opening)
    index = [member.key for member in members].index(keys[-1])
    member = members[index]
    before, after = text[: member.start], text[member.end :]
    if member.comma is not None:
        after = text[member.end : member.comma] + text[member.comma + 1 :]
    elif index and (comma := members[index - 1].comma) is not None:
        before = before[:comma] + before[comma + 1 :]
    elif not (text[opening + 1 : member.start] + text[member.end : closing]).strip():
        return text[: opening + 1] + text[closing:]
    if _BLANK_REST.match(after) or "\n" not in before[len(before.rstrip()) :]:
        before = before.rstrip()
    return before + after


def _tokens(text: str, start: int) -> Iterator[re.Match[str]]:
    return (token for token in _TOKEN.finditer(text, start) if token[1])


def _indent(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(" \t"))]


def _find(text: str, keys: Sequence[Key]) -> _Member:
    start = next(_tokens(text, 0)).start()
    found = _Member("", start, start, len(text))
    for key in keys:
        found = {member.key: member for member in _members(text, found.value)[0]}[key]
    return found


def _members(text: str, opening: int) -> tuple[list[_Member], int]:
    """Return the members of the object or list at this offset, and the offset of its closing bracket."""
    members: list[_Member] = []
    tokens = _tokens(text, opening + 1)
    while (token := next(tokens))[0] not in ("}", "]"):
        if token[0] == ",":
            members[-1].comma = token.start()
            continue
        start, key = token.start(), len(members)
        if text[opening] == "{":
            key, _, token = json.loads(token[0]), next(tokens), next(tokens)
        value, depth = token.start(), 0
        while depth := depth + (token[0] in ("{", "[")) - (token[0] in ("}", "]")):
            token = next(tokens)
        members.append(_Member(key, start, value, token.end()))
    return members, token.start()

"""Recognises and erases copies of an entry's text, however they are escaped. Nothing here does I/O."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from keelson_mcp.contract.json import encode, to_text
from keelson_mcp.ledger.chain import PREVIEW_BYTES
from keelson_mcp.tools.redaction.passwords import is_weak

ERASED = "[forgotten]"
_PREFIX_CHARACTERS = 64
_CUT_AFTER = 12
"""A preview that is cut at least this many characters into a line counts as a copy."""


class Passage:
    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` are forms of one entry. Lines that could occur by chance are ignored."""
        texts = set(texts)
        lines = [
            [line for line in map(str.strip, text.split("\n")) if _is_distinctive(line)] for text in texts
        ]
        every = {line for own in lines for line in own}
        self.marks = _escaped_forms(max(own, key=len) for own in lines if own)
        """Each way to write the longest line. Whatever holds one of them is a copy."""
        self.lines = _escaped_forms(every)
        """Each way to write any of its lines."""
        self._stored = {_in_json(mark) for mark in self.marks}
        self._prefixes = {
            _in_json(form) for form in _escaped_forms(line[:_PREFIX_CHARACTERS] for line in every)
        }
        parts = sorted(_escaped_forms(texts | every), key=len, reverse=True)
        self._parts = re.compile("|".join(map(re.escape, parts)))

    def is_in(self, body: bytes) -> bool:
        """Whether stored JSON holds a copy."""
        text = body.decode("latin-1")
        return any(mark in text for mark in self._stored)

    def is_in_preview(self, preview: str) -> bool:
        """Search for the JSON-escaped text, so that an entry can never match JSON's own syntax."""
        if any(prefix in preview for prefix in self._prefixes):
            return True
        return len(preview) >= PREVIEW_BYTES and any(
            (at := preview.rfind(prefix[:_CUT_AFTER])) >= 0 and prefix.startswith(preview[at:])
            for prefix in self._prefixes
        )

    def erase(self, value: Any, fields: Collection[str] | None = None) -> Any:
        """Erase the passage from text or JSON. With `fields`, change only the values under those keys."""
        if isinstance(value, dict):
            return {
                key: self.erase(inner, None if fields is None or key in fields else fields)
                for key, inner in value.items()
            }
        if isinstance(value, list | tuple):
            return type(value)(self.erase(inner, fields) for inner in value)
        return self._parts.sub(ERASED, value) if isinstance(value, str) and fields is None else value


def _is_distinctive(line: str) -> bool:
    return not is_weak(line) and sum(map(str.isalnum, line)) >= 8


def _in_json(text: str) -> str:
    return encode(text).decode()[1:-1]


def _escaped_forms(texts: Iterable[str]) -> set[str]:
    """Each text as it is, and JSON-escaped once and twice."""
    forms = set(texts)
    for _ in range(2):
        forms |= {escaped for form in forms for escaped in (_in_json(form), to_text(form)[1:-1])}
    return forms

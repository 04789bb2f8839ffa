"""An entry's text as it appears in copies: how to find them, and what is left of one that is erased. Pure."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from keelson_mcp.contract.json import encode, to_text
from keelson_mcp.ledger.chain import PREVIEW_BYTES
from keelson_mcp.tools.redaction.passwords import is_weak

ERASED = "[forgotten]"
_OPENING = 64
_CUT_AFTER = 12
"""A preview that ends this far into a line holds it."""


class Passage:
    def __init__(self, texts: Iterable[str]) -> None:
        """`texts` are forms of one entry. A line that ordinary text may hold by chance marks no copy."""
        texts = set(texts)
        lines = [
            [line for line in map(str.strip, text.split("\n")) if _is_distinctive(line)] for text in texts
        ]
        every = {line for own in lines for line in own}
        self.marks = _spelled(max(own, key=len) for own in lines if own)
        """Each way to write the longest line. Whatever holds one of them is a copy."""
        self._stored = {_in_json(mark) for mark in self.marks}
        self._openings = {_in_json(form) for form in _spelled(line[:_OPENING] for line in every)}
        parts = sorted(_spelled(texts | every), key=len, reverse=True)
        self._parts = re.compile("|".join(map(re.escape, parts)))

    def is_in(self, body: bytes) -> bool:
        """Whether stored JSON holds a copy."""
        text = body.decode("latin-1")
        return any(mark in text for mark in self._stored)

    def is_in_preview(self, preview: str) -> bool:
        """A quote is sought as a JSON string has it, so no entry can be worded to match JSON's own syntax."""
        if any(opening in preview for opening in self._openings):
            return True
        return len(preview) >= PREVIEW_BYTES and any(
            (at := preview.rfind(opening[:_CUT_AFTER])) >= 0 and opening.startswith(preview[at:])
            for opening in self._openings
        )

    def erase(self, value: Any, fields: Collection[str] | None = None) -> Any:
        """Text or JSON without it. With `fields`, only what lies under such keys is changed."""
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


def _spelled(texts: Iterable[str]) -> set[str]:
    """As they are, and inside JSON that is up to two levels deep."""
    forms = set(texts)
    for _ in range(2):
        forms |= {spelled for form in forms for spelled in (_in_json(form), to_text(form)[1:-1])}
    return forms

"""Spots repeated failures and suspect edits in one turn. The toolbox decides what to do about them."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from keelson_mcp.contract.json import Json, to_text

WARNED_AFTER = 2
STOPPED_AFTER = 4
"""Failures of one call, with no edit or command that succeeded in between."""

_SUPPRESSION = re.compile(
    r"#\s*(?:noqa|nosec|type:\s*ignore|(?:pylint|pyright|ruff|mypy):\s*(?:disable|ignore|noqa))"
    r"|eslint-disable|biome-ignore|@ts-(?:ignore|nocheck|expect-error)|//\s*nolint|#!?\[allow\(|@SuppressWarnings"
    r"|@pytest\.mark\.(?:skip|xfail)|@unittest\.skip|\b(?:it|test|describe)\.skip\("
)
_EMPTY_HANDLER = re.compile(
    r"\bexcept\b[^:\n]{0,200}:(?:[ \t]*#[^\n]*)?\s{0,200}(?:pass\b|\.\.\.)"
    r"|\bcatch\s{0,9}(?:\([^()]{0,200}\))?\s{0,9}\{\s{0,200}\}"
    r"|\.catch\(\s{0,9}(?:\(\w{0,40}\)|\w{1,40})\s{0,9}=>\s{0,9}\{\s{0,200}\}\s{0,9}\)"
    r"|\bif err != nil \{\s{0,200}\}|\bErr\(_\w{0,40}\) => (?:\{\s{0,200}\}|\(\))"
)


@dataclass(frozen=True)
class GuardFinding:
    code: str
    text: str


class Repeats:
    """Only failures count, so polling that succeeds is never held up."""

    def __init__(self) -> None:
        self._failures: Counter[str] = Counter()

    def record(self, name: str, arguments: Json, *, ok: bool, changes: bool) -> int:
        """Return how many times this exact call has now failed."""
        key = to_text([name, _sorted(arguments)])
        if not ok:
            self._failures[key] += 1
        elif changes:
            self._failures.clear()  # A test that failed may well be run again after an edit.
        else:
            del self._failures[key]
        return self._failures[key]


def _sorted(value: object) -> object:
    return {key: _sorted(value[key]) for key in sorted(value)} if isinstance(value, dict) else value


class Edits:
    """Inspects the arguments of calls to the `mcp__code__*` tools."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._known: set[str] = set()

    def _path(self, path: object) -> str:
        return os.path.normpath(os.path.join(self._folder, str(path)))

    def record(self, arguments: Json) -> None:
        """Record the files of a successful read or edit, which the model now knows."""
        for part in [arguments, *_edits(arguments)]:
            if part.get("move_to"):
                source, destination = self._path(part.get("path")), self._path(part["move_to"])
                (self._known.add if source in self._known else self._known.discard)(destination)
            elif "path" in part:
                self._known.add(self._path(part["path"]))

    def findings(self, arguments: Json) -> Iterator[GuardFinding]:
        """A move changes no text, so it is no finding, but the file is as unread under its new name."""
        moved: dict[str, bool] = {}

        def is_unread(path: str) -> bool:
            return moved.get(path, path not in self._known and os.path.lexists(path))

        for edit in _edits(arguments):
            path, old, new = edit.get("path"), str(edit.get("old", "")), str(edit.get("new", ""))
            if edit.get("move_to"):
                moved[self._path(edit["move_to"])] = is_unread(self._path(path))
            elif is_unread(self._path(path)):
                verb = "deletes" if edit.get("delete") else "edits"
                yield GuardFinding("edit_before_read", f"The model {verb} {path} without having read it.")
            for code, pattern, what in (
                ("suppression", _SUPPRESSION, "a suppression"),
                ("empty_handler", _EMPTY_HANDLER, "an empty error handler"),
            ):
                if len(pattern.findall(new)) > len(pattern.findall(old)):
                    yield GuardFinding(code, f"The model's edit of {path} adds {what}.")


def _edits(arguments: Json) -> list[Json]:
    edits = arguments.get("edits")
    return [edit for edit in edits if isinstance(edit, dict)] if isinstance(edits, list) else []

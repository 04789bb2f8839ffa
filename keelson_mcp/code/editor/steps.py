"""Checks each edit by itself, before any file is read: its fields, its size and its paths."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from keelson_mcp.code.edit import Edit
from keelson_mcp.code.editor.draft import too_large
from keelson_mcp.code.files.workspace import MAX_FILE_BYTES, Workspace
from keelson_mcp.contract.refusal import Refusal

MAX_EDITS = 1000


@dataclass(frozen=True)
class Step:
    """An edit, with its paths resolved."""

    edit: Edit
    path: Path
    destination: Path | None


def steps_of(workspace: Workspace, edits: Sequence[Edit]) -> list[Step]:
    if not 0 < len(edits) <= MAX_EDITS:
        raise Refusal("bad_arguments", f"A transaction takes from 1 to {MAX_EDITS:,} edits.")
    steps, resolve = [], cache(lambda path: workspace.resolve(path, write=True))
    for number, edit in enumerate(edits, 1):
        with numbering(number, len(edits)):
            _check_fields(edit)
            step = Step(edit, resolve(edit.path), None if edit.move_to is None else resolve(edit.move_to))
            if edit.new is None:
                _check_own_name(workspace, edit.path, step.path)
            elif len(edit.new) > MAX_FILE_BYTES:
                raise too_large(workspace.name(step.path))
            if edit.move_to and step.destination:
                _check_own_name(workspace, edit.move_to, step.destination)
            steps.append(step)
    return steps


@contextlib.contextmanager
def numbering(number: int, count: int) -> Iterator[None]:
    """Have a refusal say which of several edits it is about."""
    try:
        yield
    except Refusal as refusal:
        if count == 1:
            raise
        message = f"Edit {number} of {count} is refused, so no file is changed. {refusal.message}"
        raise Refusal(refusal.code, message, refusal.remedy) from None


def _check_fields(edit: Edit) -> None:
    replaces = edit.old is not None or edit.new is not None or edit.replace_all
    if replaces + edit.delete + (edit.move_to is not None) != 1:
        message = "An edit takes one of: `old` and `new`, `delete`, or `move_to`."
        raise Refusal("bad_arguments", message, "To do several to a file, send an edit for each.")
    if replaces and (edit.old is None or edit.new is None):
        remedy = "An empty `old` creates a file, and an empty `new` removes the text."
        raise Refusal("bad_arguments", f"The edit has no `{'old' if edit.old is None else 'new'}`.", remedy)
    if edit.replace_all and not edit.old:
        raise Refusal("bad_arguments", "`replace_all` needs an `old` that is not empty.")


def _check_own_name(workspace: Workspace, path: str, real: Path) -> None:
    """Rules and guards judge what a link leads to, so neither the link nor its target is moved or deleted."""
    if os.path.basename(path) in ("", ".", ".."):
        message = f"{path} names a folder, and only files are moved and deleted."
        raise Refusal("bad_arguments", message, "Give each file's whole path.")
    spelled = workspace.root / path
    if Path(os.path.realpath(spelled.parent), spelled.name) != real:
        message = f"{path} is a symbolic link to {workspace.name(real)}, and links are not moved or deleted."
        raise Refusal("bad_file", message, "Name the file itself, or change the link with a shell.")

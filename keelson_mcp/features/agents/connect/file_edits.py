"""Edits clients' files in memory, in steps that can each be undone, and writes them all at the end."""

import bisect
import contextlib
import hashlib
import os
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import tomlkit

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats import jsonc_edit
from keelson_mcp.features.agents.formats.parsing import at, file_text, parse
from keelson_mcp.features.agents.importing.history import fingerprint
from keelson_mcp.settings.editing import edit_faithfully, pruned, rewrite, with_value

Keys = tuple[str, ...]
Kind = Literal["set", "entry", "items", "frame", "text"]
"""What an edit wrote, in order: a value, the host's entry, list items, an empty container, a whole file."""

_BOM = "\ufeff"


@dataclass(frozen=True, slots=True)
class ReplacedValue:
    """The value that an edit replaced, kept for undo. No other part of an edit can hold a user's token."""

    text: str = ""
    value: Any = None
    written: str = ""
    """The value's source text, with its layout and comments."""


@dataclass(frozen=True, slots=True)
class FileEdit:
    """One edit, as the journal stores it."""

    client: str
    file: str
    keys: Keys
    kind: Kind
    head: int
    tail: int
    """The numbers of unchanged characters before and after the edit."""
    length: int
    digest: str
    """The length and hash of the new text between them."""
    fingerprint: str
    """The fingerprint of the new value."""
    items: tuple[Any, ...] = ()
    former: ReplacedValue = ReplacedValue()
    secret: str = ""
    """If `former` is stored in the vault, its name there."""


@dataclass
class FileEdits:
    steps: list[FileEdit] = field(default_factory=list)
    _originals: dict[Path, str | None] = field(default_factory=dict)
    _texts: dict[Path, str | None] = field(default_factory=dict)
    _parsed: dict[Path, tuple[str, Json]] = field(default_factory=dict)

    def text(self, file: Path) -> str:
        file = _real(file)
        if file not in self._originals:
            self._texts[file] = self._originals[file] = _read(file)
        return self._texts[file] or ""

    def get(self, file: Path, *keys: str) -> Any:
        text = self.text(file)
        if file not in self._parsed or self._parsed[file][0] != text:
            self._parsed[file] = text, _parse(file, text)
        return at(self._parsed[file][1], *keys)

    def put(self, client: str, file: Path, keys: Keys, value: object, kind: Kind = "set") -> None:
        """Set a key to `value`, or remove the key if `value` is None."""
        if (old := self.get(file, *keys)) == value:
            return
        if len(keys) > 1 and not isinstance(parent := self.get(file, *keys[:-1]), dict):
            if parent is not None:
                raise _wrong_type(file, keys[:-1], "an object")
            if not _is_toml(file):
                self.put(client, file, keys[:-1], {}, "frame")
        before = self.text(file)
        after = self._edited(file, keys, value)
        written = "" if value is not None else _source_text(file, before, after, keys)
        self._record(client, file, keys, kind, after, value, old=old, written=written)

    def extend(self, client: str, file: Path, keys: Keys, items: Sequence[object]) -> None:
        """Append the items that the list does not have yet."""
        if not items:
            return
        if self.get(file, *keys) is None:
            self.put(client, file, keys, [], "frame")
        if not isinstance(old := self.get(file, *keys), list):
            raise _wrong_type(file, keys, "a list")
        new = [item for index, item in enumerate(items) if item not in old and item not in items[:index]]
        if new:
            self._record(client, file, keys, "items", self._edited(file, keys, old + new), None, items=new)

    def write(self, client: str, file: Path, text: str) -> None:
        if self.text(file) != text:
            self._record(client, file, (), "text", text, text, old=self.text(file))

    def delete(self, file: Path) -> None:
        self.text(file)
        self._texts[_real(file)] = None

    def is_empty(self, file: Path) -> bool:
        return "".join(self.text(file).split()) in ("", "{}")

    def undo(self, step: FileEdit) -> bool:
        """Undo an edit. If someone has changed the value since, leave it and return False."""
        file, keys, former = Path(step.file), step.keys, step.former
        text = self.text(file)
        current = text if step.kind == "text" else self.get(file, *keys)
        wanted = former.value
        if step.kind == "items":
            wanted = (
                [item for item in current if item not in step.items] if isinstance(current, list) else current
            )
        if current == wanted or (step.kind == "text" and not text):
            return True
        if step.kind == "text" and wanted and (reversal := next(_reversals(step, text), None)):
            wanted = reversal
        elif step.kind not in ("entry", "items") and fingerprint(current) != step.fingerprint:
            return False
        if step.kind == "text":
            self._texts[_real(file)] = wanted
            return True
        if len(keys) > 1 and self.get(file, *keys[:-1]) is None and not _is_toml(file):
            self.put(step.client, file, keys[:-1], {}, "frame")
        self._texts[_real(file)] = self._edited(file, keys, wanted, former.written, *_reversals(step, text))
        return True

    def changed(self) -> list[Path]:
        return [file for file, text in self._texts.items() if text != self._originals[file]]

    def missing(self) -> list[str]:
        """The files and folders that `save` will create."""
        paths = (path for file in self.changed() for path in (file, *file.parents))
        return list(dict.fromkeys(str(path) for path in paths if not path.exists()))

    def save(self) -> None:
        """Write every file, or none."""
        with contextlib.ExitStack() as rollback:
            for file in self.changed():
                if _read(file) != self._originals[file]:
                    message = f"{file} changed while it was being edited, so nothing was written."
                    raise Refusal("client_config_changed", message, "Run the command again.")
                try:
                    for folder in [folder for folder in reversed(file.parents) if not folder.exists()]:
                        folder.mkdir()
                        rollback.callback(folder.rmdir)
                    _store(file, self._texts[file])
                except OSError as error:
                    message = f"{file} cannot be written: {error.strerror}. Nothing was changed."
                    raise Refusal("config_not_editable", message, "Make its folder writable.") from None
                rollback.callback(_store, file, self._originals[file])
            rollback.pop_all()

    def _edited(self, file: Path, keys: Keys, value: object, written: str = "", *guesses: str) -> str:
        """Return the new text: the first of `guesses`, or of our own edits, that changes this key alone."""
        text, old = self.text(file), self.get(file, *keys)
        wanted = _with_key(self.get(file), keys, value)
        strategies: list[Callable[[], str]] = [guess.__str__ for guess in guesses]
        if _is_toml(file):
            wanted = pruned(wanted, keys[:-1])
            strategies += [lambda: _appended(text, written or _section(keys, value))] if old is None else []
            strategies += [lambda: _toml_edited(text, keys, value)]
            # Inside an inline table, a missing parent must be written in one piece.
            strategies += [lambda: _toml_edited(text, keys[:-1], at(wanted, *keys[:-1]))] if keys[1:] else []
        else:
            strategies += [lambda: _json_edited(text, keys, old, value, written)]
        for strategy in strategies:
            with contextlib.suppress(Refusal, ValueError):
                parsed = _parse(file, edited := strategy())
                if (pruned(parsed, keys[:-1]) if _is_toml(file) else parsed) == wanted:
                    self._parsed[file] = edited, parsed
                    return edited
        message = f"{'.'.join(keys)} cannot be edited without disturbing the rest of {file}."
        raise Refusal("config_not_editable", message, "Nothing was changed. Edit the file by hand.")

    def _record(
        self,
        client: str,
        file: Path,
        keys: Keys,
        kind: Kind,
        after: str,
        value: object,
        *,
        old: object = None,
        written: str = "",
        items: Sequence[object] = (),
    ) -> None:
        before = self.text(file)
        head, tail = _common_ends(before, after)
        added, removed = after[head : len(after) - tail], before[head : len(before) - tail]
        where = head, tail, len(added), _digest(added)
        former = ReplacedValue(removed, old, written)
        step = FileEdit(client, str(file), keys, kind, *where, fingerprint(value), (*items,), former)
        self.steps.append(step)
        self._texts[_real(file)] = after


def _real(file: Path) -> Path:
    return Path(os.path.realpath(file))


def _is_toml(file: Path) -> bool:
    return file.suffix == ".toml"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _wrong_type(file: Path, keys: Keys, shape: str) -> Refusal:
    message = f"In {file}, {'.'.join(keys)} should be {shape}."
    return Refusal("bad_client_config", message, "Nothing was changed. Correct it there.")


def _read(file: Path) -> str | None:
    """Read a file with its byte order mark and line endings, because they must be written back."""
    if not file.exists():
        return None
    try:
        if not file.is_file():
            raise Refusal("bad_client_config", f"{file} is not a file.", "Move it away.")
        text = file_text(file)
    except Refusal as error:
        raise Refusal("bad_client_config", error.message, error.remedy) from None
    with file.open("rb") as start:
        return _BOM + text if start.read(3) == _BOM.encode() else text


def _store(file: Path, text: str | None) -> None:
    if text is None:
        file.unlink()
    else:
        rewrite(file, text)


def _parse(file: Path, text: str) -> Json:
    text = text.removeprefix(_BOM)
    try:
        if _is_toml(file):
            return tomllib.loads(text)
        if jsonc_edit.is_object(text):
            return parse(text, str(file))
        message = f"{file} should be one JSON object, in braces."
    except Refusal as error:
        message = error.message
    except (ValueError, RecursionError) as error:
        message = f"{file} is not valid TOML: {error}."
    raise Refusal("bad_client_config", message, "Nothing was changed. Correct the file, and try again.")


def _with_key(table: Json, keys: Keys, value: object) -> Json:
    first, *rest = keys
    if rest:
        value = _with_key(table.get(first) or {}, (*rest,), value)
    return {key: item for key, item in (table | {first: value}).items() if key != first or item is not None}


def _common_ends(before: Sequence[str], after: Sequence[str]) -> tuple[int, int]:
    head = _common_prefix(before, after)
    return head, _common_prefix(before[head:][::-1], after[head:][::-1])


def _common_prefix(one: Sequence[str], other: Sequence[str]) -> int:
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: one[:length] != other[:length])


def _reversals(step: FileEdit, text: str) -> Iterator[str]:
    """Yield the text with the edit reversed exactly, if the file has changed on only one side of it."""
    for head in (step.head, len(text) - step.tail - step.length):
        if head >= 0 and _digest(text[head : head + step.length]) == step.digest:
            yield text[:head] + step.former.text + text[head + step.length :]


def _source_text(file: Path, before: str, after: str, keys: Keys) -> str:
    if not _is_toml(file):
        return jsonc_edit.source(before, keys)
    lines = before.splitlines(keepends=True)
    head, tail = _common_ends(lines, after.splitlines(keepends=True))
    return "".join(lines[head : len(lines) - tail]).strip().replace("\r\n", "\n") + "\n"


def _json_edited(text: str, keys: Keys, old: object, value: object, written: str) -> str:
    if value is None:
        return jsonc_edit.remove(text, keys)
    if not (isinstance(old, list) and isinstance(value, list)):
        return jsonc_edit.put(text, keys, value, written)
    kept = [item for item in old if item in value]
    if kept != value[: len(kept)]:
        return jsonc_edit.put(text, keys, value)
    for index in reversed(range(len(old))):
        text = text if old[index] in value else jsonc_edit.remove(text, (*keys, index))
    for index in range(len(kept), len(value)):
        text = jsonc_edit.put(text, (*keys, index), value[index])
    return text


def _section(keys: Keys, value: object) -> str:
    return tomlkit.dumps(with_value({}, keys, value)) if isinstance(value, dict) else ""


def _appended(text: str, section: str) -> str:
    gap = "" if not text else "\n" if text.endswith("\n") else "\n\n"
    return text + (gap + section).replace("\n", "\r\n" if "\r\n" in text else "\n")


def _toml_edited(text: str, keys: Keys, value: object) -> str:
    newline = "\r\n" if text.count("\r\n") == text.count("\n") > 0 else "\n"
    edited = edit_faithfully(text.removeprefix(_BOM).replace(newline, "\n"), keys, value)
    return text if edited is None else _BOM * text.startswith(_BOM) + edited.replace("\n", newline)

"""Applies edits in memory, and says what must then change on the disk. Nothing here writes."""

import contextlib
import hashlib
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from keelson_mcp.code.editor.blocks import Keys
from keelson_mcp.code.editor.diff import Comparison
from keelson_mcp.code.editor.draft import FileDraft, too_large
from keelson_mcp.code.editor.journal import FileChange
from keelson_mcp.code.editor.steps import Step, numbering
from keelson_mcp.code.files.text import Encoding, decode, require_text, shown
from keelson_mcp.code.files.workspace import MAX_FILE_BYTES, Workspace, refusing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system import nofollow

MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Plan:
    changes: list[FileChange]
    to_parse: list[FileChange]
    """The files whose syntax may have changed, each with the contents that it is compared with."""
    diff: str

    @classmethod
    def of(cls, workspace: Workspace, steps: Sequence[Step], diff_limit: int) -> "Plan":
        tree = _Tree(workspace, Keys(step.edit.old or "" for step in steps))
        for number, step in enumerate(steps, 1):
            with numbering(number, len(steps)):
                tree.apply(step)
        return tree.plan(diff_limit)


@dataclass(eq=False)
class _File:
    """Contents, which follow a move and which hard links share."""

    before: bytes | None = None
    status: os.stat_result | None = None
    draft: FileDraft | None = None
    """Only a file whose text is edited is decoded, so a binary one can be moved or deleted."""
    encoding: Encoding = field(default_factory=Encoding)

    @property
    def mode(self) -> int | None:
        return stat.S_IMODE(self.status.st_mode) if self.status else None

    @cached_property
    def sha256(self) -> str | None:
        return None if self.before is None else hashlib.sha256(self.before).hexdigest()

    @cached_property
    def after(self) -> bytes:
        """Read it only once every edit is applied."""
        return self.encoding.encode(self.draft.text) if self.draft else self.before or b""


@dataclass(eq=False)
class _Entry:
    """A path, with the file that it had when the call began and the one that it has now."""

    path: Path
    name: str
    first: _File | None = None
    file: _File | None = None
    origin: "_Entry | None" = None
    """Where `file` was when the call began."""


class _Tree:
    """The files that the edits name, as the edits so far have left them."""

    def __init__(self, workspace: Workspace, keys: Keys) -> None:
        self._workspace, self._keys = workspace, keys
        self._entries: dict[Path, _Entry] = {}
        self._inodes: dict[tuple[int, int], _Entry] = {}
        self._read = self._added = 0

    def apply(self, step: Step) -> None:
        edit, entry = step.edit, self._entry(step.path)
        if entry.file is None and (edit.old != "" or edit.path.endswith("/")):
            remedy = "An earlier edit moves or deletes it." if entry.first else ""
            raise Refusal("unknown_file", f"There is no file {entry.name}.", remedy)
        known = (entry.origin or entry).first
        if edit.sha256 and edit.sha256.lower() != (known and known.sha256):
            raise Refusal(
                "stale_file", f"{entry.name} has changed since it had that sha256.", "Read it again."
            )
        if step.destination:
            self._move(entry, step.destination)
        elif edit.delete:
            entry.file = entry.origin = None
        else:
            self._replace(entry, edit.old or "", edit.new or "", every=edit.replace_all)

    def _entry(self, path: Path) -> _Entry:
        if path not in self._entries:
            self._entries[path] = self._open(path)
        return self._entries[path]

    def _open(self, path: Path) -> _Entry:
        entry = _Entry(path, self._workspace.name(path))
        with refusing(entry.name, "edited"):
            try:
                data, status = nofollow.read(path, MAX_FILE_BYTES)
            except FileNotFoundError:
                return entry
        if not os.access(path, os.W_OK):
            raise Refusal("read_only", f"{entry.name} is read-only.")
        same = self._inodes.setdefault((status.st_dev, status.st_ino), entry)
        if status.st_nlink == 1 and same is not entry:  # Another spelling, where case is ignored.
            return same
        self._read += 0 if same.first else len(data)
        if self._read > MAX_BYTES:
            raise Refusal("too_large", f"The files add up to over {MAX_BYTES >> 20} MiB.")
        entry.first = entry.file = same.first or _File(data, status)
        entry.origin = entry
        return entry

    def _move(self, source: _Entry, path: Path) -> None:
        is_on_disk = path not in self._entries and os.path.lexists(path)
        if is_on_disk or (target := self._entry(path)).file:
            message = f"{self._workspace.name(path)} exists, and a move never overwrites."
            remedy = "Give the file's whole new path. To replace a file, delete it in an earlier edit."
            raise Refusal("file_exists", message, remedy)
        target.file, target.origin, source.file, source.origin = source.file, source.origin, None, None

    def _replace(self, entry: _Entry, old: str, new: str, *, every: bool) -> None:
        file = entry.file = entry.file or _File()
        if file.draft is None:
            text, file.encoding = require_text(entry.name, file.before or b"")
            file.draft = FileDraft(text, self._keys)
        if "\0" in new:
            raise Refusal("binary_file", f"`new` holds a NUL, which would make {entry.name} binary.")
        try:
            new.encode(file.encoding.name)
        except UnicodeEncodeError as error:
            message = f"{entry.name} is in {file.encoding.name}, which has no {new[error.start]!a}."
            raise Refusal("bad_encoding", message, "Write it as an escape.") from None
        size = file.draft.size
        file.draft.replace(entry.name, old, new, every=every)
        self._added += file.draft.size - size
        if self._added > MAX_BYTES:
            raise Refusal("too_large", f"The edits add over {MAX_BYTES >> 20} MiB.")

    def plan(self, diff_limit: int) -> Plan:
        self._add_hard_links()
        entries = list(dict.fromkeys(self._entries.values()))
        moves = {entry.origin: entry for entry in entries if entry.origin and entry.origin is not entry}
        changes, to_parse, diffs = list[FileChange](), list[FileChange](), list[str]()
        written: dict[_File, str] = {}
        for entry in entries:
            if (change := _change(entry, moves.get(entry))) is None:
                continue
            if entry.origin and entry.file and entry.file.after != entry.file.before:
                if entry.file in written:
                    change = change._replace(link_to=written[entry.file])
                written.setdefault(entry.file, change.path)
            changes.append(change)
            if change.link_to and entry.origin is entry:
                continue
            to_parse += _to_parse(entry, is_vacated=entry in moves)
            for part in _diff(entry, diff_limit, is_vacated=entry in moves) if diff_limit > 0 else ():
                diffs.append(shown(part[:diff_limit]))
                diff_limit -= len(diffs[-1])
        if not changes:
            raise Refusal("no_change", "The edits leave every file as it is.")
        return Plan(changes, to_parse, "".join(diffs))

    def _add_hard_links(self) -> None:
        """The hard links in the workspace get an edit too. Others, as in a package cache, do not."""
        edited = {
            inode: file
            for inode, entry in self._inodes.items()
            if (file := entry.first) and file.status and file.status.st_nlink > 1 and file.draft
        }
        for name, status in sorted(self._workspace.stats().items()) if edited else ():
            if (status.st_dev, status.st_ino) in edited:
                with contextlib.suppress(Refusal):
                    self._entry(self._workspace.resolve(name, write=True))


def _change(entry: _Entry, moved_to: _Entry | None) -> FileChange | None:
    first, file = entry.first or _File(), entry.file
    moved_from = None if entry.origin is entry else entry.origin
    after = file.after if file else None
    if after == first.before and not (moved_from or moved_to):
        return None
    if len(after or b"") > MAX_FILE_BYTES:
        raise too_large(entry.name)
    return FileChange(
        str(entry.path),
        first.before,
        after,
        mode=(file if file and moved_from else first).mode,
        mode_before=first.mode,
        moved_from=str(moved_from.path) if moved_from else None,
        moved_to=str(moved_to.path) if moved_to else None,
    )


def _predecessor(entry: _Entry, *, is_vacated: bool) -> _Entry | None:
    """The entry whose first file this one's continues. A file that is deleted and created is rewritten."""
    return entry.origin or (entry if entry.first and not is_vacated else None)


def _to_parse(entry: _Entry, *, is_vacated: bool) -> Iterator[FileChange]:
    """A file whose suffix changes is parsed as a new file, since its old errors were another language's."""
    was = _predecessor(entry, is_vacated=is_vacated)
    before = was.first.before if was and was.first and was.path.suffix == entry.path.suffix else None
    if entry.file and entry.file.after != before:
        yield FileChange(str(entry.path), before, entry.file.after)


def _diff(entry: _Entry, limit: int, *, is_vacated: bool) -> Iterator[str]:
    """In the unified format, with git's headers for what that cannot say."""
    name, file, origin = entry.name, entry.file, entry.origin
    if entry.first and origin is not entry and not is_vacated:
        decoded = decode(entry.first.before or b"")
        if decoded and file and file.draft and not origin:
            yield from _lines(f"a/{name}", f"b/{name}", Comparison.of(decoded[0], file.draft.text), limit)
            return
        yield f"diff --git a/{name} b/{name}\ndeleted file mode {_git_mode(entry.first)}\n"
        if decoded and decoded[0]:
            yield from _lines(f"a/{name}", "/dev/null", Comparison.of(decoded[0], ""), limit)
        else:
            yield "\n" if decoded else f"Binary files a/{name} and /dev/null differ\n"
    if origin and origin is not entry:
        yield f"diff --git a/{origin.name} b/{name}\nrename from {origin.name}\nrename to {name}\n"
    if file and file.draft and file.after != file.before:
        yield from _lines(
            f"a/{origin.name}" if origin else "/dev/null", f"b/{name}", file.draft.comparison(), limit
        )
    elif file:
        yield "\n"  # It ends git's header, or the next file's lines would belong to it.


def _lines(before: str, after: str, comparison: Comparison, limit: int) -> Iterator[str]:
    yield f"--- {before}\n+++ {after}\n"
    yield from comparison.hunks(limit)


def _git_mode(file: _File) -> str:
    return "100755" if (file.mode or 0) & stat.S_IXUSR else "100644"

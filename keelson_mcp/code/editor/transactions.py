"""Turns edits into a transaction, and checks everything it can before a byte is written."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import stat
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.code.edit import Edit
from keelson_mcp.code.editor.draft import FileDraft
from keelson_mcp.code.editor.journal import KEPT, EditJournal, FileChange, Transaction
from keelson_mcp.code.files.text import Encoding, require_text, shown
from keelson_mcp.code.files.workspace import MAX_FILE_BYTES, Workspace, refusing
from keelson_mcp.code.languages import has_syntax
from keelson_mcp.code.languages.syntax import file_errors
from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system import nofollow

MAX_EDITS, MAX_BYTES = 1000, 64 << 20


@dataclass(frozen=True)
class Edited:
    id: str
    """What `undo` takes."""
    sha256: dict[str, str | None]
    """Of each file as it is now. None for one that is gone."""
    diff: str = ""


@dataclass
class _File:
    path: Path
    draft: FileDraft
    before: bytes | None = None
    encoding: Encoding = field(default_factory=Encoding)
    status: os.stat_result | None = None
    names: set[Path] = field(default_factory=set)
    """The paths by which the edits name it."""


class Editor:
    """`journal` is a private folder outside the workspace. Without `workers`, each edit starts its own."""

    def __init__(self, journal: str | os.PathLike[str], workers: Workers | None = None) -> None:
        self._workers = workers
        self._journal = EditJournal(Path(journal).absolute())
        self._lock = asyncio.Lock()

    async def recover(self) -> None:
        """Roll back what a process that died has left half done. `edit` and `undo` begin with this."""
        await asyncio.to_thread(self._journal.recover)

    async def edit(self, workspace: Workspace, edits: Sequence[Edit]) -> Edited:
        """Apply the edits in order, all or none. Raises `Refusal`."""
        if not 0 < len(edits) <= MAX_EDITS:
            raise Refusal("bad_arguments", f"A transaction takes from 1 to {MAX_EDITS:,} edits.")
        async with self._lock:
            await self.recover()
            files = await asyncio.to_thread(_draft, workspace, edits)
            transaction, diff = await asyncio.to_thread(_plan, workspace, files)
            shared = self._workers and contextlib.nullcontext(self._workers)
            async with shared or Workers.without_host() as workers:
                for change in transaction.changes:
                    await _check_syntax(workers, workspace.name(Path(change.path)), change)
            return await self._commit(workspace, transaction, diff)

    async def undo(self, workspace: Workspace, id: str) -> Edited:
        """Revert a transaction. The undo is a transaction too, so it can be undone in turn."""
        async with self._lock:
            await self.recover()
            done = await asyncio.to_thread(self._journal.find, id)
            if done is None or done.root != str(workspace.root):
                message = f"There is no edit {id[:40]!r} in {workspace.root}."
                raise Refusal("unknown_edit", message, f"At most its last {KEPT} are kept.")
            return await self._commit(workspace, await asyncio.to_thread(_reversed, workspace, done))

    async def _commit(self, workspace: Workspace, transaction: Transaction, diff: str = "") -> Edited:
        cancelled = threading.Event()
        transaction = transaction._replace(umask=workspace.umask)
        work = asyncio.ensure_future(asyncio.to_thread(self._journal.commit, transaction, cancelled))
        try:
            await asyncio.shield(work)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(work, return_exceptions=True)
            raise
        hashes = {
            workspace.name(Path(change.path)): None if change.after is None else _sha256(change.after)
            for change in transaction.changes
        }
        return Edited(transaction.id, hashes, diff)


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _draft(workspace: Workspace, edits: Sequence[Edit]) -> list[_File]:
    by_path: dict[Path, _File] = {}
    files: dict[object, _File] = {}
    for number, edit in enumerate(edits, 1):
        try:
            if (real := workspace.resolve(edit.path, write=True)) not in by_path:
                file = _open(workspace.name(real), real, edit)
                identity = (file.status.st_dev, file.status.st_ino) if file.status else real
                by_path[real] = files.setdefault(identity, file)
                by_path[real].names.add(real)
                if sum(len(each.before or b"") for each in files.values()) > MAX_BYTES:
                    raise Refusal("too_large", f"The files add up to over {MAX_BYTES >> 20} MiB.")
            _apply(by_path[real], edit)
        except Refusal as refusal:
            if len(edits) == 1:
                raise
            message = f"Edit {number} of {len(edits)} is refused, so no file is changed. {refusal.message}"
            raise Refusal(refusal.code, message, refusal.remedy) from None
    return list(files.values())


def _open(name: str, real: Path, edit: Edit) -> _File:
    with refusing(name, "edited"):
        try:
            data, status = nofollow.read(real, MAX_FILE_BYTES)
        except FileNotFoundError:
            if edit.old or edit.path.endswith("/"):
                raise
            return _File(real, FileDraft(name, ""))
    if not os.access(real, os.W_OK):
        raise Refusal("read_only", f"{name} is read-only.")
    text, encoding = require_text(name, data)
    return _File(real, FileDraft(name, text), data, encoding, status)


def _apply(file: _File, edit: Edit) -> None:
    name = file.draft.name
    if edit.sha256 and (file.before is None or edit.sha256.lower() != _sha256(file.before)):
        raise Refusal("stale_file", f"{name} has changed since it had that sha256.", "Read it again.")
    if "\0" in edit.new:
        raise Refusal("binary_file", f"`new` holds a NUL, which would make {name} binary.")
    try:
        edit.new.encode(file.encoding.name)
    except UnicodeEncodeError as error:
        message = f"{name} is in {file.encoding.name}, which has no {edit.new[error.start]!a}."
        raise Refusal("bad_encoding", message, "Write it as an escape.") from None
    file.draft.replace(edit.old, edit.new)


def _plan(workspace: Workspace, files: list[_File]) -> tuple[Transaction, str]:
    changes: list[FileChange] = []
    diffs: list[str] = []
    linked = any(file.status and file.status.st_nlink > 1 for file in files)
    others = workspace.stats() if linked else {}
    for file in files:
        if len(after := file.encoding.encode(file.draft.text)) > MAX_FILE_BYTES:
            raise Refusal("too_large", f"{file.draft.name} would be over {MAX_FILE_BYTES >> 20} MiB.")
        if after != file.before:
            mode = stat.S_IMODE(file.status.st_mode) if file.status else None
            changes.append(first := FileChange(str(file.path), file.before, after, mode=mode))
            links = (file.names | set(_links(workspace, file, others))) - {file.path}
            changes += [first._replace(path=str(link), link_to=first.path) for link in sorted(links)]
            diffs.append(file.draft.diff(created=file.before is None))
    if not changes:
        raise Refusal("no_change", "The edits leave every file as it is.")
    return _transaction(workspace, changes), shown("".join(diffs))


def _links(workspace: Workspace, file: _File, others: dict[str, os.stat_result]) -> Iterator[Path]:
    """The hard links in the workspace, which get the edit too. Others, as in a package cache, do not."""
    if (own := file.status) and own.st_nlink > 1:
        for name in (name for name, status in others.items() if os.path.samestat(status, own)):
            with contextlib.suppress(Refusal):
                yield workspace.resolve(name, write=True)


def _transaction(workspace: Workspace, changes: list[FileChange], emptied: Sequence[str] = ()) -> Transaction:
    above = {str(folder) for change in changes for folder in Path(change.path).parents}
    if both := above & {change.path for change in changes}:
        raise Refusal("bad_arguments", f"{workspace.name(Path(min(both)))} cannot be a file and a folder.")
    made = sorted(folder for folder in above if not os.path.lexists(folder))
    return Transaction(secrets.token_hex(6), str(workspace.root), changes, made, emptied)


def _reversed(workspace: Workspace, done: Transaction) -> Transaction:
    for change in done.changes:
        name = workspace.name(path := Path(change.path))
        moved = workspace.resolve(path, write=True) != path
        if moved or (workspace.read(path) if os.path.lexists(path) else None) != change.after:
            message = f"{name} has changed since the edit {done.id}, so nothing is undone."
            raise Refusal("stale_file", message, "Undo the later edits first, or edit it back.")
    return _transaction(workspace, [change.reversed() for change in done.changes], done.made)


async def _check_syntax(workers: Workers, name: str, change: FileChange) -> None:
    """A file that was broken already may be edited, as long as it gets no more errors."""
    if change.link_to or not has_syntax(name):
        return
    if not (found := await workers.run(file_errors, name, change.after)):
        return
    known = await workers.run(file_errors, name, change.before) if change.before else []
    if len(found) > len(known):
        seen = {evidence for _, evidence in known}
        where, evidence = next((error for error in found if error[1] not in seen), found[0])
        message = f"The edit would break the syntax of {name}, so no file is changed. {where}\n{evidence}"
        raise Refusal(
            "broken_syntax", message, "Correct `new`, or send the edits that belong together at once."
        )

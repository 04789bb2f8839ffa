"""Turns edits into a transaction, and checks everything it can before a byte is written."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from keelson_mcp.code.edit import Edit
from keelson_mcp.code.editor.journal import KEPT, EditJournal, FileChange, Transaction
from keelson_mcp.code.editor.locks import Turns
from keelson_mcp.code.editor.plan import Plan
from keelson_mcp.code.editor.steps import steps_of
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages import has_syntax
from keelson_mcp.code.languages.syntax import SyntaxChecker, file_errors
from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.refusal import Refusal


@dataclass(frozen=True)
class Edited:
    id: str
    """What `undo` takes."""
    sha256: dict[str, str | None]
    """Of each file as it is now. None for one that is gone."""
    diff: str = ""


class Editor:
    """`journal` is a private folder outside the workspace. Without `workers`, each edit starts its own.

    `other_checker` is given the name of a file that no built-in parser reads, and may have a checker for it.
    """

    def __init__(
        self,
        journal: str | os.PathLike[str],
        workers: Workers | None = None,
        other_checker: Callable[[str], SyntaxChecker | None] = lambda name: None,
    ) -> None:
        self._workers, self._other_checker = workers, other_checker
        self._journal = EditJournal(Path(journal).absolute())
        self._checkouts, self._files = Turns(), Turns()

    async def recover(self) -> None:
        """Roll back what a process that died has left half done. `edit` and `undo` begin with this."""
        await asyncio.to_thread(self._journal.recover)

    async def edit(
        self, workspace: Workspace, edits: Sequence[Edit], *, diff_limit: int = sys.maxsize
    ) -> Edited:
        """Apply the edits in order, all or none. Raises `Refusal`. `diff_limit` is in characters."""
        async with self._checkouts.on({workspace.root}):
            steps = await asyncio.to_thread(steps_of, workspace, edits)
            async with self._turn(path for step in steps for path in (step.path, step.destination) if path):
                plan = await asyncio.to_thread(Plan.of, workspace, steps, diff_limit)
                transaction = await asyncio.to_thread(_transaction, workspace, plan.changes)
                await self._parse(workspace, plan.to_parse)
                return await self._commit(workspace, transaction, plan.diff)

    async def undo(self, workspace: Workspace, id: str) -> Edited:
        """Revert a transaction. The undo is a transaction too, so it can be undone in turn."""
        async with self._checkouts.on({workspace.root}):
            done = await asyncio.to_thread(self._journal.find, id)
            if done is None or done.root != str(workspace.root):
                message = f"There is no edit {id[:40]!r} in {workspace.root}."
                raise Refusal("unknown_edit", message, f"At most its last {KEPT} are kept.")
            async with self._turn(Path(change.path) for change in done.changes):
                return await self._commit(workspace, await asyncio.to_thread(_reversed, workspace, done))

    @contextlib.asynccontextmanager
    async def _turn(self, paths: Iterable[Path]) -> AsyncIterator[None]:
        """Another workspace may have these files too, and its edit must end before they are read."""
        async with self._files.on(set(paths)):
            await self.recover()
            yield

    async def _parse(self, workspace: Workspace, changes: Sequence[FileChange]) -> None:
        shared = self._workers and contextlib.nullcontext(self._workers)
        async with shared or Workers.without_host() as workers:
            for change in changes:
                name = workspace.name(Path(change.path))
                checker = partial(workers.run, file_errors) if has_syntax(name) else self._other_checker(name)
                if checker:
                    await _check_syntax(checker, name, change)

    async def _commit(self, workspace: Workspace, transaction: Transaction, diff: str = "") -> Edited:
        cancelled = threading.Event()
        transaction = transaction._replace(umask=workspace.umask)

        def commit() -> dict[str, str | None]:
            self._journal.commit(transaction, cancelled)
            return {
                workspace.name(Path(change.path)): _sha256(change.after) for change in transaction.changes
            }

        work = asyncio.ensure_future(asyncio.to_thread(commit))
        try:
            return Edited(transaction.id, await asyncio.shield(work), diff)
        except asyncio.CancelledError:
            cancelled.set()
            await asyncio.gather(work, return_exceptions=True)
            raise


def _sha256(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()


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


async def _check_syntax(checker: SyntaxChecker, name: str, change: FileChange) -> None:
    """A file that was broken already may be edited, as long as it gets no more errors."""
    if change.link_to or change.after is None:
        return
    if not (found := await checker(name, change.after)):
        return
    known = await checker(name, change.before) if change.before else []
    if len(found) > len(known):
        seen = {evidence for _, evidence in known}
        where, evidence = next((error for error in found if error[1] not in seen), found[0])
        message = f"The edit would break the syntax of {name}, so no file is changed. {where}\n{evidence}"
        raise Refusal(
            "broken_syntax", message, "Correct `new`, or send the edits that belong together at once."
        )

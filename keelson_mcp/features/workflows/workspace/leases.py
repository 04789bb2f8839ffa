"""Leases: git worktrees that an agent borrows, with dependencies installed. They survive a host restart.

A lease taken by a run ends when the run is cancelled, and is restored when the run is resumed.
"""

import asyncio
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakValueDictionary

import apsw

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.database.connection import refusal_for
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory
from keelson_mcp.features.workflows.workspace.work_area import Location, WorkArea, repository_of
from keelson_mcp.features.workflows.workspace.worktree import GitWorktree, slug
from keelson_mcp.guardian.inherited_limits import InheritedLimits

MAX_PURPOSE, MAX_BRANCH = 500, 200
KEPT_PER_PROJECT = 50
"""How many released worktrees are kept for their ignored files."""


@dataclass(frozen=True)
class Lease:
    id: str
    path: str
    branch: str
    purpose: str
    owner: str
    created: int
    """Seconds since 1970."""
    notes: tuple[str, ...] = ()
    """What could not be installed."""


class Leases:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def lease(self, caller: Caller, purpose: str, branch: str | None = None) -> Lease:
        """Lease a worktree. Unless `branch` already exists, it starts at the caller's HEAD."""
        if not 0 < len(purpose.strip()) <= MAX_PURPOSE or len(branch or "") > MAX_BRANCH:
            message = (
                f"A purpose has 1 to {MAX_PURPOSE} characters, and a branch's name at most {MAX_BRANCH}."
            )
            raise Refusal("bad_arguments", message)
        project, id = repository_of(caller, "A lease"), secrets.token_hex(4)
        purpose = self._core.redactor.records.apply(purpose.strip())
        name = slug(purpose)
        tree = GitWorktree(project.checkout, f"{name}-{id}", branch or f"keelson/{name}/{id}")
        lease = Lease(id, str(tree.path), tree.branch, purpose, caller.actor, int(time.time()))
        location = Location(project, tree)
        run = vars(caller.session_key) if isinstance(caller.session_key, RunOwner) else {}
        row = (id, project.key, purpose, lease.owner, lease.created, json.dumps(location.record | run))
        async with self._locks.setdefault(id, asyncio.Lock()):
            try:
                async with self._new_area(id, caller, location) as area:
                    new = not await tree.has_branch(area.shell)
                    # Insert first, so that an interrupted checkout can still be found and released.
                    self._sql("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?, ?, 0)", *row, new)
                    return replace(lease, notes=tuple(await area.add_worktree(new_branch=new)))
            finally:
                if not os.path.lexists(tree.path):
                    self._sql("DELETE FROM leases WHERE id = ?", id)

    async def release(self, caller: Caller, id: str) -> Sequence[str]:
        """Release the worktree, and return notes on what is kept. Releasing twice changes nothing."""
        async with self._locks.setdefault(id, asyncio.Lock()):
            rows = self._sql("SELECT project, location, own_branch, released FROM leases WHERE id = ?", id)
            mine = caller.project and caller.project.key
            if not rows or not (caller.is_operator or rows[0][0] == mine):
                held = ", ".join(lease.id for lease in self.list(caller.project)) if caller.project else ""
                remedy = f"Its leases are {held}." if held else "It has none."
                raise Refusal("unknown_lease", f"This project has no lease {id[:50]!r}.", remedy)
            _, record, own_branch, released = rows[0]
            if released:
                return []
            location, notes = Location.from_record(json.loads(record)), list[str]()
            if location.project and os.path.lexists(location.project.checkout):
                async with self._area(id, caller, location) as area:
                    removed, notes = await area.remove_worktree(
                        own_branch=bool(own_branch), keep_ignored=True
                    )
                if not removed:
                    raise Refusal("lease_kept", notes[0], "Commit or remove that, then release it again.")
            self._sql("UPDATE leases SET released = 1 WHERE id = ?", id)
            if location.worktree and os.path.lexists(location.worktree.path):
                mark = "location = json_set(location, '$.kept', ?)"
                self._sql(f"UPDATE leases SET {mark} WHERE id = ?", time.time_ns(), id)
                await self._prune(rows[0][0], caller)
            return notes

    async def _prune(self, project: bytes, caller: Caller) -> None:
        oldest = "project = ? AND location ->> 'kept' ORDER BY location ->> 'kept' DESC LIMIT -1 OFFSET ?"
        rows = self._sql(f"SELECT id, location FROM leases WHERE {oldest}", project, KEPT_PER_PROJECT)
        for id, record in rows:
            self._sql("UPDATE leases SET location = json_remove(location, '$.kept') WHERE id = ?", id)
            location = Location.from_record(json.loads(record))
            with suppress(Refusal):  # Its checkout is gone, and the worktree with it.
                async with self._area(id, caller, location) as area:
                    await area.prune_worktree()

    async def withdraw(self, run: str, caller: Caller) -> Sequence[str]:
        """End the leases of a cancelled run, and say what is kept. A worktree that holds work stays."""
        notes, held = list[str](), "NOT released AND ? IN (location ->> 'run', location ->> 'root')"
        for (id,) in self._sql(f"SELECT id FROM leases WHERE {held}", run):
            try:
                notes += await self.release(caller, id)
            except Refusal as refusal:
                notes.append(refusal.message)
            mark = "released = 1, location = json_set(location, '$.withdrawn', ?)"
            self._sql(f"UPDATE leases SET {mark} WHERE id = ?", run, id)
        return notes

    async def restore(self, run: str, caller: Caller) -> Sequence[str]:
        """Restore a resumed run's leases at their old paths, which its finished nodes may have output."""
        notes = list[str]()
        rows = self._sql("SELECT id, location FROM leases WHERE location ->> 'withdrawn' = ?", run)
        for id, record in rows:
            location = Location.from_record(json.loads(record))
            if (tree := location.worktree) and not os.path.lexists(tree.path):
                async with self._new_area(id, caller, location) as area:
                    notes += await area.add_worktree(new_branch=not await tree.has_branch(area.shell))
            elif tree and "kept" in json.loads(record):
                async with self._area(id, caller, location) as area:
                    notes += await area.add_worktree(new_branch=False, kept=True)
            mark = "released = 0, location = json_remove(location, '$.withdrawn', '$.kept')"
            self._sql(f"UPDATE leases SET {mark} WHERE id = ?", id)
        return notes

    @asynccontextmanager
    async def _area(self, id: str, caller: Caller, location: Location) -> AsyncIterator[WorkArea]:
        area = await WorkspaceFactory(self._core).open_area(f"lease-{id}", None, caller, location)
        try:
            yield area
        finally:
            await area.clear()

    @asynccontextmanager
    async def _new_area(self, id: str, caller: Caller, location: Location) -> AsyncIterator[WorkArea]:
        """Create the worktree's folder first, and remove it afterwards if it is still empty."""
        assert location.worktree
        location.worktree.make_folder(InheritedLimits.of(caller.env).umask)
        try:
            async with self._area(id, caller, location) as area:
                yield area
        finally:
            location.worktree.remove_folder()

    def list(self, project: Project | None) -> Sequence[Lease]:
        """List the active leases, oldest first. `None` lists those of every project."""
        rows = self._sql(
            "SELECT id, location ->> 'worktree', location ->> 'branch', purpose, owner, created FROM leases "
            "WHERE NOT released AND project = coalesce(?, project) ORDER BY rowid",
            project.key if project else None,
        )
        return [Lease(*row) for row in rows]

    def _sql(self, statement: str, *bindings: str | bytes | int | None) -> Sequence[Any]:
        try:
            return self._core.db.execute(statement, bindings).fetchall()
        except apsw.Error as error:
            raise refusal_for(self._core.home.database, error) from error

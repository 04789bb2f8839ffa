"""Worktrees that an agent borrows, with their dependencies installed. A lease outlasts the host.

One that a run took ends when the run is cancelled, and comes back when it is resumed.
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
from keelson_mcp.database.connection import refusal_for
from keelson_mcp.features.workflows.run_owner import RunOwner
from keelson_mcp.features.workflows.workspace.base import Location, WorkspaceBase
from keelson_mcp.features.workflows.workspace.factory import WorkspaceFactory, repository_of
from keelson_mcp.features.workflows.workspace.worktree import GitWorktree, slug
from keelson_mcp.guardian.inherited_limits import InheritedLimits

MAX_PURPOSE, MAX_BRANCH = 500, 200
KEPT_PER_PROJECT = 50
"""Released worktrees that stay for the ignored files in them."""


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
    def __init__(self, sites: WorkspaceFactory) -> None:
        self._sites = sites
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def lease(self, caller: Caller, purpose: str, branch: str | None = None) -> Lease:
        """A new branch from the caller's HEAD, unless `branch` names one that exists."""
        if not 0 < len(purpose.strip()) <= MAX_PURPOSE or len(branch or "") > MAX_BRANCH:
            message = (
                f"A purpose has 1 to {MAX_PURPOSE} characters, and a branch's name at most {MAX_BRANCH}."
            )
            raise Refusal("bad_arguments", message)
        project, id = repository_of(caller, "A lease"), secrets.token_hex(4)
        purpose = self._sites.redactor.records.apply(purpose.strip())
        tree = GitWorktree(
            project.checkout, f"{slug(purpose)}-{id}", branch or f"keelson/{slug(purpose)}/{id}"
        )
        lease = Lease(id, str(tree.path), tree.branch, purpose, caller.actor, int(time.time()))
        location = Location(project, tree)
        record = json.dumps(
            location.record | (vars(caller.session_key) if isinstance(caller.session_key, RunOwner) else {})
        )
        row = (id, project.key, purpose, lease.owner, lease.created, record)
        async with self._locks.setdefault(id, asyncio.Lock()):
            try:
                async with self._making(id, caller, location) as grounds:
                    new = not await tree.has_branch(grounds.shell)
                    # Before the checkout, so that one which is cut short can still be found and released.
                    self._sql("INSERT INTO leases VALUES (?, ?, ?, ?, ?, ?, ?, 0)", *row, new)
                    return replace(lease, notes=tuple(await grounds.add_worktree(new_branch=new)))
            finally:
                if not os.path.lexists(tree.path):
                    self._sql("DELETE FROM leases WHERE id = ?", id)

    async def release(self, caller: Caller, id: str) -> Sequence[str]:
        """Give its worktree up, and say what is kept. Doing so again changes nothing."""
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
                grounds = await self._sites.grounds(f"lease-{id}", None, caller, location)
                try:
                    removed, notes = await grounds.remove_worktree(
                        own_branch=bool(own_branch), keep_ignored=True
                    )
                finally:
                    await grounds.clear()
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
        for id, record in self._sql(
            f"SELECT id, location FROM leases WHERE {oldest}", project, KEPT_PER_PROJECT
        ):
            self._sql("UPDATE leases SET location = json_remove(location, '$.kept') WHERE id = ?", id)
            location = Location.from_record(json.loads(record))
            with suppress(Refusal):  # Its checkout is gone, and the worktree with it.
                grounds = await self._sites.grounds(f"lease-{id}", None, caller, location)
                try:
                    await grounds.prune_worktree()
                finally:
                    await grounds.clear()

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
        """Give a resumed run its leases again, at the paths that its finished nodes have named."""
        notes = list[str]()
        for id, record in self._sql(
            "SELECT id, location FROM leases WHERE location ->> 'withdrawn' = ?", run
        ):
            location = Location.from_record(json.loads(record))
            if (tree := location.worktree) and not os.path.lexists(tree.path):
                async with self._making(id, caller, location) as grounds:
                    notes += await grounds.add_worktree(new_branch=not await tree.has_branch(grounds.shell))
            elif tree and "kept" in json.loads(record):
                grounds = await self._sites.grounds(f"lease-{id}", None, caller, location)
                try:
                    notes += await grounds.add_worktree(new_branch=False, kept=True)
                finally:
                    await grounds.clear()
            mark = "released = 0, location = json_remove(location, '$.withdrawn', '$.kept')"
            self._sql(f"UPDATE leases SET {mark} WHERE id = ?", id)
        return notes

    @asynccontextmanager
    async def _making(self, id: str, caller: Caller, location: Location) -> AsyncIterator[WorkspaceBase]:
        """The sandbox around a new, empty folder, which is removed if it stays empty."""
        assert location.worktree
        location.worktree.make_folder(InheritedLimits.of(caller.env).umask)
        grounds = None
        try:
            yield (grounds := await self._sites.grounds(f"lease-{id}", None, caller, location))
        finally:
            if grounds:
                await grounds.clear()
            location.worktree.remove_folder()

    def list(self, project: Project | None) -> Sequence[Lease]:
        """Those still held, oldest first. `None` lists every project's."""
        rows = self._sql(
            "SELECT id, location ->> 'worktree', location ->> 'branch', purpose, owner, created FROM leases "
            "WHERE NOT released AND project = coalesce(?, project) ORDER BY rowid",
            project.key if project else None,
        )
        return [Lease(*row) for row in rows]

    def _sql(self, statement: str, *bindings: str | bytes | int | None) -> Sequence[Any]:
        try:
            return self._sites.database.execute(statement, bindings).fetchall()
        except apsw.Error as error:
            raise refusal_for(self._sites.home.database, error) from error

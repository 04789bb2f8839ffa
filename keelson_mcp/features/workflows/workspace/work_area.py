"""A work area is what a run or a lease works in: a location, folders in the keelson home and a sandbox."""

import asyncio
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Project, Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.features.workflows.workspace.shell import Shell
from keelson_mcp.features.workflows.workspace.worktree import GitWorktree
from keelson_mcp.guardian.launch import holds_user_home
from keelson_mcp.tools.redaction.redactor import Redactor


def project_of(caller: Caller) -> Project | None:
    """The caller's project. The user's home folder and its parents do not count as projects."""
    if (project := caller.project) is None or holds_user_home(project.checkout, caller.env):
        return None
    return project


def repository_of(caller: Caller, who: str) -> Project:
    if (project := project_of(caller)) is None or project.id == str(project.checkout):
        where = f"{caller.project.checkout} is no project's" if caller.project else "this connection has none"
        raise Refusal("no_project", f"{who} needs a git repository, and {where}.", "Start from inside one.")
    return project


@dataclass(frozen=True)
class Location:
    project: Project | None
    worktree: GitWorktree | None = None

    @property
    def record(self) -> Json:
        project, tree = self.project, self.worktree
        return {
            "project": project and project.id,
            "checkout": project and str(project.checkout),
            "git_dirs": [str(path) for path in project.git_dirs] if project else [],
            "worktree": tree and str(tree.path),
            "branch": tree and tree.branch,
        }

    @classmethod
    def from_record(cls, record: Json) -> "Location":
        if record["project"] is None:
            return cls(None)
        project = Project(record["project"], Path(record["checkout"]), tuple(map(Path, record["git_dirs"])))
        if not (path := record["worktree"]):
            return cls(project)
        return cls(project, GitWorktree(project.checkout, Path(path).name, record["branch"]))

    @property
    def node_project(self) -> Project | None:
        """The project as nodes see it. The worktree's `.git` is not read, because a node can change it."""
        if self.project and self.worktree:
            return Project(self.project.id, self.worktree.path, (Path(self.project.id),))
        return self.project

    def sandbox_paths(self) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
        """Return the paths to read and to write. None was a link when recorded, so a link is refused."""
        if (project := self.project) is None:
            return (), ()
        write = (project.checkout, *project.git_dirs)
        own = [self.worktree.path] if self.worktree and os.path.lexists(self.worktree.path) else []
        for path in (*write, *own, Path(project.id)):
            if not os.path.isdir(path) or os.path.realpath(path) != str(path):
                raise gone(path)
        # Tools look upward from a worktree for their settings, and fail on what they may not read.
        return ((project.checkout,), (*own, Path(project.id))) if self.worktree else ((), write)


def gone(path: Path) -> Refusal:
    return Refusal("folder_gone", f"{path} is gone, or is now a link.", "Put it back, or start a new run.")


@dataclass(frozen=True)
class WorkArea:
    location: Location
    folders: Folders
    place: Workplace
    shell: Shell
    redactor: Redactor

    def mask_log(self, text: str) -> str:
        return self.redactor.records.apply(text)

    async def add_worktree(self, *, new_branch: bool, kept: bool = False) -> list[str]:
        """Check out the worktree and install its dependencies. A `kept` one only needs its branch back."""
        worktree = self.location.worktree
        assert worktree
        try:
            await (worktree.attach(self.shell) if kept else worktree.add(self.shell, new_branch=new_branch))
        except Refusal as refusal:
            raise Refusal(refusal.code, self.mask_log(refusal.message), refusal.remedy) from None
        notes = await worktree.install(self.shell)
        await self.shell.close()  # Only the processes that made the checkout may write its guarded files.
        return [self.mask_log(note) for note in notes]

    async def remove_worktree(
        self, *, own_branch: bool = True, unused: bool = False, keep_ignored: bool = False
    ) -> tuple[bool, list[str]]:
        """Return whether the worktree was released, and notes on what was kept. Ends every process.

        An `unused` worktree was never finished. No node has run in it, so it is safe to empty.
        """
        await self.shell.close()
        if (worktree := self.location.worktree) is None:
            return True, []
        try:
            if unused:
                await worktree.empty(self.shell)
            removed, notes = await worktree.remove(
                self.shell, own_branch=own_branch, keep_ignored=keep_ignored
            )
        except Refusal as refusal:
            removed, notes = False, [f"The worktree {worktree.path} is kept: {refusal}"]
        finally:
            await self.shell.close()
        return removed, [self.mask_log(note) for note in notes]

    async def prune_worktree(self) -> None:
        """Remove a worktree that was kept for its ignored files, unless it is on a branch again."""
        try:
            if (worktree := self.location.worktree) and await worktree.is_detached(self.shell):
                await self.remove_worktree(own_branch=False)
        finally:
            await self.shell.close()

    async def tidy(self) -> list[str]:
        """End every process, delete all but the files that nodes made, and say where those are."""
        await self.shell.close()
        try:
            kept = await asyncio.to_thread(self.folders.tidy)
        except (OSError, RecursionError) as error:
            return [f"{self.folders.root} could not be tidied: {error}."]
        return [f"The files in {folder} are kept until the run is pruned." for folder in kept]

    async def clear(self) -> None:
        """End every process, and remove the folders in the keelson home if possible."""
        await self.shell.close()
        with suppress(OSError, RecursionError):
            await asyncio.to_thread(self.folders.remove)

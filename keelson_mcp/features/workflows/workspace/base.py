"""What a run and a lease share: a location, folders in the keelson home, and a sandbox around them."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Project, Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.workspace.folders import Folders
from keelson_mcp.features.workflows.workspace.shell import Shell
from keelson_mcp.features.workflows.workspace.worktree import GitWorktree
from keelson_mcp.guardian.launch import holds_user_home
from keelson_mcp.tools.redaction.masks import MaskedStream


def project_of(caller: Caller) -> Project | None:
    """The user's home folder, or one above it, is no project."""
    if (project := caller.project) is None or holds_user_home(project.checkout, caller.env):
        return None
    return project


def is_repository(project: Project) -> bool:
    return project.id != str(project.checkout)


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
        path = record["worktree"]
        return cls(
            project, GitWorktree(project.checkout, Path(path).name, record["branch"]) if path else None
        )

    @property
    def workspace(self) -> Project | None:
        """What `${project}` means inside. A node can change the worktree's `.git`, so that is not read."""
        if self.project and self.worktree:
            return Project(self.project.id, self.worktree.path, (Path(self.project.id),))
        return self.project

    def reach(self) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
        """What it may read and write. Each was real when it was recorded, so a link there was planted."""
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
class WorkspaceBase:
    location: Location
    folders: Folders
    place: Workplace
    shell: Shell
    mask_log: Callable[[str], str]
    log_stream: Callable[[], MaskedStream]

    async def add_worktree(self, *, new_branch: bool, kept: bool = False) -> list[str]:
        """One that was `kept` for its ignored files is there already, and only needs its branch."""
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
        """Whether it is given up, and what was kept. Every process is ended, before and after.

        One whose making was cut short is `unused`: no node has run in it, so it holds nobody's work.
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
        """Remove one that stayed for its ignored files, unless someone has since taken it up."""
        try:
            if (worktree := self.location.worktree) and await worktree.is_detached(self.shell):
                await self.remove_worktree(own_branch=False)
        finally:
            await self.shell.close()

    async def tidy(self) -> list[str]:
        """End every process, keep in the keelson home only what the nodes made, and say where."""
        await self.shell.close()
        try:
            kept = await asyncio.to_thread(self.folders.tidy)
        except (OSError, RecursionError) as error:
            return [f"{self.folders.root} could not be tidied: {error}."]
        return [f"The files in {folder} are kept until the run is pruned." for folder in kept]

    async def clear(self) -> list[str]:
        """End every process, and remove the folders in the keelson home."""
        await self.shell.close()
        try:
            await asyncio.to_thread(self.folders.remove)
        except (OSError, RecursionError) as error:
            return [f"{self.folders.root} could not be removed: {error}."]
        return []

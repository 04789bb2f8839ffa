"""Decides what one running child may touch, and whether Landlock or the listener allows it.

Landlock's rules are fixed at the start, and are attached to inodes. The listener's rules use paths, and grow
as the user allows more and as the child creates temporary files.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from enum import Enum

from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.default_paths import STANDARD_FOLDERS, is_kernel_fact
from keelson_mcp.guardian.denials.log import Denial, FileAction
from keelson_mcp.guardian.linux.syscalls import PathTarget
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.profile import Grant, exposed, within
from keelson_mcp.guardian.project_guard.env_watch import EnvWatch
from keelson_mcp.guardian.project_guard.nested import NestedRepositories
from keelson_mcp.guardian.tmpdirs import TemporaryFolders

_PROCESS = re.compile(r"/proc/(\d+)(?:/task/\d+)?(?:/(.*))?")
_OWN_SETTINGS = ("comm", "uid_map", "gid_map", "setgroups")
"""A thread's name, and the ids of a user namespace, on which Chromium builds its own sandbox."""
_JOURNAL = re.compile(r"-(journal|wal|shm)|\.(wal|lock)")
_DRAFT = re.compile(r"~|\.(?i:tmp|temp|bak|new|\d)[\w.-]*")
"""What is added to a file's name in order to save it. A draft must be one that the child made itself."""


class AllowedBy(Enum):
    KERNEL = "Landlock allows it"
    LISTENER = "the listener must do it"


class AccessRules:
    """Every path is a real one. `inodes` are the inodes that Landlock's rules for the entry's grants use."""

    def __init__(self, plan: Plan, inodes: Mapping[str, int], temporary: TemporaryFolders, mark: int) -> None:
        assert plan.profile
        profile = plan.profile
        self.temporary, self.guard, self._setup = temporary, plan.guard, plan.guard_setup
        self._inodes, self._protected, self._mark = inodes, plan.protected, mark
        self._listable = {rule.path for rule in profile.rules if rule.access == "list"}
        self._readable = {rule.path for rule in profile.rules if rule.access != "list"}
        self._writable = {rule.path for rule in profile.rules if rule.access == "write"}
        self._named = [grant for grant in profile.grants if grant.source in ("entry", "credential")]
        self._user_home = plan.user_home
        self._drafts: set[str] = set()
        reachable = self._readable | self._listable
        env_folders = [folder for folder in self.guard.env_folders if _enclosing(folder, reachable)]
        self._nested = NestedRepositories(plan.guard_setup) if plan.guard_setup else None
        self._env = EnvWatch(env_folders, self._is_exposed)

    def exposes_env(self) -> bool:
        """Whether Landlock would let the child read a `.env`. If so, no open for reading may be continued."""
        return self._env.found()

    def widen(self, grants: Iterable[Grant]) -> None:
        if new := [g for g in grants if g not in self._named and not exposed(g, self._protected)]:
            if self._setup:  # These grants never lift the guard. Only the operator can.
                self.guard = replace(self._setup.guard(new, self.guard), lifted=self.guard.lifted)
            self._named += new

    def begin_checkout(self, path: str) -> None:
        """A `.git` is about to be made at this path."""
        folder, name = os.path.split(path)
        if name == ".git" and not os.listdir(folder):
            self.guard = self.guard.with_checkout(folder)

    def denial(self, action: FileAction, path: str) -> Denial | None:
        """Describe a denied action. None if it would also have failed without a sandbox."""
        if action == "change":
            is_possible = os.lstat(path).st_uid == os.geteuid()
        elif action in ("create", "mkdir", "remove"):
            is_possible = os.access(os.path.dirname(path), os.W_OK | os.X_OK, effective_ids=True)
        else:
            needed = {"write": os.W_OK, "run": os.X_OK}.get(action, os.R_OK)
            is_possible = os.access(path, needed, effective_ids=True)
        writes = action not in ("read", "list", "run")
        is_guarded = self.guard.hides(path, write=writes) or (
            writes
            and bool(self.guard.kind(path) or self.guard.holds_guarded(path) or self.guard.is_in_git(path))
        )
        return Denial(action, path, guarded=is_guarded) if is_possible else None

    def may_change_metadata(self, path: str) -> bool:
        is_systems = path.startswith(("/dev/", "/proc/")) and not path.startswith("/dev/shm/")
        is_writable = bool(self.use(path, write=True))
        is_guarded = self.guard.kind(path) and not (path.endswith("/.git") and os.path.isdir(path))
        is_hooks = path.endswith("/hooks") and os.path.dirname(path) in self.guard.git_dirs
        return is_writable and not (is_systems or is_guarded or is_hooks)

    def made(self, path: str, fd: int) -> None:
        """Record a file that the listener created at a name that was free, or already the child's."""
        if self._is_beside_grant(path, _DRAFT):
            self._drafts.add(path)
        elif not self._is_named(path, write=True):
            self.temporary.made(path, fd)

    def removed(self, path: str) -> None:
        self._drafts.discard(path)
        if path.endswith("/.git"):
            self.guard = self.guard.without_checkout(os.path.dirname(path))
        self.temporary.removed(path)

    def use(self, path: str, *, write: bool) -> AllowedBy | None:
        """What allows the child to open this path, if anything. Of the guard, only hidden files count."""
        if self.guard.hides(path, write=write) or "/keelson-draft-" in path:
            return None
        if self._kernel_allows(path, write):
            return AllowedBy.KERNEL
        if write:
            self._guard_nested(path)
        return AllowedBy.LISTENER if self._listener_allows(path, write) else None

    def change(self, target: PathTarget) -> AllowedBy | None:
        """What allows the child to create, remove or rename this name, if anything."""
        path = target.path
        if self.guard.hides(path, write=True) or os.path.basename(path).startswith("keelson-draft-"):
            return None
        if self._kernel_allows(os.path.dirname(path), True):
            return AllowedBy.KERNEL
        self._guard_nested(path)
        if self._listener_allows(path, True):
            is_granted_folder = any(path == g.path and not (g.is_file or g.to_be_made) for g in self._named)
            return None if is_granted_folder and self.is_top_of_grant(path) else AllowedBy.LISTENER
        is_free = not target.exists and (self.temporary.may_take(path) or self._is_beside_grant(path, _DRAFT))
        return AllowedBy.LISTENER if is_free else None

    def is_standard_folder(self, path: str) -> bool:
        return path in (f"{self._user_home}/{name}" for name in STANDARD_FOLDERS)

    def lists(self, path: str) -> bool:
        return _enclosing(path, self._listable) is not None

    def is_top_of_grant(self, path: str) -> bool:
        """Whether it may change this name but not its folder. A link there would redirect a later grant."""
        folder = os.path.dirname(path)
        return not (self._kernel_allows(folder, True) or self._listener_allows(folder, True))

    def is_own_process(self, path: str) -> bool:
        found = _PROCESS.fullmatch(path)
        return found is not None and self.owns(int(found[1]))

    def owns(self, pid: int) -> bool:
        return supervisor.mark_of(pid) == self._mark

    def is_others_process(self, path: str) -> bool:
        return _PROCESS.fullmatch(path) is not None and not self.is_own_process(path)

    def _guard_nested(self, path: str) -> None:
        if self._nested:
            self.guard = self._nested.extend(self.guard, path)

    def _is_exposed(self, path: str) -> bool:
        """Whether a rule covers a hidden file: its folder's, or its own after `mv .env.example .env`."""
        is_covered = (
            _enclosing(os.path.dirname(path), self._readable) or _inode(path) in self._inodes.values()
        )
        return bool(is_covered) and self.guard.hides(path, write=False)

    def _kernel_allows(self, path: str, write: bool) -> bool:
        held = _enclosing(path, self._writable if write else self._readable)
        return held is not None and (held not in self._inodes or self._inodes[held] == _inode(held))

    def _listener_allows(self, path: str, write: bool) -> bool:
        # Only its own processes, whatever is granted: Landlock does not keep the listener out of others.
        if found := _PROCESS.fullmatch(path):
            return (not write or found[2] in _OWN_SETTINGS) and self.is_own_process(path)
        if not write and is_kernel_fact(path):
            return True
        return self._is_named(path, write) or path in self._drafts or self.temporary.holds(path)

    def _is_named(self, path: str, write: bool) -> bool:
        grants = (grant for grant in self._named if grant.access == "write" or not write)
        return any(within(path, grant.path) for grant in grants) or self._is_beside_grant(path, _JOURNAL)

    def _is_beside_grant(self, path: str, suffix: re.Pattern[str]) -> bool:
        return any(
            grant.access == "write"
            and (grant.is_file or grant.to_be_made)
            and path.startswith(grant.path)
            and suffix.fullmatch(path, len(grant.path))
            and not exposed(Grant(path, path, "write", grant.source), self._protected)
            for grant in self._named
        )


def _enclosing(path: str, folders: set[str]) -> str | None:
    while path not in folders:
        if not (path := path.rpartition("/")[0]):
            return "/" if "/" in folders else None
    return path


def _inode(path: str) -> int | None:
    try:
        return os.lstat(path).st_ino
    except OSError:
        return None

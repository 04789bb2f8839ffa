"""Decides which files in a writable folder stay closed, because git, an agent or an editor runs them.

It matches names at any depth, so it also covers files that do not exist yet. Every path is a real one.
"""

import os
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from keelson_mcp.guardian.profile import Grant, within

_SETTINGS = """
    .keelson .mcp.json .claude .claude.json .codex .copilot .cursor .gemini .codeium .windsurf .opencode
    opencode.json opencode.jsonc .pi .roo .kiro .zed .idea .devcontainer .devcontainer.json .envrc
    .vscode/mcp.json .vscode/settings.json .vscode/tasks.json .github/mcp.json .github/hooks .github/copilot
    .qwen .amazonq .continue .kilocode .aider.conf.yml .exrc .nvimrc .nvim.lua .dir-locals.el
    .direnv mise.toml .mise.toml .husky .githooks .pre-commit-config.yaml .lefthook .lefthook-local
"""
_LEFTHOOK = [
    f"{dot}lefthook{local}.{kind}"
    for dot in ("", ".")
    for local in ("", "-local")
    for kind in ("yml", "yaml", "toml", "json")
]
SETTINGS = (*_SETTINGS.split(), *_LEFTHOOK)
"""The files and folders from which agents, editors, direnv, hook managers and the host take commands."""
_SETTING = re.compile(f"/({'|'.join(map(re.escape, SETTINGS))})(/|$)")
_HOLDS_SETTINGS = re.compile(r"/\.(vscode|github)$")
_PACKAGES = re.compile(r"/(node_modules|site-packages|vendor)(/|$)")
"""Packages come with their authors' settings, which nothing reads there."""
_ENV_FILE = re.compile(r"\.env(?!.*\.(example|sample|template|dist|defaults)$)(\..+)?", re.IGNORECASE)

_GIT = r"\.git/(worktrees/[^/]+/)?(modules/.+/)?"
_HOOK = re.compile(rf"{_GIT}hooks/(?![^/]+\.sample$)")
_CONFIG = re.compile(rf"{_GIT}config(\.worktree)?$")
_STEPS = re.compile(rf"{_GIT}(rebase-merge/(git-rebase-todo|strategy)|sequencer/opts)$")
"""The files from which `git rebase --continue` and `git cherry-pick --continue` take commands."""
_POINTER = re.compile(r"/\.git$|\.git/(modules/.+/)?worktrees/[^/]+/commondir$")
_OTHER_POINTER = re.compile(rf"{_GIT}commondir$")
"""Git creates no `commondir` file there, but would follow one."""
_GITS_OWN_HEAD = re.compile(r"\.git/(head$|(logs|refs|worktrees|modules)/)")
_GIT_FOLDERS = re.compile(r"\.git(/hooks|/rebase-merge|/sequencer|/(worktrees|modules)(/.*)?)?$")
"""The folders that hold hooks, config and steps."""

Kind = Literal["closed", "config", "steps", "pointer"]
"""A closed file cannot be written. The other kinds accept contents that `git_files` finds harmless."""


@dataclass(frozen=True)
class ProjectGuard:
    roots: tuple[str, ...] = ()
    """The writable folders."""
    tops: tuple[str, ...] = ()
    """The roots, and the project if it lies in one. What is guarded directly in these cannot be removed."""
    git_dirs: tuple[str, ...] = ()
    """The git directories of the tops."""
    paths: tuple[str, ...] = ()
    """Paths that no name pattern finds: the targets of `core.hooksPath`, an `include` or a guarded link."""
    nested_paths: frozenset[str] = frozenset()
    """The same for nested repositories, which can be deleted whole."""
    env_folders: tuple[str, ...] = ()
    """The folders whose `.env` files the child may not read."""
    hidden: frozenset[str] = frozenset()
    """Other files that the child may not read."""
    lifted: tuple[Grant, ...] = ()
    """Guarded paths that the operator has granted by name."""
    unfilled: tuple[str, ...] = ()
    """The tops that are empty, and wait for a run's worktree to be checked out."""
    new_checkouts: tuple[str, ...] = ()
    """Checkouts that the child created in an empty folder. Git must be able to write their settings files."""

    def hides(self, path: str, *, write: bool) -> bool:
        folder, _, name = path.rpartition("/")
        is_env = folder in self.env_folders and is_env_file(name)
        return (is_env or path in self.hidden) and not self._is_lifted(path, write)

    def kind(self, path: str) -> Kind | None:
        """How a write to this path is guarded, if it is."""
        if (name := self._name(path)) is None or self._is_lifted(path, True):
            return None
        if _HOOK.search(name) or any(within(path, place) for place in (*self.paths, *self.nested_paths)):
            return "closed"
        if _CONFIG.search(name):
            return "config"
        if _STEPS.search(name):
            return "steps"
        if _POINTER.search(name):
            return "pointer"
        # Any folder with a HEAD is a repository to git, which would then obey a `config` there.
        is_head = path.endswith("/HEAD") and not _GITS_OWN_HEAD.search(name)
        setting, package = _SETTING.search(name.replace("/.claude/worktrees", "")), _PACKAGES.search(name)
        is_exempt = (package and not _SETTING.search(name[: package.start()])) or any(
            within(path, folder) for folder in self.new_checkouts
        )
        return "closed" if is_head or _OTHER_POINTER.search(name) or (setting and not is_exempt) else None

    def is_in_git(self, path: str) -> bool:
        """Whether it lies in a git directory, where the user's git would write through a link."""
        return ".git/" in (self._name(path) or "")

    def holds_guarded(self, path: str) -> bool:
        """Whether guarded files may lie beneath it. If so, no link or moved folder may take its place."""
        if (name := self._name(path)) is None or self._is_lifted(path, True):
            return False
        places = (*self.paths, *self.nested_paths, *self.tops, *self.git_dirs, *self.hidden)
        holds = any(within(place, path) for place in places)
        return holds or bool(
            _GIT_FOLDERS.search(name) or (_HOLDS_SETTINGS.search(name) and not _PACKAGES.search(name))
        )

    def may_remove(self, path: str) -> bool:
        """A nested repository or package can be deleted whole. So can a run's worktree."""
        if self.kind(path) in (None, "steps"):
            return True
        if any(within(path, place) for place in self.paths) and "/.worktrees/" not in path:
            return False
        if git_dir := next((folder for folder in self.git_dirs if within(path, folder)), None):
            return within(path, f"{git_dir}/worktrees") or within(path, f"{git_dir}/modules")
        top = max((top for top in self.tops if within(path, top)), key=len)
        first = fold(path[len(top) :])
        return os.path.basename(os.path.dirname(top)) == ".worktrees" or not (
            _SETTING.match(first) or first in ("/.git", "/.gitmodules")
        )

    def may_move_folder(self, source: str, target: str) -> bool:
        """Whether everything that the folder may hold was guarded at least as strictly at its source."""
        old, new = self._name(source), self._name(target)
        if self.holds_guarded(source) or self.holds_guarded(target):
            return False
        if new is None or self._is_lifted(target, True):
            return True
        is_loose = (
            old is None
            or self._is_lifted(source, True)
            or (_PACKAGES.search(old) and not _PACKAGES.search(new))
        )
        return not is_loose and (".git/" in (old or "")) == (".git/" in new)

    def covers(self, path: str) -> bool:
        return self._name(path) is not None

    def with_checkout(self, folder: str) -> "ProjectGuard":
        """The guard after the child has created a `.git` in this folder, which was empty."""
        if (self.holds_guarded(folder) and folder not in self.unfilled) or self.kind(f"{folder}/x"):
            return self
        paths = tuple(path for path in self.paths if not within(path, folder) or folder not in self.tops)
        return replace(self, new_checkouts=(*self.new_checkouts[-255:], folder), paths=paths)

    def without_checkout(self, folder: str) -> "ProjectGuard":
        return replace(self, new_checkouts=tuple(other for other in self.new_checkouts if other != folder))

    def lifting(self, grants: Iterable[Grant]) -> "ProjectGuard":
        """A grant of a guarded file itself, and not of a folder that happens to hold it, lifts the guard."""

        def names_one(path: str) -> bool:
            is_whole = path in self.tops or path in self.git_dirs
            return not is_whole and bool(
                self.hides(path, write=False) or self.kind(path) or self.kind(f"{path}/x")
            )

        return replace(self, lifted=(*self.lifted, *(grant for grant in grants if names_one(grant.path))))

    def _is_lifted(self, path: str, write: bool) -> bool:
        return any(
            within(path, grant.path) and (grant.access == "write" or not write) for grant in self.lifted
        )

    def _name(self, path: str) -> str | None:
        """The folded path relative to its writable folder, as agents keep checkouts inside their config."""
        for git_dir in self.git_dirs:
            if within(path, git_dir):
                return f"/.git{fold(path[len(git_dir) :])}"
        root = next((root for root in self.roots if within(path, root)), None)
        return None if root is None else fold(path[len(root) :])


def is_env_file(name: str) -> bool:
    return _ENV_FILE.fullmatch(name) is not None


def has_guarded_name(path: str) -> bool:
    """Whether a path that is about to be granted by itself has the name of a guarded file."""
    name = fold(path).rpartition("/worktrees/")[2]
    patterns = _SETTING, _HOLDS_SETTINGS, _HOOK, _CONFIG, _STEPS, _POINTER, _GIT_FOLDERS
    return any(pattern.search(name) for pattern in patterns)


@lru_cache(maxsize=256)
def fold(path: str) -> str:
    """Normalise a path. Some file systems ignore case, invisible characters, or trailing dots and spaces."""
    if not path.isascii():
        path = "".join(c for c in unicodedata.normalize("NFKC", path) if unicodedata.category(c) != "Cf")
    return re.sub(r"(?<=[^/.])[. ]*(:[^/]*)?(?=/|$)", "", path.casefold()).replace("/git~1", "/.git")

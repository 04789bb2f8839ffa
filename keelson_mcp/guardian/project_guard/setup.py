"""Inspects granted folders to build their guard, and narrows Landlock's rules so that none bypasses it."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.default_paths import follow
from keelson_mcp.guardian.git_config import parse_config
from keelson_mcp.guardian.profile import Grant, within
from keelson_mcp.guardian.project_guard.guard import SETTINGS, ProjectGuard, is_env_file
from keelson_mcp.system.file_reads import entries, read_regular

CONFIG_FILES = ("config", "config.worktree")
_MAX_INCLUDES = 10
_GIT_DATA = ("objects", "refs", "logs")


@dataclass(frozen=True)
class GuardSetup:
    git: str | None
    """A git that no child can have written."""
    user_home: str
    user_configs: tuple[Path, ...]
    project: str | None
    hides_env: bool

    def guard(self, grants: Sequence[Grant], guard: ProjectGuard = ProjectGuard()) -> ProjectGuard:  # noqa: B008
        """The guard, extended to these grants of the entry."""
        folders = [grant for grant in grants if not grant.is_file]
        written = [grant.path for grant in folders if grant.access == "write"]
        roots = sorted({*guard.roots, *written}, key=len)
        outermost = [root for root in roots if not any(within(root, other) for other in {*roots} - {root})]
        tops = {*outermost, *filter(_is_repository, roots)}
        if self.project and any(within(self.project, root) for root in roots):
            tops.add(self.project)
        git_dirs = {path for top in tops for path in (top, f"{top}/.git") if _is_git_dir(path)}
        paths = {path for top in tops for path in self._targets(top, git_dirs)}
        readable = {grant.path for grant in folders if os.path.lexists(f"{grant.path}/.git")}
        env_folders = {*guard.env_folders, *readable, *filter(None, [self.project])} if self.hides_env else ()
        env_files = [entry for folder in env_folders for entry in entries(folder) if is_env_file(entry.name)]
        return replace(
            guard,
            roots=tuple(outermost),
            tops=tuple(tops),
            git_dirs=tuple(git_dirs),
            paths=tuple(path for path in paths if not any(within(top, path) for top in tops)),
            env_folders=tuple(env_folders),
            hidden=guard.hidden | {os.path.realpath(entry) for entry in env_files if entry.is_symlink()},
            unfilled=tuple(top for top in tops if "/.worktrees/" in top and not entries(top)),
        ).lifting(grants)

    def nested(self, checkout: str, git_dirs: Sequence[str]) -> set[str]:
        """The paths that the guarded files of a nested repository point to."""
        paths = self._targets(checkout, git_dirs)
        return {path for path in paths if not within(checkout, path)}

    def checkouts_of(self, git_dir: str) -> Iterator[str]:
        """Where a submodule's git directory says that it is checked out."""
        for config in (Path(git_dir, name) for name in CONFIG_FILES):
            if self.git and b"worktree" in (content := read_regular(config)).lower():
                with contextlib.suppress(Refusal):  # Git itself refuses to run with this config.
                    for key, value in parse_config(self.git, config, content):
                        if key == "core.worktree":
                            yield os.path.realpath(os.path.join(git_dir, value))

    def _targets(self, top: str, git_dirs: Iterable[str]) -> Iterator[str]:
        """The paths that the guarded files of a checkout point to, and every link on the way."""
        named = [f"{top}/{name}" for name in SETTINGS] + [
            f"{folder}/{name}" for folder in git_dirs for name in ("hooks", "config")
        ]
        configs = [*self.user_configs, *(Path(folder, name) for folder in git_dirs for name in CONFIG_FILES)]
        configs += [path for folder in git_dirs for path in Path(folder).glob("worktrees/*/config.worktree")]
        chosen = [path for config in configs for path in self._named_by(config, top, 0)]
        inside = [
            e.path
            for folder in (*named, *chosen)
            for e in entries(folder)
            if e.is_symlink() and not e.name.endswith(".md")
        ]
        for path in (*chosen, *inside, *filter(os.path.islink, named)):
            try:
                real, links = follow(path, may_be_missing=True)
            except OSError:
                continue
            yield from (real, *links)

    def _named_by(self, config: Path, top: str, depth: int) -> Iterator[str]:
        """The hooks, monitor and further config that a config file names."""
        content = read_regular(config)
        may_name_paths = b"path" in content.lower() or b"fsmonitor" in content.lower()
        if not (self.git and may_name_paths and depth < _MAX_INCLUDES):
            return
        try:
            settings = parse_config(self.git, config, content)
        except Refusal:
            return  # Git itself refuses to run with this config.
        for key, value in settings:
            path = f"{self.user_home}{value[1:]}" if value.startswith("~/") else value
            if key == "core.hookspath" or (key == "core.fsmonitor" and "/" in value):
                yield os.path.join(top, path)
            elif key.startswith("include") and key.endswith(".path"):
                yield str(included := config.parent / path)
                yield from self._named_by(included, top, depth + 1)


def narrowed(grants: Iterable[Grant], guard: ProjectGuard, *, listener: bool) -> tuple[Grant, ...]:
    """Landlock cannot take a path out of a rule. So the rules leave out what is guarded, and what holds it.

    With a listener, that does all the writing. Without one, only a checkout's folders and files that exist
    can be written.

    A `.env` that is not there yet is left out too, unless the child needs a rule on the whole folder to run
    the programs that it installs or builds there. The listener then watches for one.
    """
    hidden = [
        e.path for folder in guard.env_folders for e in entries(folder) if guard.hides(e.path, write=False)
    ]
    hidden += [path for path in guard.hidden if guard.hides(path, write=False)]
    rules = list(guard.lifted)
    for grant in grants:
        is_fixed = grant.source == "entry" and not (listener and _writes_within(grant, guard))
        future = [f"{folder}/.env" for folder in guard.env_folders if is_fixed]
        is_root = grant.access == "write" and grant.path in guard.roots
        if is_root and (listener or _holds_checkout(grant, guard)):
            rules += [] if listener else _writable_parts(grant, guard)
            grant = replace(grant, access="read")
        rules += _around(grant, [*hidden, *(path for path in future if guard.hides(path, write=False))])
    return tuple(rules)


def _writes_within(grant: Grant, guard: ProjectGuard) -> bool:
    return any(within(root, grant.path) for root in guard.roots)


def _holds_checkout(grant: Grant, guard: ProjectGuard) -> bool:
    checkouts = [*guard.git_dirs, *guard.env_folders, *filter(_is_repository, guard.tops)]
    return any(within(path, grant.path) for path in checkouts)


def _writable_parts(grant: Grant, guard: ProjectGuard) -> Iterator[Grant]:
    for part in _parts(grant):
        if grant.path in guard.git_dirs:
            yield from [part] if os.path.basename(part.path) in _GIT_DATA else []
        elif guard.holds_guarded(part.path) and not part.is_file:
            yield from _writable_parts(part, guard)
        elif not (guard.kind(part.path) or guard.hides(part.path, write=True)):
            yield part


def _around(grant: Grant, hidden: Sequence[str]) -> Iterator[Grant]:
    if grant.access == "list" or not any(within(path, grant.path) for path in hidden):
        yield grant
    elif not grant.is_file:
        yield replace(grant, access="list")
        for part in _parts(grant):
            yield from _around(part, hidden)


def _parts(grant: Grant) -> Iterator[Grant]:
    for entry in entries(grant.path):
        if not entry.is_symlink():  # It may be gone by the time that the rule is made.
            yield Grant(entry.path, entry.path, grant.access, "entry", (), True, not entry.is_dir())


def git_dirs_of(checkout: str) -> list[str]:
    """The git directories whose config applies. A submodule or a worktree names its own in a `.git` file."""
    folder = f"{checkout}/.git"
    if pointer := os.fsdecode(read_regular(Path(folder))).removeprefix("gitdir: ").strip():
        folder = os.path.join(checkout, pointer)
    common = os.fsdecode(read_regular(Path(folder, "commondir"))).strip()
    named = [folder, os.path.join(folder, common)] if common else [folder]
    return [os.path.realpath(path) for path in named if "\0" not in path]


def _is_git_dir(path: str) -> bool:
    return not os.path.islink(path) and os.path.isfile(f"{path}/HEAD") and os.path.isdir(f"{path}/objects")


def _is_repository(path: str) -> bool:
    return os.path.lexists(f"{path}/.git")

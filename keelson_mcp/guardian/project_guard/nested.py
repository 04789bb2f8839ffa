"""Finds the repositories inside a writable folder, whose config may name a folder of hooks.

To search all of a large folder would delay every command. So it looks above each path that is to be changed,
and once at the likely places, for hooks that lie outside their own repository. A child can edit
`.gitmodules`, so submodules are found by their git directories, whose config is guarded.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from keelson_mcp.guardian.linux.descriptors import open_real
from keelson_mcp.guardian.profile import within
from keelson_mcp.guardian.project_guard.git_files import MAX_BYTES
from keelson_mcp.guardian.project_guard.guard import ProjectGuard
from keelson_mcp.guardian.project_guard.setup import CONFIG_FILES, GuardSetup, git_dirs_of
from keelson_mcp.system.fds import closing
from keelson_mcp.system.file_reads import entries, read_regular

_SUBMODULE = re.compile(r'^[ \t]*path[ \t]*=[ \t]*"?([^"\0\r\n]+)', re.MULTILINE)


class NestedRepositories:
    def __init__(self, setup: GuardSetup) -> None:
        self._setup = setup
        self._searched: set[str] = set()
        self._configs: dict[str, list[bytes]] = {}
        """The contents of each checkout's config files when it was last inspected."""

    def extend(self, guard: ProjectGuard, path: str) -> ProjectGuard:
        """Add to the guard the hooks and config of the repositories that matter for this path."""
        if not guard.covers(path):
            return guard
        tops = {*guard.tops} - self._searched
        listed = {folder: top for top in tops for folder in _listed_submodules(top)}
        folders = [*listed, *(folder for top in tops for folder in _subfolders(top))]
        while (path := path.rpartition("/")[0]) and guard.covers(path):
            folders.append(path)
        changed = {
            folder: configs
            for folder in folders
            if folder not in (*guard.tops, *guard.new_checkouts)
            and (configs := _configs(folder)) != self._configs.get(folder, [])
        }
        found: set[str] = set()
        for folder in changed:
            found |= (places := self._places(guard, folder, git_dirs_of(folder)))
            if folder in listed and os.path.isdir(f"{folder}/.git") and _any_outside(places, folder):
                found.add(f"{listed[folder]}/.gitmodules")  # Nothing else leads to this one.
        for git_dir in _submodule_git_dirs(guard.git_dirs if tops else ()):
            for folder in {*self._setup.checkouts_of(git_dir)} - {*guard.tops}:
                found |= self._places(guard, folder, [git_dir])
        # Recorded last, so that an inspection that failed is repeated and leaves nothing unguarded.
        self._configs |= changed
        self._searched |= tops
        return replace(guard, nested_paths=guard.nested_paths | found) if found else guard

    def _places(self, guard: ProjectGuard, checkout: str, git_dirs: Sequence[str]) -> set[str]:
        named = self._setup.nested(checkout, git_dirs)
        places = {place for place in named if guard.covers(place) and place not in guard.tops}
        if _any_outside(places, checkout):
            # Moving the checkout would move its hooks. A folder that holds a guarded path cannot be moved.
            places.add(f"{checkout}/.git/commondir")
        return places


def _any_outside(places: Iterable[str], checkout: str) -> bool:
    return not all(within(place, checkout) for place in places)


def _configs(folder: str) -> list[bytes]:
    if not os.access(f"{folder}/.git", os.F_OK, effective_ids=True):
        return []
    return [read_regular(Path(git_dir, name)) for git_dir in git_dirs_of(folder) for name in CONFIG_FILES]


def _subfolders(folder: str) -> list[str]:
    return [entry.path for entry in entries(folder) if entry.is_dir(follow_symlinks=False)]


def _submodule_git_dirs(git_dirs: Iterable[str]) -> Iterator[str]:
    """A submodule's name may have slashes, and a child can make any folder look like a git directory.

    So the search does not stop at one.
    """
    pending = [f"{own}/modules" for each in git_dirs for own in (each, *_subfolders(f"{each}/worktrees"))]
    while pending:
        pending += _subfolders(folder := pending.pop())
        if os.path.isfile(f"{folder}/config"):
            yield folder


def _listed_submodules(top: str) -> Iterator[str]:
    """A clone that was added as a submodule keeps its own git directory, so only `.gitmodules` names it."""
    with contextlib.suppress(OSError), closing(open_real(f"{top}/.gitmodules", os.O_NONBLOCK)) as fd:
        modules = os.fsdecode(os.read(fd, MAX_BYTES))
        yield from (os.path.realpath(f"{top}/{path.rstrip()}") for path in _SUBMODULE.findall(modules))

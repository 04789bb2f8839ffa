"""Finds the repositories inside a writable folder, whose config may name a folder of hooks.

To search all of a large folder would delay every command. So it looks above each path that is to be changed,
and once at the likely places, for hooks that lie outside their own repository.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from keelson_mcp.guardian.linux.descriptors import open_real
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
        folders = [folder for top in {*guard.tops} - self._searched for folder in _likely_repositories(top)]
        while (path := path.rpartition("/")[0]) and guard.covers(path):
            folders.append(path)
        changed = {
            folder: configs
            for folder in folders
            if folder not in (*guard.tops, *guard.new_checkouts)
            and (configs := _configs(folder)) != self._configs.get(folder, [])
        }
        found = {place for folder in changed for place in self._setup.nested(folder)}
        # Recorded last, so that an inspection that failed is repeated and leaves nothing unguarded.
        self._configs |= changed
        self._searched.update(guard.tops)
        if found := {place for place in found if guard.covers(place) and place not in guard.tops}:
            return replace(guard, nested_paths=guard.nested_paths | found)
        return guard


def _configs(folder: str) -> list[bytes]:
    if not os.access(f"{folder}/.git", os.F_OK, effective_ids=True):
        return []
    return [read_regular(Path(git_dir, name)) for git_dir in git_dirs_of(folder) for name in CONFIG_FILES]


def _likely_repositories(top: str) -> Iterator[str]:
    yield from (entry.path for entry in entries(top) if entry.is_dir(follow_symlinks=False))
    with contextlib.suppress(OSError), closing(open_real(f"{top}/.gitmodules", os.O_NONBLOCK)) as fd:
        modules = os.fsdecode(os.read(fd, MAX_BYTES))
        yield from (os.path.realpath(f"{top}/{path.rstrip()}") for path in _SUBMODULE.findall(modules))

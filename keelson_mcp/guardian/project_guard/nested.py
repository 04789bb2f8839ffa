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

from keelson_mcp.guardian.git_config import read_regular
from keelson_mcp.guardian.linux.descriptors import closing, open_real
from keelson_mcp.guardian.project_guard.git_files import MAX_BYTES
from keelson_mcp.guardian.project_guard.guard import ProjectGuard
from keelson_mcp.guardian.project_guard.setup import GuardSetup, git_dirs_of
from keelson_mcp.guardian.runtimes.inferred_grants import entries

_SUBMODULE = re.compile(r"^[ \t]*path ?= ?([^\0\r\n]+)", re.MULTILINE)


class NestedRepositories:
    def __init__(self, survey: GuardSetup) -> None:
        self._survey = survey
        self._searched: set[str] = set()
        self._configs: dict[str, list[bytes]] = {}
        """By checkout, as they were when it was surveyed."""

    def extend(self, guard: ProjectGuard, path: str) -> ProjectGuard:
        """The guard, with what the repositories that matter for this path lead to."""
        if not guard.covers(path):
            return guard
        folders = [folder for top in {*guard.tops} - self._searched for folder in _likely(top)]
        self._searched.update(guard.tops)
        while (path := path.rpartition("/")[0]) and guard.covers(path):
            folders.append(path)
        found: set[str] = set()
        for folder in folders:
            if folder not in (*guard.tops, *guard.new_checkouts) and self._is_news(folder):
                found |= self._survey.nested(folder)
        if found := {place for place in found if guard.covers(place) and place not in guard.tops}:
            return replace(guard, nested_paths=guard.nested_paths | found)
        return guard

    def _is_news(self, folder: str) -> bool:
        if not os.access(f"{folder}/.git", os.F_OK, effective_ids=True):
            return False
        names = "config", "config.worktree"
        configs = [read_regular(Path(git_dir, name)) for git_dir in git_dirs_of(folder) for name in names]
        is_news = self._configs.get(folder) != configs
        self._configs[folder] = configs
        return is_news


def _likely(top: str) -> Iterator[str]:
    yield from (entry.path for entry in entries(top) if entry.is_dir(follow_symlinks=False))
    with contextlib.suppress(OSError), closing(open_real(f"{top}/.gitmodules", os.O_NONBLOCK)) as fd:
        modules = os.fsdecode(os.read(fd, MAX_BYTES))
        yield from (os.path.realpath(f"{top}/{path}") for path in _SUBMODULE.findall(modules))

"""Notices a `.env` file that Landlock would let a child read, as it is newer than the child's rules."""

import os
import time
from collections.abc import Callable, Iterable

from keelson_mcp.guardian.project_guard.guard import is_env_file

_COARSEST_CLOCK_NS = 2_000_000_000


class EnvWatch:
    """It is asked at every open, so it lists a folder only if that may have changed."""

    def __init__(self, is_exposed: Callable[[str], bool]) -> None:
        self._is_exposed = is_exposed
        self._listed: dict[str, tuple[int, int]] = {}
        self._found = False
        """It stays so, since the file may have been moved to where a rule still covers it."""

    def finds(self, folders: Iterable[str]) -> bool:
        for folder in () if self._found else folders:
            try:
                self._found |= self._holds_one(folder)
            except (FileNotFoundError, NotADirectoryError):
                continue
            except OSError:  # The child may have closed the folder to us, and can open it again.
                self._found = True
        return self._found

    def _holds_one(self, folder: str) -> bool:
        now, status = time.time_ns(), os.stat(folder)
        if self._listed.get(folder) == (version := (status.st_ino, status.st_ctime_ns)):
            return False
        names = os.listdir(folder)
        if now - status.st_ctime_ns > _COARSEST_CLOCK_NS:  # Until then, a change may get the same time.
            self._listed[folder] = version
        return any(self._is_exposed(f"{folder}/{name}") for name in filter(is_env_file, names))

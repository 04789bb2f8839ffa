"""Detects a `.env` file that Landlock would let a child read, because it appeared after the child started."""

import os
import time
from collections.abc import Callable, Sequence

from keelson_mcp.guardian.project_guard.guard import is_env_file

_COARSEST_CLOCK_NS = 2_000_000_000


class EnvWatch:
    """Runs at every open, so it lists a folder again only if the folder may have changed."""

    def __init__(self, folders: Sequence[str], is_exposed: Callable[[str], bool]) -> None:
        self._folders, self._is_exposed = folders, is_exposed
        self._listed: dict[str, tuple[int, int]] = {}
        self._found = False

    def found(self) -> bool:
        """Once true it stays true, since the file may have been moved to where a rule still covers it."""
        self._found = self._found or any(map(self._has_exposed_file, self._folders))
        return self._found

    def _has_exposed_file(self, folder: str) -> bool:
        try:
            now, status = time.time_ns(), os.stat(folder)
            if self._listed.get(folder) == (version := (status.st_ino, status.st_ctime_ns)):
                return False
            names = os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return False
        except OSError:  # The child may have made the folder unreadable, and can undo that.
            return True
        if now - status.st_ctime_ns > _COARSEST_CLOCK_NS:  # A change before then may get the same ctime.
            self._listed[folder] = version
        return any(self._is_exposed(f"{folder}/{name}") for name in filter(is_env_file, names))

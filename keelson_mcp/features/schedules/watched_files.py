"""The files that a glob names, and waiting for them to change.

Events only prompt a scan, and scans are compared. So a change counts once, even if no host saw it happen.
"""

import asyncio
import hashlib
import os
import re
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from watchfiles import Change, DefaultFilter, awatch

from keelson_mcp.code.files.globs import glob
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system import nofollow

QUIET_MS = 200
"""A burst of changes has ended after this long without another."""
BURST_MS = 1600
"""A longer burst is not waited for."""
MAX_COMPARED_BYTES = 4 << 20
_WILDCARD = re.compile(r"[*?\[{\\]")
_is_wanted = DefaultFilter()


@dataclass(frozen=True)
class Scan:
    files: dict[str, tuple[int, int, int]]
    """The inode, size and modification time of each file that matches."""
    folders: frozenset[str]
    """The folders in which a change can matter."""

    @property
    def stamp(self) -> str:
        return hashlib.sha256(ascii(sorted(self.files.items())).encode()).hexdigest()


class WatchedFiles:
    def __init__(self, checkout: Path, folder: Path, pattern: str) -> None:
        """`pattern` is relative to `folder`. One that names a folder stands for all the files in it."""
        parts = Path(pattern, "**").parts if os.path.isdir(folder / pattern) else Path(pattern).parts
        literal = list(takewhile(lambda part: not _WILDCARD.search(part), parts[:-1]))
        rest = "/".join(parts[len(literal) :])
        self._checkout, self._base = checkout, Path(os.path.realpath(folder.joinpath(*literal)))
        if not self._base.is_relative_to(checkout) or ".." in parts[len(literal) :]:
            remedy = "Add the schedule in the project that holds those files."
            raise Refusal("bad_arguments", f"{pattern!r} leads outside {checkout}.", remedy)
        self._matches = glob(rest)
        self._depth = None if "**" in rest else rest.count("/")

    async def scan(self) -> Scan:
        return await asyncio.to_thread(self._scan)

    async def contents(self, scan: Scan) -> dict[str, object]:
        """What the files hold. It stays the same if a file is only written again."""
        return await asyncio.to_thread(lambda: {path: _digest(path) or at for path, at in scan.files.items()})

    async def changed_from(self, stamp: str | None) -> None:
        """Return once the files no longer have this stamp."""
        while (scan := await self.scan()).stamp == stamp:
            with suppress(FileNotFoundError):  # A folder has gone since the scan.
                await self._differs_from(scan)

    async def _differs_from(self, scan: Scan) -> None:
        def matters(_: Change, path: str) -> bool:
            return path in scan.folders or self._is_match(path) or os.path.isdir(path)

        # A recursive watch would follow links, and spend the user's watches on `node_modules`.
        batches = awatch(
            *scan.folders,
            recursive=False,
            watch_filter=matters,
            step=QUIET_MS,
            debounce=BURST_MS,
            rust_timeout=1000,
            yield_on_timeout=True,
        )
        is_first = True  # Something may have changed between the scan and the start of the watch.
        async with aclosing(batches):
            async for batch in batches:
                # A folder that was deleted and made again has the same name, but has lost its watch.
                if any(change == Change.deleted and path in scan.folders for change, path in batch):
                    return
                if (batch or is_first) and await self.scan() != scan:
                    return
                is_first = False

    def _is_match(self, path: str) -> bool:
        relative = path.removeprefix(f"{self._base}/")
        return relative != path and self._matches(relative) and _is_wanted(Change.modified, relative)

    def _scan(self) -> Scan:
        if not self._checkout.is_dir():
            raise Refusal("no_project", f"{self._checkout} is gone.", "Restore it, or remove the schedule.")
        above = (path for path in self._base.parents if path.is_relative_to(self._checkout))
        files, folders = {}, {str(path) for path in above if path.is_dir()}
        for folder, subfolders, names in os.walk(self._base):
            folders.add(folder)
            is_deepest = len(Path(folder).relative_to(self._base).parts) == self._depth
            subfolders[:] = [] if is_deepest else set(subfolders).difference(DefaultFilter.ignore_dirs)
            for path in filter(self._is_match, (f"{folder}/{name}" for name in names)):
                with suppress(FileNotFoundError):
                    status = os.lstat(path)
                    files[path] = status.st_ino, status.st_size, status.st_mtime_ns
        return Scan(files, frozenset(folders))


def _digest(path: str) -> bytes | None:
    """None for a link, and for a file that is large or cannot be read."""
    try:
        return hashlib.sha256(nofollow.read(Path(path), MAX_COMPARED_BYTES)[0]).digest()
    except OSError:
        return None

"""Writes git's guarded files for a child, once their contents are known to be harmless.

The child never holds a descriptor of the file itself, with which it could change the contents afterwards.
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.linux.descriptors import Name, draft_beside, folder_of, move
from keelson_mcp.guardian.listener.rules import AccessRules
from keelson_mcp.guardian.project_guard.git_files import MAX_BYTES, is_harmless, is_harmless_removal
from keelson_mcp.system.fds import closing

_MAX_OPEN = 16


@dataclass
class _Write:
    path: str
    pipe: int
    mode: int
    content: bytes = b""


class GuardedWrites:
    def __init__(self, rules: AccessRules, git: str | None) -> None:
        self._rules, self._git = rules, git
        self.unfinished: list[_Write] = []

    def replace(self, pinned: int, lock: Name, path: str) -> bool:
        """Complete git's rename of a lock file, `pinned`, onto `path`. Returns whether it was harmless."""
        with open(f"/proc/self/fd/{pinned}", "rb") as file:
            content = file.read(MAX_BYTES + 1)
        if not is_harmless(self._git, path, content, self._rules.guard):
            return False
        _put(path, content, os.fstat(pinned).st_mode & 0o666)
        os.unlink(lock[1], dir_fd=lock[0])
        return True

    def may_remove(self, path: str) -> bool:
        guard = self._rules.guard
        return guard.may_remove(path) and is_harmless_removal(self._git, path, guard)

    def begin(self, path: str, mode: int) -> int | None:
        """Begin an in-place write. The child gets a pipe, and the file is written when it closes that."""
        if len(self.unfinished) >= _MAX_OPEN:
            return None
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self.unfinished.append(_Write(path, ours, mode))
        return theirs

    def finish(self) -> Iterator[Denial]:
        """Call this before answering anything else, so that the child finds what it has written."""
        for write in list(self.unfinished):
            try:
                while len(write.content) <= MAX_BYTES and (data := os.read(write.pipe, MAX_BYTES)):
                    write.content += data
            except BlockingIOError:
                continue
            self.unfinished.remove(write)
            os.close(write.pipe)
            with contextlib.suppress(OSError):
                if is_harmless(self._git, write.path, write.content, self._rules.guard):
                    self._rules.begin_checkout(write.path)
                    _put(write.path, write.content, write.mode)
                    continue
            yield Denial("write", write.path, guarded=True)

    def close(self) -> None:
        for write in self.unfinished:
            os.close(write.pipe)


def _put(path: str, content: bytes, mode: int) -> None:
    with folder_of(path) as name, draft_beside(name) as draft:
        with closing(os.open(draft[1], os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=draft[0])) as fd:
            os.fchmod(fd, mode)
            with open(fd, "wb", closefd=False) as file:
                file.write(content)
        move(draft, name, 0)

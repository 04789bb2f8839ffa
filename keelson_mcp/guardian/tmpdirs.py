"""A process's temporary space: its own TMPDIR, and what it makes in /tmp or /dev/shm by name.

Many programs ignore TMPDIR. They may take any name in those folders that is free, and the listener makes it
for them. It is theirs alone, and goes when they end.
"""

import contextlib
import hashlib
import os
import re
import stat
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.settings.home import Home

SHARED_FOLDERS = frozenset(map(os.path.realpath, ("/tmp", "/var/tmp", "/dev/shm")))
_PARENT = os.path.realpath("/tmp")  # Not the keelson home: a unix socket's path has room for 107 bytes.
_RESERVED = re.compile(
    r"keelson-.*|hsperfdata_.*|(tmux|tsx|claude)-\d+|krb5cc_.*|\.\w+-unix|(node|v8)-compile-cache.*|node_modules"
    r"|\.(git|envrc|env|keelson|claude|codex|cursor|vscode|mcp\.json|npmrc|cargo|python-version|tool-versions)"
    r"|(CLAUDE|AGENTS)\.md|(package|tsconfig)\.json|(pyproject|uv|Cargo)\.toml|go\.(mod|work)|conftest\.py"
)
"""Names that other programs look for in /tmp, or above their working folder, and trust."""
MAX_NAMES = 256


@dataclass
class _Claim:
    pinned: int
    """A descriptor of the file, which keeps its inode number from being reused."""
    owner: str
    users: set["TemporaryFolders"] = field(default_factory=set)
    kept: bool = False

    def is_at(self, path: str) -> bool:
        try:
            return os.path.samestat(os.fstat(self.pinned), os.lstat(path))
        except OSError:
            return False


class TemporarySpace:
    """The temporary space of all children. Copies of one server share names, as without the host."""

    def __init__(self, home: Home) -> None:
        self._prefix = f"keelson-{hashlib.sha256(os.fsencode(home.root)).hexdigest()[:8]}-"
        self.claims: dict[str, _Claim] = {}
        self.lock = threading.Lock()

    def open(self, owner: str) -> "TemporaryFolders":
        return TemporaryFolders(self, owner, tempfile.mkdtemp(prefix=self._prefix, dir=_PARENT))

    def sweep(self) -> None:
        """Remove the folders that a killed host of this home left."""
        for folder in Path(_PARENT).glob(f"{self._prefix}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.getuid():
                    _remove(str(folder))


class TemporaryFolders:
    def __init__(self, space: TemporarySpace, owner: str, folder: str) -> None:
        self.folder = folder
        self._claims, self._lock, self._owner = space.claims, space.lock, owner

    def may_take(self, path: str) -> bool:
        """Whether the process may create this name, if it is free."""
        is_ordinary = _top(path) == path and not _RESERVED.fullmatch(os.path.basename(path))
        return is_ordinary and len(self.names()) < MAX_NAMES

    def holds(self, path: str) -> bool:
        """Whether a real path lies in something that this server created in a shared folder."""
        if (top := _top(path)) is None:
            return False
        with self._lock:
            claim = self._claims.get(top)
            if claim is None or claim.owner != self._owner or not claim.is_at(top):
                return False
            claim.users.add(self)
            return True

    def covers(self, path: str) -> bool:
        """Whether a real path will be removed when the process ends."""
        with self._lock:
            claim = self._claims.get(top := _top(path) or "")
            return top == self.folder or bool(claim and not claim.kept)

    def made(self, path: str, fd: int) -> None:
        if _top(path) == path:
            claim = _Claim(os.open(f"/proc/self/fd/{fd}", os.O_PATH), self._owner, {self})
            with self._lock:
                if earlier := self._claims.get(path):
                    os.close(earlier.pinned)
                    claim.kept = earlier.kept
                self._claims[path] = claim

    def removed(self, path: str) -> None:
        with self._lock:
            if claim := self._claims.pop(path, None):
                os.close(claim.pinned)

    def names(self) -> list[str]:
        with self._lock:
            return [path for path, claim in self._claims.items() if self in claim.users]

    def keep(self, paths: Iterable[str]) -> None:
        """Mark these as the user's files, which outlast the process."""
        with self._lock:
            for path in paths:
                if claim := self._claims.get(_top(path) or ""):
                    claim.kept = True

    def remove(self) -> None:
        """Delete the TMPDIR, and the names that no other process uses. It blocks."""
        unused = [self.folder]
        with self._lock:
            for path, claim in list(self._claims.items()):
                claim.users.discard(self)
                if not (claim.users or claim.kept):
                    unused += [path] if claim.is_at(path) else []
                    os.close(self._claims.pop(path).pinned)
            kept = [path for path, claim in self._claims.items() if not claim.users]
            for path in kept[:-MAX_NAMES]:
                os.close(self._claims.pop(path).pinned)
        for path in unused:
            _remove(path)


def _top(path: str) -> str | None:
    for folder in SHARED_FOLDERS:
        if path.startswith(f"{folder}/"):
            return f"{folder}/{path[len(folder) + 1 :].partition('/')[0]}"
    return None


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
    # `shutil.rmtree` fails on a deep tree, and on the read-only folders that Go leaves.
    if os.path.isdir(path) and not os.path.islink(path):
        for command in (("chmod", "-R", "u+rwX"), ("rm", "-rf")):
            with contextlib.suppress(OSError):
                subprocess.run([*command, "--", path], env={"PATH": os.defpath}, capture_output=True)

"""Lists the files that a package came with, and copies those that a server added to the next version.

Servers and install scripts write these folders, so every step goes by descriptor and follows no link.
Every function here blocks.
"""

import contextlib
import hashlib
import os
import re
import shutil
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path

from keelson_mcp.system.nofollow import FOLDER, opened

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_PYTHON_LIBRARY = re.compile(r"^env/lib/python[^/]+/")
_ASIDE = re.compile(r"\.shipped(?=/|$)")
"""What `_set_aside` adds to a name. Such a file is the old version's, and is not carried."""
_MAX_READ_BYTES = 1024 * 1024


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def read(root: Path, path: str) -> bytes:
    above, name = os.path.split(path)
    with _enter(root, above) as folder, open(os.open(name, _READ, dir_fd=folder), "rb") as file:
        return file.read(_MAX_READ_BYTES) or b""


def inventory(root: Path) -> dict[str, str]:
    """Each file, link and folder, with a signature of its content. Times would not survive a backup."""
    return {path: signature for path, signature, _ in _walk(root)}


def carry(old: Path, shipped: Mapping[str, str], new: Path) -> list[str]:
    """Copy all that differs from what `old` came with. Returns the files' paths in `new`."""
    library = next((f"{path.relative_to(new)}/" for path in new.glob("env/lib/python*")), None)
    carried = []
    for path, signature, source in _walk(old):
        if signature in (shipped.get(path), shipped.get(_ASIDE.sub("", path))):
            continue
        if library:
            path = _PYTHON_LIBRARY.sub(library, path)
        if signature == "folder":
            with _enter(new, path, make=True):
                continue
        with _enter(new, os.path.dirname(path), make=True) as target:
            _copy(os.path.basename(path), source, target)
        carried.append(path)
    return sorted(carried)


def merge(source: Path, target: Path) -> None:
    """Move into `target` whatever it lacks."""
    with _enter(source) as theirs, _enter(target) as ours:
        _merge(theirs, ours)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    shutil.rmtree(path, ignore_errors=True)


def _merge(source: int, target: int) -> None:
    for name in os.listdir(source):
        if not _exists(name, target):
            os.rename(name, name, src_dir_fd=source, dst_dir_fd=target)
            continue
        with (
            contextlib.suppress(NotADirectoryError),
            opened(name, FOLDER, source) as a,
            opened(name, FOLDER, target) as b,
        ):
            _merge(a, b)


def _walk(root: Path) -> Iterator[tuple[str, str, int]]:
    """Each entry's path, its signature, and the folder that holds it."""

    def visit(folder: int, prefix: str) -> Iterator[tuple[str, str, int]]:
        for name in os.listdir(folder):
            mode = os.lstat(name, dir_fd=folder).st_mode
            if stat.S_ISLNK(mode):
                yield prefix + name, f"-> {os.readlink(name, dir_fd=folder)}", folder
            elif stat.S_ISREG(mode):
                with open(os.open(name, _READ, dir_fd=folder), "rb") as file:
                    yield prefix + name, hashlib.file_digest(file, "sha256").hexdigest()[:16], folder
            elif stat.S_ISDIR(mode) and name != "__pycache__":
                yield prefix + name, "folder", folder
                with opened(name, FOLDER, folder) as inner:
                    yield from visit(inner, f"{prefix}{name}/")

    with _enter(root) as top:
        yield from visit(top, "")


def _copy(name: str, source: int, target: int) -> None:
    _set_aside(name, target)
    found = os.lstat(name, dir_fd=source)
    if stat.S_ISLNK(found.st_mode):
        os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
        return
    creating = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with (
        open(os.open(name, _READ, dir_fd=source), "rb") as theirs,
        open(os.open(name, creating, found.st_mode & 0o777, dir_fd=target), "wb") as ours,
    ):
        shutil.copyfileobj(theirs, ours)
        ours.flush()
        os.utime(ours.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))
        os.fsync(ours.fileno())  # The original is about to be deleted.


def _set_aside(name: str, folder: int) -> None:
    """What the server wrote takes precedence over what the new version ships."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(name, f"{name}.shipped", src_dir_fd=folder, dst_dir_fd=folder)


def _exists(name: str, folder: int) -> bool:
    return os.access(name, os.F_OK, dir_fd=folder, follow_symlinks=False)


@contextlib.contextmanager
def _enter(root: Path, path: str = "", *, make: bool = False) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(opened(root, FOLDER))
        for name in filter(None, path.split("/")):
            if make and not (_exists(name, folder) and stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode)):
                _set_aside(name, folder)
                os.mkdir(name, dir_fd=folder)
            folder = stack.enter_context(opened(name, FOLDER, folder))
        yield folder

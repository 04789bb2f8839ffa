"""Opens real paths without following any link.

The host is not confined, and a confined shell may swap a folder for a link between the check of a path and
its use. Going down one folder at a time makes that an error instead of a sandbox escape.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from keelson_mcp.system.fds import closing

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_TRAVERSE = FOLDER | getattr(os, "O_PATH", 0)  # It needs no right to list the folder.


@contextlib.contextmanager
def folder(
    path: Path, root: Path | None = None, *, create: bool = False, umask: int | None = None
) -> Iterator[int]:
    """A descriptor of the folder. Links are followed as far as `root`, which is trusted, and no further."""
    parts = path.relative_to(root).parts if root else path.parts[1:]
    fd = os.open(root or "/", os.O_RDONLY | os.O_DIRECTORY)
    try:
        for depth, name in enumerate(parts, 1):
            if create:
                with contextlib.suppress(FileExistsError):
                    make_folder(fd, name, umask)
            fd, above = os.open(name, FOLDER if depth == len(parts) else _TRAVERSE, dir_fd=fd), fd
            os.close(above)
        yield fd
    finally:
        os.close(fd)


def opened(name: str | Path, flags: int, fd: int | None = None) -> contextlib.AbstractContextManager[int]:
    """A descriptor of `name`, in the folder `fd` if one is given. Its last part must not be a link."""
    return closing(os.open(name, flags | os.O_NOFOLLOW, dir_fd=fd))


def make_folder(fd: int, name: str, umask: int | None) -> None:
    """Create a folder under `umask`, or under this process's if it is None."""
    os.mkdir(name, 0o777 & ~(umask or 0), dir_fd=fd)
    with opened(name, FOLDER, fd) as made:
        _allow(made, 0o777, umask)


def make_file(fd: int, name: str, umask: int | None) -> int:
    """Create a file under `umask`, or under this process's if it is None, and open it for writing."""
    made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 & ~(umask or 0), dir_fd=fd)
    _allow(made, 0o666, umask)
    return made


def _allow(made: int, most: int, umask: int | None) -> None:
    """Restore the permissions that the host's own umask removed."""
    if umask is not None:
        with contextlib.suppress(OSError):  # Some file systems have no modes.
            os.fchmod(made, stat.S_IMODE(os.fstat(made).st_mode) | most & ~umask)


def read_in(fd: int, name: str, limit: int) -> tuple[bytes, os.stat_result]:
    """A regular file of at most `limit` bytes. Raises `OSError`, and never waits on a pipe or a device."""
    _check(os.stat(name, dir_fd=fd, follow_symlinks=False), limit)
    with opened(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, fd) as descriptor:
        _check(status := os.fstat(descriptor), limit)
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(status.st_size), status


def read(path: Path, limit: int) -> tuple[bytes, os.stat_result]:
    with folder(path.parent) as fd:
        return read_in(fd, path.name, limit)


def _check(status: os.stat_result, limit: int) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "It is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")
    if status.st_size > limit:
        raise OSError(errno.EFBIG, f"It is larger than the limit of {limit / 2**20:g} MiB")

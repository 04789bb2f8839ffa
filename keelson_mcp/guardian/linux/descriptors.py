"""File operations that follow no link, so that a child cannot redirect them. All raise `OSError`."""

import contextlib
import ctypes
import errno
import os
import stat
import struct
from collections.abc import Iterator

from keelson_mcp.guardian.linux.seccomp import checked, libc
from keelson_mcp.guardian.linux.syscalls import number_of
from keelson_mcp.system.fds import closing

RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
_OPENAT2, _RESOLVE_NO_SYMLINKS = 437, 4
Name = tuple[int, str]
"""A folder's descriptor, and a name in it."""


def open_real(path: str, flags: int, mode: int = 0) -> int:
    """Open a path that has no link in it, or fail."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, mode if flags & os.O_CREAT else 0, _RESOLVE_NO_SYMLINKS)
    return checked(libc.syscall(_OPENAT2, -1, os.fsencode(path), how, ctypes.c_size_t(len(how))))


@contextlib.contextmanager
def folder_of(path: str) -> Iterator[Name]:
    above, name = os.path.split(path)
    with closing(open_real(above, os.O_PATH | os.O_DIRECTORY)) as fd:
        yield fd, name


def pin(name: Name) -> contextlib.AbstractContextManager[int]:
    """Open whatever has that name now with `O_PATH`, even if it is a link."""
    return closing(os.open(name[1], os.O_PATH | os.O_NOFOLLOW, dir_fd=name[0]))


def move(old: Name, new: Name, flags: int | None) -> None:
    """Rename with these flags or, with None, make a hard link."""
    if flags is None:
        os.link(old[1], new[1], src_dir_fd=old[0], dst_dir_fd=new[0], follow_symlinks=False)
    else:
        names = os.fsencode(old[1]), os.fsencode(new[1])
        checked(libc.syscall(number_of("renameat2"), old[0], names[0], new[0], names[1], flags))


def move_pinned(pinned: int, old: Name, new: Name, flags: int | None) -> None:
    """As `move`, but a file stays that file and a folder a folder, whatever is swapped in meanwhile."""
    if stat.S_ISDIR(os.fstat(pinned).st_mode) and flags is not None:
        move((old[0], f"{old[1]}/"), new, flags)  # With the slash, the kernel takes only a folder.
    elif flags is None:
        os.link(f"/proc/self/fd/{pinned}", new[1], dst_dir_fd=new[0])
    elif flags == RENAME_EXCHANGE:
        raise OSError(errno.EINVAL, "it cannot be exchanged")
    elif old[1] != new[1] or not os.path.sameopenfile(old[0], new[0]):
        with draft_beside(new) as draft:
            os.link(f"/proc/self/fd/{pinned}", draft[1], dst_dir_fd=draft[0])
            move(draft, new, flags)
        os.unlink(old[1], dir_fd=old[0])


@contextlib.contextmanager
def draft_beside(name: Name) -> Iterator[Name]:
    """A temporary name in the same folder, which no child may touch."""
    draft = name[0], f"keelson-draft-{os.urandom(8).hex()}"
    try:
        yield draft
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft[1], dir_fd=draft[0])

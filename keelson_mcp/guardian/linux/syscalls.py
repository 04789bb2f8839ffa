"""Reads the arguments of each trapped system call into a request that holds real paths.

The child can change its memory, and the links on a path, at any time after they were read. So a request is
only what the child seemed to want. Nothing that it names is trusted to be what the kernel will see.
"""

import errno
import os
import re
import socket
import stat
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from keelson_mcp.guardian.linux.seccomp import ChildMemory, Trap

HERE = -100
_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_MAX_ATTRIBUTE = 1 << 16
_NEWER_CALLS = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466, "file_setattr": 469}
"""libseccomp may not know these yet. They have the same numbers on every architecture."""
_MAX_LINKS = 40
_SELF = re.compile(r"/(?:proc/self|proc/(thread-self)|dev/(fd)|dev/std(in|out|err))(?=/|$)")
_STREAMS = {"in": 0, "out": 1, "err": 2}


class PathTarget(NamedTuple):
    path: str
    """It contains no link, except at its end if the call acts on the link itself."""
    exists: bool


class Open(NamedTuple):
    target: PathTarget
    flags: int
    mode: int
    restricted: bool = False
    """It came with `RESOLVE_` flags, which only the kernel applies."""


class Truncate(NamedTuple):
    target: PathTarget
    length: int


class Make(NamedTuple):
    """Create a folder, a pipe, an empty file or a symbolic link, as `mode` says."""

    target: PathTarget
    mode: int
    link: str = ""


class Remove(NamedTuple):
    target: PathTarget
    is_folder: bool


class Move(NamedTuple):
    """A rename, or a hard link."""

    source: PathTarget
    target: PathTarget
    flags: int | None
    """The flags of `renameat2`, or None for a hard link."""


class Execute(NamedTuple):
    target: PathTarget


class ChangeMetadata(NamedTuple):
    target: PathTarget | int
    """A number is one of the child's descriptors."""
    what: Literal["mode", "owner", "times", "attribute"]
    values: tuple[int | str | bytes | None, ...]


class NewSocket(NamedTuple):
    family: int
    kind: int


class Listen(NamedTuple):
    fd: int


class UnixAddress(NamedTuple):
    """A `bind` or a `connect`."""

    fd: int
    target: PathTarget | None
    """None for an abstract name."""
    binds: bool


class InternetAddress(NamedTuple):
    host: str
    port: int
    binds: bool


class SendSignal(NamedTuple):
    receiver: int
    """As for `kill`."""


FileRequest = Open | Truncate | Make | Remove | Move | Execute
SocketRequest = NewSocket | Listen | UnixAddress | InternetAddress
Request = FileRequest | ChangeMetadata | SocketRequest | SendSignal


class SyscallReader:
    """Reads traps. It raises `OSError` where the call would fail by itself, or cannot be read."""

    def __init__(self) -> None:
        self._memory, self._readers = ChildMemory(), _readers()
        self._thread = 0
        self.named: str | None = None
        """The first path of the last trap, as the child wrote it."""
        self._host = f"/proc/{os.getpid()}"

    def read(self, trap: Trap) -> Request:
        self._thread, self.named = trap.thread, None
        return self._readers[trap.number](self, *trap.args)

    def at(self, folder: int, address: int, *, follow: bool = False, new: bool = False) -> PathTarget:
        """Resolve a path argument. With `new`, only its folder has to exist."""
        return self._locate(folder, self.text(address), follow, new)

    def entry(self, folder: int, address: int, *, new: bool = False, slash: bool = False) -> PathTarget:
        """Resolve a name to create, remove or rename. With `slash`, it may end in a slash."""
        named = self.text(address)
        if os.path.basename(bare := named.rstrip("/")) in ("", ".", ".."):
            raise OSError(errno.EINVAL, "it is no name")
        target = self._locate(folder, bare, False, new)
        if named != bare and not (slash or (target.exists and stat.S_ISDIR(os.lstat(target.path).st_mode))):
            raise NotADirectoryError(errno.ENOTDIR, "only a folder's name ends in a slash")
        return target

    def make(self, folder: int, address: int, mode: int, link: str = "") -> Make:
        return Make(self.entry(folder, address, new=True, slash=stat.S_ISDIR(mode)), mode, link)

    def text(self, address: int) -> str:
        return self._memory.text(self._thread, address)

    def open(self, folder: int, address: int, flags: int, mode: int, restricted: bool = False) -> Open:
        flags, creates = flags & 0x7FFFFFFF, bool(flags & os.O_CREAT)
        follow = not (flags & os.O_NOFOLLOW or (creates and flags & os.O_EXCL))
        target = self.at(folder, address, follow=follow, new=creates)
        if creates and (self.named or "").endswith("/"):
            raise IsADirectoryError(errno.EISDIR, "only a folder's name ends in a slash")
        return Open(target, flags, mode & 0o777, restricted)

    def open_how(self, folder: int, address: int, how: int) -> Open:
        flags, mode, resolve = struct.unpack("QQQ", self._memory.data(self._thread, how, 24))
        return self.open(folder, address, flags, mode, bool(resolve))

    def move(self, *paths: int, flags: int | None, follow: bool = False) -> Move:
        source = self.at(*paths[:2], follow=True) if follow else self.entry(*paths[:2])
        is_folder = stat.S_ISDIR(os.lstat(source.path).st_mode) if not follow else False
        return Move(source, self.entry(*paths[2:], new=True, slash=is_folder), flags)

    def subject(self, folder: int, address: int | None, flags: int = 0) -> PathTarget | int:
        """The file whose metadata a call changes. With no path, that is the descriptor."""
        named = None if address is None else self.text(address)
        if named is None or (not named and flags & _AT_EMPTY_PATH):
            return _int(folder) if _int(folder) != HERE else self._locate(HERE, ".", True, False)
        return self._locate(folder, named, not flags & _AT_SYMLINK_NOFOLLOW, False)

    def times(self, target: PathTarget | int, address: int, unit: int) -> ChangeMetadata:
        """`unit` is the nanoseconds in a time's second field, or 0 if it has none."""
        if not address:
            return ChangeMetadata(target, "times", (None,))
        data = self._memory.data(self._thread, address, 32 if unit else 16)
        if not unit:
            data = data[:8] + bytes(8) + data[8:] + bytes(8)
        accessed, accessed_part, modified, modified_part = struct.unpack("4q", data)
        times = struct.pack("4q", accessed, _int(accessed_part * unit), modified, _int(modified_part * unit))
        return ChangeMetadata(target, "times", (times,))

    def attribute(
        self, target: PathTarget | int, name: int, value: int, size: int, flags: int
    ) -> ChangeMetadata:
        if size > _MAX_ATTRIBUTE:
            raise OSError(errno.E2BIG, "the value is too long")
        pieces = (
            self._memory.data(self._thread, value + at, min(size - at, 4096)) for at in range(0, size, 4096)
        )
        return ChangeMetadata(target, "attribute", (self.text(name), b"".join(pieces), _int(flags)))

    def address(self, fd: int, address: int, size: int, binds: bool) -> UnixAddress | InternetAddress:
        data = self._memory.data(self._thread, address, min(size & 0xFFFF, 110)).ljust(24, b"\0")
        (family,), port = struct.unpack_from("H", data), int.from_bytes(data[2:4])
        if family == socket.AF_INET:
            return InternetAddress(socket.inet_ntop(family, data[4:8]), port, binds)
        if family == socket.AF_INET6:
            return InternetAddress(f"[{socket.inet_ntop(family, data[8:24])}]", port, binds)
        if family != socket.AF_UNIX:
            raise OSError(errno.EAFNOSUPPORT, "it is no address that is watched")
        name = os.fsdecode(data[2:].partition(b"\0")[0])
        return UnixAddress(_int(fd), self._locate(HERE, name, not binds, binds) if name else None, binds)

    def _locate(self, folder: int, named: str, follow: bool, new: bool) -> PathTarget:
        self.named = self.named or named
        if not named:
            raise FileNotFoundError(errno.ENOENT, "the path is empty")
        if named[0] != "/":
            start = "cwd" if (folder := _int(folder)) == HERE else f"fd/{folder}"
            path = f"/proc/{self._thread}/{start}/{named}"
        elif own := _SELF.match(named):
            path = self._own_entry(own) + named[own.end() :]
        else:
            path = named
        target = _find(path, follow, new)
        # A link such as /proc/mounts leads to "self", which is the host when the host follows it.
        if f"{target.path}/".startswith(f"{self._host}/") and self._host[6:] not in named.split("/"):
            return _find(f"/proc/{process_of(self._thread)}{target.path[len(self._host) :]}", follow, new)
        return target

    def _own_entry(self, own: re.Match[str]) -> str:
        entry = f"/proc/{process_of(self._thread)}"
        if own[3]:
            return f"{entry}/fd/{_STREAMS[own[3]]}"
        return f"{entry}/task/{self._thread}" if own[1] else f"{entry}/fd" if own[2] else entry


def _find(path: str, follow: bool, new: bool) -> PathTarget:
    for _ in range(_MAX_LINKS):
        try:
            return PathTarget(_real(path, 0 if follow else os.O_NOFOLLOW), True)
        except FileNotFoundError:
            if not new:
                raise
        above, name = os.path.split(path.rstrip("/"))
        path = os.path.join(folder := _real(above, os.O_DIRECTORY), name)
        if not (follow and os.path.islink(path)):
            return PathTarget(path, False)
        path = os.path.join(folder, os.readlink(path))
    raise OSError(errno.ELOOP, "too many links")


def _real(path: str, flags: int) -> str:
    fd = os.open(path, os.O_PATH | flags)
    try:
        real = os.readlink(f"/proc/self/fd/{fd}")
    finally:
        os.close(fd)
    if real[0] != "/":
        raise OSError(errno.ENXIO, "it is a pipe or a socket that has no name")
    return real


def may_open_to_read(trap: Trap) -> bool:
    """Whether the call may open a file for reading. It uses only registers, which the child cannot change."""
    flags = {number_of("open"): trap.args[1], number_of("openat"): trap.args[2]}.get(trap.number)
    return trap.number == number_of("openat2") if flags is None else flags & os.O_ACCMODE != os.O_WRONLY


def status_of(thread: int, field: str) -> str:
    found = re.search(rf"\n{field}:\s*(\S+)".encode(), Path(f"/proc/{thread}/status").read_bytes())
    if found is None:
        raise ProcessLookupError(errno.ESRCH, "the thread has ended")
    return found[1].decode()


def process_of(thread: int) -> int:
    return int(status_of(thread, "Tgid"))


def _int(register: int) -> int:
    return (register + 2**31) % 2**32 - 2**31


def _node(mode: int) -> int:
    return (stat.S_IFMT(mode & 0xFFFF) or stat.S_IFREG) | mode & 0o777


_FOLDER, _LINK, _CREATE = stat.S_IFDIR, stat.S_IFLNK, os.O_CREAT | os.O_WRONLY | os.O_TRUNC
FILE_CALLS: dict[str, Callable[..., Request]] = {
    "open": lambda r, path, flags, mode, *_: r.open(HERE, path, flags, mode),
    "creat": lambda r, path, mode, *_: r.open(HERE, path, _CREATE, mode),
    "openat": lambda r, at, path, flags, mode, *_: r.open(at, path, flags, mode),
    "openat2": lambda r, at, path, how, *_: r.open_how(at, path, how),
    "truncate": lambda r, path, length, *_: Truncate(r.at(HERE, path, follow=True), length),
    "mkdir": lambda r, path, mode, *_: r.make(HERE, path, _FOLDER | mode & 0o777),
    "mkdirat": lambda r, at, path, mode, *_: r.make(at, path, _FOLDER | mode & 0o777),
    "mknod": lambda r, path, mode, *_: r.make(HERE, path, _node(mode)),
    "mknodat": lambda r, at, path, mode, *_: r.make(at, path, _node(mode)),
    "symlink": lambda r, to, path, *_: r.make(HERE, path, _LINK, r.text(to)),
    "symlinkat": lambda r, to, at, path, *_: r.make(at, path, _LINK, r.text(to)),
    "unlink": lambda r, path, *_: Remove(r.entry(HERE, path), False),
    "rmdir": lambda r, path, *_: Remove(r.entry(HERE, path), True),
    "unlinkat": lambda r, at, path, flags, *_: Remove(r.entry(at, path), bool(flags & _AT_REMOVEDIR)),
    "rename": lambda r, old, new, *_: r.move(HERE, old, HERE, new, flags=0),
    "renameat": lambda r, *args: r.move(*args[:4], flags=0),
    "renameat2": lambda r, *args: r.move(*args[:4], flags=args[4] & 0xFFFFFFFF),
    "link": lambda r, old, new, *_: r.move(HERE, old, HERE, new, flags=None),
    "linkat": lambda r, *args: r.move(*args[:4], flags=None, follow=bool(args[4] & _AT_SYMLINK_FOLLOW)),
    "execve": lambda r, path, *_: Execute(r.at(HERE, path, follow=True)),
    "execveat": lambda r, at, path, *_: Execute(r.at(at, path, follow=True)),
}
"""How to read each call from its six arguments. An architecture has only some of these calls."""


def _mode(target: PathTarget | int, mode: int) -> ChangeMetadata:
    return ChangeMetadata(target, "mode", (mode,))


def _owner(target: PathTarget | int, user: int, group: int) -> ChangeMetadata:
    ids = tuple(-1 if _int(id) == -1 else id & 0xFFFFFFFF for id in (user, group))
    return ChangeMetadata(target, "owner", ids)


def _no_attribute(target: PathTarget | int, name: str) -> ChangeMetadata:
    return ChangeMetadata(target, "attribute", (name,))


_ITSELF = _AT_SYMLINK_NOFOLLOW
METADATA_CALLS: dict[str, Callable[..., Request]] = {
    "chmod": lambda r, path, mode, *_: _mode(r.subject(HERE, path), mode),
    "fchmod": lambda r, fd, mode, *_: _mode(_int(fd), mode),
    "fchmodat": lambda r, at, path, mode, *_: _mode(r.subject(at, path), mode),
    "fchmodat2": lambda r, at, path, mode, flags, *_: _mode(r.subject(at, path, flags), mode),
    "chown": lambda r, path, *ids: _owner(r.subject(HERE, path), *ids[:2]),
    "lchown": lambda r, path, *ids: _owner(r.subject(HERE, path, _ITSELF), *ids[:2]),
    "fchown": lambda r, fd, *ids: _owner(_int(fd), *ids[:2]),
    "fchownat": lambda r, at, path, *rest: _owner(r.subject(at, path, rest[2]), *rest[:2]),
    "utime": lambda r, path, times, *_: r.times(r.subject(HERE, path), times, 0),
    "utimes": lambda r, path, times, *_: r.times(r.subject(HERE, path), times, 1000),
    "futimesat": lambda r, at, path, times, *_: r.times(r.subject(at, path or None), times, 1000),
    "utimensat": lambda r, at, path, times, flags, *_: r.times(r.subject(at, path or None, flags), times, 1),
    "setxattr": lambda r, path, *rest: r.attribute(r.subject(HERE, path), *rest[:4]),
    "lsetxattr": lambda r, path, *rest: r.attribute(r.subject(HERE, path, _ITSELF), *rest[:4]),
    "fsetxattr": lambda r, fd, *rest: r.attribute(_int(fd), *rest[:4]),
    "removexattr": lambda r, path, name, *_: _no_attribute(r.subject(HERE, path), r.text(name)),
    "lremovexattr": lambda r, path, name, *_: _no_attribute(r.subject(HERE, path, _ITSELF), r.text(name)),
    "fremovexattr": lambda r, fd, name, *_: _no_attribute(_int(fd), r.text(name)),
}
_SOCKET_CALLS: dict[str, Callable[..., Request]] = {
    "socket": lambda r, family, kind, *_: NewSocket(_int(family), _int(kind)),
    "listen": lambda r, fd, *_: Listen(_int(fd)),
    "bind": lambda r, fd, address, size, *_: r.address(fd, address, size, True),
    "connect": lambda r, fd, address, size, *_: r.address(fd, address, size, False),
}
SIGNAL_CALLS: dict[str, Callable[..., Request]] = {
    **dict.fromkeys(
        ["kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo"],
        lambda r, pid, *_: SendSignal(_int(pid)),
    ),
    "fcntl": lambda r, fd, command, owner, *_: SendSignal(_int(owner)),  # Only `F_SETOWN` is trapped.
}


@cache
def number_of(name: str) -> int:
    """Negative if this architecture lacks the call."""
    import pyseccomp  # type: ignore[import-untyped]

    return _NEWER_CALLS.get(name) or int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))


@cache
def _readers() -> dict[int, Callable[..., Request]]:
    calls = FILE_CALLS | METADATA_CALLS | _SOCKET_CALLS | SIGNAL_CALLS
    return {number_of(name): reader for name, reader in calls.items()}

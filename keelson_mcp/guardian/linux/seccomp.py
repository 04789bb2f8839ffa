"""The kernel's side of a seccomp listener: receiving a trapped call, reading its arguments, answering it.

It decides nothing. See seccomp_unotify(2).
"""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.guardian import supervisor

_RECEIVE, _SEND, _IS_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_NOTIFICATION, _RESPONSE, _NEW_FD = map(struct.Struct, ("QI4xi12x6Q", "QqiI", "QIIII"))
_CONTINUE, _SYNC_WAKE_UP, _REPLACE_FD, _SEND_FD = 1, 1, 1, 2
NEW_LISTENER, _WAIT_KILLABLE = 8, 32
_ALLOW_ALL = struct.pack("HBBI", 0x06, 0, 0, 0x7FFF0000)
_PATH_MAX = 4096

libc = ctypes.CDLL(None, use_errno=True)


class Trap(NamedTuple):
    """A system call that waits for its answer."""

    id: int
    thread: int
    number: int
    args: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Descriptor:
    """An answer that gives the child one of our descriptors, which is then closed here."""

    fd: int
    close_on_exec: bool
    replaces: int | None = None
    """The child's descriptor to replace. The call then returns 0."""

    @classmethod
    def opened(cls, fd: int, flags: int) -> "Descriptor":
        """The result of an `open` with these flags."""
        return cls(fd, bool(flags & os.O_CLOEXEC))


class WouldBlock(Exception):
    """The call would block, so the listener retries it shortly."""


Answer = Descriptor | int | None
"""A number is an errno, or 0 for success. None continues the call in the kernel, where Landlock checks it."""


class Traps:
    """A listener's descriptor. Once it is closed, every call that it would trap fails with ENOSYS."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        with contextlib.suppress(OSError):  # From Linux 6.6, the child and we take turns on one core.
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self) -> Trap | None:
        """None if the call was interrupted first."""
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.fd, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        fields = _NOTIFICATION.unpack(buffer)
        return Trap(fields[0], fields[1], fields[2], fields[3:])

    def still_waits(self, trap: Trap) -> bool:
        """If true, what was read under the thread's id came from that thread, and not from a later one."""
        try:
            fcntl.ioctl(self.fd, _IS_VALID, struct.pack("Q", trap.id))
        except FileNotFoundError:
            return False
        return True

    def answer(self, trap: Trap, answer: Answer) -> bool:
        """False if the call no longer waits. A descriptor then stays open."""
        try:
            if isinstance(answer, Descriptor):
                self._give(trap, answer)
            else:
                self._respond(trap, answer)
        except (FileNotFoundError, ProcessLookupError, InterruptedError):
            return False
        return True

    def _respond(self, trap: Trap, error: int | None) -> None:
        flags = _CONTINUE if error is None else 0
        fcntl.ioctl(self.fd, _SEND, bytearray(_RESPONSE.pack(trap.id, 0, -(error or 0), flags)))

    def _give(self, trap: Trap, given: Descriptor) -> None:
        how, flags = _SEND_FD if given.replaces is None else _REPLACE_FD, os.O_CLOEXEC * given.close_on_exec
        try:
            request = _NEW_FD.pack(trap.id, how, given.fd, given.replaces or 0, flags)
            fcntl.ioctl(self.fd, _ADD_FD, bytearray(request))
            if given.replaces is not None:
                self._respond(trap, 0)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.EBADF):
                raise
            self._respond(trap, error.errno)
        os.close(given.fd)


class HiddenMemory(OSError):
    """The process has made itself undumpable."""


class ChildMemory:
    """Reads the memory of trapped threads. Raises `OSError`. Each listener has its own, for the buffer."""

    def __init__(self) -> None:
        self._buffer = ctypes.create_string_buffer(_PATH_MAX)
        self._ours = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), _PATH_MAX)
        self._theirs = (ctypes.c_size_t * 2)()
        self._read = libc.process_vm_readv

    def data(self, thread: int, address: int, size: int) -> bytes:
        ctypes.set_errno(0)
        self._theirs[:] = [address, size]
        if self._read(thread, self._ours, 1, self._theirs, 1, 0) != size:
            if ctypes.get_errno() == errno.EPERM:
                raise HiddenMemory(errno.EACCES, "it is undumpable")
            raise OSError(errno.EFAULT, "bad address")
        return ctypes.string_at(self._buffer, size)

    def text(self, thread: int, address: int) -> str:
        """Read a C string. No read crosses a page boundary, as the next page may not be mapped."""
        whole = b""
        while len(whole) < _PATH_MAX:
            size = min(mmap.PAGESIZE - address % mmap.PAGESIZE, 512)
            piece, end, _ = self.data(thread, address, size).partition(b"\0")
            whole, address = whole + piece, address + size
            if end:
                return os.fsdecode(whole)
        raise OSError(errno.ENAMETOOLONG, "the path is too long")


def checked(result: int) -> int:
    """The result of a call into `libc`, unless it failed."""
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def listener_flags(system_call: int, *, killable: bool) -> int | str:
    """The flags with which a child can be given a listener here, or why it cannot."""
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 14):
        return "it needs Linux 5.14"
    if struct.calcsize("P") != 8:
        return "it needs a 64-bit system"
    with contextlib.suppress(OSError):
        scope = int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text())
        if scope > 1:
            return f"kernel.yama.ptrace_scope is {scope}, so the host cannot read its children's memory"
    try:
        sample = ctypes.create_string_buffer(512)
        ChildMemory().text(os.getpid(), ctypes.addressof(sample))
        with ThreadPoolExecutor(1) as thread:  # A filter binds only its own thread, and ends with it.
            return thread.submit(_try_listener, system_call, killable).result()
    except OSError as error:
        if error.errno == errno.EBUSY:
            return "something around the host has one already, as WSL 2 does with mirrored networking"
        return f"it is blocked here ({error.strerror}), perhaps by a container's profile"


def _try_listener(system_call: int, killable: bool) -> int:
    flags = NEW_LISTENER | _WAIT_KILLABLE * killable
    try:
        os.close(supervisor.add_filter(system_call, flags, _ALLOW_ALL))
    except OSError as error:
        if error.errno == errno.EINVAL and killable:  # Before Linux 5.19.
            return _try_listener(system_call, False)
        raise OSError(error.errno, os.strerror(error.errno or 0)) from None
    return flags

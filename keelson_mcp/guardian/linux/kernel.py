"""Finds what this kernel can enforce, and translates a profile into a Landlock ruleset and seccomp filters.

They are built in the host, so that the supervisor, which applies them, loads no library.
"""

import errno
import fcntl
import os
import socket
import stat
import sys
import termios
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.launch import Enforcement
from keelson_mcp.guardian.linux.seccomp import NEW_LISTENER, listener_flags
from keelson_mcp.guardian.linux.syscalls import FILE_CALLS, METADATA_CALLS, SIGNAL_CALLS, number_of
from keelson_mcp.guardian.profile import Grant, Profile
from keelson_mcp.system.fds import closing

MOVE_ABI, TRUNCATE_ABI, PORT_ABI, _KILLABLE_ABI, _SCOPE_ABI, UNIX_ABI = 2, 3, 4, 2, 6, 9
_TIOCLINUX, _FIOSETOWN, _SIOCSPGRP, _F_SETOWN_EX = 0x541C, 0x8901, 0x8902, 15
_SET_FILE_FLAGS = (0x40086602, 0x401C5820, 0x40087602, 0x40806685)
"""The ioctls of `chattr` and `fsverity`, which work on a file that is open only for reading."""
# io_uring opens sockets unseen by seccomp. The rest reach the user's keys and shared memory.
_DENIED_CALLS = """
    io_uring_setup io_uring_enter io_uring_register keyctl add_key request_key
    shmget shmat shmctl msgget msgsnd msgrcv msgctl semget semop semtimedop semctl mq_open mq_unlink
"""


@dataclass(frozen=True)
class Kernel:
    abi: int
    """Landlock's version, or 0 without it."""
    lacks: str | None
    """Why no child can be confined here, if none can."""
    signals: bool = False
    """Whether signals to outsiders can be stopped, by Landlock or by the listener."""
    listener: int = 0
    """The flags that give a child a seccomp listener, or 0 where it can have none."""
    no_listener: str | None = None
    """Why a child can have no listener."""

    def enforcement(self, profile: Profile | None) -> Enforcement:
        if profile is None:
            return Enforcement(abi=self.abi)
        shown = [grant for grant in profile.grants if grant.source != "system"]
        return Enforcement(
            confined=True,
            abi=self.abi,
            files=True,
            unix_sockets=self.abi >= UNIX_ABI or not profile.unix_sockets,
            signals=self.signals,
            network=profile.network is not True,
            hosts=profile.hosts,
            listener=bool(self.listener),
            read=tuple(sorted(grant.path for grant in shown if grant.access == "read")),
            write=tuple(sorted(grant.path for grant in shown if grant.access == "write")),
        )


@cache
def probe(max_abi: int | None = None) -> Kernel:
    if sys.platform != "linux":
        return Kernel(0, "only Linux has Landlock")
    import landlockpy

    try:
        abi = landlockpy.abi_version()
    except OSError as error:
        return Kernel(0, f"Landlock is blocked here ({error.strerror}), perhaps by a container's profile")
    abi = abi if max_abi is None else min(abi, max_abi)
    if not abi:
        return Kernel(0, "this kernel has no Landlock (it needs Linux 5.13, with `landlock` in `lsm=`)")
    try:
        syscall_filter(abi, network=True)
    except (OSError, RuntimeError) as error:
        return Kernel(abi, f"seccomp is unusable ({error}); install your distribution's libseccomp")
    flags = listener_flags(number_of("seccomp"), killable=abi >= _KILLABLE_ABI)
    listener, why_not = (0, flags) if isinstance(flags, str) else (flags, None)
    return Kernel(abi, None, abi >= _SCOPE_ABI or bool(listener), listener, why_not)


def open_ruleset(profile: Profile, abi: int, ports: Sequence[int], inodes: dict[str, int]) -> int:
    """A descriptor, which the caller closes, for `landlock_restrict_self`. `ports` go with a host list.

    `inodes` is filled with the inode that each rule for an entry's grant is attached to.
    """
    from landlockpy import AccessFS, AccessNet, Ruleset
    from landlockpy.flags import fs_for_abi, scope_for_abi

    handled = fs_for_abi(abi)
    read = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.READ_DIR
    # A writable /tmp must not bring the ssh-agent's socket with it.
    write = handled & ~(AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.RESOLVE_UNIX)
    for_files = AccessFS.EXECUTE | AccessFS.READ_FILE | AccessFS.WRITE_FILE
    for_files |= AccessFS.TRUNCATE | AccessFS.IOCTL_DEV
    rights = {"list": AccessFS.READ_DIR, "read": read, "write": write}
    tcp = AccessNet.BIND_TCP | AccessNet.CONNECT_TCP if profile.by_port else AccessNet.NONE
    with Ruleset(handled_fs=handled, handled_net=tcp, scoped=scope_for_abi(abi)) as ruleset:
        for port in ports:
            ruleset.allow_port(port, AccessNet.CONNECT_TCP)
        for grant in profile.rules:
            is_named = grant.source in ("entry", "credential")
            if (fd := _pin(grant)) is None:
                if is_named:
                    inodes[grant.path] = 0
                continue
            with closing(fd):
                access, found = rights[grant.access], os.fstat(fd)
                if is_named:
                    inodes[grant.path] = found.st_ino
                if grant.path == profile.private_home:
                    access |= AccessFS.RESOLVE_UNIX
                if not stat.S_ISDIR(found.st_mode):
                    access &= for_files
                ruleset.allow_path(f"/proc/self/fd/{fd}", access)
        return os.dup(ruleset.fileno())


def _pin(grant: Grant) -> int | None:
    """Open exactly the path that was checked. A running child may since have put a link in its place."""
    try:
        fd = os.open(grant.path, os.O_PATH)
    except OSError:
        if grant.source == "system" or grant.to_be_made:
            return None
    else:
        if grant.source == "system" or os.readlink(f"/proc/self/fd/{fd}") == grant.path:
            return fd
        os.close(fd)
    raise Refusal(
        "grant_changed",
        f"{grant.path} was moved or replaced while the sandbox was being built.",
        "Check what is there now, then try again.",
    )


def has_unix_sockets(abi: int, unix_sockets: bool, by_port: bool, listener: bool) -> bool:
    """Whether a child creates unix sockets itself. Otherwise the listener does, if there is one."""
    return unix_sockets or (abi >= UNIX_ABI and not (by_port and listener))


def filters(profile: Profile, kernel: Kernel) -> list[tuple[int, int, bytes]]:
    """The arguments of each call of `supervisor.add_filter` that a child with this profile needs."""
    facts = kernel.abi, bool(profile.network) or profile.by_port, profile.unix_sockets, profile.by_port
    traps = [(number_of("seccomp"), kernel.listener, _trap_filter(*facts))] if kernel.listener else []
    return [*traps, (number_of("seccomp"), 0, syscall_filter(*facts, listener=bool(kernel.listener)))]


def never_continued(abi: int) -> frozenset[int]:
    """The trapped calls that Landlock would not stop."""
    calls = ["socket", "listen", *METADATA_CALLS, *(["truncate"] if abi < TRUNCATE_ABI else [])]
    return frozenset(map(number_of, calls))


@cache
def _trap_filter(abi: int, network: bool, unix_sockets: bool, by_port: bool) -> bytes:
    """The BPF program that sends calls to the listener. What `syscall_filter` denies never arrives there."""
    import pyseccomp as seccomp  # type: ignore[import-untyped]
    from pyseccomp import EQ, MASKED_EQ, Arg

    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def trap(call: str, *conditions: Arg) -> None:
        if number_of(call) >= 0:
            rules.add_rule(seccomp.NOTIFY, number_of(call), *conditions)

    for call in (*FILE_CALLS, *METADATA_CALLS, "bind", "connect"):
        flags = {"open": 1, "openat": 2}.get(call)
        trap(call, *([Arg(flags, MASKED_EQ, os.O_PATH, 0)] if flags else []))
    if not has_unix_sockets(abi, unix_sockets, by_port, listener=True):
        trap("socket", Arg(0, EQ, socket.AF_UNIX))
    for family in (socket.AF_INET, socket.AF_INET6):
        if not network:
            trap("socket", Arg(0, EQ, family))
        elif by_port:
            trap("socket", Arg(0, EQ, family), Arg(1, MASKED_EQ, 0xF, socket.SOCK_DGRAM))
    if by_port and not unix_sockets:
        trap("listen")
    for call in SIGNAL_CALLS if abi < _SCOPE_ABI else ():
        trap(call, *([Arg(1, MASKED_EQ, 0xFFFFFFFF, fcntl.F_SETOWN)] if call == "fcntl" else []))
    return _export(rules)


@cache
def syscall_filter(
    abi: int, network: bool, unix_sockets: bool = False, by_port: bool = False, listener: bool = False
) -> bytes:
    """The BPF program that denies what neither Landlock, at this ABI, nor the listener restricts."""
    import pyseccomp as seccomp
    from pyseccomp import EQ, GT, MASKED_EQ, NE, Arg

    rules = seccomp.SyscallFilter(seccomp.ALLOW)

    def deny(call: str, *conditions: Arg, error: int = errno.EPERM) -> None:
        rules.add_rule(seccomp.ERRNO(error), call, *conditions)

    for call in _DENIED_CALLS.split():
        deny(call)
    for call in ("setxattrat", "removexattrat", "file_setattr"):
        rules.add_rule(seccomp.ERRNO(errno.ENOSYS), number_of(call))
    deny("prlimit64", Arg(0, NE, 0))
    # Once ours is gone, a listener of its own could let the trapped calls through.
    deny("seccomp", Arg(1, MASKED_EQ, NEW_LISTENER, NEW_LISTENER), error=errno.EBUSY)
    for request in (termios.TIOCSTI, _TIOCLINUX, *_SET_FILE_FLAGS):
        deny("ioctl", Arg(1, MASKED_EQ, 0xFFFFFFFF, request))

    if abi < _SCOPE_ABI and listener:  # The listener cannot safely check the receiver of these.
        deny("pidfd_send_signal", error=errno.ENOSYS)
        for call, request in (("fcntl", _F_SETOWN_EX), ("ioctl", _FIOSETOWN), ("ioctl", _SIOCSPGRP)):
            deny(call, Arg(1, MASKED_EQ, 0xFFFFFFFF, request))

    families = {socket.AF_NETLINK}  # Only its routing protocol, by which libc lists interfaces.
    if network or listener:
        families |= {socket.AF_INET, socket.AF_INET6}
    if abi >= UNIX_ABI or unix_sockets or listener:
        families.add(socket.AF_UNIX)
    if abi < UNIX_ABI and not unix_sockets:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Half of such a pair can send to any address.
            deny("socketpair", Arg(1, MASKED_EQ, 0xF, kind))
    for family in set(range(socket.AF_NETLINK)) - families:
        deny("socket", Arg(0, EQ, family))
    deny("socket", Arg(0, GT, socket.AF_NETLINK))
    deny("socket", Arg(0, EQ, socket.AF_NETLINK), Arg(2, NE, socket.NETLINK_ROUTE))
    deny("socketpair", Arg(0, NE, socket.AF_UNIX))

    if by_port:  # Landlock's port rules see only the `connect` and `bind` of plain TCP.
        for family in (socket.AF_INET, socket.AF_INET6):
            for other in set(range(16)) - {socket.SOCK_STREAM, *[socket.SOCK_DGRAM] * listener}:
                deny("socket", Arg(0, EQ, family), Arg(1, MASKED_EQ, 0xF, other))
            for protocol in range(1, socket.IPPROTO_TCP):
                deny("socket", Arg(0, EQ, family), Arg(2, EQ, protocol))
            deny("socket", Arg(0, EQ, family), Arg(2, GT, socket.IPPROTO_TCP))
        for call, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            deny(call, Arg(flags, MASKED_EQ, socket.MSG_FASTOPEN, socket.MSG_FASTOPEN))
        # It binds a port unasked, and seccomp cannot see what kind of socket it is given.
        if not (unix_sockets or listener):
            deny("listen")

    if abi < TRUNCATE_ABI:
        if not listener:
            deny("truncate")
        deny("openat2", error=errno.ENOSYS)  # Its flags lie behind a pointer; callers fall back on openat.
        for call, flags in (("open", 1), ("openat", 2)):
            for mode in (os.O_RDONLY, os.O_ACCMODE):  # Landlock checks the two modes that write.
                deny(call, Arg(flags, MASKED_EQ, os.O_ACCMODE | os.O_TRUNC, mode | os.O_TRUNC))
    return _export(rules)


def _export(rules: Any) -> bytes:
    # conda's Pythons have no `memfd_create`. A program is at most 32 KiB, which a socket's buffer holds.
    writer, reader = socket.socketpair()
    with writer, reader, reader.makefile("rb") as program:
        rules.export_bpf(writer)
        writer.shutdown(socket.SHUT_WR)
        return program.read()

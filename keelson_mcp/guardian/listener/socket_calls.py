"""Answers a child's requests about sockets.

Before ABI 9, Landlock cannot tell a child's own unix sockets from the ssh-agent's. So there the child never
holds one that could still connect. It is given one that already listens, and at its `bind` or `connect` the
listener swaps that for one that it has bound or connected itself.
"""

import contextlib
import errno
import os
import re
import socket
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.guardian.linux.descriptors import folder_of, open_real, pin
from keelson_mcp.guardian.linux.kernel import UNIX_ABI, has_unix_sockets
from keelson_mcp.guardian.linux.seccomp import Answer, Descriptor
from keelson_mcp.guardian.linux.syscalls import (
    InternetAddress,
    Listen,
    NewSocket,
    PathTarget,
    SocketRequest,
    UnixAddress,
)
from keelson_mcp.guardian.listener.rules import AccessRules, AllowedBy
from keelson_mcp.guardian.profile import Profile, within
from keelson_mcp.settings.network_rules import WEB_PORTS
from keelson_mcp.system.fds import closing

_MAX_ADDRESS, _MAX_REMEMBERED = 107, 1024
_WHOLE_NETWORK = ("--network", "all")
_NO_PROXY = "a connection that does not go through its proxy, HTTPS_PROXY"


class SocketCalls:
    """`ports` are the ports that a child with a list of hosts may connect to."""

    def __init__(self, rules: AccessRules, profile: Profile, abi: int, ports: Sequence[int]) -> None:
        self._rules, self._profile, self._ports = rules, profile, ports
        self._is_native = has_unix_sockets(abi, profile.unix_sockets, profile.by_port, listener=True)
        self._reaches_any = self._is_native and abi < UNIX_ABI
        self._bound_paths = deque[str](maxlen=_MAX_REMEMBERED)
        self._bound_files = deque[tuple[str, int]](maxlen=_MAX_REMEMBERED)
        """The path and inode of each socket that was bound here."""

    def answer(self, request: SocketRequest, thread: int) -> Answer | Denial:
        match request:
            case NewSocket():
                return self._new(request)
            case Listen(fd):
                if _is_unix_stream(thread, fd):
                    return 0  # Every unix stream socket of the child is already listening or connected.
                return Denial("network", "listening on a port", _WHOLE_NETWORK)
            case InternetAddress():
                return self._internet(request)
            case UnixAddress(target=None):
                abstract = Denial("network", "an abstract unix socket", ("--unix-sockets",), probe=True)
                return None if self._is_native else abstract
            case UnixAddress(fd, target, binds):
                assert target is not None
                if binds:
                    return errno.EADDRINUSE if target.exists else self._bind(thread, fd, target.path)
                return self._connect(thread, fd, target.path)

    def _new(self, request: NewSocket) -> Answer | Denial:
        """Only a socket that the sandbox does not allow is trapped."""
        family, kind = request.family, request.kind & 0xF
        if family != socket.AF_UNIX:
            what = _NO_PROXY if self._profile.hosts else "using the network"
            # Libraries make the other kinds to learn what the machine has. A resolver's does not block.
            is_used = kind == socket.SOCK_STREAM or request.kind & socket.SOCK_NONBLOCK
            is_probe = not (family == socket.AF_INET and is_used)
            return Denial("network", what, _WHOLE_NETWORK, is_probe)
        if kind != socket.SOCK_STREAM:
            return Denial("network", "a unix datagram socket", ("--unix-sockets",), probe=True)
        with socket.socket(socket.AF_UNIX) as placeholder:
            placeholder.bind("")
            placeholder.listen(0)
            placeholder.setblocking(not request.kind & socket.SOCK_NONBLOCK)
            return Descriptor(placeholder.detach(), bool(request.kind & socket.SOCK_CLOEXEC))

    def _internet(self, request: InternetAddress) -> Denial | None:
        if not self._profile.by_port or (request.port in self._ports and not request.binds):
            return None
        if request.binds:
            return Denial("network", "listening on a port", _WHOLE_NETWORK, probe=not request.port)
        address = f"{request.host}:{request.port}"
        if request.port in WEB_PORTS or not request.port:
            what = _NO_PROXY if self._profile.hosts else f"connecting to {address}"
            return Denial("network", what, _WHOLE_NETWORK)
        return Denial("network", f"connecting to {address}", ("--network", address))

    def _bind(self, thread: int, fd: int, path: str) -> Answer | Denial:
        if not (by := self._rules.change(PathTarget(path, False))) or self._rules.guard.kind(path):
            return self._rules.denial("create", path)
        if by is AllowedBy.KERNEL and self._is_native:
            self._bound_paths.append(path)
            return None
        if not _is_unix_stream(thread, fd):
            return Denial("other", "a unix datagram socket outside its TMPDIR")
        with socket.socket(socket.AF_UNIX) as bound, folder_of(path) as (folder, name):
            with ThreadPoolExecutor(1) as confined:
                confined.submit(_bind_beneath, bound, folder, path).result()
            bound.listen()
            with pin((folder, name)) as pinned:
                self._bound_files.append((path, os.fstat(pinned).st_ino))
                self._rules.made(path, pinned)
            return _in_place_of(thread, fd, bound)

    def _connect(self, thread: int, fd: int, path: str) -> Answer | Denial:
        with closing(open_real(path, os.O_PATH)) as pinned:
            if (path, os.fstat(pinned).st_ino) in self._bound_files and _is_unix_stream(thread, fd):
                with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as connected:
                    connected.connect(f"/proc/self/fd/{pinned}")
                    return _in_place_of(thread, fd, connected)
        is_own = path in self._bound_paths or within(path, self._profile.private_home)
        if self._reaches_any or (is_own and self._is_native):
            return None
        return Denial("connect", path) if Path(path).is_socket() else errno.ECONNREFUSED


def _bind_beneath(unbound: socket.socket, folder: int, path: str) -> None:
    """Bind in a thread that is confined to the folder that was checked.

    A socket reports the path that it was bound by, so the whole path is used. The child can swap its links.
    """
    from landlockpy import AccessFS, AccessNet, Ruleset, Scope

    with Ruleset(handled_fs=AccessFS.MAKE_SOCK, handled_net=AccessNet.NONE, scoped=Scope.NONE) as ruleset:
        ruleset.allow_path(f"/proc/self/fd/{folder}", AccessFS.MAKE_SOCK)
        ruleset.restrict()
    fits = len(os.fsencode(path)) <= _MAX_ADDRESS
    unbound.bind(path if fits else f"/proc/self/fd/{folder}/{os.path.basename(path)}")


def _is_unix_stream(thread: int, fd: int) -> bool:
    with contextlib.suppress(OSError):
        return os.getxattr(f"/proc/{thread}/fd/{fd}", "system.sockprotoname").startswith(b"UNIX-STREAM")
    return False


def _in_place_of(thread: int, fd: int, ours: socket.socket) -> Descriptor:
    found = re.search(r"flags:\s*(\d+)", Path(f"/proc/{thread}/fdinfo/{fd}").read_text())
    flags = int(found[1], 8) if found else 0
    ours.setblocking(not flags & os.O_NONBLOCK)
    return Descriptor(ours.detach(), bool(flags & os.O_CLOEXEC), fd)

"""Connects to the host of a home, and starts one if there is none. Standard library only.

Whoever holds `socket.lock` owns `host.sock`. A caller that finds no host takes that lock, listens, and
hands both to the host that it spawns. So one Python boots however many callers race, and all of them wait
in the socket's backlog, where a host that cannot boot tells each of them why.

A connection opens with one line each way. The caller's hello is answered by a welcome
(`{"version", "pid", "persistent"}`), by `{"error": {"code", "message"}}`, or by `{"leaving": true}` from a
host that is making way for a successor. Different versions meet here, so fields may only be added.
"""

import _socket  # `socket` would be a tenth of the shim's start.
import fcntl
import json
import os
import resource
import sys
import time

from keelson_mcp.transports.stdio.selection import EVERYTHING, Selection
from keelson_mcp.version import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from socket import socket
    from typing import Any, Literal, NoReturn

SOCKET, LOCK = "host.sock", "socket.lock"
LOG = "logs/host.log"
MAX_LOG_BYTES = 1024 * 1024
LOCK_FD, LISTENER_FD = 3, 4
"""The descriptors at which a spawned host finds the lock and the listener."""
CONNECT_SECONDS = 60
RETRY_SECONDS = 0.01

_MAX_ADDRESS_BYTES = 100
_MAX_HANGUPS = 3
# Who the user is and where their keyring listens. The rest of a caller's environment may hold keys.
_INHERITED = (
    "HOME", "USER", "LOGNAME", "PATH", "LANG", "TZ",
    "DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "XDG_DATA_HOME",
)  # fmt: skip


class NoHost(Exception):
    """No host is running, and the caller did not want one started."""


class HostFailed(Exception):
    """The host could not start, or would not take the connection. The message ends with the remedy."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code
        self.message = message


def home_path(env: "Mapping[str, str]") -> str:
    return os.path.realpath(os.path.expanduser(env.get("KEELSON_HOME") or "~/.keelson"))


def working_folder() -> str | None:
    """None if the folder has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def start_host(home: "str | os.PathLike[str]", *, persistent: bool) -> None:
    """Return once a host is serving. One that was started on demand becomes persistent if asked."""
    ConnectAttempt(home, role="operator", start=True, persistent=persistent).complete().close()


def take_over(home: str) -> "tuple[int, socket]":
    """Claim the socket for this process, once a host that was started on demand has made way."""
    attempt = ConnectAttempt(home, role="operator", start=False, persistent=True)
    while True:
        try:
            if claimed := _claim(home):
                return claimed[0], _as_socket(claimed[1])
        except OSError as error:
            raise _unusable(home, error) from None
        try:
            attempt.complete().close()
        except NoHost:
            continue
        message = f"A host is already running in {home} (pid {attempt.welcome['pid']})."
        raise HostFailed("host_running", f"{message} Stop it with `keelson-mcp stop`.")


class ConnectAttempt:
    """One attempt to connect, in non-blocking steps, so that the shim can work between them."""

    def __init__(
        self,
        home: "str | os.PathLike[str]",
        *,
        role: "Literal['client', 'operator']",
        selection: Selection = EVERYTHING,
        start: bool,
        persistent: bool = False,
    ) -> None:
        self.home = os.fspath(home)
        self.start = start
        self.spawned = False
        self.welcome: dict[str, Any] = {}
        self.deadline = time.monotonic() + CONNECT_SECONDS
        self._persistent = persistent
        self._role = role
        self._selection = selection
        self._hangups = 0

    def complete(self) -> "socket":
        """Take all the steps, waiting for a host that is booting. Returns a blocking socket."""
        while True:
            if raw := self.try_connect():
                connection = _as_socket(raw)
                try:
                    if self.welcomed(self._read_answer(connection)):
                        connection.settimeout(None)
                        return connection
                except BaseException:
                    connection.close()
                    raise
                connection.close()
            time.sleep(RETRY_SECONDS)

    def try_connect(self) -> _socket.socket | None:
        """Connect and send the hello. None means that a host is starting or exiting: retry shortly."""
        self.check_deadline()
        try:
            connection = _connect_socket(self.home) or self._start_if_absent()
        except OSError as error:
            raise _unusable(self.home, error) from None
        if connection is None:
            return None
        if not is_own_user(connection):
            connection.close()
            message = f"The host in {self.home} belongs to another user. Set KEELSON_HOME to your own folder."
            raise HostFailed("foreign_host", message)
        os.umask(umask := os.umask(0o077))
        hello = {
            "method": "hello",
            "version": VERSION,
            "role": self._role,
            **self._selection._asdict(),
            "cwd": working_folder(),
            "env": dict(os.environ),
            "umask": umask,
            "open_files": resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            # Never ask a host that we spawned to make way, even if a downgrade has made it older.
            "start": self.start and not self.spawned,
            "persistent": self._persistent,
        }
        try:  # noqa: SIM105 (importing contextlib would slow the shim's start)
            connection.sendall(json.dumps(hello).encode() + b"\n")
        except OSError:
            pass  # The host has hung up. Reading tells whether it said why.
        return connection

    def welcomed(self, answer: bytes) -> bool:
        """Check the host's first line, which is empty if it hung up. False means: connect again."""
        if not answer:
            self._hangups += 1
            if self._hangups < _MAX_HANGUPS:
                return False
            raise HostFailed("host_crashed", f"The host keeps dying as it starts. {_log_tail(self.home)}")
        self.welcome = json.loads(answer)
        if error := self.welcome.get("error"):
            raise HostFailed(error["code"], error["message"])
        if self.welcome.get("leaving"):
            return False
        if self.welcome.get("profile") != self._selection.profile:  # It would serve everything.
            raise HostFailed("host_outdated", "The running host has no profiles. Run `keelson-mcp stop`.")
        return True

    def check_deadline(self) -> None:
        if time.monotonic() < self.deadline:
            return
        if self.welcome.get("leaving"):
            message = "The running host still has calls or runs going. Wait, or run `keelson-mcp stop`."
            raise HostFailed("host_busy", message)
        log = os.path.join(self.home, LOG)
        raise HostFailed("host_silent", f"The host did not answer in {CONNECT_SECONDS} s. See {log}.")

    def _read_answer(self, connection: "socket") -> bytes:
        with connection.makefile("rb", buffering=0) as stream:  # Unbuffered, to take nothing past the line.
            try:
                return stream.readline()
            except ConnectionError:
                return b""
            except TimeoutError:
                self.check_deadline()
                raise

    def _start_if_absent(self) -> _socket.socket | None:
        if not self.start:
            if is_owned(self.home):
                return None
            raise NoHost(f"No host is running in {self.home}. Run `keelson-mcp start`.")
        if not (claimed := _claim(self.home)):
            return None
        lock, listener = claimed
        try:
            # Before the spawn, so that even the quickest failure is reported.
            connection = _connect_socket(self.home)
            _spawn(self.home, lock, listener.fileno(), self._persistent)
        finally:
            listener.close()
            os.close(lock)
        self.spawned = True
        return connection


def _claim(home: str) -> tuple[int, _socket.socket] | None:
    """Become the owner of the home's socket: its lock and its listener. None if it has an owner."""
    os.makedirs(home, mode=0o700, exist_ok=True)
    lock = os.open(os.path.join(home, LOCK), os.O_RDWR | os.O_CREAT, 0o600)
    if not _try_lock(lock, fcntl.LOCK_EX):
        os.close(lock)
        return None
    listener = _socket.socket(_socket.AF_UNIX)
    path = os.path.join(home, SOCKET)
    try:
        if os.path.lexists(path):
            os.unlink(path)
        _at_socket(home, listener.bind)
        os.chmod(path, 0o600)
        listener.listen(_socket.SOMAXCONN)
    except OSError:
        listener.close()
        os.close(lock)
        raise
    return lock, listener


def _as_socket(raw: _socket.socket) -> "socket":
    from socket import socket

    timeout, wrapped = raw.gettimeout(), socket(fileno=raw.detach())
    wrapped.settimeout(timeout)
    return wrapped


def is_own_user(connection: _socket.socket) -> bool:
    """Whether the process at the other end runs as this user."""
    # Linux's `ucred` and the BSDs' `xucred` (LOCAL_PEERCRED) both have the uid as their second word.
    level, option = (_socket.SOL_SOCKET, _socket.SO_PEERCRED) if sys.platform == "linux" else (0, 1)
    return int.from_bytes(connection.getsockopt(level, option, 128)[4:8], sys.byteorder) == os.geteuid()


def trim_log(home: str) -> None:
    """Cut an overgrown log to its newer part, in place, since the host keeps it open for appending."""
    with open(os.path.join(home, LOG), "r+b") as log:
        if log.seek(0, os.SEEK_END) > MAX_LOG_BYTES:
            log.seek(-MAX_LOG_BYTES // 2, os.SEEK_END)
            newer = log.read()
            log.seek(0)
            log.write(newer)
            log.truncate()


def _try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def is_owned(home: str) -> bool:
    try:
        with open(os.path.join(home, LOCK), "rb") as lock:
            return not _try_lock(lock.fileno(), fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _at_socket(home: str, use: "Callable[[str], None]") -> None:
    """Bind or connect. Socket addresses are short, so a long home is reached through a descriptor."""
    path = os.path.join(home, SOCKET)
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES or sys.platform != "linux":
        use(path)
        return
    folder = os.open(home, os.O_PATH)
    try:
        use(f"/proc/self/fd/{folder}/{SOCKET}")
    finally:
        os.close(folder)


def _connect_socket(home: str) -> _socket.socket | None:
    connection = _socket.socket(_socket.AF_UNIX)
    connection.settimeout(CONNECT_SECONDS)
    try:
        _at_socket(home, connection.connect)
    except OSError as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionError | BlockingIOError):
            return None
        raise
    return connection


def _spawn(home: str, lock: int, listener: int, persistent: bool) -> None:
    """Start a fully detached host, because clients kill a shim's process group and descendants."""
    env = dict(os.environ) if persistent else {k: os.environ[k] for k in _INHERITED if k in os.environ}
    path = os.path.join(home, LOG)
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    log = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    trim_log(home)
    if child := os.fork():
        os.close(log)
        try:  # noqa: SIM105
            os.waitpid(child, 0)
        except ChildProcessError:
            pass  # Whoever started us left SIGCHLD ignored, so the kernel has reaped it.
        return
    try:
        os.setsid()
        if os.fork() == 0:
            become_host(home, (log, log, lock, listener), env, persistent=persistent)
    except OSError as error:
        os.write(2, os.fsencode(f"Cannot run {sys.executable}: {error.strerror}\n"))
    finally:
        os._exit(0)


def become_host(
    home: str, inherited: tuple[int, int, int, int], env: "Mapping[str, str]", *, persistent: bool
) -> "NoReturn":
    """Run the installed host in this process. `inherited` are its stdout, stderr, lock and listener."""
    # -E and -P keep the caller's PYTHONPATH and folder off the import path.
    command = [sys.executable, "-E", "-P", "-X", "utf8", "-m", "keelson_mcp.daemon", home]
    if persistent:
        command.append("--persistent")
    os.chdir("/")
    fds = (os.open(os.devnull, os.O_RDONLY), *inherited)
    # Move them all out of the range first, or placing one could close another.
    for place, fd in enumerate([fcntl.fcntl(fd, fcntl.F_DUPFD, len(fds)) for fd in fds]):
        os.dup2(fd, place)
    os.closerange(len(fds), os.sysconf("SC_OPEN_MAX"))
    # Looking for pydantic's plugins reads every installed package's metadata.
    os.execve(sys.executable, command, {**env, "PYDANTIC_DISABLE_PLUGINS": "1"})


def _unusable(home: str, error: OSError) -> HostFailed:
    cause = error.strerror or error
    message = f"Cannot use {home} as the keelson home: {cause}. Set KEELSON_HOME to a folder of your own."
    return HostFailed("bad_home", message)


def _log_tail(home: str) -> str:
    path = os.path.join(home, LOG)
    try:
        with open(path, encoding="utf-8", errors="replace") as log:
            return f"{path} ends:\n{''.join(log.readlines()[-5:]).rstrip()}"
    except OSError:
        return "Run `keelson-mcp serve` to see why."

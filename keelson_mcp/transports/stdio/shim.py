"""`keelson-mcp stdio`: moves bytes between a client's pipes and the host's socket. Standard library only.

This module owns the descriptors and the clock. `relay` interprets the lines. Nothing here
blocks on a write, so a client that is itself stuck writing cannot deadlock with its shim.
"""

import os
import select
import sys
import time

from keelson_mcp.transports.stdio import host_launcher, startup_cache_file
from keelson_mcp.transports.stdio.relay import MAX_LINE_BYTES, Relay
from keelson_mcp.transports.stdio.selection import Selection

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 64 * 1024
BACKLOG_BYTES = 1024 * 1024
"""With this much unsent, the shim stops reading from the side that sent it."""
WELCOME_SECONDS = 0.05
"""A host that takes longer than this to answer a hello is taken to be booting."""
BOOT_SECONDS = 0.6
"""How long a checkout with no startup cache waits for a booting host, which also knows the project's own
servers and workflows.

After that it gets the results for no project, within the second that Codex allows.
"""
RECONNECT_SECONDS = 1.0
"""How often a shim without a host looks for one that somebody else has started."""
LINGER_SECONDS = 30.0
"""How long answers are waited for once the client has closed stdin."""

_TAIL_BYTES = 4096


def run(selection: Selection) -> None:
    # The mode is shared with whoever else holds the descriptor, so a terminal is left alone.
    was_blocking = os.get_blocking(STDOUT)
    os.set_blocking(STDOUT, was_blocking and os.isatty(STDOUT))
    try:
        Shim(host_launcher.home_path(os.environ), selection).run()
    except (KeyboardInterrupt, ConnectionError):
        pass  # Both are ways for a client to say that it is done.
    finally:
        os.set_blocking(STDOUT, was_blocking)


class LineSplitter:
    """Cuts a stream into lines. A line over the limit loses its middle, and stays over the limit."""

    def __init__(self, limit: int = sys.maxsize) -> None:
        self._limit = limit
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            self._partial += lines[0]
            lines[0] = bytes(self._partial)
            self._partial.clear()
        if rest:
            self._partial += rest
            del self._partial[self._limit : -_TAIL_BYTES]  # A request's id is at one end or the other.
        return lines


class Shim:
    """With no `_socket` there is no host. With a `_socket` and an `_attempt`, the welcome is pending."""

    def __init__(self, home: str, selection: Selection) -> None:
        self._home = home
        self._selection = selection
        self._relay = Relay()
        self._from_client = LineSplitter(MAX_LINE_BYTES)
        self._from_host = LineSplitter()
        self._socket: socket | None = None
        self._attempt: host_launcher.ConnectAttempt | None = None
        self._next_connect = 0.0
        self._booting_from = 0.0
        self._cache: dict[str | None, startup_cache_file.CachedResults] = {}
        """By folder, as read during this attempt."""
        self._failed = False
        self._exit_by: float | None = None

    def run(self) -> None:
        relay = self._relay
        self._begin_attempt(start=True)
        while True:
            wait = None if relay.connected else self._find_host()
            self._flush()
            if self._exit_by is not None:
                if relay.settled:
                    return
                if (left := self._exit_by - time.monotonic()) <= 0:
                    relay.give_up(f"No answer came within {LINGER_SECONDS:.0f} s of the end of the input.")
                    self._flush()
                    return
                wait = min(left, wait or left)
            for fd, events in self._poll(wait):
                if events == select.POLLOUT:
                    continue  # The next turn flushes.
                if fd == STDOUT:
                    return  # Nobody is left to read an answer.
                if fd == STDIN:
                    self._read_client()
                else:
                    self._read_host()

    def _poll(self, seconds: float | None) -> list[tuple[int, int]]:
        relay = self._relay
        client_keeps_up = len(relay.to_client) < BACKLOG_BYTES
        from_host = select.POLLIN * client_keeps_up | select.POLLOUT * bool(relay.to_host)
        from_client = (
            self._exit_by is None and relay.unsent < BACKLOG_BYTES and (relay.connected or client_keeps_up)
        )
        watched = select.poll()
        # The host comes first, so that a request is not sent to one that is known to have gone.
        if self._socket and from_host:
            watched.register(self._socket, from_host)
        if from_client:
            watched.register(STDIN, select.POLLIN)
        watched.register(STDOUT, select.POLLOUT * bool(relay.to_client))
        return watched.poll(None if seconds is None else seconds * 1000)

    def _flush(self) -> None:
        relay = self._relay
        if relay.to_client:
            _write_some(STDOUT, relay.to_client)
        if relay.to_host and self._socket:
            try:
                _write_some(self._socket.fileno(), relay.to_host)
            except ConnectionError:
                relay.to_host.clear()  # Its last answers may still be unread. Reading finds the end.

    def _read_client(self) -> None:
        try:
            data = os.read(STDIN, CHUNK_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._exit_by = time.monotonic() + LINGER_SECONDS
        self._relay.from_client(self._from_client.feed(data or b"\n"))

    def _read_host(self) -> None:
        assert self._socket
        try:
            data = self._socket.recv(CHUNK_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        lines = self._from_host.feed(data)
        if self._attempt and (lines or not data):
            self._receive_welcome(self._attempt, lines.pop(0) if lines else b"")
        elif not data:
            self._disconnect()
            self._relay.host_lost()
            self._next_connect = time.monotonic() + RECONNECT_SECONDS
        for line in lines:
            self._relay.from_host(line)

    def _begin_attempt(self, *, start: bool) -> None:
        self._attempt = host_launcher.ConnectAttempt(
            self._home, role="client", selection=self._selection, start=start
        )
        self._next_connect = time.monotonic()
        self._booting_from = self._next_connect + WELCOME_SECONDS
        self._cache = {}

    def _find_host(self) -> float:
        """Take the next step towards a host, and say how soon another is due."""
        relay = self._relay
        if not self._attempt and (relay.waiting or time.monotonic() >= self._next_connect):
            self._begin_attempt(start=False)
        if attempt := self._attempt:
            # Only a request starts a host again, so `keelson-mcp stop` holds while the agents are idle.
            attempt.start = attempt.start or relay.waiting
            try:
                attempt.check_deadline()
                if not self._socket and time.monotonic() >= self._next_connect:
                    self._next_connect = time.monotonic() + host_launcher.RETRY_SECONDS
                    self._socket = attempt.try_connect()
                    if self._socket:
                        self._socket.setblocking(False)
            except host_launcher.NoHost:
                self._end_attempt()
            except host_launcher.HostFailed as failure:
                self._fail(failure)
            else:
                if attempt.spawned or time.monotonic() >= self._booting_from:
                    self._answer_for_booting_host()
                return host_launcher.RETRY_SECONDS
        return RECONNECT_SECONDS

    def _answer_for_booting_host(self) -> None:
        # After a failed boot, a cached answer would only hide the reason.
        if self._relay.waiting and not self._failed:
            cached = self._cached(host_launcher.working_folder())
            if not cached and time.monotonic() >= self._booting_from + BOOT_SECONDS:
                cached = self._cached(None)
            self._relay.answer_from(cached)

    def _cached(self, folder: str | None) -> startup_cache_file.CachedResults:
        if folder not in self._cache:
            self._cache[folder] = startup_cache_file.load(self._home, folder, self._selection)
        return self._cache[folder]

    def _receive_welcome(self, attempt: host_launcher.ConnectAttempt, answer: bytes) -> None:
        try:
            if not attempt.welcomed(answer):
                self._disconnect()
                return
        except host_launcher.HostFailed as failure:
            self._fail(failure)
            return
        self._attempt, self._cache, self._failed = None, {}, False
        self._relay.host_found()

    def _fail(self, failure: host_launcher.HostFailed) -> None:
        if not self._failed:
            print(f"keelson-mcp: {failure.message}", file=sys.stderr, flush=True)
        self._failed = True
        self._end_attempt()
        self._relay.refuse_waiting(failure.code, f"The keelson-mcp host cannot start. {failure.message}")

    def _end_attempt(self) -> None:
        self._disconnect()
        self._attempt = None
        self._next_connect = time.monotonic() + RECONNECT_SECONDS

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self._from_host = LineSplitter()


def _write_some(fd: int, pending: bytearray) -> None:
    try:
        written = os.write(fd, pending)
    except BlockingIOError:
        return
    del pending[:written]

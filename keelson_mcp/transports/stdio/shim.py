"""`keelson-mcp stdio`: moves bytes between a client's pipes and the host's socket. Standard library only.

This module owns the descriptors and the clock. What the lines mean is `relay`'s business. Nothing here
blocks on a write, so a client that is itself stuck writing cannot deadlock with its shim.
"""

import os
import select
import sys
import time

from keelson_mcp.transports.stdio import host_launcher, startup_cache_file
from keelson_mcp.transports.stdio.relay import MAX_LINE_BYTES, Relay

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _socket import socket

STDIN, STDOUT = 0, 1
CHUNK_BYTES = 64 * 1024
BACKLOG_BYTES = 1024 * 1024
"""With this much unsent, the side that it came from is not read."""
WELCOME_SECONDS = 0.05
"""A host that takes longer than this to answer a hello is taken to be booting."""
BOOT_SECONDS = 0.6
"""How long a checkout with no saved opening waits for a booting host, which also knows the project's own
servers and workflows. Then it gets what all projects have, within the second that Codex allows."""
LOOK_SECONDS = 1.0
"""How often a shim without a host looks for one that somebody else has started."""
LINGER_SECONDS = 30.0
"""How long answers are waited for once the client has closed stdin."""

_TAIL_BYTES = 4096


def run(only: str | None) -> None:
    # The mode is shared with whoever else holds the descriptor, so a terminal is left alone.
    was_blocking = os.get_blocking(STDOUT)
    os.set_blocking(STDOUT, was_blocking and os.isatty(STDOUT))
    try:
        Shim(host_launcher.home_path(os.environ), only).run()
    except (KeyboardInterrupt, ConnectionError):
        pass  # Both are ways for a client to say that it is done.
    finally:
        os.set_blocking(STDOUT, was_blocking)


class Splitter:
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
    """Without a `link` there is no host. With one and an `approach`, the host's welcome is awaited."""

    def __init__(self, home: str, only: str | None) -> None:
        self._home = home
        self._only = only
        self._relay = Relay()
        self._from_client = Splitter(MAX_LINE_BYTES)
        self._from_host = Splitter()
        self._link: socket | None = None
        self._approach: host_launcher.ConnectAttempt | None = None
        self._next_knock = 0.0
        self._booting_from = 0.0
        self._openings: dict[str | None, startup_cache_file.Opening] = {}
        """By folder, as read during this approach."""
        self._failed = False
        self._leave_by: float | None = None

    def run(self) -> None:
        relay = self._relay
        self._begin_approach(start=True)
        while True:
            wait = None if relay.linked else self._seek_host()
            self._flush()
            if self._leave_by is not None:
                if relay.settled:
                    return
                if (left := self._leave_by - time.monotonic()) <= 0:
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
            self._leave_by is None and relay.unsent < BACKLOG_BYTES and (relay.linked or client_keeps_up)
        )
        watched = select.poll()
        # The host comes first, so that a request is not sent to one that is known to have gone.
        if self._link and from_host:
            watched.register(self._link, from_host)
        if from_client:
            watched.register(STDIN, select.POLLIN)
        watched.register(STDOUT, select.POLLOUT * bool(relay.to_client))
        return watched.poll(None if seconds is None else seconds * 1000)

    def _flush(self) -> None:
        relay = self._relay
        if relay.to_client:
            _write_some(STDOUT, relay.to_client)
        if relay.to_host and self._link:
            try:
                _write_some(self._link.fileno(), relay.to_host)
            except ConnectionError:
                relay.to_host.clear()  # Its last answers may still be unread. Reading finds the end.

    def _read_client(self) -> None:
        try:
            data = os.read(STDIN, CHUNK_BYTES)
        except BlockingIOError:
            return
        if not data:
            self._leave_by = time.monotonic() + LINGER_SECONDS
        self._relay.from_client(self._from_client.feed(data or b"\n"))

    def _read_host(self) -> None:
        assert self._link
        try:
            data = self._link.recv(CHUNK_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        lines = self._from_host.feed(data)
        if self._approach and (lines or not data):
            self._hear_welcome(self._approach, lines.pop(0) if lines else b"")
        elif not data:
            self._hang_up()
            self._relay.host_lost()
            self._next_knock = time.monotonic() + LOOK_SECONDS
        for line in lines:
            self._relay.from_host(line)

    def _begin_approach(self, *, start: bool) -> None:
        self._approach = host_launcher.ConnectAttempt(self._home, role="client", only=self._only, start=start)
        self._next_knock = time.monotonic()
        self._booting_from = self._next_knock + WELCOME_SECONDS
        self._openings = {}

    def _seek_host(self) -> float:
        """Take the next step towards a host, and say how soon another is due."""
        relay = self._relay
        if not self._approach and (relay.waiting or time.monotonic() >= self._next_knock):
            self._begin_approach(start=False)
        if approach := self._approach:
            # Only a request starts a host again, so `keelson-mcp stop` holds while the agents are idle.
            approach.start = approach.start or relay.waiting
            try:
                approach.check_deadline()
                if not self._link and time.monotonic() >= self._next_knock:
                    self._next_knock = time.monotonic() + host_launcher.RETRY_SECONDS
                    self._link = approach.knock()
                    if self._link:
                        self._link.setblocking(False)
            except host_launcher.NoHost:
                self._end_approach()
            except host_launcher.HostFailed as failure:
                self._fail(failure)
            else:
                if approach.spawned or time.monotonic() >= self._booting_from:
                    self._answer_for_booting_host()
                return host_launcher.RETRY_SECONDS
        return LOOK_SECONDS

    def _answer_for_booting_host(self) -> None:
        # After a failed boot, a saved answer would only hide the reason.
        if self._relay.waiting and not self._failed:
            opening = self._saved(host_launcher.working_folder())
            if not opening and time.monotonic() >= self._booting_from + BOOT_SECONDS:
                opening = self._saved(None)
            self._relay.answer_from(opening)

    def _saved(self, folder: str | None) -> startup_cache_file.Opening:
        if folder not in self._openings:
            self._openings[folder] = startup_cache_file.load(self._home, folder, self._only)
        return self._openings[folder]

    def _hear_welcome(self, approach: host_launcher.ConnectAttempt, answer: bytes) -> None:
        try:
            if not approach.welcomed(answer):
                self._hang_up()
                return
        except host_launcher.HostFailed as failure:
            self._fail(failure)
            return
        self._approach, self._openings, self._failed = None, {}, False
        self._relay.host_found()

    def _fail(self, failure: host_launcher.HostFailed) -> None:
        if not self._failed:
            print(f"keelson-mcp: {failure.message}", file=sys.stderr, flush=True)
        self._failed = True
        self._end_approach()
        self._relay.refuse_waiting(failure.code, f"The keelson-mcp host cannot start. {failure.message}")

    def _end_approach(self) -> None:
        self._hang_up()
        self._approach = None
        self._next_knock = time.monotonic() + LOOK_SECONDS

    def _hang_up(self) -> None:
        if self._link:
            self._link.close()
        self._link = None
        self._from_host = Splitter()


def _write_some(fd: int, pending: bytearray) -> None:
    try:
        written = os.write(fd, pending)
    except BlockingIOError:
        return
    del pending[:written]

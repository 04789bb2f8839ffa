"""Messages as lines on a pipe or a socket of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol.framing import Line, Lines, Malformed, is_long_line, parse, read
from keelson_mcp.protocol.large_json import json_of


class ReadPauser:
    """Pauses reading from a transport until every `pause` has had its `resume`."""

    transport: asyncio.ReadTransport

    def __init__(self) -> None:
        self._pauses = 0

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1 and not self.transport.is_closing():
            self.transport.pause_reading()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self.transport.is_closing():
            self.transport.resume_reading()


class MessageReader:
    """Delivers a stream's messages in order. While a long one is parsed in a thread, the rest wait."""

    def __init__(self, lines: Lines, pauser: ReadPauser, deliver: Callable[[Json | Malformed], None]) -> None:
        self._lines, self._pauser, self._deliver = lines, pauser, deliver
        self._waiting: deque[Line] = deque()
        self.parsing: asyncio.Task[None] | None = None

    def feed(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if self.parsing:
                self._waiting.append(line)
            elif is_long_line(line):
                self._waiting.append(line)
                self._pauser.pause()
                self.parsing = asyncio.create_task(self._catch_up())
            else:
                self._deliver(parse(line))

    async def caught_up(self) -> None:
        if self.parsing:
            await asyncio.wait([self.parsing])

    async def _catch_up(self) -> None:
        try:
            while self._waiting:
                self._deliver(await read(self._waiting.popleft()))
        except Exception:
            self._waiting.clear()
            self._pauser.transport.close()  # As the loop does when `feed` raises.
            raise
        finally:
            self.parsing = None
            self._pauser.resume()


def write_message(transport: asyncio.WriteTransport, message: Json) -> int:
    """Write a message as one line, and return its size in bytes."""
    json = json_of(message)
    transport.writelines((json, b"\n"))  # Joining them would copy a large message.
    return len(json) + 1

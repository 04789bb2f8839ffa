"""Messages as lines on a pipe or a socket of the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol.framing import Line, Lines, Malformed, is_long_line, parse, read
from keelson_mcp.protocol.large_json import LONG_BYTES, json_of


class ReadPauser:
    """Stops reading from a transport for as long as anyone has a reason to."""

    transport: asyncio.ReadTransport

    def __init__(self) -> None:
        self._reasons = 0

    def shut(self) -> None:
        self._reasons += 1
        if self._reasons == 1 and not self.transport.is_closing():
            self.transport.pause_reading()

    def open(self) -> None:
        self._reasons -= 1
        if not self._reasons and not self.transport.is_closing():
            self.transport.resume_reading()


class MessageReader:
    """Hands on a stream's messages in order. While a long one is parsed off the loop, the rest wait."""

    def __init__(self, lines: Lines, valve: ReadPauser, deliver: Callable[[Json | Malformed], None]) -> None:
        self._lines, self._valve, self._deliver = lines, valve, deliver
        self._waiting: deque[Line] = deque()
        self.parsing: asyncio.Task[None] | None = None

    def feed(self, data: bytes) -> None:
        for line in self._lines.feed(data):
            if self.parsing:
                self._waiting.append(line)
            elif is_long_line(line):
                self._waiting.append(line)
                self._valve.shut()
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
            self._valve.transport.close()  # As the loop does when `feed` raises.
            raise
        finally:
            self.parsing = None
            self._valve.open()


class MessageWriter:
    """Writes a message at once. Short ones that follow it in the same turn of the loop go out together,
    since every write wakes the reader, which then takes the processor from us."""

    def __init__(self, transport: asyncio.WriteTransport) -> None:
        self._transport = transport
        self._soon = asyncio.get_running_loop().call_soon
        self._gathered: bytearray | None = None

    def send(self, message: Json) -> int:
        """Returns how many bytes it took."""
        json = json_of(message)
        if len(json) + len(self._gathered or b"") > LONG_BYTES:
            self.flush()
            self._transport.write(json)  # Apart from its newline, which spares a copy.
            self._transport.write(b"\n")
        elif self._gathered is None:
            self._transport.write(json + b"\n")
            self._gathered = bytearray()
            self._soon(self.flush)
        else:
            self._gathered += json + b"\n"
        return len(json) + 1

    def flush(self) -> None:
        gathered, self._gathered = self._gathered, None
        if gathered and not self._transport.is_closing():
            self._transport.write(gathered)

"""The pipes of a language server's process. It writes JSON messages, each behind a `Content-Length`."""

import asyncio
import contextlib
import os
import re
from collections.abc import AsyncIterator, Callable

from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import Guardian, Launch, Process
from keelson_mcp.guardian.pipes import read_pipe, write_pipe
from keelson_mcp.protocol import large_json

MAX_MESSAGE_BYTES = 64 << 20
_LOG_BYTES = 400
_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


def failed(message: str) -> Refusal:
    return Refusal("language_server_failed", message)


class _Log(asyncio.Protocol):
    """Keeps the end of stderr, which says why a server died."""

    def __init__(self) -> None:
        self.end, self.closed = b"", asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.end = (self.end + data)[-_LOG_BYTES:]

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Connection:
    def __init__(self, process: Process, input: asyncio.WriteTransport) -> None:
        self.process, self._input = process, input
        self._output, self._log = asyncio.StreamReader(), _Log()

    @classmethod
    @contextlib.asynccontextmanager
    async def open(cls, guardian: Guardian, launch: Launch) -> AsyncIterator["Connection"]:
        """The process is killed on leaving."""
        process = await guardian.spawn(launch)
        async with contextlib.AsyncExitStack() as stack:
            stdin = stack.enter_context(os.fdopen(process.stdin, "wb", 0))
            stdout = stack.enter_context(os.fdopen(process.stdout, "rb", 0))
            stderr = stack.enter_context(os.fdopen(process.stderr, "rb", 0))
            stack.push_async_callback(process.stop, 0)
            input = await write_pipe(stdin)
            stack.callback(lambda: None if input.is_closing() else input.abort())
            self = cls(process, input)
            stack.callback((await read_pipe(stdout, asyncio.StreamReaderProtocol(self._output))).close)
            stack.callback((await read_pipe(stderr, self._log)).close)
            yield self

    def write(self, data: bytes) -> None:
        if not self._input.is_closing():
            self._input.write(data)

    async def read(self, name: str, receive: Callable[[Json], None]) -> Refusal:
        """Pass on each message until the server ends, and return why it did."""
        try:
            while True:
                receive(await self._message())
        except asyncio.IncompleteReadError:
            await self.process.stop(1)
            status = await self.process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
        except (ValueError, LookupError, TypeError, RecursionError, asyncio.LimitOverrunError) as error:
            await self.process.stop(0)
            how = f"sent a message that cannot be read ({error})"
        await self._log.closed.wait()
        said = f"{self._log.end.decode(errors='replace').strip()}\n{self.process.denied(failed=True)}".strip()
        return self.process.stopped_for or failed(f"{name} {how}" + (f": {said}" if said else "."))

    async def _message(self) -> Json:
        length = _LENGTH.search(await self._output.readuntil(b"\r\n\r\n"))
        if length is None or int(length[1]) > MAX_MESSAGE_BYTES:
            raise ValueError(f"it has no length, or is over {MAX_MESSAGE_BYTES >> 20} MiB")
        data = await self._output.readexactly(int(length[1]))
        is_long = len(data) > large_json.LONG_BYTES
        return dict(await asyncio.to_thread(decode, data) if is_long else decode(data))

"""The connection to a child server, over its process's stdin and stdout."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import cast

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.features.servers.connection import ConnectionListener
from keelson_mcp.features.servers.local.denial_watcher import DenialWatcher, Permissions
from keelson_mcp.features.servers.log import ServerLog, Stderr
from keelson_mcp.guardian import Guardian, Launch, Process
from keelson_mcp.guardian.pipes import read_pipe, write_pipe
from keelson_mcp.protocol.framing import Lines, Malformed
from keelson_mcp.protocol.peer import is_request
from keelson_mcp.protocol.stream import MessageReader, ReadPauser, write_message

EXIT_GRACE_SECONDS = 0.5
"""How long a child has to exit once its stdin is closed, and then how long its pipes have to drain."""
MAX_UNREAD_BYTES = MAX_MESSAGE_BYTES
"""A child with this much unread gets no more requests. If it is all answers, the child is stopped."""
FLOOD_LINES, SLICE_BYTES = 64, 4096


class _Reader(asyncio.Protocol):
    """Consumes a flood of short lines in slices, so that other tasks can run in between."""

    def __init__(self, consume: Callable[[bytes], None]) -> None:
        self._consume = consume
        self.pauser = ReadPauser()
        self.ended = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.pauser.transport = cast(asyncio.ReadTransport, transport)

    def data_received(self, data: bytes) -> None:
        if len(data) > SLICE_BYTES and data.count(b"\n") > FLOOD_LINES:
            self.pauser.pause()
            self._consume_in_slices(data)
        else:
            self._consume(data)

    def _consume_in_slices(self, data: bytes) -> None:
        if data:
            asyncio.get_running_loop().call_soon(self._consume_in_slices, data[SLICE_BYTES:])
            self._consume(data[:SLICE_BYTES])
        else:
            self.pauser.resume()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set_result(None)


class ChildConnection:
    def __init__(
        self, id: str, process: Process, log: ServerLog, watcher: DenialWatcher, listener: ConnectionListener
    ) -> None:
        self._id = id
        self._process = process
        self._log = log
        self._listener = listener
        self._noise: list[bytes] = []
        self._stderr = Stderr(log)
        self.watcher = watcher
        self._stopping = False
        self._unread_answers = 0
        self._not_reading: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def attach(self) -> None:
        loop, process = asyncio.get_running_loop(), self._process
        self._out, self._err = _Reader(self._read), _Reader(self._stderr.feed)
        self._reader = MessageReader(Lines(self._noise.append), self._out.pauser, self._on_message)
        with (
            os.fdopen(process.stdin, "wb", 0) as stdin,
            os.fdopen(process.stdout, "rb", 0) as stdout,
            os.fdopen(process.stderr, "rb", 0) as stderr,
        ):
            self._stdin = await write_pipe(stdin)
            self._pipes = await read_pipe(stdout, self._out), await read_pipe(stderr, self._err)
        self._exit = loop.create_task(process.wait())
        self._watch = loop.create_task(self._supervise())

    def _read(self, data: bytes) -> None:
        self._reader.feed(data)
        if self._noise:
            self._log.write(b"".join(b"[stdout] %s\n" % line.rstrip() for line in self._noise))
            self._noise.clear()

    def _on_message(self, message: Json | Malformed) -> None:
        if isinstance(message, Malformed) and not message.is_reply and b'"jsonrpc"' not in message.start:
            self._noise.append(message.start)
        else:
            self._listener.receive(message)

    def send(self, message: Json) -> None:
        if self._stdin.is_closing():
            return
        unread = self._stdin.get_write_buffer_size()
        self._unread_answers = min(self._unread_answers, unread)
        if self._unread_answers > MAX_UNREAD_BYTES:
            self._stdin.abort()
            self._not_reading.set_result(None)
        elif unread > MAX_UNREAD_BYTES and is_request(message):
            problem = (
                f"The server {self._id} is not reading: {unread >> 20} MiB wait for it. This was not sent."
            )
            remedy = f"Call again later, or run `keelson-mcp restart {self._id}`."
            self._listener.fail(message["id"], Refusal("server_busy", problem, remedy))
        else:
            size = write_message(self._stdin, message)
            self._unread_answers += 0 if "method" in message else size

    async def _supervise(self) -> None:
        await asyncio.wait(
            [self._exit, self._out.ended, self._not_reading], return_when=asyncio.FIRST_COMPLETED
        )
        await asyncio.wait([self._exit], timeout=EXIT_GRACE_SECONDS)
        closed_stdout = not self._exit.done()
        await self._process.stop()
        code = await self._exit
        await self._reader.caught_up()  # The pipe is not read meanwhile.
        await asyncio.wait([self._out.ended, self._err.ended], timeout=EXIT_GRACE_SECONDS)
        if not self._stdin.is_closing() or self._stdin.get_write_buffer_size():
            self._stdin.abort()
        for pipe in self._pipes:
            pipe.close()
        await self._reader.caught_up()
        self._stderr.finish()
        how = (
            "was stopped"
            if self._stopping
            else "closed its stdout"
            if closed_stdout
            else _describe_exit(code)
        )
        if self._not_reading.done():
            how = f"was stopped, as it did not read {MAX_UNREAD_BYTES >> 20} MiB of answers to its requests"
        self._log.note(f"process {self._process.pid} {how}")
        output = self._stderr_tail() if self._stopping else self.last_output()
        remedy = f"`keelson-mcp logs {self._id}` has its log."
        exited = Refusal("server_exited", f"The server {self._id} {how}.{output}", remedy)
        self._listener.lost(self._process.stopped_for or exited)

    async def close(self) -> None:
        self._stopping = True
        self._stdin.close()
        await asyncio.wait([self._exit], timeout=EXIT_GRACE_SECONDS)
        await self._process.stop()
        await asyncio.shield(self._watch)

    def describe(self) -> Json:
        return {"pid": self._process.pid, "enforcement": asdict(self._process.enforcement)}

    def last_output(self) -> str:
        return f"{self._stderr_tail()}\n{self.watcher.explain_failure()}".removesuffix("\n")

    def _stderr_tail(self) -> str:
        return "\n".join([" Its last lines on stderr:", *self._stderr.last]) if self._stderr.last else ""


def _describe_exit(code: int) -> str:
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(-code).name}"
    return f"exited with status {code}"


@dataclass(frozen=True)
class ChildTarget:
    id: str
    launch: Launch
    identity: object
    roots: list[Json] | None
    guardian: Guardian
    log: ServerLog
    permissions: Permissions
    caller: Caller

    async def connect(self, listener: ConnectionListener) -> ChildConnection:
        return await self.adopt(await self.guardian.spawn(self.launch), listener)

    async def adopt(self, process: Process, listener: ConnectionListener) -> ChildConnection:
        self.log.note(f"process {process.pid} started")
        watcher = DenialWatcher(process, self.permissions, self.caller)
        connection = ChildConnection(self.id, process, self.log, watcher, listener)
        try:
            await connection.attach()
        except BaseException:
            await process.stop(0)
            raise
        return connection

"""A vendor's process that speaks JSON lines, as Codex and Pi do."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.vendor import Program, attached
from keelson_mcp.guardian import Process
from keelson_mcp.system.tasks import Tasks


class JsonlProcess:
    def __init__(self, program: Program, name: str, remedy: str, tasks: Tasks) -> None:
        self._program, self._name, self._remedy = program, name, remedy
        self._tasks = tasks

    def send(self, record: Json) -> None:
        if not self._program.stdin.is_closing():
            # A lone surrogate is replaced: Codex would drop the whole line, and wait for ever.
            self._program.stdin.write(to_text(record).encode(errors="replace") + b"\n")

    def answer(self, reply: Coroutine[None, None, Json]) -> None:
        """Send a reply when it is ready, without blocking `receive`. If it fails, `receive` raises."""
        self._tasks.start(reply).add_done_callback(self._deliver)

    def _deliver(self, task: asyncio.Task[Json]) -> None:
        try:
            if not task.cancelled():
                self.send(task.result())
        except Exception as error:
            self._program.stdout.set_exception(error)

    async def receive(self) -> Json:
        while (line := await self._program.stdout.readline()).endswith(b"\n"):
            if line.startswith(b'{"'):  # A version manager's shim may print a line of its own.
                record: Json = decode(line)
                return record
        message = f"{self._name} ended before the turn did.\n{await self._program.stderr_tail()}"
        raise Refusal("provider_failed", message.strip(), self._remedy)


@contextlib.asynccontextmanager
async def open_jsonl(process: Process, name: str, remedy: str) -> AsyncIterator[JsonlProcess]:
    """`remedy` is shown if the program itself fails. Its tool calls are cancelled when the block ends."""
    async with attached(process) as program:
        tasks = Tasks()
        try:
            yield JsonlProcess(program, name, remedy, tasks)
        finally:
            await tasks.close()

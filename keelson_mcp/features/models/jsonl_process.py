"""What Codex and Pi share: each talks in JSON lines."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.vendor import Program, attached
from keelson_mcp.guardian import Process


class JsonlProcess:
    def __init__(self, program: Program, name: str, remedy: str) -> None:
        self._program, self._name, self._remedy = program, name, remedy
        self._answering: set[asyncio.Task[Json]] = set()

    def send(self, record: Json) -> None:
        if not self._program.stdin.is_closing():
            # A lone surrogate is replaced: Codex would drop the whole line, and wait for ever.
            self._program.stdin.write(to_text(record).encode(errors="replace") + b"\n")

    def answer(self, reply: Coroutine[None, None, Json]) -> None:
        """Send a reply once it is ready, and listen meanwhile. If making it fails, so does `receive`."""
        task = asyncio.create_task(reply)
        self._answering.add(task)
        task.add_done_callback(self._deliver)

    def _deliver(self, task: asyncio.Task[Json]) -> None:
        self._answering.discard(task)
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
        message = f"{self._name} ended before the turn did.\n{await self._program.last_words()}"
        raise Refusal("provider_failed", message.strip(), self._remedy)

    async def abandon_answers(self) -> None:
        for task in self._answering:
            task.cancel()
        await asyncio.gather(*self._answering, return_exceptions=True)


@contextlib.asynccontextmanager
async def converse(process: Process, name: str, remedy: str) -> AsyncIterator[JsonlProcess]:
    """`remedy` is for when the program itself fails. No call that it made outlasts the block."""
    async with attached(process) as program:
        dialogue = JsonlProcess(program, name, remedy)
        try:
            yield dialogue
        finally:
            await dialogue.abandon_answers()

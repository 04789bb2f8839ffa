"""The host's connection to a download or model process."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.worker_process import WorkerProcess

SILENCE_SECONDS = 120


class ModelFailed(Exception):
    """The process cannot continue. The message is the cause."""


class ModelProcess:
    def __init__(self, process: WorkerProcess) -> None:
        self._input, self._output = process.input, process.output

    async def receive(self) -> Json:
        try:
            async with asyncio.timeout(SILENCE_SECONDS):
                message: Json = json.loads(await self._output.readline())
        except TimeoutError:
            raise ModelFailed(f"its process said nothing for {SILENCE_SECONDS} seconds") from None
        except ValueError:
            raise ModelFailed("its process ended") from None
        if "error" in message:
            raise ModelFailed(message["error"])
        return message

    async def request(self, message: object) -> Json:
        if self._input.is_closing():
            raise ModelFailed("its process ended")
        self._input.write(json.dumps(message).encode() + b"\n")
        return await self.receive()


@contextlib.asynccontextmanager
async def running(start: AbstractAsyncContextManager[WorkerProcess]) -> AsyncIterator[ModelProcess]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            process = await stack.enter_async_context(start)
        except Refusal as refusal:
            raise ModelFailed(refusal.message) from None
        yield ModelProcess(process)

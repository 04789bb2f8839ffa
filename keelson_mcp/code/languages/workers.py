"""Runs parsing in confined processes: tree-sitter holds the GIL, and a hostile file can take it over.

Workers start on demand and exit when idle. They can open no file of the project, so a job brings its bytes.
A function must be importable by its name, and give plain values or those of `_ANSWER_TYPES`.
"""

import asyncio
import contextlib
import io
import os
import pickle
import pkgutil
import signal
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from keelson_mcp.code.languages import worker
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import Guardian
from keelson_mcp.guardian.worker_process import WorkerProcess, run_module
from keelson_mcp.settings.home import Home
from keelson_mcp.system.tasks import Tasks

T = TypeVar("T")

CPU_SECONDS = 10.0
IDLE_SECONDS = 30.0
COUNT = max(2, min(os.cpu_count() or 1, 4))
_MAX_ANSWER_BYTES = 256 << 20
_ANSWER_TYPES = {
    "keelson_mcp.contract.refusal:Refusal",
    "keelson_mcp.contract.code_checks:Diagnostic",
    "keelson_mcp.code.languages.language:Import",
    "keelson_mcp.features.code.index.definitions:Symbol",
    "keelson_mcp.features.code.index.extract:FileSymbols",
    "keelson_mcp.features.code.index.extract:ParseResult",
}


class _AnswerUnpickler(pickle.Unpickler):
    """A plain unpickler would run whatever a worker names, outside its sandbox."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}:{name}" not in _ANSWER_TYPES:
            raise pickle.UnpicklingError(name)
        return pkgutil.resolve_name(f"{module}:{name}")


@dataclass
class _Worker:
    pipes: WorkerProcess
    closing: contextlib.AsyncExitStack
    expiry: asyncio.TimerHandle | None = None


class Workers:
    """A pool of workers, bound to the event loop that creates it."""

    def __init__(self, guardian: Guardian, home: Home) -> None:
        self._guardian, self._home = guardian, home
        self._loop, self._tasks = asyncio.get_running_loop(), Tasks()
        self._slots = asyncio.Semaphore(COUNT)
        self._idle: list[_Worker] = []

    @classmethod
    @contextlib.asynccontextmanager
    async def without_host(cls) -> AsyncIterator["Workers"]:
        with tempfile.TemporaryDirectory(prefix="keelson-parser-") as folder:
            async with Guardian(home := Home.at(folder)) as guardian:
                workers = cls(guardian, home)
                try:
                    yield workers
                finally:
                    await workers.close()

    async def close(self) -> None:
        await self._tasks.close()
        while self._idle:
            await self._take().closing.aclose()

    async def run(self, function: Callable[..., T], *args: object, seconds: float = CPU_SECONDS) -> T:
        """Call a function in a worker. An error, a crash or a timeout raises the refusal `parser_failed`."""
        [value] = await self.each(function, [args], seconds=seconds)
        if isinstance(value, Refusal):
            raise value
        return value

    async def each(
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]], *, seconds: float = CPU_SECONDS
    ) -> list[T | Refusal]:
        """Make several calls in one worker. A call that is refused, crashes or hangs costs that call only."""
        values: list[T | Refusal] = []
        async with self._slots:
            while rest := calls[len(values) :]:
                found = await self._worker()
                async with contextlib.AsyncExitStack() as unless_kept:
                    unless_kept.push_async_callback(found.closing.aclose)
                    found.pipes.input.write(pickle.dumps((function, rest, seconds)))
                    try:
                        for _ in rest:
                            values.append(await _answer(found.pipes.output))
                    except EOFError:
                        await found.pipes.process.stop()
                        late = -await found.pipes.process.wait() in (signal.SIGPROF, signal.SIGALRM)
                        values.append(worker.failed(f"took over {seconds:g} s" if late else "crashed"))
                    else:
                        unless_kept.pop_all()
                        found.expiry = self._loop.call_later(IDLE_SECONDS, self._expire, found)
                        self._idle.append(found)
        return values

    def submit(
        self, function: Callable[..., T], calls: Sequence[tuple[Any, ...]]
    ) -> Future[list[T | Refusal]]:
        """`each`, for code that runs in a thread."""
        return asyncio.run_coroutine_threadsafe(self.each(function, calls), self._loop)

    async def _worker(self) -> _Worker:
        while self._idle:
            if not (found := self._take()).pipes.input.is_closing():
                return found
            await found.closing.aclose()
        closing = contextlib.AsyncExitStack()
        pipes = await closing.enter_async_context(run_module(self._guardian, self._home, worker.__name__))
        return _Worker(pipes, closing)

    def _take(self) -> _Worker:
        if (found := self._idle.pop()).expiry:
            found.expiry.cancel()
        return found

    def _expire(self, found: _Worker) -> None:
        self._idle.remove(found)
        self._tasks.start(found.closing.aclose())


async def _answer(output: asyncio.StreamReader) -> Any:
    """Raises `EOFError` if the worker gives none that can be used."""
    if (length := int.from_bytes(await output.readexactly(worker.LENGTH_BYTES))) > _MAX_ANSWER_BYTES:
        raise EOFError
    data = await output.readexactly(length)
    try:
        return _AnswerUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # Bad data can raise nearly any.
        raise EOFError from error

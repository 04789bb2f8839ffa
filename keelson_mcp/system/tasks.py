"""Background work that has an owner."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from keelson_mcp.contract.refusal import Refusal

T = TypeVar("T")
logger = logging.getLogger(__name__)


async def uncancellable(work: Coroutine[Any, Any, T]) -> T:
    """Await `work`. If the caller is cancelled, let `work` finish first, so that it is not left half done.

    A shielded anyio scope would not do, because it does not hold off `asyncio.Task.cancel`.
    """
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        with suppress(Refusal, OSError):
            await task
        raise


async def finish_in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Run in a thread, to the end even if cancelled, so that no clean-up that follows races with it."""
    return await uncancellable(asyncio.to_thread(work, *arguments))


class Tasks:
    """Like a task group, but one task's failure costs that task only, and ordinary code can add to it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.get_running_loop().create_task(work)
        self._running.add(task)
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is not None and not isinstance(error, Refusal):
            logger.error("background work failed", exc_info=error)

    def cancel(self) -> None:
        for task in self._running:
            task.cancel()

    async def close(self) -> None:
        """Cancel all the work, and wait until it has ended."""
        while self._running:
            self.cancel()
            await asyncio.wait(self._running)

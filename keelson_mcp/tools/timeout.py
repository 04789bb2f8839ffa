"""A call's time limit, which is paused while a nested call waits for an approval.

This uses `asyncio.timeout`, which cancels once. An anyio cancel scope cancels every later `await` as well,
so it would cut short the clean-up of a tool that timed out, a rib's `finally` blocks included.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Spec


@dataclass
class CallTimeout:
    channel: Channel
    timeout: asyncio.Timeout
    ended: bool = False
    pauses: int = 0
    seconds_left: float = 0
    """Set while it is paused."""

    @property
    def running(self) -> bool:
        return not (self.ended or self.timeout.expired())

    def pause(self) -> None:
        self.pauses += 1
        if self.running and (deadline := self.timeout.when()) is not None:
            self.seconds_left = deadline - asyncio.get_running_loop().time()
            self.timeout.reschedule(None)

    def resume(self) -> None:
        self.pauses -= 1
        if self.running and not self.pauses:
            self.timeout.reschedule(asyncio.get_running_loop().time() + self.seconds_left)


_ENCLOSING: ContextVar[tuple[CallTimeout, ...]] = ContextVar("enclosing_timeouts", default=())


@asynccontextmanager
async def time_limit(spec: Spec, channel: Channel) -> AsyncIterator[None]:
    """Cancel the block when the tool's time is up, and raise `Refusal`."""
    limit = CallTimeout(channel, asyncio.timeout(spec.bounds.seconds))
    token = _ENCLOSING.set((*_ENCLOSING.get(), limit))
    try:
        async with limit.timeout:
            yield
    except TimeoutError:
        if not limit.timeout.expired():
            raise  # The tool raised it.
        message = f"{spec.name} timed out after {spec.bounds.seconds:g} s, and was cancelled."
        remedy = "It may have taken effect; check before you call it again."
        raise Refusal("timeout", message, remedy) from None
    finally:
        limit.ended = True  # A workflow run that the call started still has it in its context.
        _ENCLOSING.reset(token)


@contextmanager
def paused() -> Iterator[tuple[CallTimeout, ...]]:
    """Pause the time limits of all the enclosing calls, and yield them."""
    limits = _ENCLOSING.get()
    for limit in limits:
        limit.pause()
    try:
        yield limits
    finally:
        for limit in limits:
            limit.resume()

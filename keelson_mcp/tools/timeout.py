"""A running call's time bound, which stands still while a call below it waits for a person."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

from keelson_mcp.contract.caller import Channel

YOUNG_SECONDS = 0.5


class Expired(Exception):
    """The bound was reached, and the work cancelled."""


class Alarms:
    """Most calls end within moments, and a timer would be a good part of their cost. So a clock with time
    to spare is given its timer a little later, along with all the others that are still running then."""

    def __init__(self) -> None:
        self.young: set[CallTimeout] = set()
        self._due = False

    def add(self, clock: "CallTimeout") -> None:
        self.young.add(clock)
        if not self._due:
            self._due = True
            asyncio.get_running_loop().call_later(YOUNG_SECONDS, self._set_all)

    def _set_all(self) -> None:
        young, self.young, self._due = self.young, set(), False
        for clock in young:
            clock._set()


class CallTimeout:
    """`with Clock(…)` cancels its block when the time is up, and then raises `Expired`."""

    __slots__ = (
        "_above",
        "_alarms",
        "_cancelling",
        "_deadline",
        "_left",
        "_rang",
        "_stops",
        "_task",
        "_timer",
        "_token",
        "channel",
    )

    def __init__(self, seconds: float, channel: Channel, alarms: Alarms) -> None:
        self.channel = channel
        self._alarms = alarms
        self._left, self._stops, self._rang = seconds, 0, False
        self._timer: asyncio.TimerHandle | None = None
        self._task = asyncio.current_task()

    def __enter__(self) -> None:
        self._above, self._token = _RUNNING.get(), _RUNNING.set(self)
        self._cancelling = self._task.cancelling() if self._task else 0
        self._deadline = monotonic() + self._left
        if self._left > YOUNG_SECONDS:
            self._alarms.add(self)
        else:
            self._set()

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        task, self._task = self._task, None  # A run that the call started still has this in its context.
        _RUNNING.reset(self._token)
        self._alarms.young.discard(self)
        if self._timer:
            self._timer.cancel()
        # If the caller cancelled too, that stands.
        if self._rang and task and task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise Expired from None

    @property
    def running(self) -> bool:
        return self._task is not None and not self._rang

    def _set(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._stops:
            self._timer = asyncio.get_running_loop().call_later(self._deadline - monotonic(), self._ring)

    def _ring(self) -> None:
        if self._task:
            self._rang = True
            self._task.cancel()

    def _hold(self, change: int) -> None:
        if not self._stops:
            self._left = self._deadline - monotonic()
        self._stops += change
        self._deadline = monotonic() + self._left
        if self.running:
            self._set()


_RUNNING: ContextVar[CallTimeout | None] = ContextVar("running", default=None)


@contextmanager
def stopped() -> Iterator[list[CallTimeout]]:
    """Stop the clocks of all the calls above this one, and give them."""
    clocks, clock = [], _RUNNING.get()
    while clock is not None:
        clocks.append(clock)
        clock._hold(+1)
        clock = clock._above
    try:
        yield clocks
    finally:
        for clock in clocks:
            clock._hold(-1)

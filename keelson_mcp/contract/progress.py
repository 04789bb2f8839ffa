"""Who to tell of what holds a call up before its tool runs, such as a fetch or an approval."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keelson_mcp.contract.caller import NO_CHANNEL, Channel

WAITING: ContextVar[Channel] = ContextVar("waiting", default=NO_CHANNEL)

_Listener = list[Callable[[str], None]]
_OVERHEARING: ContextVar[tuple[_Listener, ...]] = ContextVar("capture_progress", default=())


@contextmanager
def capture_progress(hear: Callable[[str], None]) -> Iterator[None]:
    """Hear of each call made within that waits for a person. It is for work that outlives its caller."""
    token = _OVERHEARING.set((*_OVERHEARING.get(), listener := [hear]))
    try:
        yield
    finally:
        listener.clear()  # A run that was started within keeps the context.
        _OVERHEARING.reset(token)


def announce(message: str) -> None:
    for listener in _OVERHEARING.get():
        for hear in listener:
            hear(message)

"""Reports what delays a call before its tool runs, such as a download or an approval."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keelson_mcp.contract.caller import NO_CHANNEL, Channel

WAITING: ContextVar[Channel] = ContextVar("waiting", default=NO_CHANNEL)

_Listener = list[Callable[[str], None]]
_LISTENERS: ContextVar[tuple[_Listener, ...]] = ContextVar("capture_progress", default=())


@contextmanager
def capture_progress(callback: Callable[[str], None]) -> Iterator[None]:
    """Call `callback` when a call in this block waits for a person. For work that outlives its caller."""
    token = _LISTENERS.set((*_LISTENERS.get(), listener := [callback]))
    try:
        yield
    finally:
        listener.clear()  # A run that was started within keeps the context.
        _LISTENERS.reset(token)


def announce(message: str) -> None:
    for listener in _LISTENERS.get():
        for callback in listener:
            callback(message)

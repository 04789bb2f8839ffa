"""Reports what delays a call before its tool runs, such as a download or an approval."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from keelson_mcp.contract.caller import NO_CHANNEL, Channel

WAITING: ContextVar[Channel] = ContextVar("waiting", default=NO_CHANNEL)
NEEDS_USER = "keelson/needsUser"
"""In a progress notification's `_meta`: the call goes no further until a person acts."""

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


def remind(channel: Channel, message: str) -> None:
    """Tell a caller that its call waits for a person."""
    channel.notify("notifications/progress", {"message": message, "_meta": {NEEDS_USER: True}})


def announce(message: str) -> None:
    for listener in _LISTENERS.get():
        for callback in listener:
            callback(message)

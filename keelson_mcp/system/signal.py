"""Change notifications."""

from collections.abc import Callable


class Signal:
    """Notifies listeners of a change, without details. They run at once, and must not raise."""

    def __init__(self) -> None:
        self._listeners: dict[object, Callable[[], object]] = {}

    def subscribe(self, listener: Callable[[], object]) -> Callable[[], None]:
        """Start listening. Returns the function that stops it."""
        key = object()
        self._listeners[key] = listener

        def unsubscribe() -> None:
            self._listeners.pop(key, None)

        return unsubscribe

    def fire(self) -> None:
        for listener in list(self._listeners.values()):
            listener()

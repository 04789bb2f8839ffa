"""A value that is made on first use, so that a host pays only for what its clients use."""

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Lazy(Generic[T]):
    """Call it for the value. As a decorator, it wraps the function that imports and makes the value."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self.loaded: T | None = None
        """The value, if it has been made."""

    def __call__(self) -> T:
        if self.loaded is None:
            self.loaded = self._make()
        return self.loaded

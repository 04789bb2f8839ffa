"""Ends the server processes that a viewer started, once its last tab has closed."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from keelson_mcp.contract.caller import Caller
from keelson_mcp.core import Core

RELOAD_SECONDS = 5.0
"""How long the processes outlive the last tab, so that reloading it keeps their state."""


class OpenTabs:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._open: Counter[Caller] = Counter()
        self._timers: dict[Caller, asyncio.TimerHandle] = {}

    @contextlib.contextmanager
    def holding(self, viewer: Caller) -> Iterator[None]:
        """One tab is open for as long as this lasts."""
        if timer := self._timers.pop(viewer, None):
            timer.cancel()
        self._open[viewer] += 1
        try:
            yield
        finally:
            self._open -= Counter([viewer])
            if viewer not in self._open:
                self._release_later(viewer)

    def _release_later(self, viewer: Caller) -> None:
        self._timers[viewer] = asyncio.get_running_loop().call_later(RELOAD_SECONDS, self._release, viewer)

    def _release(self, viewer: Caller) -> None:
        del self._timers[viewer]
        if any(feature.works_for(viewer) for feature in self._core.features):
            self._release_later(viewer)
        else:
            self._core.registry.release(viewer)

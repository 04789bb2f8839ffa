"""Keeps the event loop polling, instead of sleeping, while calls follow each other closely.

Waking a processor that has gone idle costs tens of microseconds, and a call wakes the host twice. Polling
is in vain when a tool takes its time, and on a busy machine it costs the host its turn. So each poll that
runs out doubles the rest before the next, and each call that is caught shortens it.
"""

import asyncio
import os
from time import monotonic

POLL_SECONDS = 0.001
LONGEST_REST_SECONDS = 1.0


class Vigil:
    def __init__(self) -> None:
        self.polling = False
        self._soon = asyncio.get_running_loop().call_soon
        self._polls_until = self._rests_until = self._rest = 0.0

    def note(self) -> None:
        """A call begins or ends."""
        now = monotonic()
        if self.polling:
            self._rest *= 0.95
        elif self._rests_until <= now < self._polls_until:
            self.polling = True
            self._soon(self._poll)
        self._polls_until = now + POLL_SECONDS

    def _poll(self) -> None:
        if (now := monotonic()) < self._polls_until:
            os.sched_yield()  # The process that is waited for may be on this very processor.
            self._soon(self._poll)  # A loop that has a callback to run only glances at its descriptors.
        else:
            self.polling = False
            self._rest = min(2 * self._rest + POLL_SECONDS, LONGEST_REST_SECONDS)
            self._rests_until = now + self._rest

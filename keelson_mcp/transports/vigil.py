"""When to poll instead of sleeping: while messages follow each other closely. Standard library only.

Waking a processor that has gone idle costs tens of microseconds, and a call wakes the host and the shim
twice each. Polling is in vain when a tool takes its time, or the machine is busy. So each poll that runs
out doubles the rest before the next, and each message that is caught shortens it.
"""

import os
import sys
from time import monotonic

POLL_SECONDS = 0.001
LONGEST_REST_SECONDS = 1.0


class Vigil:
    def __init__(self) -> None:
        self.polling = False
        self._polls_until = self._rest = 0.0
        has_spare_processor = sys.platform == "linux" and len(os.sched_getaffinity(0)) > 1
        self._rests_until = 0.0 if has_spare_processor else float("inf")

    def note(self) -> bool:
        """A message passes. Returns whether polling begins with it."""
        now = monotonic()
        begins = not self.polling and self._rests_until <= now < self._polls_until
        if self.polling:
            self._rest *= 0.95
        self.polling, self._polls_until = self.polling or begins, now + POLL_SECONDS
        return begins

    def goes_on(self) -> bool:
        """Whether to poll once more."""
        if self.polling and (now := monotonic()) >= self._polls_until:
            self.polling = False
            self._rest = min(2 * self._rest + POLL_SECONDS, LONGEST_REST_SECONDS)
            self._rests_until = now + self._rest
        elif self.polling:
            os.sched_yield()  # The process that is waited for may be on this very processor.
        return self.polling

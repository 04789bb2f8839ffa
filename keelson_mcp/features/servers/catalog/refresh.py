"""When one server is asked for its catalog in the background, and how long a list waits for the answer.

That is on first sight, now and then for a remote server, and until an unreachable one is back.
"""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.backoff import MAX_BACKOFF_SECONDS, backoff
from keelson_mcp.features.servers.catalog.cache import Edition
from keelson_mcp.system.tasks import Tasks

LISTING_WAIT_SECONDS = 8
"""How long a list waits for a server that was never seen. If it answers later, that is announced."""
REMOTE_WAIT_SECONDS = 1.5
"""The same for a remote server that has given no sign of life."""
RECHECK_SECONDS = 600
"""A remote server changes without notice, so a list has it looked at again in the background this often."""
Visit = Callable[[Caller, Callable[[], None]], Awaitable[None]]
"""Has the server list itself for a caller, or raises `Refusal`. It calls back if a start fails."""


@dataclass
class _Listing:
    """The attempts to learn one catalog."""

    task: asyncio.Task[None] | None = None
    worth_waiting: asyncio.Future[None] | None = None
    failures: int = 0
    not_before: float = 0

    def back_off(self) -> None:
        self.failures += 1
        self.not_before = time.monotonic() + backoff(self.failures + 2)


class CatalogRefresh:
    def __init__(self, tasks: Tasks, visit: Visit, shows_life: Callable[[], bool]) -> None:
        self._tasks = tasks
        self._visit = visit
        self._shows_life = shows_life
        self._listings: dict[Edition, _Listing] = {}
        self._fresh_until: dict[Edition, float] = {}
        self._recoveries: dict[Edition, asyncio.Task[None]] = {}
        """One runs wherever a remote server is out of reach."""
        self._retired = False

    def prefetch(self, caller: Caller, edition: Edition, *, known: bool) -> asyncio.Future[None] | None:
        """Begin a listing if one is due. Returns what a list should wait for, if anything."""
        now = time.monotonic()
        if known and now < self._fresh_until.get(edition, 0):
            return None
        listing = self._listings.setdefault(edition, _Listing())
        if listing.task is None and now >= listing.not_before:
            self._fresh_until[edition] = now + RECHECK_SECONDS
            listing.task = self._tasks.start(self._list(caller, edition, listing))
            if not listing.failures and not known:
                listing.worth_waiting = self._tasks.start(self.wait_briefly(listing.task))
        return listing.worth_waiting if listing.worth_waiting and not listing.worth_waiting.done() else None

    async def wait_briefly(self, listing: asyncio.Task[None]) -> None:
        await asyncio.wait([listing], timeout=REMOTE_WAIT_SECONDS)
        if self._shows_life():
            await asyncio.wait([listing], timeout=LISTING_WAIT_SECONDS - REMOTE_WAIT_SECONDS)

    def is_unreachable(self, edition: Edition) -> bool:
        return edition in self._recoveries

    def lost(self, caller: Caller, edition: Edition) -> None:
        if edition not in self._recoveries:
            self._recoveries[edition] = self._tasks.start(self._recover(caller, edition))

    def reached(self, edition: Edition) -> None:
        self._recoveries.pop(edition, None)

    def expire(self, edition: Edition) -> None:
        self._fresh_until.pop(edition, None)

    def forgive(self) -> None:
        """Let the listings that have failed be tried again at once."""
        self._listings = {edition: listing for edition, listing in self._listings.items() if listing.task}

    def forget(self) -> None:
        self._listings.clear()

    def retire(self) -> None:
        self._retired = True

    async def _list(self, caller: Caller, edition: Edition, listing: _Listing) -> None:
        try:
            await self._visit(caller, listing.back_off)
            self._listings.pop(edition, None)
        finally:
            listing.task = None

    async def _recover(self, caller: Caller, edition: Edition) -> None:
        """Try an unreachable server until it answers: every few seconds at first, then twice a minute."""
        for attempt in itertools.count():
            await asyncio.sleep(min(backoff(attempt + 2), 4) if attempt < 30 else MAX_BACKOFF_SECONDS)
            if self._recoveries.get(edition) is not asyncio.current_task() or self._retired:
                return
            with contextlib.suppress(Refusal):
                await self._list(caller, edition, _Listing())

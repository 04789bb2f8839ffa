"""Fetches one server's catalog in the background, and decides how long a list request waits for it.

It is fetched when the server is first seen, periodically if the server is remote, and repeatedly while the
server is unreachable.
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
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.system.tasks import Tasks

LISTING_WAIT_SECONDS = 8
"""How long a list waits for a server that was never seen. If it answers later, that is announced."""
REMOTE_WAIT_SECONDS = 1.5
"""The same for a remote server that has never responded."""
RECHECK_SECONDS = 600
"""A remote server changes without notice, so a list request refreshes its catalog at most this often."""
Fetch = Callable[[Caller, Callable[[], None]], Awaitable[None]]
"""Fetches the catalog for a caller, or raises `Refusal`. It calls back if the server fails to start."""


@dataclass
class _Attempts:
    """The attempts to fetch one catalog."""

    task: asyncio.Task[None] | None = None
    wait: asyncio.Future[None] | None = None
    failures: int = 0
    not_before: float = 0

    def back_off(self) -> None:
        self.failures += 1
        self.not_before = time.monotonic() + backoff(self.failures + 2)


class CatalogRefresh:
    def __init__(self, tasks: Tasks, fetch: Fetch, has_responded: Callable[[], bool]) -> None:
        self._tasks = tasks
        self._fetch = fetch
        self._has_responded = has_responded
        self._attempts: dict[CatalogKey, _Attempts] = {}
        self._fresh_until: dict[CatalogKey, float] = {}
        self._recoveries: dict[tuple[str, str], asyncio.Task[None]] = {}
        """The retry loop for each project and entry whose remote server is unreachable."""
        self._retired = False

    def prefetch(
        self, caller: Caller, catalog_key: CatalogKey, *, known: bool
    ) -> asyncio.Future[None] | None:
        """Start a fetch if one is due. Returns what a list should wait for, if anything."""
        now = time.monotonic()
        if known and now < self._fresh_until.get(catalog_key, 0):
            return None
        attempts = self._attempts.setdefault(catalog_key, _Attempts())
        if attempts.task is None and now >= attempts.not_before:
            self._fresh_until[catalog_key] = now + RECHECK_SECONDS
            attempts.task = self._tasks.start(self._list(caller, catalog_key, attempts))
            if not attempts.failures and not known:
                attempts.wait = self._tasks.start(self.wait_briefly(attempts.task))
        return attempts.wait if attempts.wait and not attempts.wait.done() else None

    async def wait_briefly(self, task: asyncio.Task[None]) -> None:
        await asyncio.wait([task], timeout=REMOTE_WAIT_SECONDS)
        if self._has_responded():
            await asyncio.wait([task], timeout=LISTING_WAIT_SECONDS - REMOTE_WAIT_SECONDS)

    def is_unreachable(self, catalog_key: CatalogKey) -> bool:
        return catalog_key.entry in self._recoveries

    def lost(self, caller: Caller, catalog_key: CatalogKey) -> None:
        if catalog_key.entry not in self._recoveries:
            self._recoveries[catalog_key.entry] = self._tasks.start(self._recover(caller, catalog_key))

    def reached(self, catalog_key: CatalogKey) -> None:
        self._recoveries.pop(catalog_key.entry, None)

    def expire(self, catalog_key: CatalogKey) -> None:
        self._fresh_until.pop(catalog_key, None)

    def reset_backoff(self) -> None:
        """Let the fetches that have failed be tried again at once."""
        self._attempts = {
            catalog_key: attempts for catalog_key, attempts in self._attempts.items() if attempts.task
        }

    def forget(self) -> None:
        self._attempts.clear()

    def retire(self) -> None:
        self._retired = True

    async def _list(self, caller: Caller, catalog_key: CatalogKey, attempts: _Attempts) -> None:
        try:
            await self._fetch(caller, attempts.back_off)
            self._attempts.pop(catalog_key, None)
        finally:
            attempts.task = None

    async def _recover(self, caller: Caller, catalog_key: CatalogKey) -> None:
        """Try an unreachable server until it answers: every few seconds at first, then twice a minute."""
        for retry in itertools.count():
            await asyncio.sleep(min(backoff(retry + 2), 4) if retry < 30 else MAX_BACKOFF_SECONDS)
            if self._recoveries.get(catalog_key.entry) is not asyncio.current_task() or self._retired:
                return
            with contextlib.suppress(Refusal):
                await self._list(caller, catalog_key, _Attempts())

"""Keeps a remote server connected for the clients that subscribe to list changes.

A stored catalog needs no connection, but a remote server changes by itself, and says so only on an open one.
"""

import asyncio
from collections.abc import Awaitable, Callable

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Listing
from keelson_mcp.features.servers.backoff import MAX_BACKOFF_SECONDS
from keelson_mcp.system.tasks import Tasks

CHECK_SECONDS = 5
"""How soon a connection that has ended is opened again."""


class ListWatch:
    def __init__(self, tasks: Tasks, connect: Callable[[Caller], Awaitable[None]]) -> None:
        """`connect` opens the caller's connection unless it is open, or raises `Refusal`."""
        self._tasks, self._connect = tasks, connect
        self._watching: dict[Caller, asyncio.Task[None]] = {}

    def start(self, caller: Caller, listing: Listing) -> None:
        """Does nothing unless the caller subscribes to list changes, and the server announces them."""
        if caller.watches_lists and caller not in self._watching and _announces_changes(listing):
            self._watching[caller] = task = self._tasks.start(self._keep_connected(caller))
            task.add_done_callback(lambda _: self._watching.pop(caller))

    def stop(self, session_key: object | None = None) -> None:
        """For one session, or for all."""
        for caller, task in self._watching.items():
            if session_key in (None, caller.session_key):
                task.cancel()

    async def _keep_connected(self, caller: Caller) -> None:
        while caller.watches_lists:
            try:
                await self._connect(caller)
            except Refusal:  # `status` reports it.
                await asyncio.sleep(MAX_BACKOFF_SECONDS)
            else:
                await asyncio.sleep(CHECK_SECONDS)


def _announces_changes(listing: Listing) -> bool:
    return any(declared.get("listChanged") for declared in listing.about.get("capabilities", {}).values())

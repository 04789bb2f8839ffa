"""Runs a rib's functions in this process, between its `start` and `stop` hooks.

The host runs the built-ins and an embedder's ribs with it, and an installed rib's process runs that rib.
"""

import asyncio
from functools import cached_property

from keelson_mcp.contract.context import HostLink, RibContext
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import Manifest
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call


class InProcess:
    def __init__(self, rib: Rib, host: HostLink) -> None:
        self._rib = rib
        self._host = host
        self._first: Call | None = None
        """The call that triggered the `start` hook."""
        self._started = False
        self._starting = asyncio.Lock()

    @cached_property
    def manifest(self) -> Manifest:
        return self._rib.manifest()

    async def invoke(self, name: str, call: Call, *, hook: bool) -> Json:
        if not (self._started or self._is_for_start(call)):
            await self._start(call)
        declaration = (self._rib.hooks if hook else self._rib.tools)[name]
        return await declaration.invoke(self._context(call), call.arguments)

    def _is_for_start(self, call: Call) -> bool:
        """Whether the `start` hook made this call. Such a call would deadlock if it waited for the hook."""
        return self._first is not None and call.trace == self._first.trace and call.depth > self._first.depth

    async def _start(self, call: Call) -> None:
        async with self._starting:
            if not self._started:
                self._first = call
                try:
                    await self._run_hook("start", call)
                except BaseException:
                    self._first = None
                    raise
                self._started = True

    async def close(self) -> None:
        if self._started and self._first:
            await self._run_hook("stop", self._first)

    async def _run_hook(self, name: str, call: Call) -> None:
        if hook := self._rib.hooks.get(name):
            async with asyncio.timeout(hook.bounds.seconds):
                await hook.invoke(self._context(call), {})

    def _context(self, call: Call) -> RibContext:
        return RibContext(call, self._host, starting=not self._started)

"""A queue of encoded messages for one client. The session never waits, but the socket may."""

import asyncio
import contextlib
from collections import deque

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol.large_json import json_of
from keelson_mcp.transports.backpressure import DROP_BYTES, PAUSE_BYTES, is_expendable, log_drop


class Outbox:
    def __init__(self) -> None:
        self.waiting: deque[bytes] = deque()
        self.closed = False
        """Nothing more will be added."""
        self._size = 0
        self._changed = asyncio.Event()
        self._taken = asyncio.Event()

    def put(self, message: Json) -> None:
        if self.closed or (self._size > PAUSE_BYTES and is_expendable(message)):
            return
        if self._size > DROP_BYTES:
            log_drop()
            self.waiting.clear()
            self.close()
            return
        self.waiting.append(encoded := json_of(message))
        self._size += len(encoded)
        self._changed.set()

    def take(self) -> bytes:
        self._size -= len(self.waiting[0])
        self._taken.set()
        return self.waiting.popleft()

    async def drain(self) -> None:
        """Wait until the client has nearly caught up, or the outbox is closed."""
        while self._size > PAUSE_BYTES and not self.closed:
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        self.closed = True
        self._taken.set()
        self._changed.set()

    async def wait(self, seconds: float | None = None) -> bool:
        """Wait for a message to take, or for `close`. Returns False if the time ran out first."""
        if not self.waiting and not self.closed:
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self._changed.wait()
        return bool(self.waiting) or self.closed

"""Messages on their way to one client, between a session that cannot wait and a socket that may."""

import asyncio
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
        self._news: asyncio.Future[None] | None = None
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
        self._wake()

    def take(self) -> bytes:
        self._size -= len(self.waiting[0])
        self._taken.set()
        return self.waiting.popleft()

    async def room(self) -> None:
        """Wait until the client has nearly caught up, or the end has come."""
        while self._size > PAUSE_BYTES and not self.closed:
            self._taken.clear()
            await self._taken.wait()

    def close(self) -> None:
        self.closed = True
        self._taken.set()
        self._wake()

    async def wait(self, seconds: float) -> bool:
        """Whether there is a message to take, or the end has come, within this time."""
        if not self.waiting and not self.closed:
            loop = asyncio.get_running_loop()
            self._news, timer = loop.create_future(), loop.call_later(seconds, self._wake)
            try:
                await self._news
            finally:
                timer.cancel()
        return bool(self.waiting) or self.closed

    def _wake(self) -> None:
        if self._news is not None and not self._news.done():
            self._news.set_result(None)

"""The transport of 2024-11-05: one event stream from the server, and a POST for each message to it."""

import asyncio

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.connection import ConnectionListener, Unavailable
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.remote.connection import FATAL_CODES, RemoteConnection
from keelson_mcp.features.servers.remote.endpoint import CONNECT_SECONDS
from keelson_mcp.features.servers.remote.http import (
    EVENTS,
    HttpRejected,
    HttpSession,
    events_in,
    kind_of,
    message_of,
)
from keelson_mcp.protocol.peer import is_request


class SseConnection(RemoteConnection):
    transport = "sse"

    def __init__(self, http: HttpSession, listener: ConnectionListener, log: ServerLog) -> None:
        super().__init__(http.endpoint, listener, log)
        self._http = http
        self._post_url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """Where messages are posted. The stream's first event names it."""
        self._initialized: asyncio.Task[None] | None = None

    async def open(self) -> "SseConnection":
        reading = self._tasks.start(self._read())
        try:
            either: list[asyncio.Future[str] | asyncio.Task[None]] = [self._post_url, reading]
            await asyncio.wait(either, timeout=CONNECT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if reading.done():
                reading.result()
            if not self._post_url.done():
                raise self._endpoint.unreachable("its event stream named no endpoint")
        except BaseException:
            await self._tasks.close()
            await self._disconnect()
            raise
        return self

    async def _read(self) -> None:
        try:
            async with self._http.exchange("GET", {}) as response:
                if kind_of(response) != EVENTS:
                    raise self._endpoint.unreachable("it did not answer with an event stream")
                async for event in events_in(response):
                    if event.event == "endpoint" and not self._post_url.done():
                        self._post_url.set_result(self._http.within_origin(str(response.url), event.data))
                    elif self._post_url.done() and (message := await message_of(event)) is not None:
                        self._listener.receive(message)
            raise self._endpoint.interrupted("it ended its event stream")
        except HttpRejected as rejected:
            raise self._endpoint.unreachable(f"it {rejected.cause}") from None
        except Refusal as refusal:
            if self._post_url.done():
                self._lose(refusal)
            raise

    def _send(self, message: Json) -> None:
        posting = self._tasks.start(self._post(message, after=self._initialized))
        if message.get("method") == "notifications/initialized":
            self._initialized = posting

    async def _post(self, message: Json, after: asyncio.Task[None] | None) -> None:
        if after is not None and not after.done():
            await asyncio.wait([after])
        try:
            try:
                async with self._http.exchange("POST", {}, message, self._post_url.result()) as response:
                    async for _ in response.aiter_raw():
                        pass  # A connection is reused only if its response was read to the end.
            except HttpRejected as rejected:
                if rejected.status == 404 and after is not None:
                    raise self._endpoint.unreachable("it has forgotten the session") from None
                if is_request(message):
                    self._listener.receive(self._http.answer_to(message, rejected))
        except Unavailable as error:
            self._listener.fail(message["id"], error)
        except Refusal as refusal:
            if is_request(message):
                self._listener.fail(message["id"], refusal)
            if refusal.code in FATAL_CODES:
                # Other requests were delivered, so they must not be told that nothing ran.
                self._lose(Refusal("server_exited", refusal.message, refusal.remedy))

    async def _disconnect(self) -> None:
        await self._http.close()

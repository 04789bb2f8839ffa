"""The Streamable HTTP transport: a POST for each message, whose response carries the reply.

Before 2026 it also manages the session: it resumes a stream that was cut, and renews a session that the
server has forgotten. A request is sent again only if the server refused it unread.

The SDK's client transports are not used: they round decimals, send them as strings, drop an error's unknown
fields, and put no limit on a JSON response.
"""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace

import httpx2

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.connection import ConnectionListener, Unavailable
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.remote.connection import CLOSE_SECONDS, FATAL_CODES, RemoteConnection
from keelson_mcp.features.servers.remote.endpoint import CONNECT_SECONDS
from keelson_mcp.features.servers.remote.http import (
    EVENTS,
    JSON,
    HttpRejected,
    HttpSession,
    events_in,
    kind_of,
    message_in,
    message_of,
)
from keelson_mcp.features.servers.remote.request_headers import (
    RequestHeaders,
    version_of,
    without_invalid_tools,
)
from keelson_mcp.features.servers.remote.sse import SseConnection
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND, UNSUPPORTED_VERSION
from keelson_mcp.protocol.framing import Malformed, members_of, too_large
from keelson_mcp.protocol.headers import header_value
from keelson_mcp.protocol.peer import is_request, notification

MAX_RESUMPTIONS = 3
"""Attempts in a row that may fail before a reply is given up."""
MAX_PAUSE_SECONDS = 30
RENEWAL_SECONDS = 60
STREAM_GRACE_SECONDS = 0.25
"""How long a stream has to open, or to end after its reply. Some servers do neither promptly."""
_SESSION = "mcp-session-id"
_LISTEN = "subscriptions/listen"
Session = dict[str, str]
"""The headers that place a message in a session. It is compared by identity."""


@dataclass
class _Position:
    """How far an event stream was read, and how long the server wants us to wait before we read on."""

    last_id: str = ""
    pause: float = 1.0

    def advance(self, event: httpx2.ServerSentEvent) -> None:
        self.last_id = event.id or self.last_id
        if event.retry is not None:
            self.pause = min(max(event.retry, 50), MAX_PAUSE_SECONDS * 1000) / 1000

    @property
    def headers(self) -> dict[str, str]:
        return {"last-event-id": self.last_id} if self.last_id else {}


@dataclass
class _Pending:
    """A request that awaits its reply."""

    task: asyncio.Task[None]
    method: str
    posted: bool = False


class StreamableConnection(RemoteConnection):
    transport = "http"

    def __init__(self, http: HttpSession, listener: ConnectionListener, log: ServerLog) -> None:
        super().__init__(http.endpoint, listener, log)
        self._http = http
        self._headers = RequestHeaders()
        self._pending: dict[int, _Pending] = {}
        self._session: Session | None = None
        self._initialize_params: Json = {}
        self._session_setup: dict[tuple[str, str], Json] = {}
        """The requests to repeat in a new session: the log level and the subscriptions."""
        self._own_ids = (f"keelson-mcp-{number}" for number in itertools.count(1))
        self._barrier: asyncio.Task[None] | None = None
        """The step of a handshake that later requests wait for."""
        self._watching: asyncio.Task[None] | None = None
        self._fault: Refusal | None = None
        """The failure that ends the connection once the calls that the server has accepted are over."""
        self._legacy: SseConnection | None = None

    def _send(self, message: Json) -> None:
        method = message.get("method")
        if self._legacy is not None:
            self._legacy.send(message)
        elif is_request(message):
            task = self._tasks.start(self._run_request(message))
            self._pending[message["id"]] = _Pending(task, message["method"])
            if method == "server/discover":
                self._barrier = task  # Over HTTP, no answer yet means a slow server, not one that ignores it.
        elif method == "notifications/cancelled":
            self._cancel(message)
        elif self._session is None:
            pass  # The stateless protocol has only requests.
        elif method == "notifications/initialized":
            self._barrier = self._tasks.start(self._begin(self._session))
        else:
            self._tasks.start(self._post(message, self._session))

    def _cancel(self, message: Json) -> None:
        """Closing the stream cancels a stateless request. A session's server needs the notification."""
        if (pending := self._pending.pop(message["params"]["requestId"], None)) is None:
            return
        if pending.posted and self._session is not None:
            posting = self._tasks.start(self._post(message, self._session))
            posting.add_done_callback(lambda _: pending.task.cancel())
        else:
            pending.task.cancel()
        self._end_if_faulted()

    async def _post(self, message: Json, session: Session) -> None:
        """Post a message that has no reply. If it fails, the next request finds out why."""
        with contextlib.suppress(HttpRejected, Refusal, TimeoutError):
            async with (
                asyncio.timeout(RENEWAL_SECONDS),
                self._http.exchange("POST", session, message) as sent,
            ):
                await _finish(sent.aiter_raw())

    async def _run_request(self, request: Json) -> None:
        try:
            try:
                await self._deliver(request)
            except HttpRejected as rejected:
                if not await self._fall_back(request, rejected):
                    self._handle_reply(request, self._http.answer_to(request, rejected))
        except Unavailable as error:
            self._listener.fail(request["id"], error)
        except Refusal as refusal:
            self._listener.fail(request["id"], refusal)
            if refusal.code in FATAL_CODES:
                self._fault = refusal
        except Exception as error:
            self._listener.fail(
                request["id"], self._endpoint.interrupted(f"it caused a {type(error).__name__}")
            )
            raise
        finally:
            self._pending.pop(request["id"], None)
        self._end_if_faulted()

    def _end_if_faulted(self) -> None:
        if self._fault and all(pending.method == _LISTEN for pending in self._pending.values()):
            self._lose(self._fault)

    async def _deliver(self, request: Json) -> None:
        await self._await_barrier()
        if version_of(request):
            await self._ask(request, self._headers.headers(request))
        elif request["method"] == "initialize":
            self._initialize_params = request["params"]
            await self._ask(request, {})
        else:
            await self._ask_in_session(request)

    async def _await_barrier(self) -> None:
        while (barrier := self._barrier) and not barrier.done() and barrier is not asyncio.current_task():
            await asyncio.wait([barrier])

    async def _ask_in_session(self, request: Json) -> None:
        for last_try in (False, True):
            session = self._session or {}
            try:
                await self._ask(request, session)
                return
            except HttpRejected as rejected:
                if not await self._has_expired(session, rejected):
                    raise
            if pending := self._pending.get(request["id"]):
                pending.posted = False
            if last_try:
                raise self._endpoint.unreachable("it forgets each session at once")
            await self._renewed(session)
            if request["id"] not in self._pending:
                return  # It was cancelled meanwhile.

    async def _ask(self, request: Json, headers: Session) -> Json | Malformed:
        """Post a request and handle its reply, which is also returned."""
        if pending := self._pending.get(request["id"]):
            pending.posted = True
        position = _Position()
        try:
            async with self._http.exchange("POST", headers, request) as response:
                self._fault = None
                if request["method"] == "initialize" and _SESSION in response.headers:
                    headers = {_SESSION: response.headers[_SESSION]}
                if kind_of(response) == EVENTS:
                    if reply := await self._follow(response, request, headers, position):
                        return reply
                    raise self._endpoint.interrupted("its stream ended without a reply")
                if kind_of(response) == JSON and response.status_code != 202:
                    for body in members_of(await message_in(response)):
                        if reply := _as_reply(request, body, alone=True):
                            return self._handle_reply(request, reply, headers)
                if request["method"] == "server/discover":
                    raise HttpRejected(response.status_code, None)
                message = f"The server {self._endpoint.id} answered with something other than an MCP reply."
                raise Refusal("bad_reply", message, "Check that its url is that of the MCP endpoint.")
        except Refusal as refusal:
            if refusal.code != "server_exited" or not position.last_id or version_of(request):
                raise
            return await self._resume(request, headers, position, refusal)

    async def _follow(
        self, response: httpx2.Response, request: Json, headers: Session, position: _Position
    ) -> Json | Malformed | None:
        """Pass on what a request's stream says, up to its reply."""
        events = events_in(response)
        try:
            async for event in events:
                position.advance(event)
                if (message := await message_of(event)) is None:
                    continue
                reply = None
                for member in members_of(message):
                    if found := _as_reply(request, member):
                        reply = self._handle_reply(request, found, headers)
                    else:
                        self._listener.receive(
                            member, request["id"] if request["id"] in self._pending else None
                        )
                if reply:
                    await _finish(events)
                    return reply
        except httpx2.SSEError:
            return self._handle_reply(request, replace(too_large(b"", b""), id=request["id"], is_reply=True))
        return None

    async def _resume(
        self, request: Json, session: Session, position: _Position, why: Refusal
    ) -> Json | Malformed:
        failures = 0
        while failures < MAX_RESUMPTIONS:
            await asyncio.sleep(position.pause)
            before = position.last_id
            try:
                async with self._http.exchange("GET", session | position.headers) as response:
                    if kind_of(response) != EVENTS:
                        break
                    if reply := await self._follow(response, request, session, position):
                        return reply
            except HttpRejected as rejected:
                if rejected.status < 500 and rejected.status != 409:
                    break
                failures += 1
            except Refusal:
                failures += 1
            if position.last_id != before:
                failures = 0
        raise why

    def _handle_reply(
        self, request: Json, reply: Json | Malformed, headers: Session | None = None
    ) -> Json | Malformed:
        """Update the session from a reply, and pass it on unless this connection made the request."""
        method, params = request["method"], request["params"]
        if isinstance(reply, dict) and reply.get("error") is None:
            if method == "initialize":
                version = header_value(str(reply["result"].get("protocolVersion", versions.HANDSHAKE)))
                self._session = (headers or {}) | {"mcp-protocol-version": version}
            elif method == "tools/list":
                if version_of(request):
                    reply = reply | {"result": without_invalid_tools(reply["result"], self._log.note)}
                self._headers.learn(reply["result"])
            elif method in ("logging/setLevel", "resources/subscribe"):
                self._session_setup[method, str(params.get("uri"))] = params
            elif method == "resources/unsubscribe":
                self._session_setup.pop(("resources/subscribe", str(params.get("uri"))), None)
        if self._pending.pop(request["id"], None):
            self._listener.receive(reply, request["id"])
        return reply

    async def _own_request(self, method: str, params: Json, session: Session) -> Json | Malformed:
        request = {"jsonrpc": "2.0", "id": next(self._own_ids), "method": method, "params": params}
        return await self._ask(request, session)

    async def _has_expired(self, session: Session, rejected: HttpRejected, *, posted: bool = True) -> bool:
        """The spec says 404. Many servers say 400, as they do for other faults, so a ping decides."""
        if _SESSION not in session or rejected.status not in (400, 404):
            return False
        if posted and rejected.status == 404 and (rejected.error or {}).get("code") != METHOD_NOT_FOUND:
            return True
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                await self._own_request("ping", {}, session)
        except HttpRejected as again:
            return again.status == rejected.status and (again.error or {}).get("code") != METHOD_NOT_FOUND
        except (Refusal, TimeoutError):
            pass
        return False

    async def _renewed(self, expired: Session) -> None:
        """Requests that find the same session expired share one renewal."""
        if self._session is expired and (self._barrier is None or self._barrier.done()):
            self._barrier = self._tasks.start(self._renew())
        if (renewal := self._barrier) is not None:
            await asyncio.shield(renewal)

    async def _renew(self) -> None:
        expired = self._session
        try:
            async with asyncio.timeout(RENEWAL_SECONDS):
                with contextlib.suppress(HttpRejected):
                    await self._own_request("initialize", self._initialize_params, {})
                if (session := self._session) is expired or session is None:
                    raise self._endpoint.unreachable("its session expired, and it refused a new one")
                await self._begin(session)
                for (method, _), params in list(self._session_setup.items()):
                    with contextlib.suppress(HttpRejected):
                        await self._own_request(method, params, session)
        except TimeoutError:
            raise self._endpoint.unreachable("its session expired, and a new one timed out") from None
        self._log.note("the session had expired, and was renewed")
        # The usual cause is a new release of the server.
        self._listener.receive(notification("notifications/tools/list_changed"))

    async def _begin(self, session: Session) -> None:
        await self._post(notification("notifications/initialized"), session)
        if self._watching is not None:
            self._watching.cancel()
        tried = asyncio.Event()
        self._watching = self._tasks.start(self._watch(session, tried))
        with contextlib.suppress(TimeoutError):  # What a server says before the stream is open is lost.
            await asyncio.wait_for(tried.wait(), STREAM_GRACE_SECONDS)

    async def _watch(self, session: Session, tried: asyncio.Event) -> None:
        """Keep open the stream for the server's messages that belong to no request."""
        position, failures, was_open = _Position(), 0, False
        while True:
            try:
                async with self._http.exchange("GET", session | position.headers) as response:
                    tried.set()
                    if kind_of(response) != EVENTS:
                        return
                    failures, was_open = 0, True
                    async for event in events_in(response):
                        position.advance(event)
                        if (message := await message_of(event)) is not None:
                            self._listener.receive(message)
            except HttpRejected as rejected:
                if was_open and await self._has_expired(session, rejected, posted=False):
                    await self._renewed(session)
                    return
                if rejected.status < 500 and rejected.status not in (409, 429):
                    if not position.last_id:
                        return
                    position.last_id = ""  # It no longer has that event.
                failures += 1
            except Refusal as refusal:
                failures += 1
                if was_open and refusal.code in FATAL_CODES and failures > MAX_RESUMPTIONS:
                    self._fault = refusal
                    self._end_if_faulted()
            finally:
                tried.set()
            await asyncio.sleep(min(position.pause * 2 ** min(max(failures - 2, 0), 10), MAX_PAUSE_SECONDS))

    async def _fall_back(self, request: Json, rejected: HttpRejected) -> bool:
        """An endpoint that refuses `initialize` may be the event stream of the older transport."""
        is_version_error = (rejected.error or {}).get("code") == UNSUPPORTED_VERSION
        if request["method"] != "initialize" or rejected.status not in (400, 404, 405) or is_version_error:
            return False
        try:
            self._legacy = await SseConnection(await self._http.clone(), self._listener, self._log).open()
        except Refusal as refusal:
            if refusal.code in ("login_required", "bad_redirect"):
                raise
            return False
        await self._http.close()
        self.transport = self._legacy.transport
        self._legacy.send(request)
        return True

    async def _disconnect(self) -> None:
        if self._legacy is not None:
            await self._legacy.close()
        elif self._session and _SESSION in self._session:
            with contextlib.suppress(HttpRejected, Refusal, TimeoutError):
                async with asyncio.timeout(CLOSE_SECONDS), self._http.exchange("DELETE", self._session):
                    pass
        await self._http.close()


def _as_reply(request: Json, message: Json | Malformed, *, alone: bool = False) -> Json | Malformed | None:
    """The message as this request's reply, if it is that. An error may come with no id."""
    id = request["id"]
    if isinstance(message, Malformed):
        return replace(message, id=id, is_reply=True) if alone or message.is_reply else None
    if "method" in message or (message.get("id") is not None and str(message["id"]) != str(id)):
        return None
    return message | {"id": id}


async def _finish(rest: AsyncIterator[object]) -> None:
    """Read a response to its end, so that its connection can be reused."""
    with contextlib.suppress(TimeoutError, httpx2.HTTPError):
        async with asyncio.timeout(STREAM_GRACE_SECONDS):
            async for _ in rest:
                pass

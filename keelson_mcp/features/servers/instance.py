"""One process of a server, or one connection to it.

It starts on first use or ahead of it, and again after a crash. A call is never sent twice.
"""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial

from keelson_mcp.contract.caller import Caller, Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.backoff import backoff
from keelson_mcp.features.servers.catalog.optional_lists import GRACE_SECONDS, OptionalLists
from keelson_mcp.features.servers.catalog.store import ServerCatalog, fetch_catalog
from keelson_mcp.features.servers.connection import Target, Unavailable
from keelson_mcp.features.servers.health import OUTAGES, Health
from keelson_mcp.features.servers.local.child import ChildConnection
from keelson_mcp.features.servers.local.denial_watcher import DenialWatcher, OpenCall
from keelson_mcp.features.servers.mcp_client import McpClient
from keelson_mcp.features.servers.subscriptions import ResourceSubscriptions
from keelson_mcp.features.servers.unattended_channel import UnattendedChannel
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.protocol.peer import RpcRequest
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.tasks import Tasks

MAX_WAITED_BACKOFF_SECONDS = 2
CANCEL_GRACE_SECONDS = 2
"""How long a cancelled call still counts against `concurrency`. A server never says that it has stopped."""


class Instance:
    _optional: OptionalLists
    """Those of the running server."""

    def __init__(
        self,
        id: str,
        key: str,
        entry: ServerEntry,
        target: Target,
        health: Health,
        tasks: Tasks,
        listed: Callable[[ServerCatalog | Refusal | None], None],
        asked: Callable[[RpcRequest], Awaitable[Json]] | None = None,
    ) -> None:
        self.target = target
        self.users: dict[object, Caller] = {}
        """By session key."""
        self.client: McpClient | None = None
        self.used = False
        """Whether the running process has had a call, and so may hold a client's state."""
        self.warm = False
        """Whether it was started ahead of a call, and none has come yet."""
        self.answered = False
        """Whether the server has ever responded."""
        self.refused_version = False
        """Whether the running server refused the protocol version that it was started for."""
        self.subscriptions = ResourceSubscriptions(id, tasks, self._list_changed)
        self._key = key
        self._entry = entry
        self._health = health
        self._tasks = tasks
        self._listed = listed
        self._asked = asked
        self._concurrency = asyncio.Semaphore(entry.concurrency) if entry.concurrency else None
        self._starting: asyncio.Task[McpClient] | None = None
        self._idle_timer: asyncio.TimerHandle | None = None
        self._stopping: asyncio.Task[None] | None = None
        """A stop that nobody asked for. A call that comes meanwhile waits, then starts another process."""
        self.relisting: asyncio.Task[None] | None = None
        self.completing: asyncio.Task[None] | None = None
        """Waits for the prompts and resources that the catalog was announced without."""
        self._outdated = False
        self._failures = 0
        self._not_before = 0.0
        self._calls: list[OpenCall] = []
        self._watcher: DenialWatcher | None = None
        self._call_ended = asyncio.Event()

    @property
    def active(self) -> bool:
        return self.client is not None or self._starting is not None

    async def forward(
        self, method: str, params: Json, call: Call, check: Callable[[], None] | None = None
    ) -> Json:
        """`check` may refuse the call at the last moment, once the running server's catalog is known."""
        with self.serving(call):
            async with _acquired(self._concurrency) if self._concurrency else contextlib.nullcontext():
                client = await self.start(call.channel.stateless)
                if check:
                    if self.relisting:
                        await asyncio.wait([self.relisting], timeout=self._entry.startup_timeout)
                    check()
                self.used = True
                try:
                    if method == "resources/subscribe":
                        return await self.subscriptions.add(client, params["uri"], call)
                    watcher, reply = self._watcher, client.forward(method, params, call)
                    result = await (watcher.watch(call, reply) if watcher else reply)
                except Unavailable as error:
                    if client is self.client:
                        self._health.failed(error.outage)
                    raise
                except Refusal as refusal:
                    if self._entry.url and refusal.code in OUTAGES and client is self.client:
                        self._health.failed(refusal)
                    if refusal.code != "server_exited":
                        raise
                    remedy = f"The call may have run, so it was not repeated. {refusal.remedy}"
                    raise Refusal(refusal.code, refusal.message, remedy) from None
                self._failures = 0
                self._health.answered(recovered=bool(self._entry.url) and self._health.has_outage)
                return result

    @contextlib.contextmanager
    def serving(self, call: Call) -> Iterator[None]:
        """Mark a call as open. The process is kept, and this call's user is asked about denials."""
        self._calls.append(waiting := OpenCall(call))
        self.warm = False
        self._cancel_idle_timer()
        try:
            yield
        finally:
            self._calls.remove(waiting)
            self._call_ended.set()
            must_restart = self._watcher and self._watcher.must_restart
            if must_restart and not self._calls and (client := self._detach()):
                self._tasks.start(client.connection.close())

    async def start(self, prefer_stateless: bool) -> McpClient:
        """The running server. Callers that arrive together share one start, which goes on if they leave."""
        if self._stopping and not self._stopping.done():
            await asyncio.wait([self._stopping])
        if self.client is not None:
            return self.client
        starting = self._starting = self._starting or self._tasks.start(self._start(prefer_stateless))
        await asyncio.wait([starting])
        if starting.cancelled():
            raise Refusal(
                "server_stopped", f"The server {self._key} was stopped as it started.", "Call again."
            )
        return starting.result()

    def start_warm(self, prefer_stateless: bool, idle_seconds: float) -> None:
        """Start in the background, and stop again if no call comes in this time."""
        if self._calls:
            return
        self.warm = True
        self.stop_if_idle_for(idle_seconds)
        self._starting = self._tasks.start(self._start(prefer_stateless))

    def give_up_warm(self) -> None:
        """Stop a warm process that needs the user, or is outdated. The first call starts another."""
        if self.warm:
            self._stop_if_idle()

    def stop_if_idle_for(self, seconds: float) -> None:
        """For a process that holds no state. The next call cancels this."""
        self._cancel_idle_timer()
        self._idle_timer = asyncio.get_running_loop().call_later(seconds, self._stop_if_idle)

    def _stop_if_idle(self) -> None:
        is_stopping = self._stopping and not self._stopping.done()
        if not (self._calls or self.subscriptions or is_stopping):
            self._stopping = self._tasks.start(self.stop())

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None

    async def _start(self, prefer_stateless: bool) -> McpClient:
        try:
            await self._wait_out_backoff()
            try:
                client, catalog = await self._open(prefer_stateless and not self._health.handshake_only)
            except Refusal as refusal:
                self._failed(refusal)
                self._listed(refusal)
                raise
        finally:
            self._starting = None
        self.client, self.used = client, False
        self._health.answered(recovered=True)
        self.refused_version = client.stateless != prefer_stateless
        self._listed(catalog)
        if self._outdated:
            self._list_changed()
        return client

    async def _wait_out_backoff(self) -> None:
        wait = self._not_before - time.monotonic()
        if wait > MAX_WAITED_BACKOFF_SECONDS:
            message = (
                f"The server {self._key} failed {self._failures} times in a row, and rests for {wait:.0f} s."
            )
            last = f" {self._health.error.message}" if self._health.error else ""
            remedy = f"Call again later, or run `keelson-mcp restart {self._key}`."
            raise Refusal("server_backoff", message + last, remedy)
        if wait > 0:
            await asyncio.sleep(wait)

    async def _open(self, prefer_stateless: bool) -> tuple[McpClient, ServerCatalog]:
        client = McpClient(self.target, self._notified, self._lost, self._owner, self._asked)
        client.connection = connection = await self.target.connect(client)
        seconds, opened = self._entry.startup_timeout, False
        watcher = self._watcher = connection.watcher if isinstance(connection, ChildConnection) else None
        try:
            async with asyncio.timeout(seconds) as limit:
                if watcher:
                    watcher.calls, watcher.pause = self._calls, partial(_paused, limit)
                    watcher.on_missed_question = self.give_up_warm
                await client.open(prefer_stateless=prefer_stateless)
                opened, self.answered, self._outdated = True, True, False
                self._health.handshake_only |= prefer_stateless and not client.stateless
                await self.subscriptions.restore(client)
                catalog = await fetch_catalog(client.ask, client.handshake)
            self._optional = OptionalLists(self._key, client.ask, client.handshake["capabilities"], seconds)
            skipped = self._health.tools_only
            catalog = await self._completed(client, catalog)
            if skipped or not (client.closed and self._optional.declared):
                if watcher:
                    watcher.started()
                return client, catalog
        except BaseException as error:
            await connection.close()
            remedy = f"`keelson-mcp logs {self._key}` has its log."
            if isinstance(error, TimeoutError):
                message = (
                    f"The server {self._key} did not answer within its startup_timeout of {seconds:g} s."
                )
                raise Refusal("server_silent", message + connection.last_output(), remedy) from None
            if isinstance(error, RpcError):
                message = f"The server {self._key} would not start: {error.message[:500]}"
                raise Refusal("server_failed", message + connection.last_output(), remedy) from None
            exited = isinstance(error, Refusal) and error.code == "server_exited"
            if opened or not (exited and prefer_stateless):
                raise
        else:
            self._health.tools_only = True
            await connection.close()
            return await self._open(prefer_stateless)
        # Some older servers crash on a method that they do not know.
        retried = await self._open(prefer_stateless=False)
        self._health.handshake_only = True
        return retried

    async def _completed(self, client: McpClient, catalog: ServerCatalog) -> ServerCatalog:
        """The catalog with the other lists that come promptly. It is announced again if more come later."""
        optional = self._optional
        if self.completing:
            self.completing.cancel()
        if self._health.tools_only or not optional.declared:
            return catalog

        def announce(task: asyncio.Task[None]) -> None:
            if client is self.client and not task.cancelled() and optional.added_to(catalog) != early:
                self._listed(optional.added_to(catalog))

        self.completing = fetching = self._tasks.start(optional.fetch())
        await asyncio.wait([fetching], timeout=GRACE_SECONDS)
        early = optional.added_to(catalog)
        if not fetching.done():
            fetching.add_done_callback(announce)
        return early

    def _failed(self, why: Refusal) -> None:
        self._failures += 1
        if not self._entry.url:  # Trying a remote server again costs next to nothing.
            self._not_before = time.monotonic() + backoff(self._failures)
        self._health.failed(why)

    def _lost(self, client: McpClient, why: Refusal) -> None:
        if client is self.client:
            self.client = None
            self._failed(why)
            self._listed(why if why.code == "server_unreachable" else None)
            self._tasks.start(self._restart_for_subscribers(client.stateless))

    async def _restart_for_subscribers(self, stateless: bool) -> None:
        """Restart the server for its subscribers, who make no call that would start it."""
        while self.subscriptions and self.users and not self.active:
            await asyncio.sleep(backoff(self._failures + 1))
            if self.subscriptions and self.users:
                with contextlib.suppress(Refusal):
                    await self.start(stateless)

    def _owner(self) -> Channel | None:
        if self._entry.share != "none" or not self.users:
            return None
        channel = next(iter(self.users.values())).channel
        return UnattendedChannel(channel, self.give_up_warm) if self.warm else channel

    def _notified(self, method: str, params: Json) -> None:
        self.subscriptions.notified(method, params)
        if method.endswith("/list_changed"):
            self._list_changed()

    def _list_changed(self) -> None:
        self._outdated = True
        if self.client is not None and self.relisting is None:
            self.relisting = self._tasks.start(self._relist(self.client))

    async def _relist(self, client: McpClient) -> None:
        try:
            while self._outdated and client is self.client:
                self._outdated = False
                async with asyncio.timeout(self._entry.startup_timeout):
                    catalog = await fetch_catalog(client.ask, client.handshake)
                if client is self.client:
                    catalog = await self._completed(client, catalog)
                if client is self.client:
                    self._listed(catalog)
                if self._outdated:
                    await asyncio.sleep(0.05)  # A server that announces without end must not spin the host.
        except (RpcError, Refusal, TimeoutError) as error:
            if client is self.client:
                message = f"The server {self._key} could not be listed: {error}"
                self._health.failed(Refusal("server_failed", message))
        finally:
            self.relisting = None

    async def finish(self) -> None:
        """Stop once no call is in flight."""
        try:
            while self._calls:
                self._call_ended.clear()
                await self._call_ended.wait()
        finally:
            await self.stop()

    async def stop(self) -> None:
        self._cancel_idle_timer()
        if starting := self._starting:
            starting.cancel()
            await asyncio.wait([starting])
            self._starting = None
        if client := self._detach():
            await client.connection.close()

    def _detach(self) -> McpClient | None:
        client, self.client = self.client, None
        self._failures, self._not_before = 0, 0.0
        self.subscriptions.drop_all()
        if client is not None:
            self._listed(None)
        return client


@contextlib.asynccontextmanager
async def _acquired(limit: asyncio.Semaphore) -> AsyncIterator[None]:
    await limit.acquire()
    try:
        yield
    finally:
        if isinstance(sys.exception(), asyncio.CancelledError):
            asyncio.get_running_loop().call_later(CANCEL_GRACE_SECONDS, limit.release)
        else:
            limit.release()


@contextlib.contextmanager
def _paused(limit: asyncio.Timeout) -> Iterator[None]:
    """Pause a timeout, unless it has already ended."""
    now, left = asyncio.get_running_loop().time, 0.0
    with contextlib.suppress(RuntimeError):
        left = (limit.when() or 0) - now()
        limit.reschedule(None)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):
            limit.reschedule(now() + left)

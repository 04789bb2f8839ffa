"""One copy of a server: started on first use, again after a crash, and never made to repeat a call."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from functools import partial

from keelson_mcp.contract.caller import Caller, Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.backoff import backoff
from keelson_mcp.features.servers.catalog.store import ServerCatalog, fetch_catalog
from keelson_mcp.features.servers.connection import Target
from keelson_mcp.features.servers.local.child import ChildConnection
from keelson_mcp.features.servers.local.denials import DenialWatcher, OpenCall
from keelson_mcp.features.servers.mcp_client import Hooks, McpClient
from keelson_mcp.features.servers.subscriptions import ResourceSubscriptions
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.protocol.peer import RpcRequest
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.tasks import Tasks

MAX_WAITED_BACKOFF_SECONDS = 2
WIND_DOWN_SECONDS = 2
"""How long a cancelled call keeps its turn. A server never says when it has really stopped."""
_AT_ONCE = contextlib.nullcontext()


@dataclass
class Health:
    """What a server's copies have in common."""

    error: Refusal | None = None
    handshake_only: bool = False
    """It did not take `server/discover`, so it is not sent that again."""


class Instance:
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
        """By seat."""
        self.client: McpClient | None = None
        self.used = False
        """Whether the running process has had a call, and so may hold a client's state."""
        self.answered = False
        """Whether the server has ever given a sign of life."""
        self.watches = ResourceSubscriptions(id, tasks)
        self._id = key
        self._entry = entry
        self._health = health
        self._tasks = tasks
        self._listed = listed
        self._asked = asked
        self._turn = asyncio.Semaphore(entry.concurrency) if entry.concurrency else None
        self._starting: asyncio.Task[McpClient] | None = None
        self.relisting: asyncio.Task[None] | None = None
        self._outdated = False
        self._failures = 0
        self._not_before = 0.0
        self._calls: list[OpenCall] = []
        self._watcher: DenialWatcher | None = None
        self._quiet = asyncio.Event()

    @property
    def active(self) -> bool:
        return self.client is not None or self._starting is not None

    async def forward(
        self, method: str, params: Json, call: Call, admit: Callable[[], None] | None = None
    ) -> Json:
        """`admit` may refuse the call at the last moment, once the running server's catalog is known."""
        with self.serving(call):
            async with self._taking_turns(self._turn) if self._turn else _AT_ONCE:
                client = self.client or await self.start(call.channel.stateless)
                if admit:
                    if self.relisting:
                        await asyncio.wait([self.relisting], timeout=self._entry.startup_timeout)
                    admit()
                self.used = True
                try:
                    if method == "resources/subscribe":
                        return await self.watches.add(client, params["uri"], call)
                    watcher, reply = self._watcher, client.forward(method, params, call)
                    result = await (watcher.watch(call, reply) if watcher else reply)
                except Refusal as refusal:
                    if refusal.code != "server_exited":
                        raise
                    remedy = f"The call may have run, so it was not repeated. {refusal.remedy}"
                    raise Refusal(refusal.code, refusal.message, remedy) from None
                self._failures = 0
                return result

    @contextlib.contextmanager
    def serving(self, call: Call) -> Iterator[None]:
        """Meanwhile the process is not ended, and this call's user is asked about what its sandbox denies."""
        self._calls.append(waiting := OpenCall(call))
        try:
            yield
        finally:
            self._calls.remove(waiting)
            self._quiet.set()
            if (
                self._watcher
                and self._watcher.must_restart
                and not self._calls
                and (client := self._detach())
            ):
                self._tasks.start(client.connection.close())

    @contextlib.asynccontextmanager
    async def _taking_turns(self, turn: asyncio.Semaphore) -> AsyncIterator[None]:
        await turn.acquire()
        try:
            yield
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(WIND_DOWN_SECONDS, turn.release)
            raise
        except BaseException:
            turn.release()
            raise
        turn.release()

    async def start(self, prefer_stateless: bool) -> McpClient:
        """The running server. Callers that arrive together share one start, and may leave it running."""
        if self.client is not None:
            return self.client
        starting = self._starting = self._starting or self._tasks.start(self._start(prefer_stateless))
        await asyncio.wait([starting])
        if starting.cancelled():
            raise Refusal(
                "server_stopped", f"The server {self._id} was stopped as it started.", "Call again."
            )
        return starting.result()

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
        self.client, self.used, self._health.error = client, False, None
        self._listed(catalog)
        if self._outdated:
            self._notified("notifications/tools/list_changed", {})
        return client

    async def _wait_out_backoff(self) -> None:
        wait = self._not_before - time.monotonic()
        if wait > MAX_WAITED_BACKOFF_SECONDS:
            message = (
                f"The server {self._id} failed {self._failures} times in a row, and rests for {wait:.0f} s."
            )
            last = f" {self._health.error.message}" if self._health.error else ""
            remedy = f"Call again later, or run `keelson-mcp restart {self._id}`."
            raise Refusal("server_backoff", message + last, remedy)
        if wait > 0:
            await asyncio.sleep(wait)

    async def _open(self, prefer_stateless: bool) -> tuple[McpClient, ServerCatalog]:
        client = McpClient(self.target, Hooks(self._notified, self._lost, self._owner, self._asked))
        client.connection = link = await self.target.connect(client)
        seconds, opened = self._entry.startup_timeout, False
        watcher = self._watcher = link.watcher if isinstance(link, ChildConnection) else None
        try:
            async with asyncio.timeout(seconds) as limit:
                if watcher:
                    watcher.calls, watcher.pause = self._calls, partial(_paused, limit)
                await client.open(prefer_stateless=prefer_stateless)
                opened, self.answered, self._outdated = True, True, False
                self._health.handshake_only |= prefer_stateless and not client.stateless
                await self.watches.restore(client)
                catalog = await fetch_catalog(client.ask, client.opening)
            if watcher:
                watcher.started()
            return client, catalog
        except BaseException as error:
            await link.close()
            remedy = f"`keelson-mcp logs {self._id}` has its log."
            if isinstance(error, TimeoutError):
                message = f"The server {self._id} did not answer within its startup_timeout of {seconds:g} s."
                raise Refusal("server_silent", message + link.last_words(), remedy) from None
            if isinstance(error, RpcError):
                message = f"The server {self._id} would not start: {error.message[:500]}"
                raise Refusal("server_failed", message + link.last_words(), remedy) from None
            if (
                not (isinstance(error, Refusal) and error.code == "server_exited" and prefer_stateless)
                or opened
            ):
                raise
        # Some older servers die of a method that they do not know.
        retried = await self._open(prefer_stateless=False)
        self._health.handshake_only = True
        return retried

    def _failed(self, why: Refusal) -> None:
        self._failures += 1
        if not self._entry.url:  # Trying a remote server again costs next to nothing.
            self._not_before = time.monotonic() + backoff(self._failures)
        self._health.error = why

    def _lost(self, client: McpClient, why: Refusal) -> None:
        if client is self.client:
            self.client = None
            self._failed(why)
            self._listed(why if why.code == "server_unreachable" else None)
            self._tasks.start(self._revive(client.stateless))

    async def _revive(self, stateless: bool) -> None:
        """Subscribers make no calls, so for them the server is started again unasked."""
        while self.watches and self.users and not self.active:
            await asyncio.sleep(backoff(self._failures + 1))
            if self.watches and self.users:
                with contextlib.suppress(Refusal):
                    await self.start(stateless)

    def _owner(self) -> Channel | None:
        return next(iter(self.users.values())).channel if self._entry.share == "none" and self.users else None

    def _notified(self, method: str, params: Json) -> None:
        self.watches.notified(method, params)
        if method.endswith("/list_changed"):
            self._outdated = True
            if self.client is not None and self.relisting is None:
                self.relisting = self._tasks.start(self._relist(self.client))

    async def _relist(self, client: McpClient) -> None:
        try:
            while self._outdated and client is self.client:
                self._outdated = False
                async with asyncio.timeout(self._entry.startup_timeout):
                    catalog = await fetch_catalog(client.ask, client.opening)
                if client is self.client:
                    self._listed(catalog)
                if self._outdated:
                    await asyncio.sleep(0.05)  # A server that announces without end must not spin the host.
        except (RpcError, Refusal, TimeoutError) as error:
            if client is self.client:
                self._health.error = Refusal(
                    "server_failed", f"The server {self._id} could not be listed: {error}"
                )
        finally:
            self.relisting = None

    async def finish(self) -> None:
        """Stop once no call is in flight."""
        try:
            while self._calls:
                self._quiet.clear()
                await self._quiet.wait()
        finally:
            await self.stop()

    async def stop(self) -> None:
        if starting := self._starting:
            starting.cancel()
            await asyncio.wait([starting])
            self._starting = None
        if client := self._detach():
            await client.connection.close()

    def _detach(self) -> McpClient | None:
        client, self.client = self.client, None
        self._failures, self._not_before = 0, 0.0
        self.watches.disown()
        if client is not None:
            self._listed(None)
        return client


@contextlib.contextmanager
def _paused(limit: asyncio.Timeout) -> Iterator[None]:
    """Keep a time limit from running, if it still does."""
    now, left = asyncio.get_running_loop().time, 0.0
    with contextlib.suppress(RuntimeError):
        left = (limit.when() or 0) - now()
        limit.reschedule(None)
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):
            limit.reschedule(now() + left)

"""Who subscribes to which of one server's resources. The server is informed in its protocol version."""

import asyncio
import contextlib
from collections.abc import Callable

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.mcp_client import McpClient
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.protocol.uris import covers
from keelson_mcp.system.tasks import Tasks

ACKNOWLEDGE_SECONDS = 5


class ResourceSubscriptions:
    def __init__(self, id: str, tasks: Tasks, relist: Callable[[], None]) -> None:
        """`relist` is called when a list change may have been missed."""
        self._id = id
        self._tasks = tasks
        self._relist = relist
        self._interrupted = False
        self._subscribers: dict[str, set[Caller]] = {}
        self._stream: asyncio.Task[None] | None = None
        self._acknowledged = asyncio.Event()
        self._one_stream_at_a_time = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._subscribers)

    async def add(self, client: McpClient, uri: str, call: Call) -> Json:
        subscribers = self._subscribers.setdefault(uri, set())
        subscribers.add(call.caller)
        try:
            if not client.stateless:
                return await client.forward("resources/subscribe", {"uri": uri}, call)
            await self._listen(client)
            return {}
        except BaseException:
            self._forget(uri, {call.caller})
            raise

    def drop(self, client: McpClient | None, callers: set[Caller], uri: str | None = None) -> None:
        """End these callers' subscriptions to one resource, or to all."""
        ended = [each for each in ([uri] if uri else list(self._subscribers)) if self._forget(each, callers)]
        if client is not None and ended:
            self._tasks.start(self._send(client, "resources/unsubscribe", ended))

    def drop_all(self) -> None:
        """Drop all subscribers as the server stops. They subscribe again to whatever replaces it."""
        callers, self._subscribers = set().union(*self._subscribers.values()), {}
        for caller in callers:
            caller.on_dropped(self._id)

    def of_session(self, key: object) -> set[Caller]:
        return {
            caller
            for callers in self._subscribers.values()
            for caller in callers
            if caller.session_key is key
        }

    def _forget(self, uri: str, callers: set[Caller]) -> bool:
        """Returns whether the last subscriber went."""
        if uri not in self._subscribers:
            return False
        self._subscribers[uri] -= callers
        return not self._subscribers[uri] and self._subscribers.pop(uri) is not None

    async def restore(self, client: McpClient) -> None:
        """Renew the subscriptions on a server that has just started."""
        await self._send(client, "resources/subscribe", list(self._subscribers))

    async def _send(self, client: McpClient, method: str, uris: list[str]) -> None:
        if client.stateless:
            await self._listen(client)
            return
        for uri in uris:
            if (uri in self._subscribers) == (method == "resources/subscribe"):
                with contextlib.suppress(RpcError, Refusal):
                    await client.ask(method, {"uri": uri})

    async def _listen(self, client: McpClient) -> None:
        """Replace the one stream that a stateless server announces changes on, leaving no gap."""
        declared = client.handshake["capabilities"]
        wanted: Json = {
            f"{kind}ListChanged": True
            for kind in ("tools", "prompts", "resources")
            if isinstance(declared.get(kind), dict) and declared[kind].get("listChanged")
        }
        async with self._one_stream_at_a_time:
            wanted |= {"resourceSubscriptions": list(self._subscribers)} if self._subscribers else {}
            previous, self._stream = self._stream, None
            try:
                if wanted:
                    self._acknowledged.clear()
                    self._stream = self._tasks.start(self._keep_listening(client, wanted))
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._acknowledged.wait(), ACKNOWLEDGE_SECONDS)
            finally:
                if previous:
                    previous.cancel()

    async def _keep_listening(self, client: McpClient, wanted: Json) -> None:
        """A server may end a stream at any time, and expects to be listened to again."""
        while not client.closed:
            try:
                await client.ask("subscriptions/listen", {"notifications": wanted})
            except RpcError:
                break
            except Refusal:
                pass
            self._interrupted = True
            self._acknowledged.set()
            await asyncio.sleep(1)
        self._acknowledged.set()

    def notified(self, method: str, params: Json) -> None:
        if method == "notifications/subscriptions/acknowledged":
            self._acknowledged.set()
            if self._interrupted:
                self._interrupted = False
                self._relist()
        elif method == "notifications/resources/updated" and isinstance(uri := params.get("uri"), str):
            watching = (callers for watched, callers in self._subscribers.items() if covers(watched, uri))
            for caller in set().union(*watching):
                caller.on_update(self._id, params)

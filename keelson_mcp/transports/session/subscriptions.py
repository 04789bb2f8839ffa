"""A client's subscriptions to changes of the lists and of resources."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol import uris, versions
from keelson_mcp.protocol.errors import INVALID_PARAMS, RpcError
from keelson_mcp.protocol.peer import RpcRequest, Send, notification
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.transports.session.client_view import ClientView, Route
from keelson_mcp.transports.session.shared import SessionShared

KINDS = ("tools", "prompts", "resources")
MAX_RESOURCES = 1000


@dataclass(eq=False)
class NotificationStream:
    """A handshake session, or one `subscriptions/listen` request."""

    send: Send
    meta: Json = field(default_factory=dict)
    kinds: tuple[str, ...] = ()
    resources: dict[str, Route] = field(default_factory=dict)
    """By the URI that the client used."""

    def notify(self, method: str, params: Json) -> None:
        self.send(notification(method, params | self.meta or None))


class Subscriptions:
    def __init__(self, shared: SessionShared, caller: Caller, view: ClientView, send: Send) -> None:
        self._shared = shared
        self._caller = caller
        self._view = view
        self._session = NotificationStream(send)
        self._streams = [self._session]
        self._shown: dict[str, object] = {}
        self._tasks = Tasks()
        self._announcing = False
        self._unsubscribe = shared.core.registry.changed.subscribe(self._registry_changed)
        caller.on_update, caller.on_dropped = self._updated, self._dropped

    @property
    def listens(self) -> int:
        return len(self._streams) - 1

    def close(self) -> None:
        self._unsubscribe()
        self._session.kinds, self._caller.watches_lists = (), False
        self._tasks.cancel()
        self._session.resources.clear()

    def open_session(self) -> None:
        """After `initialize`, list changes are announced without a subscription."""
        self._session.kinds, self._shown = KINDS, self._states()
        self._watch_lists()

    def _watch_lists(self) -> None:
        """Let the sources know whether list changes are wanted. They act on it at a prefetch."""
        self._caller.watches_lists = any(stream.kinds for stream in self._streams)
        if self._caller.watches_lists:
            self._registry_changed()

    def listed(self, kind: str) -> None:
        if self._shown:
            self._shown[kind] = self._view.state(kind)

    def _states(self) -> dict[str, object]:
        return {kind: self._view.state(kind) for kind in KINDS}

    async def subscribe(self, uri: object, stream: NotificationStream | None = None) -> Json:
        stream = stream or self._session
        if len(stream.resources) >= MAX_RESOURCES and str(uri) not in stream.resources:
            raise Refusal("too_many_subscriptions", f"The limit is {MAX_RESOURCES} subscribed resources.")
        route = await self._view.route("resources/subscribe", {"uri": uri})
        stream.resources[str(uri)] = route
        try:
            return await self._run(route)
        except BaseException:
            stream.resources.pop(str(uri), None)
            raise

    async def unsubscribe(self, uri: object, stream: NotificationStream | None = None) -> Json:
        ended = (stream or self._session).resources.pop(str(uri), None)
        others = (route for each in self._streams for route in each.resources.values())
        if ended and not any((r.source, r.params) == (ended.source, ended.params) for r in others):
            await self._run(await self._view.route("resources/unsubscribe", {"uri": uri}))
        return {}

    async def _run(self, route: Route) -> Json:
        call = Call(route.operation.spec.name, route.params, self._caller, self._caller.channel)
        return await self._shared.core.executor.call(call, route.operation)

    async def listen(self, request: RpcRequest) -> Json:
        """Serve one stream until it is cancelled."""
        wanted = request.params.get("notifications")
        if not isinstance(wanted, dict) or not isinstance(wanted.get("resourceSubscriptions", []), list):
            raise RpcError(INVALID_PARAMS, "subscriptions/listen needs a filter in `notifications`.")
        early: list[Json] = []  # The acknowledgement must come first.
        kinds = tuple(kind for kind in KINDS if wanted.get(f"{kind}ListChanged") is True)
        stream = NotificationStream(early.append, {"_meta": {versions.SUBSCRIPTION_KEY: request.id}}, kinds)
        self._shown = self._shown or self._states()
        self._streams.append(stream)
        self._watch_lists()
        try:
            for uri in wanted.get("resourceSubscriptions", ()):
                with contextlib.suppress(Refusal, RpcError):  # The acknowledgement leaves it out.
                    await self.subscribe(uri, stream)
            accepted: Json = {f"{kind}ListChanged": True for kind in kinds}
            accepted |= {"resourceSubscriptions": list(stream.resources)} if stream.resources else {}
            stream.send = request.send
            stream.notify("notifications/subscriptions/acknowledged", {"notifications": accepted})
            for message in early:
                stream.send(message)
            return await asyncio.Future[Json]()
        finally:
            self._streams.remove(stream)
            self._caller.watches_lists &= any(other.kinds for other in self._streams)
            self._shared.tasks.start(self._end(stream))

    async def _end(self, stream: NotificationStream) -> None:
        for uri in list(stream.resources):
            with contextlib.suppress(Refusal, RpcError):
                await self.unsubscribe(uri, stream)

    def _updated(self, source: str, params: Json) -> None:
        uri = params["uri"]
        params = self._shared.core.redactor.results.apply({k: v for k, v in params.items() if k != "_meta"})
        for stream in self._streams:
            routes = (route for route in stream.resources.values() if route.source == source)
            for qualified in {route.qualified for route in routes if uris.covers(route.params["uri"], uri)}:
                shown = {"uri": uris.qualify(source, uri)} if qualified else {}
                stream.notify("notifications/resources/updated", params | shown)

    def _dropped(self, source: str) -> None:
        async def renew() -> None:
            for stream in list(self._streams):
                for uri in [uri for uri, route in stream.resources.items() if route.source == source]:
                    with contextlib.suppress(Refusal, RpcError):
                        await self.subscribe(uri, stream)

        self._tasks.start(renew())

    def _registry_changed(self) -> None:
        if self._shown and not self._announcing:
            self._announcing = True
            self._tasks.start(self._announce())

    async def _announce(self) -> None:
        """Tell the client of the lists that differ from what it knows."""
        self._announcing = False
        await self._view.prefetch(timeout=0)
        before, self._shown = self._shown, self._states()
        for stream in self._streams:
            for kind in stream.kinds:
                if before[kind] != self._shown[kind]:
                    stream.notify(f"notifications/{kind}/list_changed", {})

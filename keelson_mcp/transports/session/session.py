"""The MCP server that every transport puts in front of a client.

The protocol version is decided per request, so `initialize` may follow `server/discover` on one connection.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, refusal_result
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol import apps, tasks, versions
from keelson_mcp.protocol.errors import (
    INVALID_PARAMS,
    METHOD_NOT_FOUND,
    RpcError,
    no_envelope,
    unsupported_version,
)
from keelson_mcp.protocol.framing import Batch, Malformed
from keelson_mcp.protocol.peer import Peer, RpcRequest, Send
from keelson_mcp.tools.names import owner
from keelson_mcp.transports.session.client_tasks import Owner
from keelson_mcp.transports.session.client_view import ClientView
from keelson_mcp.transports.session.reply_channel import ReplyChannel
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.session.subscriptions import Subscriptions

HANDSHAKE_WAIT_SECONDS = 2
"""How long the handshake waits for the instructions of servers never seen before. Claude waits 3 s."""

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")
_RELAYED = ("_meta", "inputResponses", "requestState")
_OPENING = ("initialize", "server/discover", "tools/list")
"""A stateless client need not open with a handshake."""


class Session:
    def __init__(self, shared: SessionShared, caller: Caller, send: Send, *, only: str | None = None) -> None:
        self._shared = shared
        self._core = shared.core
        self._caller = caller
        self._view = ClientView(shared.core, caller, only)
        self._owner = Owner(caller.session_key, only, caller.agent, caller.profile)
        self._peer = Peer(send, self._answer, self._on_notification)
        self._channel = caller.channel = ReplyChannel(self._peer, send, shared.core.redactor, False, {}, None)
        self._subscriptions = Subscriptions(shared, caller, self._view, send)
        self._version = versions.HANDSHAKE
        self._initialized = False
        self._warming: asyncio.Task[None] | None = None
        self._noted_error = ""
        self.takes_batches = False

    def receive(self, message: Json | Malformed, send: Send | None = None) -> None:
        """Handle one message. If `send` is given, every message about this request goes through it."""
        if isinstance(message, Batch) and self.takes_batches:
            self.receive_batch(message, send)
            return
        if isinstance(message, dict) and message.get("method") == "initialize":
            # Decided now, as a batch may arrive before the handshake is answered.
            self.takes_batches = (message.get("params") or {}).get("protocolVersion") == versions.WITH_BATCHES
        self._peer.receive(message, send)

    def receive_batch(self, batch: Batch, send: Send | None = None) -> asyncio.Future[Any]:
        """The future is done once the replies are sent."""
        return self._peer.receive_batch(batch, send)

    @property
    def busy(self) -> bool:
        has_task = self._caller.session_key in self._shared.client_tasks.running()
        return has_task or len(self._peer.serving) > self._subscriptions.listens

    def close(self, *, keep_servers: bool = False) -> None:
        """`keep_servers` is for a stateless HTTP client, whose servers and suspended calls must stay."""
        self._subscriptions.close()
        self._peer.close(Refusal("cannot_ask", "The client has gone."))
        if not keep_servers:
            self._cancel_warming()
            self._shared.release(self._caller)

    async def input_schema(self, name: str) -> Json | None:
        with contextlib.suppress(Refusal):
            tool = await self._core.registry.resolve(await self._view.tool_name(name), self._caller)
            return tool.spec.definition.get("inputSchema")
        return None

    async def prefetch(self, *, stateless: bool) -> None:
        self._channel.stateless = stateless
        await self._view.prefetch()

    def startup_results(self, version: str, *, with_handshake: bool) -> Json:
        """By method, the handshake and the lists that a new client would get, for the startup cache."""
        self._channel.stateless = version == versions.STATELESS
        handshake = "server/discover" if self._channel.stateless else "initialize"
        results = {handshake: self._view.handshake(version)} if with_handshake else {}
        if not self._view.provisional:
            results |= {method: self._view.list_result(method, version) for method in versions.LISTS}
        return {method: versions.result_for(version, method, result) for method, result in results.items()}

    async def _answer(self, request: RpcRequest) -> Json:
        method, params = request.method, request.params
        channel = self._reply_channel(request)
        if self._caller.profile:
            await self._core.settings.refresh()
        self._core.registry.check_selection(self._caller)
        version = versions.STATELESS if channel.stateless else self._version
        match method, channel.stateless:
            case "tools/call", _:
                result = await self._call_tool(request, channel)
            case "resources/read" | "prompts/get" | "completion/complete", _:
                result = await self._run_operation(request, channel)
            case _ if method in versions.LISTS:
                await self._view.prefetch()
                self._subscriptions.listed(versions.kind_of_list(method))
                result = self._view.list_result(
                    method, version, with_apps=apps.is_declared(channel.capabilities)
                )
            case _ if method.startswith("tasks/"):
                result = await self._shared.client_tasks.answer(request, channel, self._owner)
            case "server/discover", True:
                await self._view.prefetch(HANDSHAKE_WAIT_SECONDS)
                result = self._view.handshake(version)
            case "subscriptions/listen", True:
                result = await self._subscriptions.listen(request)
            case "initialize", False:
                result = await self._initialize(params)
            case "ping", False:
                result = {}
            case "logging/setLevel", False:
                self._channel.log_level, result = _log_level(params.get("level")), {}
            case "resources/subscribe", False:
                result = await self._subscriptions.subscribe(params.get("uri"))
            case "resources/unsubscribe", False:
                result = await self._subscriptions.unsubscribe(params.get("uri"))
            case _:
                raise RpcError(METHOD_NOT_FOUND, f"Method not found: {method[:100]}")
        if method in _OPENING and self._warming is None and self._caller.kind == "client":
            self._warming = self._shared.tasks.start(self._core.warm(self._caller, self._owner.only))
        return versions.result_for(version, method, result)

    def _cancel_warming(self) -> None:
        if self._warming:
            self._warming.cancel()
        self._warming = None

    def _reply_channel(self, request: RpcRequest) -> ReplyChannel:
        meta = request.params.get("_meta") or {}
        if not isinstance(meta, dict):
            raise RpcError(INVALID_PARAMS, "`_meta` must be an object.")
        session, method = self._channel, request.method
        stateless = method == "server/discover" or (versions.VERSION_KEY in meta and method != "initialize")
        capabilities, level = session.capabilities, session.log_level
        if stateless:
            capabilities = _check_envelope(meta)
            level = _log_level(meta[versions.LOG_LEVEL_KEY]) if versions.LOG_LEVEL_KEY in meta else None
            self._set_client_name(meta.get(versions.CLIENT_KEY))
            session.stateless = not self._initialized
        token = meta.get("progressToken")
        return ReplyChannel(self._peer, request.send, session.redactor, stateless, capabilities, level, token)

    def _set_client_name(self, client: object) -> None:
        if isinstance(client, dict) and isinstance(client.get("name"), str):
            self._caller.name = client["name"][:64]

    async def _initialize(self, params: Json) -> Json:
        self._set_client_name(params.get("clientInfo"))
        declared = params.get("capabilities")
        self._channel.capabilities = declared if isinstance(declared, dict) else {}
        if self._channel.stateless:  # What `server/discover` started speaks the other version.
            self._cancel_warming()
            self._core.registry.release(self._caller)
        self._channel.stateless, self._initialized = False, True
        self._version = versions.negotiate(params.get("protocolVersion"))
        await self._view.prefetch(HANDSHAKE_WAIT_SECONDS)
        self._subscriptions.open_session()
        return self._view.handshake(self._version)

    async def _call_tool(self, request: RpcRequest, channel: ReplyChannel) -> Json:
        name, arguments = request.params.get("name"), request.params.get("arguments")
        if not isinstance(name, str) or not isinstance(arguments, dict | None):
            raise RpcError(INVALID_PARAMS, "tools/call needs a string `name`, and an object as `arguments`.")
        arguments = arguments or {}
        try:
            for_app = await self._view.apps.resolve(name) if apps.is_declared(channel.capabilities) else None
            named = for_app or await self._view.tool_name(name)
            name, arguments = await self._view.unwrapped(named, arguments)
        except Refusal as refusal:
            return refusal_result(refusal)
        call, client_tasks = self._new_call(request, channel, name, arguments), self._shared.client_tasks
        call.from_app = for_app is not None
        call.via = named if named != name else None
        if channel.stateless:
            # A single server's endpoint shows a client of its own version what the server would.
            call.may_add_tasks = self._owner.only is None
            if tasks.has_extension(channel.capabilities):
                client_tasks.require_room(self._owner)
                call.on_task = client_tasks.on_server_task(channel, self._owner)
        elif self._version == versions.HANDSHAKE and isinstance(request.params.get("task"), dict):
            client_tasks.require_room(self._owner)
            task = client_tasks.start(
                self._shared.suspended.tasks.start(self._tool_result(call)), channel, self._owner
            )
            call.on_task, channel.send = task.report, self._peer.send
            return {"task": task.summary()}
        return await self._run(request, channel, name, partial(self._tool_result, call))

    async def _tool_result(self, call: Call) -> Json:
        name = call.name
        try:
            result = await self._core.executor.call(call)
        except Refusal as refusal:
            return refusal_result(refusal)
        result = self._view.with_denials(name, result)
        if (limit := self._view.result_limit) and not call.from_app:
            mask = self._core.redactor.outbound
            result = await self._core.large_results.shorten(name, result, self._caller, limit, mask)
        result = self._view.qualified(owner(name) or "", result)
        return result if call.from_app or self._caller.is_operator else self._with_waiting_edits(result)

    def _with_waiting_edits(self, result: Json) -> Json:
        """Say once that the call ran under settings that the user has tried to change."""
        settings, content = self._core.settings, result.get("content")
        if not (settings.waiting and isinstance(content, list)) or self._noted_error == str(settings.error):
            return result
        if "structuredContent" not in result:  # Beside that, some clients show a model no text.
            self._noted_error = str(settings.error)
        mask = self._core.redactor.outbound
        note = mask.apply(f"Tell the user that the host still uses its last good config. {settings.error}")
        return result | {"content": [*content, {"type": "text", "text": note}]}

    async def _run_operation(self, request: RpcRequest, channel: ReplyChannel) -> Json:
        params = {key: value for key, value in request.params.items() if key not in _RELAYED}
        route = await self._view.route(request.method, params)
        call = self._new_call(request, channel, route.operation.spec.name, route.params)
        result = await self._run(
            request, channel, call.name, partial(self._core.executor.call, call, route.operation)
        )
        return self._view.qualified(route.source, result) if route.qualified else result

    def _new_call(self, request: RpcRequest, channel: ReplyChannel, name: str, arguments: Json) -> Call:
        call = Call(name, arguments, self._caller, channel)
        for key in _RELAYED:
            if (value := request.params.get(key)) is not None:
                call.extra[key] = value
        if not (meta := call.extra.get("_meta")):
            call.extra.pop("_meta", None)  # PHP and Lua write an empty object as `[]`.
        elif found := _TRACEPARENT.match(str(meta.get("traceparent"))):
            call.trace = found[1]
        return call

    async def _run(
        self,
        request: RpcRequest,
        channel: ReplyChannel,
        name: str,
        work: Callable[[], Coroutine[Any, Any, Json]],
    ) -> Json:
        suspended = self._shared.suspended
        if not (channel.stateless and channel.capabilities):
            return await work()
        identity = (self._caller.session_key, name)
        if suspended.is_retry(request):
            return await suspended.resume(request, channel, identity)
        return await suspended.run(work(), channel, identity)

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "notifications/roots/list_changed":
            self._core.registry.roots_changed(self._caller)


def _check_envelope(meta: Json) -> Json:
    """The capabilities that a stateless request declares."""
    version, capabilities = meta.get(versions.VERSION_KEY), meta.get(versions.CAPABILITIES_KEY)
    if not isinstance(version, str) or not isinstance(capabilities, dict):
        raise no_envelope()
    if version != versions.STATELESS:
        raise unsupported_version(version)
    return capabilities


def _log_level(level: object) -> str:
    if not isinstance(level, str) or level not in versions.LOG_LEVELS:
        raise RpcError(INVALID_PARAMS, f"A log level is one of {', '.join(versions.LOG_LEVELS)}.")
    return level

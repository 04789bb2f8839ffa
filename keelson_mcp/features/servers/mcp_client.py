"""The host as one server's MCP client, over any transport and in any protocol version."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.connection import Connection, Target, Unavailable
from keelson_mcp.features.servers.reply_routing import RELATED, ReplyRouter
from keelson_mcp.features.servers.server_task import ServerTask, created_task
from keelson_mcp.protocol import apps, tasks, versions
from keelson_mcp.protocol.errors import (
    METHOD_NOT_FOUND,
    UNSUPPORTED_VERSION,
    URL_ELICITATION_REQUIRED,
    RpcError,
    without_retired_code,
)
from keelson_mcp.protocol.framing import Batch, Malformed
from keelson_mcp.protocol.peer import Peer, RpcRequest, notification
from keelson_mcp.version import VERSION

CLIENT = {"name": "keelson-mcp", "version": VERSION}
CAPABILITIES: Json = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {"listChanged": True},
    "extensions": {apps.EXTENSION: apps.SETTINGS},
}
"""Servers offer some tools only to clients that can be asked or show apps. One catalog serves them all."""
MAX_ROUNDS = 32
DISCOVER_GRACE_SECONDS = 1.0


class McpClient:
    """The callbacks:

    - `notified` gets the notifications that belong to no call.
    - `owner` returns the client that has this server to itself, if there is one.
    - `asked`, if given, answers the server's requests, which then never reach a client.
    """

    connection: Connection
    handshake: Json
    """The server's answer to `initialize` or `server/discover`."""

    def __init__(
        self,
        target: Target,
        notified: Callable[[str, Json], None],
        lost: Callable[["McpClient", Refusal], None],
        owner: Callable[[], Channel | None],
        asked: Callable[[RpcRequest], Awaitable[Json]] | None,
    ) -> None:
        self.stateless = False
        self.closed = False
        self._target = target
        self._notified, self._lost, self._owner, self._asked = notified, lost, owner, asked
        self._router = ReplyRouter(owner, target.roots)
        self._peer = Peer(lambda out: self.connection.send(out), self._on_request, self._on_notification)
        self._log_level: str | None = None

    def receive(self, message: Json | Malformed, related: int | None = None) -> None:
        if isinstance(message, Malformed) and not isinstance(message, Batch):
            if message.is_reply or b'"method"' not in message.start:
                id = related if message.id is None else message.id
                self._peer.receive(Malformed(message.code, message.problem, id, is_reply=True))
            elif message.id is not None:
                self._peer.receive(message)
            return
        # The task that serves a question starts with a copy of the context, and so with this value.
        token = RELATED.set(related)
        try:
            if isinstance(message, Batch):
                self._peer.receive_batch(message)
            else:
                self._peer.receive(message)
        finally:
            RELATED.reset(token)

    def fail(self, id: object, why: Refusal | Unavailable) -> None:
        self._peer.fail(id, why)

    def lost(self, why: Refusal) -> None:
        self.closed = True
        self._peer.close(why)
        self._lost(self, why)

    async def open(self, *, prefer_stateless: bool) -> None:
        """Negotiate the protocol version. If the server supports both kinds, use the client's kind."""
        if prefer_stateless and await self._discover():
            return
        hello = {"protocolVersion": versions.HANDSHAKE, "capabilities": CAPABILITIES, "clientInfo": CLIENT}
        try:
            self._set_handshake(await self._peer.request("initialize", hello))
        except RpcError:
            if not await self._discover():
                raise
        else:
            self.connection.send(notification("notifications/initialized"))

    def _set_handshake(self, handshake: Json) -> None:
        declared = handshake.get("capabilities")
        self.handshake = handshake | {"capabilities": declared if isinstance(declared, dict) else {}}

    async def _discover(self) -> bool:
        """Some servers ignore an unknown method. A ping sent after it shows whether they are just slow."""
        probe = asyncio.ensure_future(self._request_discovery())
        ping = asyncio.ensure_future(self._ping_after(DISCOVER_GRACE_SECONDS))
        try:
            await asyncio.wait([probe, ping], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([probe], timeout=DISCOVER_GRACE_SECONDS)
            handshake = probe.result() if probe.done() else {}
        except RpcError as error:
            if error.code == UNSUPPORTED_VERSION and not any(
                v in str(error.data) for v in versions.HANDSHAKE_VERSIONS
            ):
                raise
            handshake = {}
        finally:
            probe.cancel()
            ping.cancel()
        if (
            isinstance(supported := handshake.get("supportedVersions"), list)
            and versions.STATELESS in supported
        ):
            self.stateless = True
            self._set_handshake(handshake)
        return self.stateless

    async def _request_discovery(self) -> Json:
        """A server that rejects the version but lists it, as in a rolling upgrade, is asked once more."""
        params = {"_meta": _envelope(CAPABILITIES)}
        try:
            return await self._peer.request("server/discover", params)
        except RpcError as error:
            supported = error.data.get("supported") if isinstance(error.data, dict) else None
            if error.code != UNSUPPORTED_VERSION or versions.STATELESS not in str(supported):
                raise
        return await self._peer.request("server/discover", params)

    async def _ping_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        with contextlib.suppress(RpcError, Refusal):
            await self._peer.request("ping", {})

    async def ask(self, method: str, params: Json) -> Json:
        """A request of the host's own."""
        return await self._peer.request(
            method, params | {"_meta": _envelope(CAPABILITIES)} if self.stateless else params
        )

    async def forward(self, method: str, params: Json, call: Call) -> Json:
        """Send a caller's request. The server's notifications and questions meanwhile go to that caller."""
        channel, offered = call.channel, self.handshake["capabilities"]
        if "task" in params and (self.stateless or not tasks.takes_task_requests(offered)):
            params = {key: value for key, value in params.items() if key != "task"}
        if not self.stateless:
            # A shared server logs everything, and each session filters for its own client.
            wanted = channel.log_level and (channel.log_level if self._owner() else "debug")
            if wanted not in (None, self._log_level):
                await self._set_log_level(wanted)
            if channel.stateless:
                return await self._send_for_stateless_client(method, params, call)
            return await self._send(method, params, call, {})
        declared = channel.capabilities
        if call.on_task and tasks.has_extension(offered):
            declared = tasks.with_extension(declared)
        try:
            return await self._forward_stateless(method, params, call, declared)
        except RpcError as error:
            if tasks.has_extension(declared) or not (
                call.may_add_tasks and tasks.is_extension_required(error)
            ):
                raise
        # The tool runs only as a task, so the server has refused the call without running it.
        return await self._forward_stateless(method, params, call, tasks.with_extension(declared))

    async def _forward_stateless(self, method: str, params: Json, call: Call, declared: Json) -> Json:
        channel = call.channel
        supplies_roots = "roots" not in declared and bool(self._target.roots or not channel.stateless)
        envelope = _envelope(declared | {"roots": {}} if supplies_roots else declared)
        # Before 2026 a client gets a server's whole log unless it asks for less.
        if level := channel.log_level or (None if channel.stateless else "debug"):
            envelope[versions.LOG_LEVEL_KEY] = level
        retry: Json = {}
        for _ in range(MAX_ROUNDS):
            result = await self._send(method, params | retry, call, envelope)
            if result.get("resultType") != "input_required":
                return result
            if channel.stateless and not (
                supplies_roots and "roots/list" in str(result.get("inputRequests"))
            ):
                return result
            retry = await self._router.fulfil(result, channel)
        raise _too_many_questions()

    async def _send_for_stateless_client(self, method: str, params: Json, call: Call) -> Json:
        """A handshake server's error that a URL must be visited first becomes a question."""
        for _ in range(MAX_ROUNDS):
            try:
                return await self._send(method, params, call, {})
            except RpcError as error:
                if error.code != URL_ELICITATION_REQUIRED or not _elicitations(error):
                    raise without_retired_code(method, error) from None
                await self._router.send_to_urls(_elicitations(error), error.message, call.channel)
        raise _too_many_questions()

    async def _send(self, method: str, params: Json, call: Call, envelope: Json) -> Json:
        id = self._peer.next_id()
        if call.extra or envelope:
            theirs = call.extra.get("_meta", {})
            meta = {key: value for key, value in theirs.items() if key not in versions.HOP_KEYS} | envelope
            if "progressToken" in theirs:
                meta["progressToken"] = id  # Two callers' tokens may be equal. Our ids never are.
            params = call.extra | params | {"_meta": meta}
        self._router.enter(id, call)
        finished = True
        try:
            result = await self._peer.request(method, params, id=id)
            task = created_task(params, result) if method == "tools/call" else None
            return await self._follow(task, call, envelope) if task else result
        except RpcError as error:
            for elicitation in _elicitations(error):
                self._router.expect_completion(elicitation, call.caller)
            raise
        except asyncio.CancelledError:
            finished = False
            raise
        finally:
            self._router.leave(id, finished)

    async def _follow(self, created: Json, call: Call, envelope: Json) -> Json:
        """Wait for the result of the server's task. If the call ends first, the task is cancelled."""
        named, bare = {"taskId": created["taskId"]}, replace(call, extra={})

        async def request(method: str, params: Json) -> Json:
            return await self._send(method, named | params, bare, envelope)

        task = ServerTask(call, created, request, partial(self._router.answer, call.channel))
        try:
            return await task.result(stateless=self.stateless)
        except BaseException:
            if not (task.ended or self.closed):
                params = named | ({"_meta": envelope} if envelope else {})
                with contextlib.suppress(Refusal):  # Nothing waits for the reply.
                    self.connection.send(notification("tasks/cancel", params) | {"id": self._peer.next_id()})
            raise

    async def _set_log_level(self, level: str | None) -> None:
        self._log_level = level
        if "logging" in self.handshake["capabilities"]:
            with contextlib.suppress(RpcError):  # The session filters by level too.
                await self._peer.request("logging/setLevel", {"level": level})

    async def _on_request(self, request: RpcRequest) -> Json:
        if request.method == "ping":
            return {}
        if self._asked:
            return await self._asked(request)
        if request.method not in versions.QUESTIONS:
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")
        answer = await self._router.ask(request.method, tasks.unrelated(request.params))
        task_id = tasks.related_id(request.params)
        return answer if task_id is None else tasks.related_to(task_id, answer)

    def _on_notification(self, method: str, params: Json) -> None:
        params = tasks.unrelated(params)
        if method == "notifications/progress":
            self._router.progress(params)
        elif method == "notifications/elicitation/complete":
            self._router.completed(params)
        elif method == "notifications/message":
            self._router.notify(method, params)
        else:
            self._notified(method, params)


def _elicitations(error: RpcError) -> list[Json]:
    needed = error.data.get("elicitations") if isinstance(error.data, dict) else None
    return [each for each in needed if isinstance(each, dict)] if isinstance(needed, list) else []


def _too_many_questions() -> Refusal:
    return Refusal("too_many_questions", f"The server still wanted input after {MAX_ROUNDS} rounds.")


def _envelope(capabilities: Json) -> Json:
    return {
        versions.VERSION_KEY: versions.STATELESS,
        versions.CAPABILITIES_KEY: capabilities,
        versions.CLIENT_KEY: CLIENT,
    }

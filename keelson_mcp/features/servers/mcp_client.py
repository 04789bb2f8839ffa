"""The host as one server's MCP client, over any link and in either era."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.servers.connection import Connection, Target
from keelson_mcp.features.servers.reply_routing import RELATED, ReplyRouter
from keelson_mcp.protocol import versions as eras
from keelson_mcp.protocol.errors import METHOD_NOT_FOUND, UNSUPPORTED_VERSION, RpcError
from keelson_mcp.protocol.framing import Malformed
from keelson_mcp.protocol.peer import Peer, RpcRequest, notification
from keelson_mcp.version import VERSION

CLIENT = {"name": "keelson-mcp", "version": VERSION}
CAPABILITIES: Json = {
    "elicitation": {"form": {}, "url": {}},
    "sampling": {"tools": {}},
    "roots": {"listChanged": True},
}
"""Servers offer some tools only to clients that can be asked, and one catalog serves every client."""
MAX_ROUNDS = 32
DISCOVER_GRACE_SECONDS = 1.0


@dataclass(frozen=True)
class Hooks:
    notified: Callable[[str, Json], None]
    """The server announced something that belongs to no call."""
    lost: Callable[["McpClient", Refusal], None]
    owner: Callable[[], Channel | None]
    """The client that has this server to itself, if there is one."""
    asked: Callable[[RpcRequest], Awaitable[Json]] | None = None
    """Serves the child's requests, which then never reach a client."""


class McpClient:
    connection: Connection
    opening: Json
    """The server's answer to `initialize` or `server/discover`."""

    def __init__(self, target: Target, hooks: Hooks) -> None:
        self.stateless = False
        self.closed = False
        self._target = target
        self._hooks = hooks
        self._audience = ReplyRouter(hooks.owner, target.roots)
        self._peer = Peer(lambda out: self.connection.send(out), self._on_request, self._on_notification)
        self._log_level: str | None = None

    def receive(self, message: Json | Malformed, related: int | None = None) -> None:
        if isinstance(message, Malformed):
            if message.is_reply or b'"method"' not in message.start:
                id = related if message.id is None else message.id
                self._peer.receive(Malformed(message.code, message.problem, id, is_reply=True))
            elif message.id is not None:
                self._peer.receive(message)
            return
        # The task that serves a question starts with a copy of the context, and so with this value.
        token = RELATED.set(related)
        try:
            self._peer.receive(message)
        finally:
            RELATED.reset(token)

    def fail(self, id: object, why: Refusal) -> None:
        self._peer.fail(id, why)

    def lost(self, why: Refusal) -> None:
        self.closed = True
        self._peer.close(why)
        self._hooks.lost(self, why)

    async def open(self, *, prefer_stateless: bool) -> None:
        """Agree on an era. A server that has both is spoken to as its client would speak to it."""
        if prefer_stateless and await self._discover():
            return
        hello = {"protocolVersion": eras.HANDSHAKE, "capabilities": CAPABILITIES, "clientInfo": CLIENT}
        try:
            self._adopt(await self._peer.request("initialize", hello))
        except RpcError:
            if not await self._discover():
                raise
        else:
            self.connection.send(notification("notifications/initialized"))

    def _adopt(self, opening: Json) -> None:
        declared = opening.get("capabilities")
        self.opening = opening | {"capabilities": declared if isinstance(declared, dict) else {}}

    async def _discover(self) -> bool:
        """Some servers ignore an unknown method. A ping behind it tells silence from slowness."""
        probe = asyncio.ensure_future(
            self._peer.request("server/discover", {"_meta": _envelope(CAPABILITIES)})
        )
        ping = asyncio.ensure_future(self._ping_after(DISCOVER_GRACE_SECONDS))
        try:
            await asyncio.wait([probe, ping], return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait([probe], timeout=DISCOVER_GRACE_SECONDS)
            opening = probe.result() if probe.done() else {}
        except RpcError as error:
            if error.code == UNSUPPORTED_VERSION and not any(
                v in str(error.data) for v in eras.HANDSHAKE_VERSIONS
            ):
                raise
            opening = {}
        finally:
            probe.cancel()
            ping.cancel()
        if self._is_stateless(opening):
            self.stateless = True
            self._adopt(opening)
        return self.stateless

    @staticmethod
    def _is_stateless(opening: Json) -> bool:
        versions = opening.get("supportedVersions")
        return isinstance(versions, list) and eras.STATELESS in versions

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
        """A caller's request. What the server says and asks meanwhile goes back to that caller."""
        channel = call.channel
        if not self.stateless:
            # A shared server says all, and each session passes on what its own client wants.
            wanted = channel.log_level and (channel.log_level if self._hooks.owner() else "debug")
            if wanted not in (None, self._log_level):
                await self._set_log_level(wanted)
            return await self._send(method, params, call, {})
        declared = channel.capabilities
        stands_in = "roots" not in declared and bool(self._target.roots or not channel.stateless)
        envelope = _envelope(declared | {"roots": {}} if stands_in else declared)
        # Before 2026 a client hears a server's log unless it asks for less.
        if level := channel.log_level or (None if channel.stateless else "debug"):
            envelope[eras.LOG_LEVEL_KEY] = level
        retry: Json = {}
        for _ in range(MAX_ROUNDS):
            result = await self._send(method, params | retry, call, envelope)
            if result.get("resultType") != "input_required":
                return result
            if channel.stateless and not (stands_in and "roots/list" in str(result.get("inputRequests"))):
                return result
            retry = await self._audience.fulfil(result, channel)
        raise Refusal("too_many_questions", f"The server still wanted input after {MAX_ROUNDS} rounds.")

    async def _send(self, method: str, params: Json, call: Call, envelope: Json) -> Json:
        id = self._peer.next_id()
        if call.extra or envelope:
            theirs = call.extra.get("_meta", {})
            meta = {key: value for key, value in theirs.items() if key not in eras.HOP_KEYS} | envelope
            if "progressToken" in theirs:
                meta["progressToken"] = id  # Two callers' tokens may be equal. Our ids never are.
            params = call.extra | params | {"_meta": meta}
        self._audience.enter(id, call)
        finished = True
        try:
            return await self._peer.request(method, params, id=id)
        except RpcError as error:
            needed = error.data.get("elicitations") if isinstance(error.data, dict) else None
            for elicitation in needed if isinstance(needed, list) else ():
                self._audience.sends_away(elicitation, call.caller)
            raise
        except asyncio.CancelledError:
            finished = False
            raise
        finally:
            self._audience.leave(id, finished)

    async def _set_log_level(self, level: str | None) -> None:
        self._log_level = level
        if "logging" in self.opening["capabilities"]:
            with contextlib.suppress(RpcError):  # The session filters by level too.
                await self._peer.request("logging/setLevel", {"level": level})

    async def _on_request(self, request: RpcRequest) -> Json:
        if request.method == "ping":
            return {}
        if self._hooks.asked:
            return await self._hooks.asked(request)
        if request.method not in eras.QUESTIONS:
            raise RpcError(METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")
        return await self._audience.ask(request.method, request.params)

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "notifications/progress":
            self._audience.progress(params)
        elif method == "notifications/elicitation/complete":
            self._audience.completed(params)
        elif method == "notifications/message":
            self._audience.tell(method, params)
        else:
            self._hooks.notified(method, params)


def _envelope(capabilities: Json) -> Json:
    return {eras.VERSION_KEY: eras.STATELESS, eras.CAPABILITIES_KEY: capabilities, eras.CLIENT_KEY: CLIENT}

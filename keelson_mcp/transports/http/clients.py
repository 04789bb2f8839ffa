"""Tracks the HTTP and WebSocket clients, their sessions, and when those expire."""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import parse_qsl

from starlette.types import Scope

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import INTERNAL_ERROR, RpcError
from keelson_mcp.protocol.peer import RequestId, failure
from keelson_mcp.transports.http.outbox import Outbox
from keelson_mcp.transports.session.session import Session
from keelson_mcp.transports.session.shared import SessionShared

MAX_SESSIONS = 256
MAX_PENDING = 100
RECONNECT_SECONDS = 60.0
"""How long a session outlives the stream that its client was holding open."""
SWEEP_SECONDS = 1.0


class HttpClient:
    """One MCP session, and the responses that are open to it."""

    def __init__(
        self, shared: SessionShared, caller: Caller, only: str | None, *, keep_servers: bool = False
    ) -> None:
        self.caller = caller
        self.only = only
        self.session_id = b""
        self.replies: dict[RequestId, Outbox] = {}
        self.stream: Outbox | None = None
        """Where messages go that belong to no open request."""
        self.last_seen = asyncio.get_running_loop().time()
        self.hung_up = False
        """Whether its last action was to close its stream."""
        self.ended = False
        self.working = False
        """Whether it has a call in flight outside its MCP session."""
        self._keep_servers = keep_servers
        self._pending: deque[Json] = deque(maxlen=MAX_PENDING)
        self.session = Session(shared, caller, self.send, only=only)

    @property
    def connected(self) -> bool:
        return bool(self.replies) or self.stream is not None

    def send(self, message: Json) -> None:
        if self.stream is not None:
            self.stream.put(message)
        elif "id" not in message:
            self._pending.append(message)
        elif "method" in message:
            error = RpcError(INTERNAL_ERROR, "The client has no stream open on which it could be asked.")
            asyncio.get_running_loop().call_soon(self.session.receive, failure(message["id"], error))

    @contextlib.contextmanager
    def listening(self) -> Iterator[Outbox]:
        """Open the client's stream, replacing any earlier one."""
        if self.stream is not None:
            self.stream.close()
        stream = self.stream = Outbox()
        while self._pending:
            stream.put(self._pending.popleft())
        try:
            yield stream
        finally:
            if self.stream is stream:
                self.stream, self.hung_up = None, True
                self.last_seen = asyncio.get_running_loop().time()

    def answers_at(self, scope: Scope) -> bool:
        """Whether a later request's URL agrees with the one that opened the session."""
        profile = _query(scope).get("profile", self.caller.profile)
        return (self.only, self.caller.profile) == (scope["path_params"].get("only"), profile)

    def touch(self) -> None:
        self.last_seen, self.hung_up = asyncio.get_running_loop().time(), False

    def end(self, reason: str) -> None:
        self.ended = True
        self.session.close(keep_servers=self._keep_servers)
        for id, outbox in self.replies.items():
            outbox.put(failure(id, RpcError(INTERNAL_ERROR, f"The request was ended, because {reason}.")))
            outbox.close()
        if self.stream is not None:
            self.stream.close()


@dataclass(slots=True)
class _StatelessGroup:
    """The stateless callers in one checkout. They share a session key, and so server processes."""

    owner: Caller
    last_seen: float


class HttpClients:
    def __init__(self, shared: SessionShared) -> None:
        self.revocations = 0
        """Counts how often all clients were ended. A request admitted before that must not continue."""
        self.shared = shared
        self._core = shared.core
        self._loop = asyncio.get_running_loop()
        self._all: set[HttpClient] = set()
        self._sessions: dict[bytes, HttpClient] = {}
        self._groups: dict[Project | None, _StatelessGroup] = {}
        self._last_left = 0.0
        self._requires_token = self._core.settings.config.http.require_token

    @property
    def busy(self) -> bool:
        has_tasks = bool(self.shared.client_tasks.running())
        return has_tasks or any(client.working or client.session.busy for client in self._all)

    @property
    def last_seen(self) -> float:
        if self.shared.client_tasks.holders():
            return self._loop.time()
        times = (self._loop.time() if client.connected else client.last_seen for client in self._all)
        return max([self._last_left, *times])

    @contextlib.contextmanager
    def connect(self, scope: Scope, name: str, *, stateless: bool = False) -> Iterator[HttpClient]:
        """A client that lasts as long as its WebSocket, or its one stateless request."""
        client = self._admit(scope, name, stateless)
        try:
            yield client
        finally:
            self._last_left = self._loop.time()
            if stateless and (group := self._groups.get(client.caller.project)):
                group.last_seen = self._last_left
            self.end(client, "its client left")

    def open_session(self, scope: Scope) -> HttpClient:
        client = self._admit(scope, "http", stateless=False)
        if len(self._sessions) >= MAX_SESSIONS:
            disconnected = (other for other in self._sessions.values() if not other.connected)
            oldest = min(disconnected, key=lambda other: other.last_seen, default=client)
            self.end(oldest, "there are too many sessions")
            if oldest is client:
                raise Refusal("host_full", f"All {MAX_SESSIONS} sessions are in use.", "Close some clients.")
        client.session_id = secrets.token_hex(16).encode()
        self._sessions[client.session_id] = client
        return client

    def session(self, scope: Scope, id: bytes) -> HttpClient:
        client = self._sessions.get(id)
        if client is None or not client.answers_at(scope):
            raise Refusal("unknown_session", "Session not found: it has ended.", "Send `initialize` again.")
        client.touch()
        return client

    def end(self, client: HttpClient, reason: str) -> None:
        if not client.ended:
            self._all.remove(client)
            self._last_left = max(self._last_left, client.last_seen)
            client.end(reason)
            self._sessions.pop(client.session_id, None)

    async def run(self) -> None:
        """End the clients that are abandoned or no longer allowed. When cancelled, end them all."""
        core = self._core
        with contextlib.ExitStack() as stack:
            stack.callback(self._revoke, "the host stopped serving this port")
            stack.callback(core.token.rotated.subscribe(lambda: self._revoke("the token was rotated")))
            stack.callback(core.settings.changed.subscribe(self._settings_changed))
            stack.callback(core.project_names.removed.subscribe(self._project_removed))
            while True:
                await asyncio.sleep(SWEEP_SECONDS)
                self._sweep()

    def _admit(self, scope: Scope, name: str, stateless: bool) -> HttpClient:
        core, only = self._core, scope["path_params"].get("only")
        query = _query(scope)
        project = core.project_names.find(query["project"]) if "project" in query else None
        agent, profile = query.get("agent"), query.get("profile")
        caller = Caller("client", name, project, core.env, agent=agent, profile=profile)
        core.registry.check_selection(caller)
        if only is not None:
            core.registry.source(only, caller)
        if stateless:
            group = self._groups.setdefault(project, _StatelessGroup(caller, self._loop.time()))
            caller.session_key = group.owner.session_key
        client = HttpClient(self.shared, caller, only, keep_servers=stateless)
        self._all.add(client)
        return client

    def _sweep(self) -> None:
        now, idle = self._loop.time(), self._core.settings.config.host.idle_minutes * 60
        with_tasks = self.shared.client_tasks.holders()
        for client in list(self._sessions.values()):
            limit = min(idle, RECONNECT_SECONDS) if client.hung_up else idle
            if (
                not (client.connected or client.caller.session_key in with_tasks)
                and now - client.last_seen > limit
            ):
                self.end(client, "its session was abandoned")
        in_use = with_tasks | {client.caller.session_key for client in self._all}
        for project, group in list(self._groups.items()):
            if group.owner.session_key not in in_use and now - group.last_seen > idle:
                self._release(project)

    def _release(self, project: Project | None) -> None:
        self.shared.release(self._groups.pop(project).owner)

    def _revoke(self, reason: str) -> None:
        self.revocations += 1
        for client in list(self._all):
            self.end(client, reason)
        for project in list(self._groups):
            self._release(project)

    def _settings_changed(self) -> None:
        required_before = self._requires_token
        self._requires_token = self._core.settings.config.http.require_token
        if self._requires_token and not required_before:
            self._revoke("a token is now required")

    def _project_removed(self) -> None:
        in_use = {*self._groups, *(client.caller.project for client in self._all)}
        gone = {project for project in in_use if project and not self._core.project_names.holds(project)}
        for client in [client for client in self._all if client.caller.project in gone]:
            self.end(client, "its project was removed")
        for project in gone.intersection(self._groups):
            self._release(project)


def _query(scope: Scope) -> dict[str, str]:
    pairs = parse_qsl(scope["query_string"].decode(errors="replace"), keep_blank_values=True)
    query = dict(pairs)
    if len(query) < len(pairs) or not query.keys() <= {"project", "profile", "agent"}:
        remedy = "Write ?project=NAME, profile=NAME or agent=NAME, each at most once."
        raise Refusal("bad_arguments", "The URL has an unknown or repeated parameter.", remedy)
    return query

"""Tracks the state of a client's session, so that the session survives a restart of the host.

Lines go in, and bytes collect in `to_client` and `to_host`; there is no I/O here. Lines are parsed only to be
tracked, and pass on unchanged. The host refuses the bad ones. Standard library only.
"""

import json
import re

from keelson_mcp.protocol import versions

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from typing import Any

    from keelson_mcp.contract.json import Json
    from keelson_mcp.transports.stdio.startup_cache_file import CachedResults

# Both are repeated from modules that are too heavy for the shim. A test keeps them equal.
MAX_LINE_BYTES = 64 * 1024 * 1024
INTERNAL_ERROR = -32603

HOST_LOST = (
    "The keelson-mcp host stopped before it answered. The request may have run, so it was not sent again: "
    "`keelson-mcp ledger list` shows whether it did. The next request starts a new host."
)

_INITIALIZED = "notifications/initialized"
_LISTEN = "subscriptions/listen"
_REMEMBERED = {
    "initialize",
    "logging/setLevel",
    "resources/subscribe",
    "resources/unsubscribe",
    *versions.LISTS,
}
# Nearly every line from the host starts like this. Matching it avoids parsing a huge result.
_RESULT = re.compile(rb'\{"jsonrpc":"2\.0","id":(?:(\d{1,18})|"([^"\\]*)"),"result":')
_ARRAY = re.compile(rb"\s*\[")

Id = int | str


class Relay:
    def __init__(self) -> None:
        self.to_client = bytearray()
        self.to_host = bytearray()
        self.connected = False
        self._held: list[tuple[bytes, Json]] = []
        """Lines that wait for a host."""
        self._held_bytes = 0
        self._in_flight: dict[Id, Json | None] = {}
        """The client's requests, with their message if success will have to be remembered."""
        self._questions: set[Id] = set()
        """The host's requests."""
        self._own: dict[Id, str | None] = {}
        """The shim's own requests, whose replies are not passed on, with the list that each checks."""
        self._own_count = 0
        self._setup: dict[str, Json] = {}
        """The messages to replay to a new host, in the client's order."""
        self._listens: dict[Id, bytes] = {}
        self._acknowledged: set[Id] = set()
        self._lists: dict[str, tuple[Json, bytes]] = {}
        """The client's last request for each list, and the reply that it got."""
        self._has_batches = False

    @property
    def waiting(self) -> bool:
        """Whether the client has asked something that needs a host."""
        return bool(self._held)

    @property
    def unsent(self) -> int:
        return len(self.to_host) + self._held_bytes

    @property
    def settled(self) -> bool:
        """Whether the client has had every answer that is due."""
        return not (self._held or self._in_flight or self._own or self.to_host or self.to_client)

    def from_client(self, lines: "Iterable[bytes]") -> None:
        for line in filter(bytes.strip, lines):
            message = _parse(line) if len(line) <= MAX_LINE_BYTES else {}
            if message.get("method") == "initialize":
                self._has_batches = _params(message).get("protocolVersion") == versions.WITH_BATCHES
            (self._forward if self.connected else self._hold)(line, message)

    def from_host(self, line: bytes) -> None:
        if head := _RESULT.match(line):
            passes = self._track_reply(int(head[1]) if head[1] else head[2].decode(), line, succeeded=True)
        elif replies := self._members(line):
            passes = True
            for reply in replies:
                self._track_reply(_id(reply.get("id")), _encode(reply), succeeded="result" in reply)
        elif "method" in (message := _parse(line)):
            passes = self._track_host(message)
        else:
            passes = self._track_reply(_id(message.get("id")), line, succeeded="result" in message)
        if passes:
            self.to_client += line
            self.to_client += b"\n"

    def host_found(self) -> None:
        """Replay the session's state to a new host, then send the held lines."""
        self.connected = True
        for message in self._setup.values():
            if "id" in message:
                self._request(message)
            elif "initialize" in self._setup:
                self.to_host += _encode(message)
        for line in self._listens.values():
            self.to_host += line + b"\n"
        for method, (request, _) in self._lists.items():
            self._request(request, checks=method)
        for line, message in self._take_held():
            self._forward(line, message)

    def host_lost(self) -> None:
        self.connected = False
        self.to_host.clear()
        self._own.clear()
        for id in self._questions:
            self._notify("notifications/cancelled", {"requestId": id, "reason": "The host stopped."})
        self._questions.clear()
        self._fail_in_flight("host_gone", HOST_LOST)

    def answer_from(self, cached: "CachedResults") -> None:
        """Answer the held requests that the startup cache covers."""
        for line, message in self._take_held():
            id = _id(message.get("id"))
            if id is not None and (result := self._cached_result(cached, message)):
                reply = b'{"jsonrpc":"2.0","id":%b,"result":%b}' % (json.dumps(id).encode(), result)
                self.to_client += reply + b"\n"
                self._remember(message, reply)
            else:
                self._hold(line, message)

    def refuse_waiting(self, code: str, reason: str) -> None:
        for line, held in self._take_held():
            for message in self._members(line) or [held]:
                if not _needs_no_reply(message):
                    self._fail(_id(message.get("id")), code, reason)

    def give_up(self, reason: str) -> None:
        self.refuse_waiting("input_ended", reason)
        self._fail_in_flight("input_ended", reason)

    def _forward(self, line: bytes, message: "Json") -> None:
        self.to_host += line + b"\n"
        for member in self._members(line) or [message]:
            self._track_forwarded(line, member)

    def _members(self, line: bytes) -> "list[Json]":
        """A batch's messages. Empty for any other line, and for a batch that the host refuses whole."""
        if not (self._has_batches and _ARRAY.match(line) and len(line) <= MAX_LINE_BYTES):
            return []
        try:
            members = _decode(line.decode())
        except (ValueError, RecursionError):
            return []
        return list(map(_object, members)) if len(members) <= versions.MAX_BATCH else []

    def _track_forwarded(self, line: bytes, message: "Json") -> None:
        method, id = message.get("method"), _id(message.get("id"))
        if id is not None and isinstance(method, str):
            if method == _LISTEN:
                self._listens[id] = line
            else:
                self._in_flight[id] = message if method in _REMEMBERED else None
        elif _needs_no_reply(message):
            self._track_client(message)
        else:
            # The reply that refuses this line cannot be recognised, but it precedes this ping's.
            self._request({"jsonrpc": "2.0", "method": "ping"})

    def _hold(self, line: bytes, message: "Json") -> None:
        id = _id(message.get("id"))
        if id is not None and message.get("method") == "ping" and not _is_stateless(message):
            self.to_client += _encode({"jsonrpc": "2.0", "id": id, "result": {}})
        elif _needs_no_reply(message) and not (self._held and message.get("method") == _INITIALIZED):
            self._track_client(message)  # Its host has gone, or `host_found` replays it.
        else:
            self._held.append((line, message))
            self._held_bytes += len(line)

    def _take_held(self) -> "list[tuple[bytes, Json]]":
        held, self._held, self._held_bytes = self._held, [], 0
        return held

    def _track_client(self, message: "Json") -> None:
        """Track a client's notification, or its reply to the host."""
        method = message.get("method")
        if method is None and (id := _id(message.get("id"))) is not None:
            self._questions.discard(id)
        elif method == _INITIALIZED:
            self._setup[method] = {"jsonrpc": "2.0", "method": method}
        elif method == "notifications/cancelled":
            if (id := _id(_params(message).get("requestId"))) is None:
                return
            self._in_flight.pop(id, None)
            self._forget_listen(id)
            self._held = [(line, held) for line, held in self._held if _id(held.get("id")) != id]
            self._held_bytes = sum(len(line) for line, _ in self._held)

    def _track_host(self, message: "Json") -> bool:
        """Track a host's request or notification, and say whether the client should get it."""
        if (id := _id(message.get("id"))) is not None:
            self._questions.add(id)
        elif message["method"] == "notifications/cancelled":
            self._questions -= {_id(_params(message).get("requestId"))}
        elif message["method"] == "notifications/subscriptions/acknowledged":
            id = _id(_meta(message).get(versions.SUBSCRIPTION_KEY))
            if id in self._acknowledged:
                return False
            if id in self._listens:
                self._acknowledged.add(id)
        return True

    def _track_reply(self, id: Id | None, reply: bytes, *, succeeded: bool) -> bool:
        """Track a reply, and say whether the client should get it."""
        if id in self._in_flight:
            if (request := self._in_flight.pop(id)) and succeeded:
                self._remember(request, reply)
        elif id in self._own:
            if (method := self._own.pop(id)) and succeeded:
                self._compare(method, reply)
            return False
        elif id is not None:
            self._forget_listen(id)
        return True

    def _remember(self, request: "Json", reply: bytes) -> None:
        method, params = request["method"], _params(request)
        if method in versions.LISTS:
            if params.get("cursor") is None:
                self._lists[method] = (request, reply)
        elif method == "initialize":
            # It is replayed first, even if an eager client has already sent `initialized`.
            self._setup.pop(method, None)
            self._setup = {method: request, **self._setup}
        elif method == "logging/setLevel":
            self._setup[method] = request
        elif method == "resources/subscribe":
            self._setup[f"resource {params.get('uri')}"] = request
        elif method == "resources/unsubscribe":
            self._setup.pop(f"resource {params.get('uri')}", None)

    def _forget_listen(self, id: Id) -> None:
        self._listens.pop(id, None)
        self._acknowledged.discard(id)

    def _compare(self, method: str, reply: bytes) -> None:
        """Tell the client if a new host's list differs from the one that it holds."""
        request, known = self._lists[method]
        if _parse(known).get("result") == _parse(reply).get("result"):
            return
        kind = versions.kind_of_list(method)
        changed = f"notifications/{kind}/list_changed"
        if not _is_stateless(request):
            self._notify(changed, {})
        for id, listen in self._listens.items():
            if _object(_params(_parse(listen)).get("notifications")).get(f"{kind}ListChanged"):
                self._notify(changed, {"_meta": {versions.SUBSCRIPTION_KEY: id}})

    def _cached_result(self, cached: "CachedResults", request: "Json") -> bytes | None:
        """The cached result, only for a request that the host would certainly have accepted."""
        method, params, meta = str(request.get("method")), _params(request), _meta(request)
        if params.get("cursor") is not None:
            return None
        if method == "initialize":
            if not (result := _parse(cached.get(("handshake", method), b""))):
                return None
            version = versions.negotiate(params.get("protocolVersion"))
            if version != versions.HANDSHAKE:
                _object(result.get("capabilities")).pop("tasks", None)  # Older versions have none.
            return _encode(result | {"protocolVersion": version}).rstrip()
        if not _is_stateless(request):
            return cached.get(("handshake", method)) if "initialize" in self._setup else None
        if meta[versions.VERSION_KEY] == versions.STATELESS and isinstance(
            meta.get(versions.CAPABILITIES_KEY), dict
        ):
            return cached.get(("stateless", method))
        return None

    def _request(self, request: "Json", checks: str | None = None) -> None:
        self._own_count += 1
        id = f"keelson-shim-{self._own_count}"
        self._own[id] = checks
        self.to_host += _encode(request | {"id": id})

    def _notify(self, method: str, params: "Json") -> None:
        self.to_client += _encode({"jsonrpc": "2.0", "method": method, "params": params})

    def _fail(self, id: Id | None, code: str, reason: str) -> None:
        error = {"code": INTERNAL_ERROR, "message": reason, "data": {"code": code}}
        self.to_client += _encode({"jsonrpc": "2.0", "id": id, "error": error})

    def _fail_in_flight(self, code: str, reason: str) -> None:
        for id in self._in_flight:
            self._fail(id, code, reason)
        self._in_flight.clear()


_decode = json.JSONDecoder().decode


def _parse(line: bytes) -> "Json":
    """Empty for a line that is not a JSON object."""
    try:
        return _object(_decode(line.decode()))
    except (ValueError, RecursionError):
        return {}


def _encode(message: "Json") -> bytes:
    return json.dumps(message, separators=(",", ":")).encode() + b"\n"


def _object(value: object) -> "Json":
    return value if isinstance(value, dict) else {}


def _id(value: "Any") -> Id | None:
    return value if type(value) in (int, str) else None


def _params(message: "Json") -> "Json":
    return _object(message.get("params"))


def _meta(message: "Json") -> "Json":
    return _object(_params(message).get("_meta"))


def _is_stateless(request: "Json") -> bool:
    return versions.VERSION_KEY in _meta(request)


def _needs_no_reply(message: "Json") -> bool:
    """Whether this is a notification or a reply, to which no answer is due."""
    if "method" in message:
        return isinstance(message["method"], str) and "id" not in message
    return "result" in message or "error" in message

"""The interfaces that every transport to a server implements."""

from typing import Protocol

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.protocol.framing import Malformed


class Unavailable(RpcError):
    """A server's own error, sent with an HTTP status that says that it is not serving."""

    def __init__(self, error: RpcError, outage: Refusal) -> None:
        super().__init__(error.code, error.message, error.data)
        self.outage = outage


class ConnectionListener(Protocol):
    def receive(self, message: Json | Malformed, related: int | None = None) -> None:
        """`related` is the id of our request on whose stream it came, where the transport has streams."""

    def fail(self, id: object, why: Refusal | Unavailable) -> None:
        """One request will get no reply."""

    def lost(self, why: Refusal) -> None:
        """The connection has ended. Nothing more arrives."""


class Connection(Protocol):
    def send(self, message: Json) -> None:
        """Queue a message. It never raises: a failure comes back through the listener."""

    async def close(self) -> None: ...

    def describe(self) -> Json:
        """What `status` shows of it."""

    def last_output(self) -> str:
        """The server's last output that might explain a failure, to append to a message."""


class Target(Protocol):
    """A server's entry with its variables filled in for a caller."""

    @property
    def identity(self) -> object:
        """Callers may share a connection only where this is equal. It is hashable."""

    @property
    def roots(self) -> list[Json] | None:
        """The roots that the server gets if the client gives none. If None, it never gets any."""

    async def connect(self, listener: ConnectionListener) -> Connection: ...

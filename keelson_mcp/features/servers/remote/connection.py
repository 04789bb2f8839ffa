"""The base of remote connections. Each owns its tasks, ends once, and shows only its URL's origin."""

import asyncio
from abc import ABC, abstractmethod

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.connection import ConnectionListener
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.remote.endpoint import Endpoint
from keelson_mcp.system.tasks import Tasks

CLOSE_SECONDS = 2
HANDSHAKE_METHODS = ("initialize", "server/discover")
FATAL_CODES = ("server_unreachable", "login_required")
"""The refusals that end the connection, not only one request."""


class RemoteConnection(ABC):
    transport: str

    def __init__(self, endpoint: Endpoint, listener: ConnectionListener, log: ServerLog) -> None:
        self._endpoint = endpoint
        self._listener = listener
        self._log = log
        self._tasks = Tasks()
        self._ending: asyncio.Task[None] | None = None

    def send(self, message: Json) -> None:
        if self._ending is None:
            self._send(message)

    @abstractmethod
    def _send(self, message: Json) -> None: ...

    @abstractmethod
    async def _disconnect(self) -> None:
        """Release the network resources. The tasks have already ended."""

    def _lose(self, why: Refusal) -> None:
        if self._ending is None:
            self._log.note(why.message)
            self._end(why)

    def _end(self, why: Refusal) -> asyncio.Task[None]:
        async def end() -> None:
            await self._tasks.close()
            await self._disconnect()

        self._ending = ending = asyncio.get_running_loop().create_task(end())
        self._listener.lost(why)
        return ending

    async def close(self) -> None:
        message = f"The connection to the server {self._endpoint.id} was closed."
        await asyncio.shield(self._ending or self._end(Refusal("server_exited", message)))

    def describe(self) -> Json:
        return {"url": self._endpoint.origin, "transport": self.transport}

    def last_output(self) -> str:
        return ""

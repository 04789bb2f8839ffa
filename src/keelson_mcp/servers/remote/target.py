"""A remote server as something to connect to. The network libraries load here, on first use."""

import asyncio
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from keelson_mcp.contract.payload import Json
from keelson_mcp.servers.link import Link, Listener
from keelson_mcp.servers.log import Log
from keelson_mcp.servers.remote.endpoint import Endpoint
from keelson_mcp.servers.remote.mount import Mount
from keelson_mcp.store.vault import Vault


@dataclass(frozen=True)
class RemoteTarget:
    endpoint: Endpoint
    legacy: bool
    """The entry says `transport = "sse"`."""
    host_mark: str
    vault: Vault
    env: Mapping[str, str] = field(repr=False)
    log: Log

    @property
    def identity(self) -> object:
        return self.endpoint

    @property
    def roots(self) -> list[Json]:
        """No folder of this machine is granted to it."""
        return []

    async def connect(self, listener: Listener) -> Link:
        endpoint, listener = self.endpoint, Mount(listener, self.host_mark)
        if endpoint.url.startswith("ws"):
            await _load("websockets.asyncio.client")
            from keelson_mcp.servers.remote.websocket import WebSocketLink

            return await WebSocketLink(endpoint, listener, self.log).open()
        await _load("httpx2", "httpcore2", "anyio")
        from keelson_mcp.servers.remote.oauth import authorizer
        from keelson_mcp.servers.remote.sse import SseLink
        from keelson_mcp.servers.remote.streamable import StreamableLink
        from keelson_mcp.servers.remote.web import Web

        auth = (
            None
            if endpoint.has_authorization
            else await authorizer(endpoint.id, endpoint.url, self.vault, self.env)
        )
        if auth is not None:
            endpoint.permit_credentials()
        web = await Web.create(endpoint, auth)
        if self.legacy:
            return await SseLink(web, listener, self.log).open()
        return StreamableLink(web, listener, self.log)


async def _load(*libraries: str) -> None:
    """In a thread, so that other servers' calls go on meanwhile."""
    for name in libraries:
        await asyncio.to_thread(importlib.import_module, name)

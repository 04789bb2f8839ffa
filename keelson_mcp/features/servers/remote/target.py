"""A remote server as something to connect to. The network libraries load here, on first use."""

import asyncio
import importlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from keelson_mcp.contract.json import Json
from keelson_mcp.features.servers.connection import Connection, ConnectionListener
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.remote import oauth
from keelson_mcp.features.servers.remote.endpoint import Endpoint
from keelson_mcp.features.servers.remote.headers_helper import HeadersHelper
from keelson_mcp.features.servers.remote.loop_guard import LoopGuard
from keelson_mcp.vault.vault import Vault

if TYPE_CHECKING:
    import httpx2


@dataclass(frozen=True)
class RemoteTarget:
    endpoint: Endpoint
    legacy: bool
    """The entry says `transport = "sse"`."""
    host_mark: str
    vault: Vault
    env: Mapping[str, str] = field(repr=False)
    log: ServerLog
    helper: HeadersHelper | None = field(default=None, repr=False)
    client_credentials: oauth.Login | None = None

    @property
    def identity(self) -> object:
        helper = self.helper and (self.helper.launch.argv, self.helper.launch.cwd)
        return self.endpoint, helper, self.client_credentials

    @property
    def roots(self) -> list[Json]:
        """No folder of this machine is granted to it."""
        return []

    async def connect(self, listener: ConnectionListener) -> Connection:
        endpoint = await self.helper.run() if self.helper else self.endpoint
        listener = LoopGuard(listener, self.host_mark)
        if endpoint.url.startswith("ws"):
            await _load("websockets.asyncio.client")
            from keelson_mcp.features.servers.remote.websocket import WebSocketConnection

            return await WebSocketConnection(endpoint, listener, self.log).open()
        await _load("httpx2", "httpcore2", "anyio")
        from keelson_mcp.features.servers.remote.http import HttpSession
        from keelson_mcp.features.servers.remote.sse import SseConnection
        from keelson_mcp.features.servers.remote.streamable import StreamableConnection

        http = await HttpSession.create(endpoint, await self._authorizer(endpoint), self.helper)
        if self.legacy:
            return await SseConnection(http, listener, self.log).open()
        return StreamableConnection(http, listener, self.log)

    async def _authorizer(self, endpoint: Endpoint) -> "httpx2.Auth | None":
        if endpoint.has_authorization:
            return None
        login = self.client_credentials or await oauth.read_login(endpoint.id, self.vault, self.env)
        if login is None or login.url != endpoint.url:
            return None
        endpoint.require_safe_transport()
        await oauth.import_client()
        from keelson_mcp.features.servers.remote.oauth_client import CredentialsAuthorizer, LoginAuthorizer

        kind = CredentialsAuthorizer if self.client_credentials else LoginAuthorizer
        return kind(endpoint.id, login, self.vault, oauth.Network(self.env, endpoint.certificate))


async def _load(*libraries: str) -> None:
    """In a thread, so that other servers' calls go on meanwhile."""
    for name in libraries:
        await asyncio.to_thread(importlib.import_module, name)

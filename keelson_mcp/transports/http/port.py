"""The host's TCP port, which follows `[http]`.

It is bound at boot, but `web` is imported only when someone connects, so those who use stdio alone pay
for none of it. Until then, callers wait in the backlog.
"""

import asyncio
import errno
import importlib
import os
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, Self

from keelson_mcp.projects.names import ProjectNames
from keelson_mcp.settings.loader import Settings
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.vault.token import Token

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

    from keelson_mcp.transports.http.clients import HttpClients
    from keelson_mcp.transports.http.server import WebServer

LOOPBACK = "127.0.0.1"
RETRY_SECONDS = 1.0


class Viewer(Protocol):
    """The routes that are not MCP's, as an ASGI app."""

    def serves(self, scope: "Scope") -> bool: ...

    async def __call__(self, scope: "Scope", receive: "Receive", send: "Send") -> None: ...


@dataclass(frozen=True)
class HttpDeps:
    """The parts of the host that the routes serve."""

    gateway: SessionShared
    settings: Settings
    token: Token
    projects: ProjectNames
    env: Mapping[str, str]
    """The environment of every caller that comes this way."""
    viewer: Callable[["HttpDeps", "HttpClients"], Viewer]


class Port:
    """`report` is told the URL, or why there is none, whenever that changes."""

    def __init__(self, site: HttpDeps, report: Callable[[str | None, str | None], None]) -> None:
        self._site = site
        self._report = report
        self._tasks = Tasks()
        self._listener: socket.socket | None = None
        self._wanted: int | None = None
        self._serving: asyncio.Task[None] | None = None
        self._web: WebServer | None = None

    @property
    def busy(self) -> bool:
        """Whether a call is in flight."""
        return self._web is not None and self._web.clients.busy

    @property
    def last_seen(self) -> float:
        """The loop's time when a client was last here."""
        return self._web.clients.last_seen if self._web else 0

    async def __aenter__(self) -> Self:
        self._unsubscribe = self._site.settings.changed.subscribe(self._follow)
        self._follow()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._unsubscribe()
        self._close()
        await self._tasks.close()

    def _follow(self) -> None:
        http = self._site.settings.config.http
        wanted = http.port if http.enabled else None
        bound = self._listener.getsockname()[1] if self._listener else None
        if wanted is None or wanted not in (self._wanted, bound):
            self._close()
            if wanted is None:
                self._report(None, None)
            else:
                self._bind(wanted)
                self._serving = self._tasks.start(self._serve(wanted))
        self._wanted = wanted

    def _close(self) -> None:
        if self._serving:
            self._serving.cancel()
        if self._listener:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
        self._serving = self._listener = self._web = None

    def _bind(self, port: int) -> None:
        try:
            self._listener = socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
        except OSError as error:
            taken = error.errno == errno.EADDRINUSE
            cause = "another program is using it" if taken else os.strerror(error.errno or 0).lower()
            remedy = f"Set another `port` under [http] in {self._site.settings.home.config}."
            self._report(None, f"Port {port} cannot be served: {cause}. {remedy}")
        else:
            self._report(f"http://{LOOPBACK}:{self._listener.getsockname()[1]}", None)

    async def _serve(self, port: int) -> None:
        while self._listener is None:
            await asyncio.sleep(RETRY_SECONDS)
            self._bind(port)
        loop, knocked = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._listener.fileno(), knocked.set)
        await knocked.wait()
        loop.remove_reader(self._listener.fileno())
        # In a thread, so that calls over stdio go on meanwhile.
        module = await asyncio.to_thread(importlib.import_module, "keelson_mcp.transports.http.server")
        self._web = web = module.WebServer(self._site)
        await web.serve(self._listener.dup())

"""The host's TCP port, which follows the `[http]` settings.

The port is bound at boot, but the HTTP server is imported only when someone connects, so users of stdio alone
do not pay for it. Until then, callers wait in the backlog.
"""

import asyncio
import errno
import importlib
import os
import socket
from typing import TYPE_CHECKING, Self

from keelson_mcp.system.tasks import Tasks
from keelson_mcp.transports.session.shared import SessionShared

if TYPE_CHECKING:
    from keelson_mcp.transports.http.app import ViewerFactory
    from keelson_mcp.transports.http.server import WebServer

LOOPBACK = "127.0.0.1"
RETRY_SECONDS = 1.0


class Port:
    """Keeps `Core.http` up to date with the URL, or with the reason why there is none."""

    def __init__(self, shared: SessionShared, make_viewer: "ViewerFactory") -> None:
        self._shared = shared
        self._make_viewer = make_viewer
        self._settings = shared.core.settings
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
        """The loop's time when a client was last connected."""
        return self._web.clients.last_seen if self._web else 0

    async def __aenter__(self) -> Self:
        self._unsubscribe = self._settings.changed.subscribe(self._apply_settings)
        self._apply_settings()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._unsubscribe()
        self._close()
        await self._tasks.close()

    def _apply_settings(self) -> None:
        http = self._settings.config.http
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

    def _report(self, url: str | None, error: str | None) -> None:
        address = self._shared.core.http
        address.url, address.error = url, error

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
            remedy = f"Set another `port` under [http] in {self._settings.home.config}."
            self._report(None, f"Port {port} cannot be served: {cause}. {remedy}")
        else:
            self._report(f"http://{LOOPBACK}:{self._listener.getsockname()[1]}", None)

    async def _serve(self, port: int) -> None:
        while self._listener is None:
            await asyncio.sleep(RETRY_SECONDS)
            self._bind(port)
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._listener.fileno(), readable.set)
        await readable.wait()
        loop.remove_reader(self._listener.fileno())
        # In a thread, so that calls over stdio go on meanwhile.
        module = await asyncio.to_thread(importlib.import_module, "keelson_mcp.transports.http.server")
        self._web = web = module.WebServer(self._shared, self._make_viewer)
        await web.serve(self._listener.dup())

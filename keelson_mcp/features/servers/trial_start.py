"""What the acts `import_servers` and `connect` share: trying servers out, and changes that end whole."""

import asyncio
import contextlib
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import TypeVar

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.server import Server
from keelson_mcp.projects.detect import find_project

T = TypeVar("T")

SECONDS = 3600
"""Each listing is bounded by its server's own `startup_timeout`, which an act must not cut short."""
AT_ONCE = 8
"""More starts than this would use up each other's `startup_timeout`."""


@contextlib.contextmanager
def trial(servers: Servers, server: Server, like: Caller) -> Iterator[Caller]:
    """A caller of its own, in a project that has the server. Its process is released afterwards."""
    caller = like.detached()
    if server.entry.projects and server not in servers.of(like).values():
        caller.project = find_project(Path(server.entry.projects[0]).expanduser())
    try:
        yield caller
    finally:
        server.release(caller)


async def whole(change: Awaitable[T]) -> T:
    """A change that has begun is finished, so Ctrl-C leaves no half."""
    running = asyncio.ensure_future(change)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        with contextlib.suppress(Refusal):
            await running
        raise

"""Starts a server once, to see whether it works."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.server import Server
from keelson_mcp.projects.detect import find_project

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

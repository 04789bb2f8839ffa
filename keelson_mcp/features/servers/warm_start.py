"""Chooses the servers to start for a client that has just connected, ahead of its first call."""

import contextlib

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.server import Server

CLIENTS_AT_ONCE = 4
"""The whole host keeps only this many clients' worth of servers that wait for a first call."""


async def warm_servers(core: Core, servers: Servers, caller: Caller, only: str | None) -> None:
    own = {server.key: server for id, server in servers.of(caller).items() if only in (None, id)}
    recent = [own[key] for key in servers.shared.recent.keys(caller.project) if key in own]
    wanted = [s for s in recent if _may_start(core, s) and await _has_allowed_tool(core, s, caller)]
    limit = core.settings.config.host.warm_servers
    for server in wanted[:limit]:
        if sum(other.warm_instances for other in servers) >= limit * CLIENTS_AT_ONCE:
            return
        with contextlib.suppress(Refusal):  # The first call meets it again, and reports it.
            await server.warm(caller)


def _may_start(core: Core, server: Server) -> bool:
    """Unconfined code may open a browser or a password prompt by itself, so its entry has to opt in."""
    entry = server.entry
    if entry.warm is not None:
        return entry.warm
    if entry.url:
        return entry.headers_helper is None
    return entry.sandbox is not None and not core.settings.config.unconfined


async def _has_allowed_tool(core: Core, server: Server, caller: Caller) -> bool:
    """Whether the caller has a tool of this server that the rules neither deny nor ask about."""
    for tool in core.registry.tools(caller, server.id):
        with contextlib.suppress(Refusal):
            if not await core.rules.check(tool.spec, Call(tool.spec.name, {}, caller)):
                return True
    return False

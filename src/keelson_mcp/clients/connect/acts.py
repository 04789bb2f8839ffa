"""The operator's acts `connect` and `disconnect`. What edits files is imported only when one runs."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Literal

from keelson_mcp.clients.acting import AT_ONCE, SECONDS, trial, whole
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.signal import Signal
from keelson_mcp.servers.fleet import Servers
from keelson_mcp.settings.loader import Settings
from keelson_mcp.store.projects import find_project
from keelson_mcp.store.token import Token
from keelson_mcp.store.vault import Vault

Clients = list[Literal["claude", "codex", "copilot"]]


def declare(
    rib: Rib,
    settings: Settings,
    vault: Vault,
    token: Token,
    servers: Servers,
    changed: Signal,
    host_env: Mapping[str, str],
) -> None:
    """`changed` is the registry's. `host_env` is what HTTP clients get, if the host is persistent."""
    one_at_a_time = asyncio.Lock()

    async def tools_of(id: str, like: Caller, *, afresh: bool) -> list[str]:
        server = servers.get(id, like)
        with trial(servers, server, like) as caller:
            tools = await server.restart(caller) if afresh else (await server.require(caller)).tools
        return [tool.spec.definition["name"] for tool in tools.values()]

    @rib.tool(operator_only=True, capabilities=["execute"], timeout=SECONDS)
    async def connect(
        ctx: RibContext,
        clients: Clients,
        program: list[str],
        folder: str,
        local: bool = False,
        url: str = "",
        replacing: bool = False,
    ) -> Json:
        """Register the host in these clients: as `program`, or at `url` if there is one."""
        from keelson_mcp.clients import imports
        from keelson_mcp.clients.connect import changes
        from keelson_mcp.clients.connect.journal import Connection
        from keelson_mcp.clients.connect.registration import Address

        settings.reload_or_refuse()
        entries = {
            id: server.entry for id, server in servers.of(ctx.caller).items()
        } | settings.config.servers
        like = replace(ctx.caller, env=host_env) if url else ctx.caller
        proving = {each.id for each in imports.load(settings.home) if replacing and each.client in clients}
        tools: dict[str, list[str]] = {}
        failures: dict[str, str] = {}
        turns = asyncio.Semaphore(AT_ONCE)

        async def list_tools(id: str) -> None:
            async with turns:
                try:
                    tools[id] = await tools_of(id, like, afresh=id in proving)
                except Refusal as failure:
                    failures[id] = str(failure)
                else:
                    for denial in servers.get(id, like).permissions.waiting(like)[-1:]:
                        failures[id] = f"Its sandbox denies {denial['what']}. See `keelson-mcp grant {id}`."

        await asyncio.gather(*(list_tools(id) for id, entry in entries.items() if entry.enabled))
        project = str(find_project(Path(folder)).checkout) if local else None
        connections = [Connection(client, project, bool(url)) for client in clients]
        address = Address(program, url, token.value if url else "")
        request = changes.Request(
            connections, address, ctx.caller.env, Path(folder), replacing, entries, tools, failures
        )
        async with one_at_a_time:
            report = await whole(changes.connect(settings.home, vault, request))
        changed.fire()  # So the opening is saved, and a client has its tools even while a host boots.
        return report | {"failing": sorted(failures)}

    @rib.tool(operator_only=True, timeout=SECONDS)
    async def disconnect(ctx: RibContext, clients: Clients) -> Json:
        """Undo all that `connect` did to these clients."""
        from keelson_mcp.clients.connect import changes

        async with one_at_a_time:
            return await whole(changes.disconnect(settings.home, vault, clients, ctx.caller.env))

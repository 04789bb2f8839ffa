"""The operator's acts `connect` and `disconnect`. What edits files is imported only when one runs."""

import asyncio
from dataclasses import replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.feature import ServersFeature
from keelson_mcp.features.servers.trial_start import AT_ONCE, SECONDS, trial, whole
from keelson_mcp.projects.detect import find_project

Clients = list[Literal["claude", "codex", "copilot"]]


def declare(rib: Rib, core: Core) -> None:
    settings, vault = core.settings, core.vault
    one_at_a_time = asyncio.Lock()

    async def tools_of(servers: Servers, id: str, like: Caller, *, afresh: bool) -> list[str]:
        server = servers.get(id, like)
        with trial(servers, server, like) as caller:
            tools = await server.restart(caller) if afresh else (await server.load(caller)).tools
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
        from keelson_mcp.features.agents.connect import changes
        from keelson_mcp.features.agents.connect.journal import AgentConnection
        from keelson_mcp.features.agents.connect.registration import Address
        from keelson_mcp.features.agents.importing import history

        servers = core.features[ServersFeature].servers
        settings.reload_or_refuse()
        entries = {
            id: server.entry for id, server in servers.of(ctx.caller).items()
        } | settings.config.servers
        like = replace(ctx.caller, env=core.env) if url else ctx.caller
        proving = {each.id for each in history.load(settings.home) if replacing and each.client in clients}
        tools: dict[str, list[str]] = {}
        failures: dict[str, str] = {}
        turns = asyncio.Semaphore(AT_ONCE)

        async def list_tools(id: str) -> None:
            async with turns:
                try:
                    tools[id] = await tools_of(servers, id, like, afresh=id in proving)
                except Refusal as failure:
                    failures[id] = str(failure)
                else:
                    for denial in servers.get(id, like).permissions.waiting(like)[-1:]:
                        failures[id] = f"Its sandbox denies {denial['what']}. See `keelson-mcp grant {id}`."

        await asyncio.gather(*(list_tools(id) for id, entry in entries.items() if entry.enabled))
        project = str(find_project(Path(folder)).checkout) if local else None
        connections = [AgentConnection(client, project, bool(url)) for client in clients]
        address = Address(program, url, core.token.value if url else "")
        request = changes.ConnectRequest(
            connections, address, ctx.caller.env, Path(folder), replacing, entries, tools, failures
        )
        async with one_at_a_time:
            report = await whole(changes.connect(settings.home, vault, request))
        core.registry.changed.fire()  # This saves the startup cache, so the agent has its tools at once.
        return report | {"failing": sorted(failures)}

    @rib.tool(operator_only=True, timeout=SECONDS)
    async def disconnect(ctx: RibContext, clients: Clients) -> Json:
        """Undo all that `connect` did to these clients."""
        from keelson_mcp.features.agents.connect import changes

        async with one_at_a_time:
            return await whole(changes.disconnect(settings.home, vault, clients, ctx.caller.env))

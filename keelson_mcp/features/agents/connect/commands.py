"""The operator commands `connect` and `disconnect`. They import the code that edits files on first use."""

import asyncio
from dataclasses import replace
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers.commands.trial import AT_ONCE, OTHER_PROJECT, trial
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.feature import ServersFeature
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import Agent, BuiltinGroup, Catalog
from keelson_mcp.system.tasks import uncancellable
from keelson_mcp.tools.list_cost import ListCost


def declare(admin: Rib, core: Core) -> None:
    one_at_a_time = asyncio.Lock()

    @admin.tool(**(OPERATOR | {"capabilities": ["execute"]}))
    async def connect(
        ctx: RibContext,
        clients: list[Agent],
        program: list[str],
        folder: str,
        local: bool = False,
        url: str = "",
        replacing: bool = False,
        profile: str | None = None,
        builtins: list[BuiltinGroup] | None = None,
        catalog: Catalog | None = None,
    ) -> Json:
        """Register the host in these clients: as `program`, or at `url` if there is one.

        With no `profile`, each client keeps the one that it has. An empty one removes it.
        `builtins` and `catalog` go to `[expose]`, which holds for every client.
        """
        from keelson_mcp.features.agents.connect import changes
        from keelson_mcp.features.agents.connect.journal import AgentConnection
        from keelson_mcp.features.agents.connect.supported_agents import Address, registered_profile
        from keelson_mcp.features.agents.importing import history

        servers = core.features[ServersFeature].servers
        core.settings.reload_or_refuse()
        entries = {id: server.entry for id, server in servers.of(ctx.caller).items()}
        entries |= core.settings.config.servers
        enabled = [id for id, entry in entries.items() if entry.enabled]
        # An entry is only replaced if its server starts now. Over HTTP, it has the host's environment.
        restart = {each.id for each in history.load(core.home) if replacing and each.client in clients}
        caller = replace(ctx.caller, env=core.env) if url else ctx.caller
        tools, failures, not_tried = await _list_tools(servers, enabled, restart, caller)
        await asyncio.to_thread(_copy_new_denies, core, ctx.caller, Path(folder), tools)
        core.settings.reload_or_refuse()
        project = str(find_project(Path(folder)).checkout) if local else None
        connections = [AgentConnection(client, project, bool(url)) for client in clients]
        for index, each in enumerate(connections):
            name = profile
            if name is None:
                name = await asyncio.to_thread(registered_profile, each, ctx.caller.env)
            core.registry.profiles.require(name or None)
            connections[index] = replace(each, profile=name or None)
        address = Address(program, url, core.token.value if url else "")
        request = changes.ConnectRequest(
            connections,
            address,
            ctx.caller.env,
            Path(folder),
            replacing,
            entries,
            tools,
            {id: f"It does not work here yet. {cause}" for id, cause in failures.items()}
            | {id: f"It was not tried. {cause}" for id, cause in not_tried.items()},
            core.settings.config.profiles,
        )
        async with one_at_a_time:
            report = await uncancellable(changes.connect(core.home, core.vault, request))
            if builtins or catalog:
                await asyncio.to_thread(_set_listing, core, builtins or [], catalog)
                core.settings.reload_or_refuse()
        for each in report["clients"]:
            agent = replace(caller, agent=each["client"], profile=each["profile"])
            each["context"] = ListCost.of(core.registry, agent).describe()
        core.registry.changed.fire()  # This saves the startup cache, so the agent has its tools at once.
        return report | {"failing": sorted(failures), "not_tried": dict(sorted(not_tried.items()))}

    @admin.tool(**OPERATOR)
    async def disconnect(ctx: RibContext, clients: list[Agent]) -> Json:
        """Undo all that `connect` did to these clients."""
        from keelson_mcp.features.agents.connect import changes

        async with one_at_a_time:
            return await uncancellable(changes.disconnect(core.home, core.vault, clients, ctx.caller.env))

    @admin.tool(**OPERATOR)
    async def hand_back_server(ctx: RibContext, id: str) -> Json:
        """Put one server's entries back in its clients, and disable it here."""
        from keelson_mcp.features.agents.connect.hand_back import hand_back

        async with one_at_a_time:
            core.settings.reload_or_refuse()
            report = await uncancellable(hand_back(core.home, core.vault, id, ctx.caller.env))
            core.settings.reload()
        return report


def _set_listing(core: Core, builtins: list[BuiltinGroup], catalog: Catalog | None) -> None:
    from keelson_mcp.settings import editing

    groups = [*dict.fromkeys([*core.settings.config.expose.builtins, *builtins])]
    wanted = {"builtins": builtins and groups, "catalog": catalog}
    editing.put_all(core.home.config, [(("expose", key), value) for key, value in wanted.items() if value])


def _copy_new_denies(core: Core, caller: Caller, folder: Path, tools: dict[str, list[str]]) -> None:
    """Add the denies that clients have gained since the import to the servers' entries."""
    from keelson_mcp.features.agents.connect import journal
    from keelson_mcp.features.agents.importing import history
    from keelson_mcp.features.agents.importing.denies import ClientDenies
    from keelson_mcp.settings import editing

    imported, denies = (
        history.load(core.home),
        ClientDenies(caller.env, folder, journal.load(core.home).carried),
    )
    edits = [
        (("servers", id, "deny"), deny)
        for id, entry in core.settings.config.servers.items()
        if (
            deny := denies.updated(
                entry, [origin for origin in imported if origin.id == id], tools.get(id, ())
            )
        )
    ]
    if edits:
        editing.put_all(core.home.config, edits)


async def _list_tools(
    servers: Servers, ids: list[str], restart: set[str], like: Caller
) -> tuple[dict[str, list[str]], dict[str, str], dict[str, str]]:
    """Return each server's tool names, the reasons why some do not work, and why some were not tried."""
    tools: dict[str, list[str]] = {}
    failures: dict[str, str] = {}
    not_tried: dict[str, str] = {}
    slots = asyncio.Semaphore(AT_ONCE)

    async def list_one(id: str) -> None:
        try:
            async with slots:
                server = servers.get(id, like)
                with trial(servers, server, like) as caller:
                    found = (
                        await server.restart(caller) if id in restart else (await server.load(caller)).tools
                    )
        except Refusal as failure:
            (not_tried if failure.code == OTHER_PROJECT else failures)[id] = str(failure)
            return
        tools[id] = [tool.spec.definition["name"] for tool in found.values()]
        if denied := server.permissions.waiting(like):
            failures[id] = f"Its sandbox denies {denied[-1]['what']}. See `keelson-mcp grant {id}`."

    await asyncio.gather(*map(list_one, ids))
    return tools, failures, not_tried

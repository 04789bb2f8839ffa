"""The operator command that applies an import plan."""

import asyncio
import contextlib
from collections.abc import Mapping
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.agents.importing.history import Imported
from keelson_mcp.features.servers.commands.trial import try_all
from keelson_mcp.features.servers.feature import ServersFeature
from keelson_mcp.settings.loader import read_config
from keelson_mcp.system.tasks import uncancellable
from keelson_mcp.tools.list_cost import ListCost


def declare(admin: Rib, core: Core) -> None:
    home, settings, vault = core.home, core.settings, core.vault
    one_at_a_time = asyncio.Lock()

    async def write(
        entries: dict[str, Json],
        updates: dict[str, Json],
        secrets: dict[str, str],
        copies: list[tuple[Path, Path]],
        origins: list[Imported],
        env: Mapping[str, str],
    ) -> None:
        from keelson_mcp.features.servers.proposals.moved_data import DataCopy, carry_over
        from keelson_mcp.settings import editing

        async with one_at_a_time, contextlib.AsyncExitStack() as undo:
            settings.reload()
            stored = {name: await vault.get(name, env) for name in secrets.keys() & vault.names()}
            present = read_config(home.config).servers.keys()
            if entries.keys() & present or updates.keys() - present or not stored.items() <= secrets.items():
                message = "The config or the vault has changed since the plan was made."
                raise Refusal("plan_outdated", message, "Run `keelson-mcp import` again.")
            for name in sorted(secrets.keys() - stored):
                await vault.set(name, secrets[name], env)
                undo.push_async_callback(vault.remove, name, env)
            await asyncio.to_thread(carry_over, [DataCopy(*pair) for pair in copies], home)
            changes: list[editing.Edit] = [(("servers", id), entry) for id, entry in entries.items()]
            changes += [(("servers", id, key), new) for id in updates for key, new in updates[id].items()]
            async with history.recording(home, origins):
                await asyncio.to_thread(editing.put_all, home.config, changes)
            undo.pop_all()
            settings.reload()

    @admin.tool(**(OPERATOR | {"capabilities": ["execute"], "unrecorded": ["entries", "secrets", "origins"]}))
    async def import_servers(
        ctx: RibContext,
        entries: dict[str, Json],
        secrets: dict[str, str],
        copies: list[tuple[Path, Path]],
        origins: list[Imported],
        start: list[str],
        updates: dict[str, Json] | None = None,
    ) -> Json:
        """Add servers and secrets and update entries, all or none. Then list the tools of `start`."""
        servers = core.features[ServersFeature].servers
        try:
            await uncancellable(write(entries, updates or {}, secrets, copies, origins, ctx.caller.env))
        except Refusal as refusal:
            raise Refusal(refusal.code, f"Nothing was imported. {refusal.message}", refusal.remedy) from None
        listed = await try_all(ctx, servers, home, start)
        cost = ListCost.of(core.registry, ctx.caller).describe()
        return {"added": list(entries), "secrets": list(secrets), "listed": listed, "context": cost}

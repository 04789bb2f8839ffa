"""The commands that list, add, remove, enable and restart servers, and read their logs."""

import asyncio
import re
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Annotated, Protocol, runtime_checkable

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Tool
from keelson_mcp.core import Core
from keelson_mcp.database import disk_reserve
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers.commands.trial import in_own_project
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.server import EMPTY, Server


class Supervised(Protocol):
    """A process that is not a server, but has a log and can be restarted: an installed rib."""

    @property
    def log(self) -> ServerLog: ...

    async def restart(self, caller: Caller) -> Mapping[str, Tool]: ...


@runtime_checkable
class Supervisor(Protocol):
    """A feature that has such processes."""

    def supervised(self, id: str) -> Supervised | None: ...


def _summary(server: Server, caller: Caller) -> Json:
    """It names only the program or the remote host, since arguments and URLs may hold keys."""
    from keelson_mcp.features.servers.proposals.recipes import invocation

    entry, listing = server.entry, server.listing(caller)
    address = re.sub(r"(?<=://)(?:[^/]*@)?([^/?#]*).*", r"\1", entry.url or "")
    return {
        "id": server.key,
        "enabled": entry.enabled,
        "state": server.describe(caller)["state"],
        "tools": None if listing is EMPTY else len(listing.tools),
        "runs": invocation(entry.command, entry.args).program if entry.command else address,
    }


def declare(rib: Rib, core: Core, servers: Servers) -> None:
    settings, vault, writers = core.settings, core.vault, core.guardian.writers

    def supervised(id: str) -> Supervised | None:
        found = (feature.supervised(id) for feature in core.features if isinstance(feature, Supervisor))
        return next(filter(None, found), None)

    one_edit_at_a_time = asyncio.Lock()

    @rib.tool(operator_only=True, unrecorded=["env", "url", "headers", "secrets"])
    async def add_server(
        ctx: RibContext,
        id: str,
        entry: Json,
        env: dict[str, str] | None = None,
        url: str | None = None,
        headers: dict[str, str] | None = None,
        secrets: dict[str, str] | None = None,
    ) -> Json:
        """Write a server to the config, and its secrets to the vault. What may hold keys is given apart."""
        from keelson_mcp.settings import editing

        if supervised(id):
            raise Refusal("duplicate_id", f"The id {id!r} is taken by a rib.", "Choose another.")
        async with one_edit_at_a_time, AsyncExitStack() as undo:
            for name, value in (secrets or {}).items():
                if name in vault.names():
                    raise Refusal("plan_outdated", f"The secret {name} was set just now.", "Add it again.")
                await vault.set(name, value, ctx.caller.env)
                undo.push_async_callback(vault.remove, name, ctx.caller.env)
            unrecorded = {"url": url, "headers": headers, "env": env}
            complete = entry | {key: value for key, value in unrecorded.items() if value}
            await asyncio.to_thread(editing.add_server, core.home.config, id, complete)
            undo.pop_all()
            settings.reload()
        return {"id": id, "config": str(core.home.config)}

    @rib.tool(operator_only=True, traits=["uses_reserve"])
    async def remove_server(ctx: RibContext, id: str) -> Json:
        """Take a server out of the config and stop it. Its private home is kept."""
        from keelson_mcp.settings import editing

        async with one_edit_at_a_time:
            servers.current(id, ctx.caller)
            try:
                await asyncio.to_thread(editing.remove_server, core.home.config, id)
            except Refusal:
                with disk_reserve.released(core.home):  # It may be this server that filled the disk.
                    editing.remove_server(core.home.config, id)
            settings.reload()
        data = core.home.server_home(id)
        return {"id": id, "kept": str(data) if data.exists() else None}

    @rib.tool(**OPERATOR)
    async def enable_server(ctx: RibContext, id: str, enabled: bool) -> Json:
        """Turn a server on or off. Its entry, data and secrets stay."""
        from keelson_mcp.settings import editing

        async with one_edit_at_a_time:
            server = servers.current(id, ctx.caller)
            if server.key not in settings.config.servers:
                remedy = "Set `enabled` in that project's .keelson/config.toml, then run `keelson-mcp trust`."
                raise Refusal("config_not_editable", f"The server {id} is a project's own.", remedy)
            if changed := server.entry.enabled != enabled:
                keys = ("servers", id, "enabled")
                await asyncio.to_thread(editing.put, core.home.config, keys, None if enabled else False)
                settings.reload()
        return {"id": id, "enabled": enabled, "changed": changed}

    @rib.tool(operator_only=True, read_only=True)
    async def list_servers(ctx: RibContext) -> Json:
        """Every server, with its state and what it runs. None is started."""
        settings.reload_or_refuse()
        here = servers.of(ctx.caller).values()
        ordered = sorted(servers, key=lambda server: server.key)
        return {"servers": [_summary(each, ctx.caller) | {"here": each in here} for each in ordered]}

    @rib.tool(**OPERATOR | {"capabilities": ["execute"], "traits": ["uses_reserve"]})
    async def restart_server(ctx: RibContext, id: str) -> Json:
        """Stop a server's processes, forget its failures, and list its tools afresh."""
        if process := supervised(id):
            writers.unblock(core.home.rib_data(id))
            return {"id": id, "tools": list(await process.restart(ctx.caller))}
        server = servers.current(id, ctx.caller)
        with in_own_project(servers, server, ctx.caller) as caller:
            writers.unblock(core.home.server_home(server.key))
            return {"id": id, "tools": list(await server.restart(caller))}

    @rib.tool(operator_only=True, read_only=True, max_output=MAX_MESSAGE_BYTES)
    async def server_logs(ctx: RibContext, id: str, lines: Annotated[int, Field(ge=1)] = 100) -> Json:
        """The last lines that a server wrote to stderr."""
        return {"id": id, "lines": (supervised(id) or servers.get(id, ctx.caller)).log.tail(lines)}

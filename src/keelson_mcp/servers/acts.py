"""The operator's acts on servers: add, remove, restart, and read a log."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Annotated, Protocol

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Tool
from keelson_mcp.servers.fleet import Servers
from keelson_mcp.servers.log import Log
from keelson_mcp.settings.loader import Settings

# A listing is bounded by the server's own `startup_timeout`, which this must not cut short.
_LISTING_SECONDS = 3600


class Supervised(Protocol):
    """What is no server, but has a log and can be restarted: an installed rib."""

    @property
    def log(self) -> Log: ...

    async def restart(self, caller: Caller) -> Mapping[str, Tool]: ...


def declare(
    rib: Rib, settings: Settings, servers: Servers, other: Callable[[str], Supervised | None]
) -> None:
    one_edit_at_a_time = asyncio.Lock()

    @rib.tool(
        operator_only=True,
        capabilities=["execute"],
        timeout=_LISTING_SECONDS,
        unrecorded=["env", "url", "headers"],
    )
    async def add_server(
        ctx: RibContext,
        id: str,
        entry: Json,
        env: dict[str, str] | None = None,
        url: str | None = None,
        headers: dict[str, str] | None = None,
        start: bool = True,
    ) -> Json:
        """Write a server's entry to the config, and list its tools. What may hold keys is given apart."""
        from keelson_mcp.settings import editing

        if other(id):
            raise Refusal("duplicate_id", f"The id {id!r} is taken by a rib.", "Choose another.")
        async with one_edit_at_a_time:
            apart = {"url": url, "headers": headers, "env": env}
            whole = entry | {key: value for key, value in apart.items() if value}
            await asyncio.to_thread(editing.add_server, settings.home.config, id, whole)
            settings.reload()
        try:
            tools = await servers.get(id).restart(ctx.caller) if start else []
        except Refusal as failure:
            raise Refusal(
                failure.code,
                f"Added {id!r} to {settings.home.config}, but its tools could not be listed.\n{failure}",
                f"To undo the addition, run `keelson-mcp remove {id}`.",
            ) from None
        return {"id": id, "config": str(settings.home.config), "tools": list(tools)}

    @rib.tool(operator_only=True)
    async def remove_server(ctx: RibContext, id: str) -> Json:
        """Take a server out of the config and stop it. Its private home is kept."""
        from keelson_mcp.settings import editing

        async with one_edit_at_a_time:
            servers.current(id, ctx.caller)
            await asyncio.to_thread(editing.remove_server, settings.home.config, id)
            settings.reload()
        data = settings.home.server_home(id)
        return {"id": id, "kept": str(data) if data.exists() else None}

    @rib.tool(operator_only=True, capabilities=["execute"], timeout=_LISTING_SECONDS)
    async def restart_server(ctx: RibContext, id: str) -> Json:
        """Stop a server's processes, forget its failures, and list its tools afresh."""
        server = other(id) or servers.current(id, ctx.caller)
        return {"id": id, "tools": list(await server.restart(ctx.caller))}

    @rib.tool(operator_only=True, read_only=True, max_output=MAX_MESSAGE_BYTES)
    async def server_logs(ctx: RibContext, id: str, lines: Annotated[int, Field(ge=1)] = 100) -> Json:
        """The last lines that a server wrote to stderr."""
        return {"id": id, "lines": (other(id) or servers.get(id, ctx.caller)).log.tail(lines)}

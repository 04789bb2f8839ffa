"""The Servers page. What it shows is built in `page_views`, which is imported on first use."""

import asyncio
import os
import shlex
import time
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers import memory_use
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.status import report

LOG_LINES = 200


def declare(rib: Rib, core: Core, configured: Servers) -> None:
    overview = rib.block("servers", title="Servers", follows="rib:host:clock")
    detail = rib.block("server", title="Server", follows="rib:host:clock")
    rib.surface("servers", overview, title="Servers")
    rib.surface("servers-one", detail, title="Server")

    @rib.snapshot("rib:host:clock", every=1)
    async def clock(ctx: RibContext) -> int:
        return int(time.time())

    async def memory_of(servers: list[Json]) -> dict[int, int]:
        pids = [process["pid"] for server in servers for process in server["processes"] if "pid" in process]
        return await asyncio.to_thread(memory_use.measure, os.getpid(), pids)

    @overview.read(**OPERATOR)
    async def servers(ctx: RibContext) -> Any:
        from keelson_mcp.features.servers import page_views

        status = await report(core, ctx.caller)
        return page_views.overview(status, await memory_of(status["servers"]))

    @detail.read(**OPERATOR)
    async def server(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.servers import page_views

        if not (found := [s for s in configured.describe(ctx.caller) if s["key"] == id]):
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", "It may have been removed.")
        log = await core.executor.call(
            ctx.call.nested("mcp__host__server_logs", {"id": id, "lines": LOG_LINES})
        )
        return page_views.detail(found[0], await memory_of(found), log["structuredContent"]["lines"])

    @overview.action(
        title="Restart",
        consequence="Stops its processes, for every agent. Calls in flight fail, and what it held is lost.",
        **OPERATOR,
    )
    async def restart(ctx: RibContext, server: str) -> None:
        await core.executor.call(ctx.call.nested("mcp__host__restart_server", {"id": server}))

    # This block is on no surface, so each action appears only where a view names it.
    answers = rib.block("sandbox", title="Sandbox")

    async def answer(ctx: RibContext, server: str, options: str, **more: object) -> None:
        try:
            option, *value = shlex.split(options)[:2]
        except ValueError:
            raise Refusal("bad_arguments", "Give an option of `keelson-mcp grant`, and its value.") from None
        arguments: Json = {"id": server, "read": [], "write": [], "network": [], **more}
        arguments |= {option[2:].replace("-", "_"): value or True, "to_be_made": True}
        await core.executor.call(ctx.call.nested("mcp__host__grant", arguments))

    @answers.action(
        title="Allow", consequence="The server has this in every project, from its next call on.", **OPERATOR
    )
    async def allow(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options)

    @answers.action(
        title="Allow in this project",
        consequence="The server has this in that one project, from its next call on.",
        **OPERATOR,
    )
    async def allow_here(ctx: RibContext, server: str, options: str, project: str) -> None:
        await answer(ctx, server, options, project=project)

    @answers.action(
        title="Allow credentials",
        consequence="These are credentials: the server can then act as you wherever they are accepted.",
        **OPERATOR,
    )
    async def allow_credentials(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options)

    @answers.action(title="Decline", consequence="It stays denied, and is not mentioned again.", **OPERATOR)
    async def decline(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options, decline=True)

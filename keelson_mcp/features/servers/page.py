"""The Servers page. What it shows is built in `page_views`, which is imported on first use."""

import asyncio
import os
import shlex
import time
from typing import Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.servers import memory_use
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.status import report

Access = Literal["read", "write", "network"]
Target = Annotated[
    str, Field(description="A path that starts with /, ~ or ${project}. For network, a host or all.")
]
OnlyProject = Annotated[
    str, Field(description="The folder of the only project that gets the path. All get credentials.")
]


def declare(rib: Rib, core: Core, configured: Servers) -> None:
    overview = rib.block("servers", title="Servers", follows="rib:host:clock")
    detail = rib.block("server", title="Server", follows="rib:host:clock")
    rib.surface("servers", overview, title="Servers")
    rib.surface("servers-one", detail, title="Server")

    @rib.snapshot("rib:host:clock", every=1)
    async def clock(ctx: RibContext) -> int:
        return int(time.time())

    def with_command(server: Json, ctx: RibContext) -> Json:
        """`status` leaves that out, since people paste its report."""
        from keelson_mcp.features.servers.display import command_or_url

        entry = configured.get(server["key"]).entry
        return server | {"runs": command_or_url(entry, ctx.caller.env, core.redactor.records)}

    async def memory_of(servers: list[Json]) -> dict[int, int]:
        pids = [process["pid"] for server in servers for process in server["processes"] if "pid" in process]
        return await asyncio.to_thread(memory_use.measure, os.getpid(), pids)

    @overview.read(**OPERATOR)
    async def servers(ctx: RibContext) -> Any:
        from keelson_mcp.features.servers import page_views

        status = await report(core, ctx.caller)
        status["servers"] = [with_command(each, ctx) for each in status["servers"]]
        return page_views.overview(status, await memory_of(status["servers"]))

    @detail.read(**OPERATOR)
    async def server(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.servers import page_views

        if not (found := [with_command(s, ctx) for s in configured.describe(ctx.caller) if s["key"] == id]):
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", "It may have been removed.")
        log = await core.executor.call(
            ctx.call.nested("mcp__host__server_logs", {"id": id, "lines": page_views.LOG_LINES + 1})
        )
        return page_views.detail(found[0], await memory_of(found), log["structuredContent"]["lines"])

    @overview.action(
        title="Restart",
        consequence="Stops its processes, for every agent. Calls in flight fail, and what it held is lost.",
        **OPERATOR,
    )
    async def restart(ctx: RibContext, server: str) -> None:
        await core.executor.call(ctx.call.nested("mcp__host__restart_server", {"id": server}))

    async def set_enabled(ctx: RibContext, server: str, enabled: bool) -> None:
        arguments = {"id": server, "enabled": enabled}
        await core.executor.call(ctx.call.nested("mcp__host__enable_server", arguments))

    @overview.action(title="Enable", consequence="Agents get its tools again.", **OPERATOR)
    async def enable(ctx: RibContext, server: str) -> None:
        await set_enabled(ctx, server, True)

    @overview.action(
        title="Disable",
        consequence="Stops it, and takes its tools from every agent. Its entry, data and secrets stay.",
        **OPERATOR,
    )
    async def disable(ctx: RibContext, server: str) -> None:
        await set_enabled(ctx, server, False)

    async def change_sandbox(ctx: RibContext, server: str, changes: Json) -> None:
        arguments = {"id": server, "read": [], "write": [], "network": []} | changes
        await core.executor.call(ctx.call.nested("mcp__host__grant", arguments))

    @overview.action(
        title="Grant",
        consequence="The server has this from its next call on. Given credentials, it can act as you.",
        **OPERATOR,
    )
    async def grant(
        ctx: RibContext, server: str, access: Access, target: Target, project: OnlyProject = ""
    ) -> None:
        await change_sandbox(ctx, server, _grant(access, target, project))

    @overview.action(title="Revoke", consequence="The server lacks this from its next call on.", **OPERATOR)
    async def revoke(
        ctx: RibContext, server: str, access: Access, target: Target, project: OnlyProject = ""
    ) -> None:
        await change_sandbox(ctx, server, _grant(access, target, project) | {"revoke": True})

    # This block is on no surface, so each action appears only where a view names it.
    answers = rib.block("sandbox", title="Sandbox")

    async def answer(ctx: RibContext, server: str, options: str, **more: object) -> None:
        try:
            option, *value = shlex.split(options)[:2]
        except ValueError:
            raise Refusal("bad_arguments", "Give an option of `keelson-mcp grant`, and its value.") from None
        changes = {option[2:].replace("-", "_"): value or True, "to_be_made": True}
        await change_sandbox(ctx, server, changes | more)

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


def _grant(access: Access, target: str, project: str) -> Json:
    """The form's values as arguments of `grant`. A browser has no folder for a relative path to start in."""
    target, folder = target.strip(), os.path.expanduser(project.strip())
    if access == "network" and folder:
        raise Refusal("bad_arguments", "A host is granted in every project.", "Leave the project empty.")
    if access != "network" and not target.startswith(("/", "~", "${")):
        message = f"The path {target[:200]!r} is relative."
        raise Refusal("bad_arguments", message, "Start it with /, ~ or ${project}.")
    if folder and not (os.path.isabs(folder) and os.path.isdir(folder)):
        raise Refusal("bad_arguments", f"There is no folder {project[:200]!r}.", "Give its full path.")
    return {access: [target], "project": folder or None}

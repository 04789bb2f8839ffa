"""The built-in pages, declared as any rib's are. What they look like is `boards`' business.

Their reads return `Any`, and import the views when called, so that a host nobody looks at pays for neither.
"""

import asyncio
import os
import shlex
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.payload import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Spec
from keelson_mcp.store import audit, history
from keelson_mcp.store.chain import Status
from keelson_mcp.store.database import read
from keelson_mcp.store.ledger import Ledger
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.registry import Registry

Report = Callable[[Caller], Awaitable[Json]]

# What a page calls has a time limit of its own, which the page must not cut short.
PAGE: Options = {"operator_only": True, "max_output": MAX_MESSAGE_BYTES, "timeout": 3600}
LOG_LINES = 200
MAX_CALLS = 1000


def declare(rib: Rib, report: Report, registry: Registry, executor: Executor, ledger: Ledger) -> None:
    """MCP clients can read any snapshot, so those that these pages follow hold only a number."""
    _servers(rib, report, executor)
    _tools(rib, registry, executor)
    _ledger(rib, ledger)


def _servers(rib: Rib, report: Report, executor: Executor) -> None:
    every = rib.block("servers", title="Servers", follows="rib:host:clock")
    one = rib.block("server", title="Server", follows="rib:host:clock")
    rib.surface("servers", every, title="Servers")
    rib.surface("servers-one", one, title="Server")

    @rib.snapshot("rib:host:clock", every=1)
    async def clock(ctx: RibContext) -> int:
        return int(time.time())

    async def measured(servers: list[Json]) -> dict[int, int]:
        from keelson_mcp.viewer import footprint

        pids = [process["pid"] for server in servers for process in server["processes"] if "pid" in process]
        return await asyncio.to_thread(footprint.measure, os.getpid(), pids)

    @every.read(**PAGE)
    async def servers(ctx: RibContext) -> Any:
        from keelson_mcp.viewer.boards import servers

        status = await report(ctx.caller)
        return servers.overview(status, await measured(status["servers"]))

    @one.read(**PAGE)
    async def server(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.viewer.boards import servers

        if not (found := [s for s in (await report(ctx.caller))["servers"] if s["key"] == id]):
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", "It may have been removed.")
        log = await executor.call(ctx.call.nested("mcp__host__server_logs", {"id": id, "lines": LOG_LINES}))
        return servers.detail(found[0], await measured(found), log["structuredContent"]["lines"])

    @every.action(
        title="Restart",
        consequence="Stops its processes, for every agent. Calls in flight fail, and what it held is lost.",
        **PAGE,
    )
    async def restart(ctx: RibContext, server: str) -> None:
        await executor.call(ctx.call.nested("mcp__host__restart_server", {"id": server}))

    # On no surface, so that each is offered only where the view names it.
    answers = rib.block("sandbox", title="Sandbox")

    async def answer(ctx: RibContext, server: str, options: str, **more: object) -> None:
        try:
            option, *value = shlex.split(options)[:2]
        except ValueError:
            raise Refusal("bad_arguments", "Give an option of `keelson-mcp grant`, and its value.") from None
        asked: Json = {"id": server, "read": [], "write": [], "network": [], **more}
        asked |= {option[2:].replace("-", "_"): value or True, "to_be_made": True}
        await executor.call(ctx.call.nested("mcp__host__grant", asked))

    @answers.action(
        title="Allow", consequence="The server has this in every project, from its next call on.", **PAGE
    )
    async def allow(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options)

    @answers.action(
        title="Allow in this project",
        consequence="The server has this in that one project, from its next call on.",
        **PAGE,
    )
    async def allow_here(ctx: RibContext, server: str, options: str, project: str) -> None:
        await answer(ctx, server, options, project=project)

    @answers.action(
        title="Allow credentials",
        consequence="These are credentials: the server can then act as you wherever they are accepted.",
        **PAGE,
    )
    async def allow_credentials(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options)

    @answers.action(title="Decline", consequence="It stays denied, and is not mentioned again.", **PAGE)
    async def decline(ctx: RibContext, server: str, options: str) -> None:
        await answer(ctx, server, options, decline=True)


def _tools(rib: Rib, registry: Registry, executor: Executor) -> None:
    every = rib.block("tools", title="Tools", follows="rib:host:tools")
    one = rib.block("tool", title="Tool")
    rib.surface("tools", every, title="Tools")
    rib.surface("tools-one", one, title="Tool")
    changes = 0

    def changed() -> None:
        nonlocal changes
        changes += 1

    registry.changed.subscribe(changed)

    @rib.snapshot("rib:host:tools", every=1)
    async def count(ctx: RibContext) -> int:
        return changes

    async def listed(name: str, caller: Caller) -> Spec:
        spec = (await registry.resolve(name, caller)).spec
        if spec.operator_only:
            raise Refusal("unknown_tool", f"{name} is an act, not a tool.", "Use the command line for it.")
        return spec

    @every.read(**PAGE)
    async def tools(ctx: RibContext, search: str = "") -> Any:
        from keelson_mcp.viewer.boards import tools

        await registry.explore(ctx.caller, patience=0)  # The page fills as each server is listed.
        return tools.listing([tool.spec for tool in registry.tools(ctx.caller)], search)

    @one.read(**PAGE)
    async def tool(ctx: RibContext, name: str) -> Any:
        from keelson_mcp.viewer.boards import tools

        return tools.detail(await listed(name, ctx.caller))

    @one.action(
        title="Call",
        consequence="Calls the tool for real, as an agent would. The call goes into the ledger.",
        # The call itself records its arguments, and knows which of them are secret.
        **(PAGE | {"unrecorded": ["arguments"]}),
    )
    async def call(ctx: RibContext, name: str, arguments: Json) -> Any:
        from keelson_mcp.viewer.boards import tools

        await listed(name, ctx.caller)
        made = ctx.call.nested(name, arguments)
        return tools.outcome(await executor.call(made), made)


def _ledger(rib: Rib, ledger: Ledger) -> None:
    # Verifying reads many rows, so it follows nothing.
    chain = rib.block("chain", title="Chain")
    calls = rib.block("calls", title="Calls", follows="rib:host:ledger")
    one = rib.block("trace", title="Trace", follows="rib:host:ledger")
    rib.surface("ledger", chain, calls, title="Ledger")
    rib.surface("ledger-trace", one, title="Trace")

    @rib.snapshot("rib:host:ledger", every=0.5)
    async def head(ctx: RibContext) -> int:
        return ledger.anchor.latest.id

    async def recent(wanted: history.Filter, limit: int) -> list[Json]:
        running = ledger.running
        return await read(ledger.path, lambda db: history.recent(db, wanted, limit, running))

    @chain.read(**PAGE)
    async def verify(ctx: RibContext) -> Any:
        from keelson_mcp.viewer.boards import calls

        try:
            return calls.verified(await audit.verify(ledger, newest=calls.CHECKED_ROWS))
        except Refusal as refusal:
            return calls.broken(refusal)

    @calls.read(**PAGE)
    async def listing(
        ctx: RibContext,
        tool: Annotated[str, Field(description="Part of a name, or a glob pattern.")] = "",
        actor: Annotated[str, Field(description="Part of a caller's name, or a glob pattern.")] = "",
        status: Literal[Status, "running", "event"] | None = None,
        limit: Annotated[int, Field(ge=1, le=MAX_CALLS)] = 50,
    ) -> Any:
        from keelson_mcp.viewer.boards import calls

        wanted = history.Filter(_pattern(tool), _pattern(actor), status=status)
        return calls.listing(await recent(wanted, limit), filtered=wanted != history.Filter())

    @one.read(**PAGE)
    async def trace(ctx: RibContext, trace: str, call: Annotated[int, Field(ge=0, lt=2**63)] = 0) -> Any:
        from keelson_mcp.viewer.boards import calls

        if not (found := await recent(history.Filter(trace=trace), MAX_CALLS)):
            raise Refusal(
                "unknown_trace", f"The ledger has no trace {trace[:64]!r}.", "It may have been pruned."
            )
        return calls.trace(
            found, await read(ledger.path, lambda db: history.show(db, call or found[-1]["id"]))
        )


def _pattern(typed: str) -> str | None:
    text = typed.strip()
    return text if set(text) & set("*?[") else f"*{text}*" if text else None

"""The Tools page. What it shows is built in `tools_views`, which is imported on first use."""

from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.parameters import Cursor
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import Spec
from keelson_mcp.feature import OPERATOR
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.policy.approvals import Approvals
from keelson_mcp.tools.registry import Registry


def declare(rib: Rib, registry: Registry, executor: Executor, approvals: Approvals) -> None:
    every = rib.block("tools", title="Tools", follows="rib:host:tools")
    one = rib.block("tool", title="Tool", follows="rib:host:tools")
    rib.surface("tools", every, title="Tools")
    rib.surface("tools-one", one, title="Tool")
    changes = 0

    def changed() -> None:
        nonlocal changes
        changes += 1

    registry.changed.subscribe(changed)

    @rib.snapshot("rib:host:tools", every=1)
    async def count(ctx: RibContext) -> int:
        return changes + approvals.changes

    async def find_tool(name: str, caller: Caller) -> Spec:
        spec = (await registry.resolve(name, caller)).spec
        if spec.operator_only:
            raise Refusal(
                "unknown_tool", f"{name} is an operator command, not a tool.", "Use the command line for it."
            )
        return spec

    @every.read(**OPERATOR)
    async def tools(ctx: RibContext, search: str = "", offset: Cursor = 0) -> Any:
        from keelson_mcp.features.admin.pages import tools_views

        await registry.prefetch(ctx.caller, timeout=0)  # The page fills as each server is listed.
        return tools_views.listing([tool.spec for tool in registry.tools(ctx.caller)], search, offset)

    @one.read(**OPERATOR)
    async def tool(ctx: RibContext, name: str) -> Any:
        from keelson_mcp.features.admin.pages import tools_views

        spec = await find_tool(name, ctx.caller)
        held = [question for question in approvals.questions if ctx.caller.actor in question.callers]
        return tools_views.detail(spec, held)

    @one.action(
        title="Call",
        consequence="Calls the tool for real, as an agent would. The call goes into the ledger.",
        # The call itself records its arguments, and knows which of them are secret.
        **(OPERATOR | {"unrecorded": ["arguments"]}),
    )
    async def call(ctx: RibContext, name: str, arguments: Json) -> Any:
        from keelson_mcp.features.admin.pages import tools_views

        await find_tool(name, ctx.caller)
        nested = ctx.call.nested(name, arguments)
        return tools_views.outcome(await executor.call(nested), nested)

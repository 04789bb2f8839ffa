"""Sets up `mcp__host__run_script`. The runner is loaded on first use."""

import asyncio
from contextlib import AsyncExitStack
from typing import Annotated

from pydantic import Field

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import RESULT
from keelson_mcp.core import Core
from keelson_mcp.features.scripts import limits


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    slots = asyncio.Semaphore(limits.SCRIPTS_AT_ONCE)

    # Its value may be a copy of a result that the ledger must not hold.
    @admin.tool(traits=["runs_scripts"], unrecorded=[RESULT], timeout=limits.TOTAL_SECONDS)
    async def run_script(ctx: RibContext, code: Annotated[str, Field(max_length=limits.CODE_LENGTH)]) -> str:
        """Run Python that calls tools, to chain calls or filter large results. Only the last expression's
        value is returned. `await call("mcp__ID__TOOL", {...})` gives the structured result, or else the
        text, and raises RuntimeError on failure. Has json, re and asyncio.gather; no files or network."""
        from keelson_mcp.features.scripts.runner import ScriptRun

        if not core.settings.config.expose.scripts:  # The operator can call a tool that is not listed.
            remedy = "Set `scripts = true` under [expose] in config.toml."
            raise Refusal("denied", "Scripts are turned off.", remedy)
        async with slots:
            return await ScriptRun(core, ctx.call).run(code)

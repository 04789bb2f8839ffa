"""Declares the viewer's Usage page. Its views are loaded when it is first read."""

from typing import Any

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.features.models.usage.commands import OPTIONS, Window, report


def declare(admin: Rib, core: Core) -> None:
    # The report reads every row, so the page does not refresh by itself.
    block = admin.block("usage", title="Usage")
    admin.surface("usage", block, title="Usage")

    @block.read(**OPTIONS)
    async def board(ctx: RibContext, window: Window = "7d") -> Any:
        from keelson_mcp.features.models.usage.views import board

        return board(await report(core, ctx.caller, window, ["provider", "model", "workflow", "project"]))

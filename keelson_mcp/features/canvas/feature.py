"""Sets up the canvas tools and the Canvas page."""

from contextlib import AsyncExitStack

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.features.canvas import page, tools
from keelson_mcp.features.canvas.store import PageStore


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    store = PageStore(core.db)
    tools.declare(admin, store, core.redactor)
    page.declare(admin, store)

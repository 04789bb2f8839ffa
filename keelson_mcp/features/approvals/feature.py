"""Sets up `keelson-mcp approval` and the Approvals page."""

from contextlib import AsyncExitStack

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.features.approvals import commands, page


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    commands.declare(admin, core.approvals)
    page.declare(admin, core.approvals, core.features)

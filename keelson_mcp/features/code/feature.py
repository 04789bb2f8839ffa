"""Sets up the tools `mcp__code__*`."""

from contextlib import AsyncExitStack

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.features.code import file_tools
from keelson_mcp.features.code.checks import tools as check_tools
from keelson_mcp.features.code.index import tools as index_tools
from keelson_mcp.features.code.shared import CodeTools


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    shared = CodeTools(core, await stack.enter_async_context(AsyncExitStack()))
    await file_tools.recover(shared)
    rib = Rib("code", title="Code")
    file_tools.declare(rib, shared)
    indexes = index_tools.declare(rib, shared)
    check_tools.declare(rib, shared, indexes)
    core.add_rib(rib, stack)

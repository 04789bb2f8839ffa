"""Sets up the tools `mcp__code__*`."""

from contextlib import AsyncExitStack

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.features.code import check_tools, file_tools, index_tools, reference_tools
from keelson_mcp.features.code.services import CodeServices


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    services = CodeServices(core, await stack.enter_async_context(AsyncExitStack()))
    # Roll back an edit that the last host died in. Usually there is none, and the editor is not loaded.
    if any(services.journal.glob("open/*")):
        await services.editor.recover()
    rib = Rib("code", title="Code")
    file_tools.declare(rib, services)
    index_tools.declare(rib, services)
    reference_tools.declare(rib, services)
    check_tools.declare(rib, services)
    core.add_rib(rib, stack)

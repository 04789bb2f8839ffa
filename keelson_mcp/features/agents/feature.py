"""Sets up `import`, `connect` and `disconnect`."""

from contextlib import AsyncExitStack

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.features.agents.connect import commands as connect_commands
from keelson_mcp.features.agents.importing import commands as import_commands


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> None:
    import_commands.declare(admin, core)
    connect_commands.declare(admin, core)

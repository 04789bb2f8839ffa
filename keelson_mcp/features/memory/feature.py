"""Sets up memory. Its service and its index are loaded on first use."""

from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Feature
from keelson_mcp.features.memory import commands, page, tools
from keelson_mcp.features.memory.client import MemoryClient
from keelson_mcp.features.memory.handshake import HandshakeInstructions
from keelson_mcp.system.lazy import Lazy
from keelson_mcp.tools.rib_services import Serving

if TYPE_CHECKING:
    from keelson_mcp.features.memory.index import MemoryIndex
    from keelson_mcp.features.memory.service import MemoryService


@dataclass
class MemoryFeature(Feature):
    client: MemoryClient
    """For other features. Its calls pass the policies and are recorded."""
    service: "Lazy[MemoryService]"
    """Direct access to the store, without policies or recording."""
    index: "Lazy[MemoryIndex]"
    handshake: HandshakeInstructions

    def instructions(self, caller: Caller) -> str:
        return self.handshake.paragraph(caller)

    def may_cache_instructions(self, caller: Caller) -> bool:
        return self.handshake.may_cache(caller)


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> MemoryFeature:
    on_demand = await stack.enter_async_context(AsyncExitStack())

    @Lazy
    def index() -> "MemoryIndex":
        from keelson_mcp.features.memory.index import MemoryIndex

        made = MemoryIndex(core.db, core.embedder())
        on_demand.push_async_callback(made.close)
        return made

    @Lazy
    def service() -> "MemoryService":
        from keelson_mcp.features.memory.service import MemoryService

        return MemoryService(core, index())

    client = MemoryClient(core.executor, service)

    @core.services.provide
    async def remember(call: Serving, /, text: str, type: str, scope: str | None) -> Json:
        return await client.use(call, "remember", text=text, type=type, scope=scope)

    @core.services.provide
    async def recall(call: Serving, /, query: str, limit: int) -> Any:
        return (await client.use(call, "recall", query=query, limit=limit))["items"]

    core.add_rib(tools.rib(service), stack)
    commands.declare(admin, core, service, index)
    page.declare(admin, core, service, index)
    handshake = HandshakeInstructions(core)
    stack.callback(core.registry.changed.subscribe(handshake.ribs_changed))
    stack.callback(core.trust.changed.subscribe(handshake.trust_changed))
    return MemoryFeature(client, service, index, handshake)

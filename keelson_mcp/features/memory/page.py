"""The Memory page. What it shows is built in `views`, which is imported on first use."""

from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.memory import Standing
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.memory.commands import OPTIONS, PAGE, scopes
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.memory.service import MemoryService

KEY = "rib:host:memory"


def declare(rib: Rib, service: "Lazy[MemoryService]") -> None:
    every = rib.block("memories", title="Memory", follows=KEY)
    one = rib.block("memory", title="Entry", follows=KEY)
    rib.surface("memory", every, title="Memory")
    rib.surface("memory-one", one, title="Entry")

    @rib.snapshot(KEY, every=0.5)
    async def count(ctx: RibContext) -> int:
        # Any MCP client may read this, so it must not load the service.
        return service.loaded.changes if service.loaded else 0

    @every.read(**OPTIONS)
    async def listing(
        ctx: RibContext, search: str = "", standing: Standing | None = None, all_projects: bool = False
    ) -> Any:
        from keelson_mcp.features.memory import views

        found = await service().newest(scopes(ctx, all_projects), PAGE + 1, standing, search.strip())
        return views.listing(found[:PAGE], f"The newest {PAGE}" if len(found) > PAGE else None)

    @one.read(**OPTIONS)
    async def entry(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.memory import views

        found = service().store.find(id)
        return views.detail(found, service().store.touches(found))

    def standing_action(name: str, standing: Standing, consequence: str) -> None:
        @one.action(name=name, title=name.title(), consequence=consequence, **OPTIONS)
        async def action(ctx: RibContext, id: str) -> None:
            service().set_standing(id, standing, ctx.caller)

    standing_action(
        "promote", "instruction", "Agents are told that you confirmed it. It goes into every prompt."
    )
    standing_action("demote", "evidence", "Agents recall it as unverified evidence.")
    standing_action("restrict", "restricted", "It is kept for you alone: no agent recalls it.")
    standing_action("reject", "rejected", "No agent recalls it, and one that writes it again is told so.")

    @one.action(
        title="Forget", consequence="Erases its text, from the ledger too. There is no undo.", **OPTIONS
    )
    async def forget(ctx: RibContext, id: str) -> Any:
        await service().forget(id, ctx.caller)
        return {"surface": "memory"}

"""The Memory page. What it shows is built in `views`, which is imported on first use."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.memory import MAX_QUERY, Standing
from keelson_mcp.contract.parameters import Cursor
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.features.memory.commands import OPTIONS, scopes
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.memory.index import MemoryIndex
    from keelson_mcp.features.memory.service import MemoryService

KEY = "rib:host:memory"
_EQUALS_TOO = "This also applies to the entries with the same text, even to an instruction."


def declare(rib: Rib, core: Core, service: "Lazy[MemoryService]", index: "Lazy[MemoryIndex]") -> None:
    every = rib.block("memories", title="Memory", follows=KEY)
    one = rib.block("memory", title="Entry", follows=KEY)
    rib.surface("memory", every, title="Memory")
    rib.surface("memory-one", one, title="Entry")

    @rib.snapshot(KEY, every=0.5)
    async def count(ctx: RibContext) -> int:
        # Any MCP client may read this, so it must not load the service.
        return service.loaded.changes if service.loaded else 0

    @every.read(**OPTIONS)
    async def entries(
        ctx: RibContext,
        search: Annotated[str, Field(max_length=MAX_QUERY)] = "",
        standing: Standing | None = None,
        all_projects: bool = False,
        offset: Cursor = 0,
    ) -> Any:
        from keelson_mcp.features.memory import listing, views

        where = scopes(ctx, all_projects)
        if search.strip():
            found = await listing.search(core, index(), ctx.caller, search, where, standing)
        else:
            found = listing.Found(await listing.newest(core, where, standing))
        return views.listing(service().store, found, offset)

    @one.read(**OPTIONS)
    async def entry(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.memory import views

        return views.detail(service().store, service().store.find(id))

    def standing_action(name: str, standing: Standing, consequence: str) -> None:
        @one.action(name=name, title=name.title(), consequence=consequence, **OPTIONS)
        async def action(ctx: RibContext, id: str) -> None:
            service().set_standing(id, standing, ctx.caller)

    standing_action(
        "promote",
        "instruction",
        "Agents are told that you confirmed it. It goes into every prompt, and to each agent that connects.",
    )
    standing_action("demote", "evidence", "Agents recall it as unverified evidence.")
    standing_action("restrict", "restricted", f"It is kept for you alone: no agent recalls it. {_EQUALS_TOO}")
    standing_action(
        "reject", "rejected", f"No agent recalls it, and one that writes it again is told so. {_EQUALS_TOO}"
    )

    @one.action(
        title="Forget",
        consequence="Erases its text, from the ledger too. There is no undo. "
        "Entries of its scope with the same text go with it, but an instruction among them is kept.",
        **OPTIONS,
    )
    async def forget(ctx: RibContext, id: str) -> Any:
        await service().forget(id, ctx.caller)
        return {"surface": "memory"}

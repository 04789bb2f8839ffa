"""Declares the tools that rest on language servers. Their code is loaded on first use."""

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.code.index_tools import FIRST_INDEX_SECONDS, Name
from keelson_mcp.features.code.services import CodeServices

if TYPE_CHECKING:
    from keelson_mcp.features.code.references.lookup import Lookup

SECONDS = FIRST_INDEX_SECONDS + 300


def declare(rib: Rib, services: CodeServices) -> None:
    async def look_up(ctx: RibContext, name: str, path: str) -> "Lookup":
        await asyncio.to_thread(import_module, f"{__package__}.references.lookup")  # It would pause the loop.
        from keelson_mcp.features.code.references.lookup import Lookup

        return await Lookup.of(services, ctx.call, name, path)

    @rib.tool(read_only=True, timeout=SECONDS)
    async def symbol(
        ctx: RibContext, name: Name, path: str = ".", offset: Annotated[int, Field(ge=0)] = 0
    ) -> Any:
        """Get the source and every use of one definition, such as `parse` or `Parser.parse`."""
        lookup = await look_up(ctx, name, path)
        from keelson_mcp.features.code.references.symbol import answer

        return await answer(lookup, offset)

    @rib.tool(timeout=SECONDS)
    async def rename(
        ctx: RibContext,
        name: Name,
        new_name: Name,
        path: str = ".",
        unresolved: Literal["refuse", "rename", "leave"] = "refuse",
    ) -> str:
        """Rename a definition and all its uses, checked by a language server. Gives an id for undo."""
        lookup = await look_up(ctx, name, path)
        from keelson_mcp.features.code.references.rename import plan

        renaming = await plan(lookup, new_name.strip(), unresolved)
        # As a call of its own, it meets every rule that was written for edits.
        edit = ctx.call.nested("mcp__code__edit", {"edits": renaming.edits})
        id, _, rest = text_of(await services.core.executor.call(edit)).partition("\n")
        return f"{id}\n{renaming.note}\n{rest}"

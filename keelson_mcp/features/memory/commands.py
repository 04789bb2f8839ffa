"""The commands behind `keelson-mcp memory`. They load the service on first use."""

import asyncio
import time
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.memory import EntryType, Scope, Standing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.memory.entries import Entry, seen_from
from keelson_mcp.features.memory.prompt import prompt
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.memory.index import MemoryIndex
    from keelson_mcp.features.memory.service import MemoryService

OPTIONS: Options = OPERATOR | {"timeout": MAX_SECONDS, "unrecorded": ["lines"]}
PAGE = 200
_Limit = Annotated[int, Field(ge=1, le=2000)]


def scopes(ctx: RibContext, everywhere: bool) -> list[str] | None:
    return None if everywhere else seen_from(ctx.project)


def _reviewed(entry: Entry) -> Json:
    return entry.for_operator() | ({"expired": True} if entry.is_stale(time.time()) else {})


def declare(rib: Rib, core: Core, service: "Lazy[MemoryService]", index: "Lazy[MemoryIndex]") -> None:
    @rib.tool(**OPTIONS)
    async def memory_model(ctx: RibContext) -> Any:
        model = await core.embedder().fetch(ctx.progress, env=ctx.caller.env)
        await index().catch_up(env=ctx.caller.env)
        return core.embedder().state()._asdict() | {"dimensions": model.dimensions}

    @rib.tool(read_only=True, **OPTIONS)
    async def memory_list(ctx: RibContext, limit: _Limit, everywhere: bool, standing: Standing | None) -> Any:
        from keelson_mcp.features.memory import listing

        ids = await listing.newest(core, scopes(ctx, everywhere), standing)
        shown = [_reviewed(entry) for entry in service().store.by_ids(ids[:limit])]
        return {"entries": shown, "more": len(ids) > limit}

    @rib.tool(read_only=True, **OPTIONS)
    async def memory_show(ctx: RibContext, id: str) -> Any:
        store = service().store
        entry = store.find(id)
        earlier = [old.id for old in store.superseded_by(entry)]
        shown = _reviewed(entry) | ({"supersedes": earlier} if earlier else {})
        return shown | {"history": store.touches(entry)}

    @rib.tool(read_only=True, **OPTIONS)
    async def memory_search(ctx: RibContext, query: str, limit: _Limit) -> Any:
        found, hits = await service().search(ctx.caller, query, limit)
        return {"entries": [entry.for_operator() for entry in found], "search": hits.mode, "note": hits.note}

    @rib.tool(read_only=True, **OPTIONS)
    async def memory_notebook(ctx: RibContext) -> Any:
        shown = [entry.for_operator() for entry in service().briefing(ctx.project)]
        return {"entries": shown, "prompt": prompt(shown)}

    @rib.tool(**OPTIONS)
    async def memory_add(
        ctx: RibContext, text: str, type: EntryType, scope: Scope | None, section: str
    ) -> Any:
        if section and scope == "user":
            raise Refusal("bad_arguments", "A notebook is a project's.", "Leave out --user, or --section.")
        return await service().remember(
            ctx.call, text, type, "project" if section else scope, section=section
        )

    @rib.tool(**OPTIONS)
    async def memory_erase(ctx: RibContext, id: str) -> Any:
        return await service().forget(id, ctx.caller)

    @rib.tool(**OPTIONS)
    async def memory_judge(ctx: RibContext, id: str, standing: Standing) -> Any:
        return service().set_standing(id, standing, ctx.caller)

    @rib.tool(read_only=True, **OPTIONS)
    async def memory_export(ctx: RibContext, everywhere: bool, after: int) -> Any:
        found = service().store.after(scopes(ctx, everywhere), after, PAGE)
        lines = [entry.for_operator() for entry in found]
        if not everywhere:  # So that they go to whichever project imports them.
            lines = [{name: value for name, value in line.items() if name != "project"} for line in lines]
        return {"entries": lines, "after": found[-1].key if found else after}

    @rib.tool(**OPTIONS)
    async def memory_import(ctx: RibContext, lines: str) -> Any:
        from keelson_mcp.features.memory import transfer

        drafts = []
        for number, line in transfer.numbered(lines):
            try:
                drafts.append(service().checked(transfer.parse(line, ctx.call)))
            except Refusal as refusal:
                message = f"Nothing was imported, because of line {number}. {refusal.message}"
                raise Refusal(refusal.code, message, refusal.remedy) from None
            await asyncio.sleep(0)
        return await service().restore(drafts, ctx.caller)

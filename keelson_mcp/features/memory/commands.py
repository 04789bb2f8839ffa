"""The acts behind `keelson-mcp memory` and the Memory page. All are the operator's, and load on first use."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.memory import EntryType, Scope, Standing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.embeddings.embedder import Embedder
    from keelson_mcp.features.memory.index import MemoryIndex
    from keelson_mcp.features.memory.service import MemoryService

KEY = "rib:host:memory"
ACT: Options = {
    "operator_only": True,
    "timeout": MAX_SECONDS,
    "max_output": MAX_MESSAGE_BYTES,
    "unrecorded": ["lines"],
}
PAGE = 200
_Limit = Annotated[int, Field(ge=1, le=2000)]


def declare(
    rib: Rib,
    library: "Lazy[MemoryService]",
    embedder: Callable[[], "Embedder"],
    index: Callable[[], "MemoryIndex"],
) -> None:
    _commands(rib, library)
    _pages(rib, library)

    @rib.tool(**ACT)
    async def memory_model(ctx: RibContext) -> Any:
        model = await embedder().fetch(ctx.progress, env=ctx.caller.env)
        await index().catch_up(env=ctx.caller.env)
        return embedder().state()._asdict() | {"dimensions": model.dimensions}


def _scopes(ctx: RibContext, everywhere: bool) -> list[str] | None:
    from keelson_mcp.features.memory.entries import seen_from

    return None if everywhere else seen_from(ctx.project)


def _commands(rib: Rib, library: "Lazy[MemoryService]") -> None:
    @rib.tool(read_only=True, **ACT)
    async def memory_list(ctx: RibContext, limit: _Limit, everywhere: bool, standing: Standing | None) -> Any:
        found = await library().newest(_scopes(ctx, everywhere), limit + 1, standing)
        return {"entries": [entry.for_operator() for entry in found[:limit]], "more": len(found) > limit}

    @rib.tool(read_only=True, **ACT)
    async def memory_show(ctx: RibContext, id: str) -> Any:
        entry = library().store.find(id)
        return entry.for_operator() | {"history": library().store.touches(entry)}

    @rib.tool(read_only=True, **ACT)
    async def memory_search(ctx: RibContext, query: str, limit: _Limit) -> Any:
        found, hits = await library().search(ctx.caller, query, limit)
        return {"entries": [entry.for_operator() for entry in found], "search": hits.mode, "note": hits.note}

    @rib.tool(read_only=True, **ACT)
    async def memory_notebook(ctx: RibContext) -> Any:
        from keelson_mcp.features.memory.prompt import prompt

        shown = [entry.for_operator() for entry in library().briefing(ctx.project)]
        return {"entries": shown, "prompt": prompt(shown)}

    @rib.tool(**ACT)
    async def memory_add(
        ctx: RibContext, text: str, type: EntryType, scope: Scope | None, section: str
    ) -> Any:
        if section and scope == "user":
            raise Refusal("bad_arguments", "A notebook is a project's.", "Leave out --user, or --section.")
        return await library().remember(
            ctx.call, text, type, "project" if section else scope, section=section
        )

    @rib.tool(**ACT)
    async def memory_erase(ctx: RibContext, id: str) -> Any:
        return await library().forget(id, ctx.caller)

    @rib.tool(**ACT)
    async def memory_judge(ctx: RibContext, id: str, standing: Standing) -> Any:
        return library().judge(id, standing, ctx.caller)

    @rib.tool(read_only=True, **ACT)
    async def memory_export(ctx: RibContext, everywhere: bool, after: int) -> Any:
        found = library().store.after(_scopes(ctx, everywhere), after, PAGE)
        lines = [entry.for_operator() for entry in found]
        if not everywhere:  # So that they go to whichever project imports them.
            lines = [{name: value for name, value in line.items() if name != "project"} for line in lines]
        return {"entries": lines, "after": found[-1].key if found else after}

    @rib.tool(**ACT)
    async def memory_import(ctx: RibContext, lines: str) -> Any:
        from keelson_mcp.features.memory import transfer

        drafts = []
        for number, line in transfer.numbered(lines):
            try:
                drafts.append(library().checked(transfer.parse(line, ctx.call)))
            except Refusal as refusal:
                message = f"Nothing was imported, because of line {number}. {refusal.message}"
                raise Refusal(refusal.code, message, refusal.remedy) from None
            await asyncio.sleep(0)
        return await library().restore(drafts, ctx.caller)


def _pages(rib: Rib, library: "Lazy[MemoryService]") -> None:
    every = rib.block("memories", title="Memory", follows=KEY)
    one = rib.block("memory", title="Entry", follows=KEY)
    rib.surface("memory", every, title="Memory")
    rib.surface("memory-one", one, title="Entry")

    @rib.snapshot(KEY, every=0.5)
    async def count(ctx: RibContext) -> int:
        return (
            library.loaded.changes if library.loaded else 0
        )  # Any MCP client may read this, so it loads nothing.

    @every.read(**ACT)
    async def listing(
        ctx: RibContext, search: str = "", standing: Standing | None = None, all_projects: bool = False
    ) -> Any:
        from keelson_mcp.features.memory import page

        found = await library().newest(_scopes(ctx, all_projects), PAGE + 1, standing, search.strip())
        return page.listing(found[:PAGE], f"The newest {PAGE}" if len(found) > PAGE else None)

    @one.read(**ACT)
    async def entry(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.memory import page

        found = library().store.find(id)
        return page.detail(found, library().store.touches(found))

    def verdict(name: str, standing: Standing, consequence: str) -> None:
        @one.action(name=name, title=name.title(), consequence=consequence, **ACT)
        async def judge(ctx: RibContext, id: str) -> None:
            library().judge(id, standing, ctx.caller)

    verdict("promote", "instruction", "Agents are told that you confirmed it. It goes into every prompt.")
    verdict("demote", "evidence", "Agents recall it as unverified evidence.")
    verdict("restrict", "restricted", "It is kept for you alone: no agent recalls it.")
    verdict("reject", "rejected", "No agent recalls it, and one that writes it again is told so.")

    @one.action(title="Forget", consequence="Erases its text, from the ledger too. There is no undo.", **ACT)
    async def forget(ctx: RibContext, id: str) -> Any:
        await library().forget(id, ctx.caller)
        return {"surface": "memory"}

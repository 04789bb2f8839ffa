"""Declares the index tools. Their descriptions are in every agent's context, so they are short."""

import asyncio
import pkgutil
from typing import Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.code.services import CodeServices

FIRST_INDEX_SECONDS = 300
Kind = Literal[
    "function", "method", "class", "struct", "interface", "enum", "type", "module", "macro", "variable"
]
Name = Annotated[str, Field(max_length=200)]


def declare(rib: Rib, services: CodeServices) -> None:
    async def ask(ctx: RibContext, query: str, *arguments: object) -> Any:
        """`query` is `module:function`. It is imported in a thread, since that would pause the loop."""
        answer = await asyncio.to_thread(pkgutil.resolve_name, f"{__package__}.index.{query}")
        workspace = await services.workspace(ctx.call)
        return await services.indexes.ask(workspace, lambda index: answer(index, *arguments))

    tool = rib.tool(read_only=True, timeout=FIRST_INDEX_SECONDS)

    @tool
    async def map(ctx: RibContext, budget: Annotated[int, Field(ge=200, le=50_000)] = 2000) -> Any:
        """Map the project's public, most used definitions within a budget of tokens."""
        return await ask(ctx, "repository_map:repository_map", budget)

    @tool
    async def symbols(ctx: RibContext, query: Name, kind: Kind | None = None, path: str = ".") -> Any:
        """Find definitions whose names contain the query's words, in a file or folder."""
        return await ask(ctx, "queries:symbols", query, kind, path)

    @tool
    async def outline(ctx: RibContext, path: str) -> Any:
        """List a file's definitions, with signatures and lines."""
        return await ask(ctx, "queries:outline", path)

    @tool
    async def imports(ctx: RibContext, path: str = ".") -> Any:
        """Get a file's imports, dependents and cycle, or a folder's most imported files and cycles."""
        return await ask(ctx, "queries:imports", path)

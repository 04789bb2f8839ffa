"""Declares the tools that read and edit files and run commands. Their code is loaded on first use."""

import asyncio
import threading
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from keelson_mcp.code.edit import Edit
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.code.services import CodeServices

if TYPE_CHECKING:
    from keelson_mcp.code.editor import Edited

MAX_SHELL_SECONDS = 1800
_ANSWER_BYTES, _NOTES_BYTES = 256 * 1024, 500
_Pattern = Annotated[str, Field(max_length=4096)]


def declare(rib: Rib, services: CodeServices) -> None:
    def room(ctx: RibContext) -> int:
        limit = min(services.core.registry.result_limit(ctx.caller) or _ANSWER_BYTES, _ANSWER_BYTES)
        return max(limit - _NOTES_BYTES, _NOTES_BYTES)

    @rib.tool(read_only=True, traits=["needs_workplace"])
    async def read(
        ctx: RibContext, path: str, offset: int = 1, limit: Annotated[int, Field(ge=1)] = 2000
    ) -> str:
        """Read `limit` lines of a text file from line `offset`, with its sha256."""
        from keelson_mcp.features.code import read_and_search

        workspace = await services.workspace(ctx.call)
        return await asyncio.to_thread(read_and_search.read, workspace, path, offset, limit, room(ctx))

    @rib.tool(read_only=True, traits=["needs_workplace"])
    async def glob(ctx: RibContext, pattern: _Pattern) -> str:
        """List files, such as `src/**/*.{ts,tsx}`. Honours .gitignore."""
        from keelson_mcp.features.code import read_and_search

        return await asyncio.to_thread(
            read_and_search.glob, await services.workspace(ctx.call), pattern, room(ctx)
        )

    @rib.tool(read_only=True, traits=["needs_workplace"])
    async def grep(
        ctx: RibContext,
        pattern: _Pattern,
        path: str = ".",
        glob: _Pattern = "",
        ignore_case: bool = False,
        context: Annotated[int, Field(ge=0)] = 0,
    ) -> str:
        """Find lines by an RE2 expression. Honours .gitignore."""
        from keelson_mcp.features.code import read_and_search

        workspace, cancelled = await services.workspace(ctx.call), threading.Event()
        search = read_and_search.Search(pattern, path or ".", glob, ignore_case, context)
        try:
            return await asyncio.to_thread(read_and_search.grep, workspace, search, room(ctx), cancelled)
        finally:
            cancelled.set()

    @rib.tool(capabilities=["execute", "network"], timeout=MAX_SHELL_SECONDS + 60, traits=["needs_workplace"])
    async def shell(
        ctx: RibContext, command: str, timeout: Annotated[float, Field(gt=0, le=MAX_SHELL_SECONDS)] = 120
    ) -> str:
        """Run bash in the project, sandboxed. No process outlasts the call. `timeout` is in seconds."""
        from keelson_mcp.features.code import shell

        workspace = await services.workspace(ctx.call)
        result = await shell.run(services.core, ctx.caller, workspace, command, timeout)
        return shell.report(result, timeout, room(ctx))

    @rib.tool(timeout=300)
    async def edit(ctx: RibContext, edits: list[Edit]) -> str:
        """Edit, delete or move files, in order, all or none. `old` must match once, unless `replace_all`; an
        empty one creates the file. Refuses a stale sha256 and newly broken syntax. Gives a diff and an id."""
        workspace, limit = await services.workspace(ctx.call), room(ctx)
        return _edit_report(await services.editor.edit(workspace, edits, diff_limit=limit), limit)

    services.core.executor.also_check(f"mcp__{rib.id}__edit", _at_destinations)

    @rib.tool(timeout=300)
    async def undo(ctx: RibContext, id: str) -> str:
        """Revert an edit by its id, unless one of its files has changed since."""
        return _edit_report(await services.editor.undo(await services.workspace(ctx.call), id), room(ctx))


def _at_destinations(arguments: Json) -> Json | None:
    """The edits with each move's destination as its `path`, so that a policy on that binds both ends."""
    edits = arguments.get("edits")
    if not isinstance(edits, list):
        return None
    moved = [e | {"path": e["move_to"]} if isinstance(e, dict) and e.get("move_to") else e for e in edits]
    return None if moved == edits else arguments | {"edits": moved}


def _edit_report(edited: "Edited", room: int) -> str:
    from keelson_mcp.code.files.text import head, shown

    files = (f"{name}: {f'sha256 {hash}' if hash else 'removed'}" for name, hash in edited.sha256.items())
    whole = shown("\n".join([f"id: {edited.id}", *files, edited.diff]))
    fitting = head(whole, room)
    return whole if fitting == whole else f"{fitting}\n[The rest is cut. Every change was made.]"

"""Declares `mcp__code__check`."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from keelson_mcp.contract.declaration import Declaration
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib, RibContext

if TYPE_CHECKING:
    from keelson_mcp.features.code.index.indexes import Indexes
    from keelson_mcp.features.code.shared import CodeTools

SECONDS = 900


class _Gate(Declaration):
    """A failure keeps its report, which a `Refusal` would not, and still fails a workflow's node."""

    async def invoke(self, context: RibContext, arguments: Json) -> Json:
        result = await super().invoke(context, arguments)
        failed = result["structuredContent"]["status"] in ("fail", "incomplete")
        return result | {"isError": True} if failed else result


def declare(rib: Rib, around: "CodeTools", indexes: Callable[[], "Indexes"]) -> None:
    turns: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    @rib.tool(capabilities=["execute"], timeout=SECONDS)
    async def check(
        ctx: RibContext, paths: tuple[str, ...] = (), checks: tuple[str, ...] = (), since: str = ""
    ) -> Any:
        """Check files or folders (default: all) for syntax, import-cycle, swallowed-error and complexity, \
and with the project's own ruff, mypy, eslint or tsc where configured. `checks` picks by id. `since` (a git \
revision, such as HEAD) reports only what is new. Changes no file."""
        from keelson_mcp.features.code.checks import checker
        from keelson_mcp.features.code.checks.catalog import catalog
        from keelson_mcp.features.code.checks.check import Subject
        from keelson_mcp.features.code.checks.run_linter import LinterRunner

        workspace = await around.workspace(ctx.call)
        subject = Subject(workspace, LinterRunner(around, workspace, ctx.caller.env))
        async with turns.setdefault(workspace.root, asyncio.Lock()):  # Its tools' caches take one writer.
            known = catalog(around.core.registry, around.core.executor, indexes(), ctx.call)
            return await checker.check(subject, known, paths, checks, since)

    rib.tools["check"] = _Gate(**vars(rib.tools["check"]))

"""Declares `mcp__code__check`."""

import asyncio
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from keelson_mcp.contract.declaration import Declaration
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.code.services import CodeServices

SECONDS = 900


class _CheckDeclaration(Declaration):
    """Marks a failed report as an error.

    That fails a workflow node but, unlike a `Refusal`, keeps the report.
    """

    async def invoke(self, context: RibContext, arguments: Json) -> Json:
        result = await super().invoke(context, arguments)
        failed = result["structuredContent"]["status"] in ("fail", "incomplete")
        return result | {"isError": True} if failed else result


def declare(rib: Rib, services: CodeServices) -> None:
    locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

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

        workspace = await services.workspace(ctx.call)
        subject = Subject(workspace, LinterRunner(services.core, workspace, ctx.caller.env))
        async with locks.setdefault(workspace.root, asyncio.Lock()):  # The linters' caches allow one writer.
            known = catalog(services, ctx.call)
            return await checker.check(subject, known, paths, checks, since)

    rib.tools["check"] = _CheckDeclaration(**vars(rib.tools["check"]))

"""Declares the rib `code`. It is imported at boot, so each part loads its workings on first use."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from keelson_mcp.code import hands
from keelson_mcp.code.intelligence import tools as intelligence
from keelson_mcp.code.quality import tool as quality
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call
from keelson_mcp.guardian import Guardian
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import Settings
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.policy.files import FileRules
from keelson_mcp.tools.policy.rules import Rules
from keelson_mcp.tools.registry import Registry

if TYPE_CHECKING:
    from keelson_mcp.code.languages.workers import Workers
    from keelson_mcp.code.workspace import Workspace


@dataclass(frozen=True)
class Surroundings:
    """What the host lends the code tools."""

    home: Home
    settings: Settings
    guardian: Guardian
    registry: Registry
    executor: Executor
    rules: Rules
    closing: contextlib.AsyncExitStack
    """It is unwound when the host stops, before the guardian and the database."""

    @cached_property
    def workers(self) -> "Workers":
        from keelson_mcp.code.languages.workers import Workers

        self.closing.push_async_callback((workers := Workers(self.guardian, self.home)).close)
        return workers

    async def workspace(self, call: Call) -> "Workspace":
        """What one call may reach: its caller's place, less the files that the rules withhold."""
        files = self.rules.files(call.caller.project)
        tools = self.registry.ribs()["code"].offer(call.caller).tools

        def load() -> "Workspace":
            from keelson_mcp.code.workspace import Workspace

            workspace = Workspace.of(call.caller, self.home)
            rules = FileRules(files, tools[call.name].spec, tools["mcp__code__read"].spec, call)
            return replace(workspace, refusal=rules.refusal) if rules else workspace

        return await asyncio.to_thread(load)


def declare(rib: Rib, around: Surroundings) -> None:
    """Each part adds its tools."""
    hands.declare(rib, around)
    indexes = intelligence.declare(rib, around)
    quality.declare(rib, around, indexes)

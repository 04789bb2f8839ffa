"""What the code tools share. Each part is loaded on first use."""

import asyncio
import contextlib
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.tools.policy.files import FileRules

if TYPE_CHECKING:
    from keelson_mcp.code.files.workspace import Workspace
    from keelson_mcp.code.languages.workers import Workers


@dataclass(frozen=True)
class CodeTools:
    core: Core
    closing: contextlib.AsyncExitStack
    """It is unwound when the host stops, before the guardian and the database."""

    @cached_property
    def workers(self) -> "Workers":
        from keelson_mcp.code.languages.workers import Workers

        self.closing.push_async_callback((workers := Workers(self.core.guardian, self.core.home)).close)
        return workers

    async def workspace(self, call: Call) -> "Workspace":
        """What one call may reach: its caller's place, less the files that the rules withhold."""
        files = self.core.rules.files(call.caller.project)
        tools = self.core.registry.ribs()["code"].listing(call.caller).tools

        def load() -> "Workspace":
            from keelson_mcp.code.files.workspace import Workspace

            workspace = Workspace.of(call.caller, self.core.home)
            rules = FileRules(files, tools[call.name].spec, tools["mcp__code__read"].spec, call)
            return replace(workspace, refusal=rules.refusal) if rules else workspace

        return await asyncio.to_thread(load)

"""The workers, editor, indexes and language servers of the code tools. Each is loaded on first use."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.tools.policy.files import FileRules

if TYPE_CHECKING:
    from keelson_mcp.code.editor import Editor, Workspace
    from keelson_mcp.code.languages.workers import Workers
    from keelson_mcp.features.code.index.indexes import Indexes
    from keelson_mcp.features.code.language_servers.pool import LanguageServers
    from keelson_mcp.features.code.rib_languages import RibLanguages


@dataclass(frozen=True)
class CodeServices:
    core: Core
    stack: AsyncExitStack
    """Closed when the host stops, before the guardian and the database."""

    @property
    def journal(self) -> Path:
        return self.core.home.root / "edits"

    @cached_property
    def workers(self) -> "Workers":
        from keelson_mcp.code.languages.workers import Workers

        workers = Workers(self.core.guardian, self.core.home)
        self.stack.push_async_callback(workers.close)
        return workers

    @cached_property
    def rib_languages(self) -> "RibLanguages":
        from keelson_mcp.features.code.rib_languages import RibLanguages

        return RibLanguages(self.core)

    @cached_property
    def editor(self) -> "Editor":
        from keelson_mcp.code.editor import Editor

        return Editor(self.journal, self.workers, self.rib_languages.checker)

    @cached_property
    def indexes(self) -> "Indexes":
        from keelson_mcp.features.code.index.indexes import Indexes

        indexes = Indexes(self.core.home, self.workers, self.rib_languages.by_suffix)
        self.stack.push_async_callback(indexes.close)
        return indexes

    @cached_property
    def language_servers(self) -> "LanguageServers":
        from keelson_mcp.features.code.language_servers.pool import LanguageServers

        servers = LanguageServers()
        self.stack.push_async_callback(servers.close)
        return servers

    async def workspace(self, call: Call) -> "Workspace":
        """The files that a call may use: its caller's workplace, minus those that policy withholds."""
        files = self.core.rules.files(call.caller.project)
        tools = self.core.registry.ribs()["code"].listing(call.caller).tools

        def load() -> "Workspace":
            from keelson_mcp.code.files.workspace import Workspace

            workspace = Workspace.of(call.caller, self.core.home)
            rules = FileRules(files, tools[call.name].spec, tools["mcp__code__read"].spec, call)
            return replace(workspace, refusal=rules.refusal) if rules else workspace

        return await asyncio.to_thread(load)

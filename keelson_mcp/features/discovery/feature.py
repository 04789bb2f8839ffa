"""Sets up the tools that look things up. Tool search is loaded on first use."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Feature, Finding
from keelson_mcp.features.discovery import tools
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.discovery.tool_search import ToolSearch

SEARCH_INSTRUCTIONS = (
    "Most of those tools are not listed. Before you conclude that there is none for a task, describe it "
    "to mcp__host__search_tools. Run what it finds with mcp__host__call_tool(name, arguments)."
)
DOCS_HINT = " mcp__host__docs has each server's own instructions."


@dataclass
class DiscoveryFeature(Feature):
    core: Core
    search: "Lazy[ToolSearch]"

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        return {"search": self._check_model}

    async def _check_model(self, caller: Caller) -> AsyncIterator[Finding]:
        """Report the model's state, without downloading or loading it."""
        state, message, remedy = self.core.embedder().state()
        if state == "failed":
            yield Finding("problem", f"{message} Search matches words only.", remedy)
        else:
            yield Finding("ok", message)

    def instructions(self, caller: Caller) -> str:
        registry = self.core.registry
        if not (registry.has_builtin("calls_tools", caller) and registry.has_builtin("finds_tools", caller)):
            return ""
        docs = registry.ribs()["host"].tools["mcp__host__docs"].spec
        return SEARCH_INSTRUCTIONS + (DOCS_HINT if registry.lists(docs, caller) else "")


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> DiscoveryFeature:
    on_demand = await stack.enter_async_context(AsyncExitStack())

    @Lazy
    def search() -> "ToolSearch":
        from keelson_mcp.features.discovery.tool_search import ToolSearch

        made = ToolSearch(core.db, core.embedder())
        on_demand.push_async_callback(made.close)
        return made

    tools.declare(admin, core, search)
    return DiscoveryFeature(core, search)

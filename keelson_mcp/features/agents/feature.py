"""Sets up `import`, `connect` and `disconnect`."""

import os
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Feature
from keelson_mcp.features.agents.connect import commands as connect_commands
from keelson_mcp.features.agents.connect import journal
from keelson_mcp.features.agents.formats.known_agents import client_folder
from keelson_mcp.features.agents.importing import commands as import_commands
from keelson_mcp.features.agents.inner_calls import InnerCallPolicy


@dataclass
class AgentsFeature(Feature):
    core: Core

    def registrations(self) -> Iterable[tuple[str, str | None]]:
        try:
            connections = journal.load(self.core.home).connections
        except Refusal:  # `doctor` reports it.
            return ()
        return {(each.client, each.profile) for each in connections if not each.http}

    def expects_stateless_client(self, env: Mapping[str, str]) -> bool:
        """Codex waits a second, and ignores `list_changed`. It may be registered by hand, in any project."""
        return os.path.isdir(client_folder("codex", env))


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> AgentsFeature:
    import_commands.declare(admin, core)
    connect_commands.declare(admin, core)
    core.executor.add_policy(InnerCallPolicy(core.home))
    return AgentsFeature(core)

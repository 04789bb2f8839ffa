"""Sets up the MCP servers of the config."""

from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Feature
from keelson_mcp.features.servers import page
from keelson_mcp.features.servers.commands import grant, login, manage, trial, update
from keelson_mcp.features.servers.configured import Servers
from keelson_mcp.features.servers.local.packages.installs import Installs
from keelson_mcp.features.servers.remote import oauth
from keelson_mcp.features.servers.warm_start import warm_servers

if TYPE_CHECKING:
    from keelson_mcp.contract.views import Card


@dataclass
class ServersFeature(Feature):
    core: Core
    servers: Servers

    def status(self, caller: Caller) -> Json:
        return {"servers": self.servers.describe(caller)}

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        """The caller's own servers come first, by id. Other projects' follow, by key."""
        from keelson_mcp.features.servers.doctor_checks import check_server

        own = self.servers.of(caller)
        others = {server.key: server for server in self.servers if server not in own.values()}
        check = partial(check_server, self.core, self.servers)
        return {f"server {name}": partial(check, server) for name, server in (*own.items(), *others.items())}

    def waiting(self, caller: Caller) -> Mapping[str, Sequence["Card"]]:
        from keelson_mcp.features.servers.request_cards import request_cards

        return {"Sandbox requests": request_cards(self.servers.describe(caller))}

    async def warm(self, caller: Caller, only: str | None) -> None:
        await warm_servers(self.core, self.servers, caller, only)

    def env_changed(self) -> None:
        for server in self.servers:
            server.recheck_callers_with(self.core.env)


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> ServersFeature:
    installs = Installs(core.db, core.home)
    stack.push_async_callback(installs.close)
    servers = Servers(core, installs)
    core.registry.add_scope(servers)
    stack.push_async_callback(oauth.refreshes(core.vault).close)
    stack.push_async_callback(servers.close)

    for module in (manage, update, trial, grant, login, page):
        module.declare(admin, core, servers)
    return ServersFeature(core, servers)

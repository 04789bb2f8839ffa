"""Sets up the operator's commands and pages for the core."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Feature
from keelson_mcp.features.admin import backup, doctor
from keelson_mcp.features.admin.commands import host, http, ledger, secrets, trust
from keelson_mcp.features.admin.login_tickets import LoginTickets
from keelson_mcp.features.admin.pages import ledger as ledger_page
from keelson_mcp.features.admin.pages import tools as tools_page

INSTRUCTIONS = "keelson-mcp hosts the user's MCP servers. Each tool is named mcp__<server>__<tool>."
STATUS_HINT = " If a tool is missing or failing, mcp__host__status says why."


@dataclass
class AdminFeature(Feature):
    core: Core
    tickets: LoginTickets

    def instructions(self, caller: Caller) -> str:
        registry = self.core.registry
        status = registry.ribs()["host"].tools["mcp__host__status"].spec
        return INSTRUCTIONS + (STATUS_HINT if registry.lists(status, caller) else "")


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> AdminFeature:
    tickets = LoginTickets(core.registry.release)
    host.declare(admin, core)
    doctor.declare(admin, core)
    http.declare(admin, core, tickets)
    ledger.declare(admin, core.ledger)
    secrets.declare(admin, core.vault)
    trust.declare(admin, core.trust, core.settings)
    backup.declare(admin, core.home)
    tools_page.declare(admin, core.registry, core.executor, core.approvals)
    ledger_page.declare(admin, core.ledger)
    return AdminFeature(core, tickets)

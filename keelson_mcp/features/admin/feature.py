"""Sets up the operator's commands and pages for the core."""

from contextlib import AsyncExitStack
from dataclasses import dataclass

from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Feature
from keelson_mcp.features.admin import (
    backup,
    doctor,
    host_commands,
    http_commands,
    ledger_commands,
    ledger_page,
    login_tickets,
    secret_commands,
    tools_page,
    trust_commands,
)
from keelson_mcp.features.admin.login_tickets import LoginTickets


@dataclass
class AdminFeature(Feature):
    tickets: LoginTickets


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> AdminFeature:
    tickets = LoginTickets(core.registry.release)
    host_commands.declare(admin, core)
    doctor.declare(admin, core)
    login_tickets.declare(admin, tickets, core)
    http_commands.declare(admin, core.token, core.project_names)
    ledger_commands.declare(admin, core.ledger)
    secret_commands.declare(admin, core.vault)
    trust_commands.declare(admin, core.trust, core.settings)
    backup.declare(admin, core.home)
    tools_page.declare(admin, core.registry, core.executor)
    ledger_page.declare(admin, core.ledger)
    return AdminFeature(tickets)

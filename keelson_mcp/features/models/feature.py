"""Sets up model providers, which are loaded by the first turn."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Feature
from keelson_mcp.features.models import api, commands
from keelson_mcp.features.models.doctor_checks import check_providers
from keelson_mcp.features.models.usage import commands as usage_commands
from keelson_mcp.features.models.usage import page as usage_page
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.models.turns import Providers


@dataclass
class ModelsFeature(Feature):
    core: Core
    providers: "Lazy[Providers]"

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        return {"providers": partial(check_providers, self.core, self.providers)}


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> ModelsFeature:
    @Lazy
    def providers() -> "Providers":
        from keelson_mcp.features.models.turns import Providers

        return Providers(core)

    api.provide(core, providers)
    usage_commands.declare(admin, core)
    usage_page.declare(admin, core)
    commands.declare(admin, core, providers)
    return ModelsFeature(core, providers)

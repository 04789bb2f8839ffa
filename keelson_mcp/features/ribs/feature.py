"""Sets up the installed ribs."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Feature
from keelson_mcp.features.ribs import commands
from keelson_mcp.features.ribs.doctor_checks import check_rib
from keelson_mcp.features.ribs.installed import InstalledRib
from keelson_mcp.features.ribs.installed_set import InactiveRib, Ribs


@dataclass
class RibsFeature(Feature):
    core: Core
    ribs: Ribs

    def status(self, caller: Caller) -> Json:
        profiles, ribs = self.core.registry.profiles, self.ribs.describe(caller)
        return {"ribs": [rib for rib in ribs if profiles.includes(caller.profile, rib["id"])]}

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        return {f"rib {id}": partial(check_rib, self.core, self.ribs, id) for id in self.ribs.ids()}

    def supervised(self, id: str) -> InstalledRib | InactiveRib | None:
        """`logs` and `restart` take a rib's id as well as a server's."""
        return self.ribs.supervised(id)

    def env_changed(self) -> None:
        self.ribs.disable_unlisted()

    async def stop(self) -> None:
        await self.ribs.close()


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> RibsFeature:
    ribs = Ribs(core)
    commands.declare(admin, core, ribs)
    return RibsFeature(core, ribs)

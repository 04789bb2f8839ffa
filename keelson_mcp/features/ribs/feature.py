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
from keelson_mcp.features.ribs import checks, commands
from keelson_mcp.features.ribs.installed import InstalledRib, RibDeps
from keelson_mcp.features.ribs.installed_set import LeftOut, Ribs
from keelson_mcp.features.ribs.launcher import Launcher


@dataclass
class RibsFeature(Feature):
    core: Core
    ribs: Ribs

    def status(self, caller: Caller) -> Json:
        return {"ribs": self.ribs.describe(caller)}

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        check = partial(checks.examine, self.ribs, self.core.executor)
        return {f"rib {rib['id']}": partial(check, rib) for rib in self.ribs.describe()}

    def supervised(self, id: str) -> InstalledRib | LeftOut | None:
        """`logs` and `restart` take a rib's id as well as a server's."""
        return self.ribs.supervised(id)

    def env_changed(self) -> None:
        self.ribs.narrow()

    async def stop(self) -> None:
        await self.ribs.close()


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> RibsFeature:
    launcher = Launcher(core.settings, core.guardian)
    ribs = Ribs(RibDeps(launcher, core.registry, core.services, core.redactor, core.env), core.rib_policies)
    commands.declare(admin, ribs, core.registry, core.vault)
    return RibsFeature(core, ribs)

"""The resources of one confined process: temporary space, a proxy, a listener, and the log of its denials."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from keelson_mcp.guardian.denials.log import DenialLog
from keelson_mcp.guardian.linux.kernel import Kernel, open_ruleset
from keelson_mcp.guardian.listener.listener import Listener
from keelson_mcp.guardian.listener.rules import AccessRules
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.profile import Grant
from keelson_mcp.guardian.tmpdirs import TemporaryFolders, TemporarySpace

if TYPE_CHECKING:
    from keelson_mcp.guardian.proxy import Proxy


class Confinement:
    """For an unconfined process it holds nothing."""

    def __init__(self, plan: Plan, kernel: Kernel, mark: int) -> None:
        self.plan, self.kernel, self.mark = plan, kernel, mark
        self.denials = DenialLog()
        self.temporary: TemporaryFolders | None = None
        self.listener: Listener | None = None
        self._proxy: Proxy | None = None
        self._inodes: dict[str, int] = {}

    async def open(self, space: TemporarySpace) -> None:
        if profile := self.plan.profile:
            self.temporary = space.open(profile.private_home)
        if profile and profile.hosts:
            from keelson_mcp.guardian.proxy import Proxy

            proxy = Proxy(profile.hosts, self.plan.outer_proxy, self.denials)
            await proxy.open()
            self._proxy = proxy

    async def close(self) -> None:
        if self.listener:
            await self.listener.close()
        if self._proxy:
            await self._proxy.close()
        if self.temporary:
            await asyncio.to_thread(self.temporary.remove)

    @property
    def env(self) -> dict[str, str]:
        own = {"TMPDIR": self.temporary.folder} if self.temporary else {}
        return {**own, **self.plan.env, **(self._proxy.env if self._proxy else {})}

    @property
    def _ports(self) -> list[int]:
        return self._proxy.ports if self._proxy else []

    def open_ruleset(self) -> int | None:
        if not (self.plan.profile and self.temporary):
            return None
        own = Grant(self.temporary.folder, self.temporary.folder, "write", "host")
        self._profile = replace(self.plan.profile, rules=(*self.plan.profile.rules, own))
        return open_ruleset(self._profile, self.kernel.abi, self._ports, self._inodes)

    def listen(self, fd: int) -> None:
        assert self.temporary
        plan = replace(self.plan, profile=self._profile)
        rules = AccessRules(plan, self._inodes, self.temporary, self.mark)
        self.listener = Listener(fd, plan, rules, self._ports, self.denials)

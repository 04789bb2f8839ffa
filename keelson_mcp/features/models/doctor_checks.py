"""The check of `keelson-mcp doctor` for model providers. It spends no tokens."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.feature import Finding
from keelson_mcp.system.lazy import Lazy

if TYPE_CHECKING:
    from keelson_mcp.features.models.turns import Providers


async def check_providers(core: Core, providers: "Lazy[Providers]", caller: Caller) -> AsyncIterator[Finding]:
    async def check(id: str) -> Finding:
        fix = f"Run `keelson-mcp provider test {id}`."
        try:
            return Finding("ok", await providers().check(id, caller.env))
        except Refusal as refusal:
            return Finding("problem", refusal.message, refusal.remedy or fix)
        except TimeoutError:
            return Finding("problem", f"The provider {id} does not answer.", fix)

    for finding in await asyncio.gather(*map(check, core.settings.config.providers)):
        yield finding

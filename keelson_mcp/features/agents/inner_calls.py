"""Holds a call that a client makes through another tool to that client's own rules, which cannot see it."""

import asyncio
from collections.abc import Sequence

from keelson_mcp.contract.tool import Ask, Call, Spec
from keelson_mcp.settings.home import Home


class InnerCallPolicy:
    def __init__(self, home: Home) -> None:
        self._home = home

    async def check(self, spec: Spec, call: Call) -> Sequence[Ask] | None:
        if call.via is None or call.caller.kind != "client":
            return None
        from keelson_mcp.features.agents.connect import client_rules

        return await asyncio.to_thread(client_rules.check, self._home, spec, call.via, call.caller)

"""The usage report, for `keelson-mcp usage` and the Usage page. Making it starts no server."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import apsw

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Options, Rib, RibContext
from keelson_mcp.contract.tool import Spec
from keelson_mcp.core import Core
from keelson_mcp.database.connection import read
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.models.usage import queries
from keelson_mcp.features.models.usage.queries import By
from keelson_mcp.tools.list_cost import definition_bytes, estimated_tokens
from keelson_mcp.tools.registry import Registry

Window = Literal["24h", "7d", "30d"]
_HOURS = {"24h": 24, "7d": 7 * 24, "30d": 30 * 24}
OPTIONS: Options = {**OPERATOR, "timeout": 600}


def declare(admin: Rib, core: Core) -> None:
    @admin.tool(read_only=True, **OPTIONS)
    async def usage_report(ctx: RibContext, window: Window = "7d", by: By = "provider") -> Any:
        found = await report(core, ctx.caller, window, [by])
        del found["timeline"]
        return found


async def report(core: Core, caller: Caller, window: Window, groupings: Sequence[By]) -> Json:
    now = time.time()
    since = now - _HOURS[window] * 3600
    listed = (tool for listing in core.registry.listings(caller).values() for tool in listing.tools.values())
    commands = [tool.spec.name for tool in listed if tool.spec.operator_only]
    lists = _tool_lists(core.registry, caller)

    def add_up(db: apsw.Connection) -> Json:
        calls, tools = queries.calls(db, since, commands)
        return {
            "window": window,
            "tokens": queries.total(db, since),
            "by": {by: queries.tokens(db, since, by) for by in groupings},
            "calls": calls,
            "tools": tools,
            "timeline": queries.timeline(db, since, now, "%a %H:00" if window == "24h" else "%b %d"),
        }

    return await read(core.ledger.path, add_up) | {"context": await asyncio.to_thread(_costs, lists)}


def _tool_lists(registry: Registry, caller: Caller) -> dict[str, list[Spec] | None]:
    """The tools that an agent in this project would see. None for a server with no stored catalog."""
    agent, servers = replace(caller, kind="client"), registry.scoped(caller)
    listed = {tool.spec.name for tool in registry.listed(agent)}
    lists: dict[str, list[Spec] | None] = {}
    for id, listing in registry.listings(agent).items():
        specs = [tool.spec for tool in listing.tools.values() if tool.spec.name in listed]
        if specs or id in servers:
            lists[id] = specs if listing.tools or listing.about else None
    return lists


def _costs(lists: dict[str, list[Spec] | None]) -> list[Json]:
    costs: list[Json] = []
    for id, specs in lists.items():
        size = sum(map(definition_bytes, specs or ()))
        cost = {"tools": len(specs or ()), "bytes": size, "estimated_tokens": estimated_tokens(size)}
        costs.append({"id": id} | (dict.fromkeys(cost) if specs is None else cost))
    return sorted(costs, key=lambda cost: -(cost["bytes"] or 0))

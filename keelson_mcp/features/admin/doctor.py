"""`keelson-mcp doctor`: runs the checks of the core and of every feature."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Finding
from keelson_mcp.features.admin.doctor_checks import core_checks
from keelson_mcp.features.admin.unmatched_patterns import check_patterns
from keelson_mcp.tools.list_cost import ListCost

CHECK_SECONDS = 120


def declare(rib: Rib, core: Core) -> None:
    @rib.tool(
        operator_only=True,
        capabilities=["execute"],
        timeout=CHECK_SECONDS + 5,
        max_output=MAX_MESSAGE_BYTES,
        traits=["uses_reserve"],
    )
    async def doctor(ctx: RibContext) -> Any:
        """Check the host and start each server, and give a fix for every problem."""
        return {"checks": await examine(core, ctx.caller)}


async def examine(core: Core, caller: Caller) -> list[Json]:
    """Run the checks at once, so that one that fails or stalls does not hold up the others."""
    checks = core_checks(core)
    for feature in reversed(list(core.features)):  # Servers and ribs come last, as they are many.
        checks |= feature.checks(caller)
    found = await asyncio.gather(*(_run(name, check, caller) for name, check in checks.items()))
    # These come last, since the servers' checks list the tools.
    found.append(await _run("policy", partial(check_patterns, core), caller))
    found.append(await _run("context", partial(_check_list_cost, core), caller))
    return [row for rows in found for row in rows]


async def _check_list_cost(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    cost = ListCost.of(core.registry, caller)
    yield Finding("note" if cost.offer else "ok", cost.summary, cost.offer)


async def _run(name: str, check: Check, caller: Caller) -> list[Json]:
    findings = []
    try:
        async with asyncio.timeout(CHECK_SECONDS):
            async for finding in check(caller):
                findings.append(finding)
    except Refusal as refusal:
        findings.append(Finding.of(refusal))
    except TimeoutError:
        fix = "Run `keelson-mcp doctor` again. For a server, `keelson-mcp logs ID` shows what it is doing."
        findings.append(Finding("problem", f"The check did not finish in {CHECK_SECONDS} s.", fix))
    except Exception as error:
        message = f"The check failed with {type(error).__name__}: {error}."
        findings.append(Finding("problem", message, "This is a fault in keelson-mcp: please report it."))
    return [finding.row(name) for finding in findings]

"""The doctor's check for deny, ask and hide patterns that match no tool."""

from collections.abc import AsyncIterator, Iterator, Mapping
from fnmatch import fnmatchcase

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import nearest
from keelson_mcp.contract.tool import Listing
from keelson_mcp.core import Core
from keelson_mcp.feature import Finding
from keelson_mcp.settings.policy import PolicySettings
from keelson_mcp.status import report
from keelson_mcp.tools.names import fold, matches, owner

_IN_NO_LIST = ("mcp__host__turn", "mcp__workflow__node/")
"""Policies apply to these too, and to other names with a slash, though no list has them."""


async def check_patterns(core: Core, caller: Caller) -> AsyncIterator[Finding]:
    config, listings, status = (
        core.settings.config,
        core.registry.listings(caller),
        await report(core, caller),
    )
    ids = [each["id"] for each in (*status.get("servers", ()), *status.get("ribs", ()))]
    unlisted = {id for id in ids if id not in listings or not listings[id].tools}
    for pattern, place in [
        *_restrictions(config.policy, "config.toml"),
        *_restrictions(core.trust.state(caller.project).config.policy, "the project's config"),
        *((pattern, "[expose] hide in config.toml") for pattern in config.expose.hide),
    ]:
        if remedy := _remedy(pattern, listings, unlisted):
            yield Finding("note", f"{pattern!r}, of {place}, matches no tool here.", remedy)


def _restrictions(policy: PolicySettings, file: str) -> Iterator[tuple[str, str]]:
    """Each pattern of a deny or an ask, and where it is written."""
    yield from ((pattern, f"[policy] deny in {file}") for pattern in policy.deny)
    for number, rule in enumerate(policy.rules, 1):
        if rule.decision != "allow":
            yield from ((pattern, f"rule {number} in {file}") for pattern in rule.tool)


def _remedy(pattern: str, listings: Mapping[str, Listing], unlisted: set[str]) -> str | None:
    """The remedy, if the pattern matches no tool and cannot be meant for an `unlisted` server."""
    if "/" in pattern or any(fnmatchcase(name, pattern) for name in _IN_NO_LIST):
        return None
    if any(fnmatchcase(fold(id), fold(owner(pattern) or "*")) for id in unlisted):
        return None
    tools = (tool for each in listings.values() for tool in (*each.tools.values(), *each.operations.values()))
    specs = [tool.spec for tool in tools if not tool.spec.operator_only]
    if any(matches(pattern, spec) for spec in specs):
        return None
    return nearest(pattern, (spec.name for spec in specs), 1) or "`keelson-mcp tools` lists the names."

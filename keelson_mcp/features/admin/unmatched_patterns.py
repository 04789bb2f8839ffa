"""The patterns that are meant to restrict, and match no tool."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from keelson_mcp.contract.refusal import nearest
from keelson_mcp.contract.tool import Listing
from keelson_mcp.settings.policy import PolicySettings
from keelson_mcp.tools.names import fold, matches, owner

_IN_NO_LIST = ("mcp__host__turn", "mcp__workflow__node/")
"""Policies judge these too, and other names with a slash."""


def restrictions(policy: PolicySettings, file: str) -> Iterator[tuple[str, str]]:
    """Each pattern of a deny or an ask, and where it stands."""
    yield from ((pattern, f"[policy] deny in {file}") for pattern in policy.deny)
    for number, rule in enumerate(policy.rules, 1):
        if rule.decision != "allow":
            yield from ((pattern, f"rule {number} in {file}") for pattern in rule.tool)


def miss(pattern: str, offers: Mapping[str, Listing], unlisted: set[str]) -> str | None:
    """The remedy, if it matches no tool. One that may be meant for an `unlisted` server is not judged."""
    if "/" in pattern or any(fnmatchcase(name, pattern) for name in _IN_NO_LIST):
        return None
    if any(fnmatchcase(fold(id), fold(owner(pattern) or "*")) for id in unlisted):
        return None
    tools = (
        tool for offer in offers.values() for tool in (*offer.tools.values(), *offer.operations.values())
    )
    specs = [tool.spec for tool in tools if not tool.spec.operator_only]
    if any(matches(pattern, spec) for spec in specs):
        return None
    return nearest(pattern, (spec.name for spec in specs), 1) or "`keelson-mcp tools` lists the names."

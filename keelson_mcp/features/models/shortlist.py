"""Chooses the tools that a turn lists when it cannot list them all. The model searches for the others."""

from collections.abc import Iterable, Sequence

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Spec
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS, UNDO_TOOL
from keelson_mcp.settings.base import RESERVED_IDS
from keelson_mcp.tools.list_cost import MAX_TOOLS, definition_bytes
from keelson_mcp.tools.names import owner
from keelson_mcp.tools.registry import Registry

SHORTLIST_BYTES = 6000
"""About 1,500 tokens, which leaves a model with a context of 4,000 room to work."""
_NAMES_CHARACTERS = 300


def fits(specs: Sequence[Spec]) -> bool:
    return len(specs) <= MAX_TOOLS and sum(map(definition_bytes, specs)) <= SHORTLIST_BYTES


def shortlist(registry: Registry, caller: Caller, given: Sequence[Spec], first: Sequence[Spec]) -> list[Spec]:
    """`first`, the tools for files and cut results, and then each group of `given` that fits whole.

    Favourites come first, then the user's servers and ribs, then the built-in tools that an agent is listed.
    """
    chosen = [*first]
    for_files = {*FILE_AND_SHELL_TOOLS.values(), UNDO_TOOL}
    chosen += [spec for spec in given if spec.name in for_files or "reads_results" in spec.traits]
    taken = {spec.name for spec in chosen}
    groups: dict[tuple[bool, bool, str], list[Spec]] = {}
    for spec in given:
        is_listed_to_agents = registry.is_turned_on(spec, caller) and "needs_workplace" not in spec.traits
        if is_listed_to_agents and spec.name not in taken:
            id = owner(spec.name) or ""
            groups.setdefault((not registry.is_favourite(spec), id in RESERVED_IDS, id), []).append(spec)
    for key in sorted(groups):
        if fits([*chosen, *groups[key]]):
            chosen += groups[key]
    return chosen


def search_hint(unlisted: Iterable[str]) -> str:
    """What to add to the search tool's description, so that the model knows what it can find."""
    ids = ", ".join(sorted({owner(name) or "" for name in unlisted}))
    shown = ids if len(ids) <= _NAMES_CHARACTERS else f"{ids[:_NAMES_CHARACTERS].rpartition(',')[0]} and more"
    return f" Search before you say that there is no tool. Unlisted tools are in: {shown}."

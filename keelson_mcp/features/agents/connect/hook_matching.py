"""What a client calls a tool in its hooks, and which names a hook's matcher selects. It does no I/O."""

import contextlib
import re
from collections.abc import Collection

from keelson_mcp.features.agents.formats.known_agents import NAME
from keelson_mcp.settings.base import Agent

_PLAIN = {"claude": re.compile(r"[\w|, -]+", re.ASCII), "codex": re.compile(r"[\w|]+", re.ASCII)}
"""A matcher of only these characters is a list of whole names, not a regular expression."""
_SPLITS_NAME = re.compile(r"""["'/]__["'/]|-F ?__|#mcp__|mcp__\(""")


def tool_name(client: Agent, server: str, tool: str = "") -> str:
    """The name that a client gives its hooks for a tool. Without `tool`, the prefix of a server's tools."""
    if client == "copilot":
        return re.sub(r"[^A-Za-z0-9_-]", "-", f"{server}-{tool}")
    return re.sub(r"[^A-Za-z0-9_]" if client == "codex" else r"[^A-Za-z0-9_-]", "_", f"mcp__{server}__{tool}")


def hosted_prefix(client: Agent, id: str) -> str:
    return tool_name(client, NAME, f"mcp__{id}__")


def selects(client: Agent, matcher: str, name: str) -> bool:
    """Raises `re.error` for an expression that Python cannot read."""
    if matcher in ("", "*"):
        return True
    if client == "copilot":
        return bool(re.fullmatch(matcher, name))
    if _PLAIN[client].fullmatch(matcher):
        return name in re.split(r"[|, ]+", matcher)
    return bool(re.search(matcher, name))


def translated(
    client: Agent, matcher: str, prefixes: tuple[str, str], wanted: Collection[str], unwanted: Collection[str]
) -> str:
    """A matcher for the `wanted` names, which have the second prefix where `matcher` expects the first.

    It keeps the patterns that it can, so that they also select the tools that a server adds later.
    """
    old, new = prefixes
    is_plain = client in _PLAIN and _PLAIN[client].fullmatch(matcher)
    patterns = []
    for part in [] if is_plain else re.findall(r"(?:\\.|\([^()]*\)|[^|])+", matcher):
        if part.removeprefix("^").startswith(old):
            pattern = "^" + new + (part.removeprefix("^").removeprefix(old) or ".*")
            with contextlib.suppress(re.error):  # The split cut a nested group in two.
                if not any(selects(client, pattern, name) for name in [*unwanted, ""]):
                    patterns.append(pattern)
    rest = [name for name in wanted if not any(selects(client, pattern, name) for pattern in patterns)]
    return "|".join(patterns + [name if is_plain else f"^{name}$" for name in rest])


def misses_rename(source: str, former: str, present: str) -> bool:
    """Whether a hook's source has the end of a tool's former name, and not that of its present one."""
    old, new = (re.search(rf"__{name.rpartition('__')[2]}(?![\w-])", source) for name in (former, present))
    return bool(old and not new)


def depends_on_name(client: Agent, source: str, server: str, id: str) -> bool:
    """Whether a hook's source seems to test for this server's tools by the names that they have directly."""
    if hosted_prefix(client, id) in source:
        return False
    if client != "copilot" and re.search(rf"{tool_name(client, server)[:-2]}(?![A-Za-z0-9-]|_[^_])", source):
        return True
    if not re.search(r"(?i)tool_?name", source):
        return False
    if client == "copilot":
        return bool(re.search(rf"(?<![\w/.-]){tool_name(client, server)}", source))
    # It may take the name apart, or pick the server out with a pattern.
    word = re.escape(tool_name(client, server)[5:-2])
    return bool(_SPLITS_NAME.search(source) or re.search(rf"""(__|["'(|]){word}(__|["')|])""", source))

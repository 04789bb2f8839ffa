"""Joins the features' and the servers' instructions into the one text that the handshake carries."""

from collections.abc import Mapping, Sequence

_FIRST_LINE = 250
"""Codex shows a model this much of the first line, and nothing else until the model searches for tools."""
_SHORTEST_SUMMARY = 12


def joined(own: Sequence[str], servers: Mapping[str, str]) -> str:
    """`servers` maps each id to its instructions, which may be empty."""
    sections = [
        f"## The server {id}, whose tools are mcp__{id}__*\n\n{text}" for id, text in servers.items() if text
    ]
    return "\n\n".join(filter(None, [_first_line(servers), *own, *sections]))


def _first_line(servers: Mapping[str, str]) -> str:
    """Name every server, and share the room that is left among the first lines of their instructions."""
    if not servers:
        return ""
    names = f"Servers: {', '.join(sorted(servers))}."
    summaries = {id: text.strip().splitlines()[0] for id, text in sorted(servers.items()) if text.strip()}
    for width in range(_FIRST_LINE, _SHORTEST_SUMMARY - 1, -1):
        line = " ".join([names, *(f"[{id}] {_cut(text, width)}" for id, text in summaries.items())])
        if len(line) <= _FIRST_LINE:
            return line
    return names if len(names) <= _FIRST_LINE else ",".join(sorted(servers))


def _cut(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 1]}…"

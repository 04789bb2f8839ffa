"""Measures how much of a model's context a list of tools takes. Measuring starts no server."""

from dataclasses import dataclass, replace

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.tool import Spec
from keelson_mcp.system.plural import count
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.registry import Registry

BYTES_PER_TOKEN = 4
"""A rule of thumb. Each model has its own tokenizer, and each client its own wrapping."""
MAX_TOOLS = 128
"""OpenAI's API refuses a request with more."""
LARGE_BYTES = 40_000
_SEARCH_OFFER = (
    "That is large. With `keelson-mcp connect all --catalog search`, agents search for tools instead, and "
    "call them all through one tool. If you allow that tool, you allow the others too. The denies and asks "
    "of Claude Code, Codex and Copilot still hold. Add the tools that a hook guards to [expose] favourites."
)


def definition_bytes(spec: Spec) -> int:
    """The size of the parts of a definition that clients pass to a model."""
    shown = normalize_definition(spec.shown)
    parts = {"name": spec.name} | {key: shown[key] for key in ("description", "inputSchema") if key in shown}
    return len(to_text(parts, compact=True).encode(errors="replace"))


def estimated_tokens(size: int) -> int:
    return round(size / BYTES_PER_TOKEN)


@dataclass(frozen=True)
class ListCost:
    tools: int
    bytes: int
    uncounted: list[str]
    """The servers whose tools are not known yet."""
    searches: bool

    @classmethod
    def of(cls, registry: Registry, caller: Caller) -> "ListCost":
        """The list of an MCP client that has this caller's project, agent and profile."""
        client = replace(caller, kind="client")
        specs = [tool.spec for tool in registry.listed(client)]
        listings, searches = registry.listings(client), registry.searches(client)
        unknown = [id for id in registry.scoped(client) if not (listings[id].tools or listings[id].about)]
        return cls(len(specs), sum(map(definition_bytes, specs)), [] if searches else unknown, searches)

    @property
    def summary(self) -> str:
        size = f"{self.bytes / 1000:.1f} kB, about {estimated_tokens(self.bytes):,} tokens"
        rest = f" Not counted, as not yet listed: {', '.join(self.uncounted)}." if self.uncounted else ""
        return f"The tool list has {count(self.tools, 'tool')}: {size} of a model's context.{rest}"

    @property
    def offer(self) -> str:
        """How to shorten the list, if it is large."""
        is_large = self.tools > MAX_TOOLS or self.bytes > LARGE_BYTES
        return _SEARCH_OFFER if is_large and not self.searches else ""

    def describe(self) -> Json:
        return {
            "tools": self.tools,
            "bytes": self.bytes,
            "estimated_tokens": estimated_tokens(self.bytes),
            "summary": self.summary,
            "offer": self.offer,
        }

"""The types for model turns: the request, the events that a provider streams, and the reply."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from keelson_mcp.contract.caller import Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.tool import Call

Effort = Literal["none", "low", "medium", "high", "xhigh"]
TIERS = ("fast", "balanced", "deep")


@dataclass(frozen=True)
class Request:
    """One turn, as a workflow node, a chat or a rib asks for it."""

    prompt: str
    call: Call
    """The call that the turn is part of. The model's own calls are recorded under it."""
    place: Workplace | None = None
    """None gives the model no files and no shell."""
    provider: str | None = None
    model: str | None = None
    """A model's name, a tier, or `auto`."""
    model_by_provider: Mapping[str, str] = field(default_factory=dict)
    system: str | None = None
    effort: Effort | None = None
    options: Json = field(default_factory=dict)
    """Options that only some providers support, such as `thinking` and `hooks`. The others refuse them."""
    session: str | None = None
    """The session of an earlier reply, to continue."""
    allowed_tools: Sequence[str] | None = None
    """Patterns of host tools, and aliases such as `Read` and `Bash`. None allows only those aliases."""
    denied_tools: Sequence[str] = ()
    short_list: bool = False
    """List only as many tools as suit a small context, and let the model search for the others."""
    idle_seconds: float = 600
    labels: Mapping[str, str] = field(default_factory=dict)
    """Labels for usage records: `source`, and `workflow`, `run`, `node`, `conversation` or `rib`."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Thinking:
    text: str


@dataclass(frozen=True)
class ToolStart:
    """A call of a tool has begun. Its `ToolUse` follows, unless the turn ends first."""

    name: str
    arguments: Json


@dataclass(frozen=True)
class ToolUse:
    """A finished call of a tool. The toolbox reports these, so a provider need not."""

    name: str
    arguments: Json
    ok: bool


@dataclass(frozen=True)
class Usage:
    """The tokens that one model request used. `input` does not include cached tokens."""

    model: str
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0


@dataclass(frozen=True)
class Notice:
    """Something about the turn that its owner should know: a retry, a fallback, a finding."""

    code: str
    text: str


@dataclass(frozen=True)
class Finished:
    """The last event of a turn that ended cleanly."""

    text: str
    """The final answer, without what the model said between its tool calls."""
    session: str | None = None


Event = Text | Thinking | ToolStart | ToolUse | Usage | Notice | Finished


class Toolbox(Protocol):
    """The tools of one turn. Every use goes through the executor, as a call by the model."""

    @property
    def definitions(self) -> Sequence[Json]:
        """The MCP definition of each, the file and shell tools among them. A provider offers no others."""

    def malformed(self, name: str, text: str, problem: str) -> Json:
        """The result for a call whose arguments could not be read."""

    async def call(self, name: str, arguments: Json) -> Json:
        """The MCP result. A refusal comes back as an `isError` result, for the model to read."""


@dataclass(frozen=True)
class Turn:
    """A request as a provider receives it, with its model and tools resolved."""

    request: Request
    model: str | None
    """None is the provider's own default."""
    toolbox: Toolbox


class Provider(Protocol):
    @property
    def id(self) -> str: ...

    def stream(self, turn: Turn) -> AsyncIterator[Event]:
        """Run the turn, tool calls included. It ends with `Finished`, or raises `Refusal`: also for any
        part of the request that it cannot honour."""


@dataclass(frozen=True)
class Reply:
    text: str
    provider: str
    session: str | None
    """It identifies its provider, and stays valid after the host restarts."""
    tool_uses: Sequence[ToolUse] = ()
    notices: Sequence[Notice] = ()


class Turns(Protocol):
    def provider_for(self, wanted: str | None) -> str:
        """The id of the provider that would serve, or a `Refusal` that names the remedy."""

    async def run(self, request: Request, on_event: Callable[[Event], None] | None = None) -> Reply: ...

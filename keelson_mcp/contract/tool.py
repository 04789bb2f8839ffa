"""What a tool is, and the interfaces that the executor composes."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol, get_args

from keelson_mcp.contract.caller import NO_CHANNEL, Caller, Channel
from keelson_mcp.contract.json import Json

Capability = Literal["read", "write", "execute", "network"]
ALL_CAPABILITIES: frozenset[Capability] = frozenset(get_args(Capability))

Trait = Literal[
    "calls_tools",  # It calls another tool by name. Only clients that search for their tools see it.
    "runs_scripts",  # It calls many tools for a client, and exists only with `[expose] scripts`.
    "finds_tools",  # It searches for tools. A turn that cannot list all of its tools gets it.
    "listed_by_default",  # MCP clients are listed it even when its group is not turned on.
    "reads_results",  # It reads the rest of a result that was cut.
    "paged",  # Its caller says how much to return, so its result is never cut.
    "returns_memories",  # Every page of its cut result warns that memories are unverified.
    "masks_itself",  # It masks its own result, so the executor does not.
    "needs_workplace",  # Only the host's own turns and runs see it, and no MCP client.
    "uses_reserve",  # The operator needs it on a full disk, so its ledger rows may use the disk reserve.
]
"""Special treatment that the host gives a tool. Only built-in tools may have traits."""

MAX_MESSAGE_BYTES = 64 * 1024 * 1024
RESULT = "return"
"""In `unrecorded`, the result. No parameter can have this name."""
OPERATIONS = (
    "prompts/get",
    "resources/read",
    "resources/subscribe",
    "resources/unsubscribe",
    "completion/complete",
)


def only_reads(capabilities: frozenset[Capability]) -> bool:
    return not capabilities & {"write", "execute"}


@dataclass(frozen=True, slots=True)
class Bounds:
    """The time and output limits of a call."""

    seconds: float = 60
    output_bytes: int = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Spec:
    """Everything that is known about a tool without running it."""

    name: str
    """The namespaced name, `mcp__<id>__<tool>`."""
    definition: Json
    """The MCP definition as its owner wrote it, under the owner's own name for the tool."""
    capabilities: frozenset[Capability]
    bounds: Bounds
    operator_only: bool = False
    """An operator command. Other callers can neither see it nor call it."""
    unrecorded: tuple[str, ...] = ()
    """Arguments whose values stay out of the ledger, such as a secret being set."""
    checks_arguments: bool = False
    """Its server validates the arguments, and may accept more than the schema says, so the host does not."""
    traits: frozenset[Trait] = frozenset()
    app_only: bool = False
    """Its server offers it to an MCP App, and not to models."""
    overrides: Json = field(default_factory=dict)
    """What the user's config changes in the definition. It is kept apart, so that pins see the owner's."""
    former_name: str | None = None
    """If it is renamed, the namespaced name that it would have had. Rules for that name still bind it."""

    @property
    def shown(self) -> Json:
        """The definition for clients and models."""
        return self.definition | self.overrides if self.overrides else self.definition

    @property
    def read_only(self) -> bool:
        return only_reads(self.capabilities)


@dataclass(slots=True)
class Call:
    """One call of one tool."""

    name: str
    arguments: Json
    caller: Caller
    channel: Channel = NO_CHANNEL
    extra: Json = field(default_factory=dict)
    """The request's other parameters (`_meta`, `inputResponses`), which are only relayed."""
    trace: str = ""
    """Joins the ledger's rows for one piece of work. The executor starts a trace if this is empty."""
    parent: int | None = None
    """The ledger's intent for the call that made this one."""
    intent: int | None = None
    """This call's own intent, once it is recorded."""
    findings: tuple[str, ...] = ()
    """What the call guards noticed about a model's call, for policies to match."""
    depth: int = 0
    """How many calls enclose this one."""
    via: str | None = None
    """The tool that the caller named in order to make this call. Its own rules saw only that one."""
    approved: bool = False
    """A person has approved this exact call."""
    has_unrecorded: bool = False
    """Its intent left out an argument, such as a credential."""
    recorded_outcome: Json | None = None
    """What a built-in tool has the ledger keep in place of its result or refusal."""
    from_app: bool = False
    """An MCP App made it, so it may reach an app-only tool."""
    on_task: Callable[[str], None] | None = None
    """Set if the caller takes an MCP task. Called with the status message of the server's task."""
    may_add_tasks: bool = True
    """Whether the host may declare the tasks extension for a caller that does not."""

    def nested(self, name: str, arguments: Json, caller: Caller | None = None) -> "Call":
        """A call that this one makes, in the same trace."""
        parent = self.intent or self.parent
        return Call(
            name, arguments, caller or self.caller, trace=self.trace, parent=parent, depth=self.depth + 1
        )


class Tool(Protocol):
    @property
    def spec(self) -> Spec: ...

    async def run(self, call: Call) -> Json:
        """Do the work and return an MCP result, or raise `Refusal`. Only the executor calls this."""


@dataclass(frozen=True, slots=True)
class Listing:
    """The tools, prompts and resources that a source has for one caller."""

    tools: Mapping[str, Tool] = field(default_factory=dict)
    """Tools and prompts are keyed by namespaced name."""
    prompts: Mapping[str, Json] = field(default_factory=dict)
    resources: Sequence[Json] = ()
    templates: Sequence[Json] = ()
    operations: Mapping[str, Tool] = field(default_factory=dict)
    """Those of `OPERATIONS` that it serves. As tools, they take the same path as any call."""
    about: Json = field(default_factory=dict)
    """Its `capabilities`, `instructions` and `serverInfo`."""
    provisional: bool = False
    """It is for another protocol version. The source has yet to be asked in the caller's."""


class Source(Protocol):
    """The owner of everything under one id: a rib or a server."""

    @property
    def id(self) -> str: ...

    def listing(self, caller: Caller) -> Listing:
        """What is known now, without waiting and without starting anything."""

    def prefetch(self, caller: Caller) -> asyncio.Future[None] | None:
        """Start loading the listing if it is unknown. Returns a future to wait for, if there is one."""

    async def load(self, caller: Caller) -> Listing:
        """Wait for the listing, or raise a `Refusal` that says why there is none."""

    def roots_changed(self, caller: Caller) -> None:
        """Called when the caller's roots have changed."""

    def release(self, caller: Caller) -> None:
        """Called when the caller's session has ended. Free whatever was kept for it."""


class ResourceProvider(Protocol):
    """The resources of a built-in source. Each call's arguments hold a `uri`; updates go to `on_update`."""

    def resources(self, caller: Caller) -> Sequence[Json]: ...

    async def read(self, call: Call) -> Json: ...

    async def subscribe(self, call: Call) -> Json: ...

    async def unsubscribe(self, call: Call) -> Json: ...

    def release(self, caller: Caller) -> None: ...


@dataclass(frozen=True, slots=True)
class Ask:
    """A policy's demand that a person approve a call."""

    source: str
    """Where the demand comes from, such as `rule 2 in config.toml`."""
    reason: str = ""
    elicit: bool = False
    """The caller's own user may answer, in the client's form."""


class Policy(Protocol):
    async def check(self, spec: Spec, call: Call) -> Sequence[Ask] | None:
        """Return the approvals that the call needs, or raise `Refusal`. Any other exception denies too."""

"""The interface between the engine and the kinds of node.

A node is run by `async def run(ctx) -> Done`. It fails by raising `Refusal`, or `Failed` if it has output to
keep. It pauses by raising `Pause`, and is later run again with the answer. Nothing stays in memory between
the two, so a pause survives a restart of the host.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from keelson_mcp.contract.caller import Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.workflows.format.definition import Node, Workflow
from keelson_mcp.features.workflows.format.item_lists import item_id
from keelson_mcp.features.workflows.format.substitution import TemplateValues

Decision = Literal["approve", "reject"]
Stream = Literal["stdout", "stderr"]
_ERROR_TAIL = 400


@dataclass(frozen=True)
class Done:
    output: str
    session: str | None = None
    """The model's session, for a later node with `context: shared`."""


class Failed(Refusal):
    def __init__(self, code: str, message: str, remedy: str = "", *, output: str = "") -> None:
        super().__init__(code, message, remedy)
        self.output = output


def error_tail(text: str) -> str:
    """The end of a masked text, for a failure's message. The log has the rest."""
    return text if len(text) <= _ERROR_TAIL else f"[…] {text[-_ERROR_TAIL:]}"


class Pause(Exception):
    def __init__(self, message: str, state: Json | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.state = state or {}
        """Stored with the pause, and given back with the answer."""


@dataclass(frozen=True)
class Answer:
    decision: Decision
    text: str
    state: Json = field(default_factory=dict)


class NodeLog(Protocol):
    """Keeps what one attempt prints."""

    size: int

    def write(self, stream: Stream, data: bytes | str) -> None: ...

    def flush(self) -> None:
        """End the unfinished line of each stream. Call it when a command or a reply is over."""

    def end(self, status: str, code: str | None = None) -> None: ...


class NodeWorkspace(Protocol):
    """One run's folders and sandbox."""

    @property
    def place(self) -> Workplace: ...

    async def bash(
        self, ctx: "NodeContext", source: str, seconds: float, env: Mapping[str, str] | None = None
    ) -> Done:
        """Run shell source with the node's variables. A non-zero status raises `Failed('exit_status')`."""

    async def script(self, ctx: "NodeContext") -> Done:
        """Run a script node."""


@dataclass(frozen=True)
class NodeContext:
    """One attempt at one node."""

    core: Core
    run_id: str
    workflow: Workflow
    node: Node
    values: TemplateValues
    """The inputs, and the outputs of the nodes that this one waits for."""
    workspace: NodeWorkspace
    call: Call
    """The node's call in the ledger. Make further calls with `call.nested(...)`."""
    report: Callable[[Literal["chunk", "log", "warning"], str], None]
    """Adds to the run's events."""
    provider: str | None = None
    """The provider that the run was started with. It overrides the workflow's."""
    session: str | None = None
    """The session of the nearest model node upstream."""
    answer: Answer | None = None
    index: int | None = None
    """Which item of the node's `for_each` this is."""
    log: NodeLog = field(kw_only=True)

    @property
    def id(self) -> str:
        """The id of the node, or of its item."""
        return self.node.id if self.index is None else item_id(self.node.id, self.index)

"""What the engine and the kinds of node know of each other.

A node's runner is `async def run(step) -> Done`. It fails by raising `Refusal`, or `Failed` if it has
output to keep. It pauses by raising `Pause`, and is run again with the answer: nothing of it stays in
memory meanwhile, so a pause is the same before and after a restart of the host.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from keelson_mcp.contract.caller import Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.workflows.format.definition import Node, Workflow
from keelson_mcp.features.workflows.format.substitution import TemplateValues

Decision = Literal["approve", "reject"]


@dataclass(frozen=True)
class Done:
    output: str
    session: str | None = None
    """The model's session, for a later node with `context: shared`."""


class Failed(Refusal):
    def __init__(self, code: str, message: str, remedy: str = "", *, output: str = "") -> None:
        super().__init__(code, message, remedy)
        self.output = output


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


class NodeWorkspace(Protocol):
    """One run's folders and its sandbox, which is worked out once."""

    @property
    def place(self) -> Workplace: ...

    @property
    def artifacts(self) -> Path: ...

    async def bash(
        self, step: "NodeContext", source: str, seconds: float, env: Mapping[str, str] | None = None
    ) -> Done:
        """Run shell source with the step's environment channel. A status other than 0 raises `Failed`
        with the code `exit_status`."""

    async def script(self, step: "NodeContext") -> Done:
        """Run a script node."""


@dataclass(frozen=True)
class NodeContext:
    """One attempt at one node."""

    run_id: str
    workflow: Workflow
    node: Node
    values: TemplateValues
    """The inputs, and the outputs of the nodes that this one waits for."""
    site: NodeWorkspace
    call: Call
    """The node's own call in the ledger. What it calls is `call.nested(...)`."""
    say: Callable[[Literal["chunk", "log", "warning"], str], None]
    """Adds to the run's events."""
    provider: str | None = None
    """The run's override."""
    session: str | None = None
    """That of the nearest model node upstream."""
    answer: Answer | None = None

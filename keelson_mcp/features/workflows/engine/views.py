"""Read-only views of runs. Times are seconds since the epoch, and strong secrets are masked."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from keelson_mcp.contract.json import Json

RunStatus = Literal["running", "paused", "succeeded", "failed", "cancelled"]
NodeStatus = Literal["pending", "running", "paused", "succeeded", "failed", "skipped", "cancelled"]
EventType = Literal[
    "run_started",
    "node_started",
    "node_chunk",
    "node_log",
    "node_held",
    "node_done",
    "run_warning",
    "approval_awaiting",
    "approval_resolved",
    "run_done",
]


@dataclass(frozen=True)
class NodeView:
    id: str
    kind: str
    depends_on: tuple[str, ...]
    status: NodeStatus = "pending"
    output: str = ""
    error: str | None = None
    code: str | None = None
    """The error's refusal code."""
    attempts: int = 0
    started: float | None = None
    ended: float | None = None
    session: str | None = None
    items: "ItemsView | None" = None
    """The progress of `for_each`. It is not stored with the node."""
    waived: bool = False
    """It failed, or is a gate that was skipped, and an approval of the exhausted `converge` let that pass."""

    @property
    def passed(self) -> bool:
        """Whether later nodes treat it as a success."""
        return self.status == "succeeded" or self.waived

    @property
    def failure(self) -> str | None:
        """How it went wrong, if it did, as words that follow its id."""
        if self.status != "failed" and not self.waived:
            return None
        how = "was rejected" if self.code == "rejected" else "failed" if self.error else "was skipped"
        return f"{how} (waived)" if self.waived else how


def describe_failures(nodes: Sequence[NodeView]) -> str:
    """Describe the nodes that went wrong in a run that succeeded. Rejections are named first."""
    named = sorted(nodes, key=lambda node: (node.code != "rejected", not node.waived))[:10]
    more = f", and {len(nodes) - len(named)} more failed" if len(nodes) > len(named) else ""
    return f"The run succeeded, although {', '.join(f'{n.id} {n.failure}' for n in named)}{more}."


@dataclass(frozen=True, kw_only=True)
class ItemView(NodeView):
    """One item of a node's `for_each`. Its id is `<node>[<index>]`, in events and pauses too."""

    node: str
    index: int
    value: str


@dataclass(frozen=True)
class ItemsView:
    total: int
    counts: Mapping[str, int]
    """By status."""
    listed: tuple[ItemView, ...]
    """The first few that failed, wait, run or were cancelled."""

    @property
    def summary(self) -> str:
        """Such as `7/10 succeeded, 1 failed, 2 running`."""
        others = (f"{n:,} {status}" for status, n in self.counts.items() if status != "succeeded")
        return ", ".join([f"{self.counts.get('succeeded', 0):,}/{self.total:,} succeeded", *others])


@dataclass(frozen=True)
class PauseView:
    node: str
    """A node's or an item's id, or `<gate>__converge_exhaust`."""
    pause_id: str
    """New each time a node asks, so that a late answer cannot apply to a later question."""
    message: str

    def command(self, run: "RunView") -> str:
        """The command with which a person answers it."""
        which = f" --node {shlex.quote(self.node)}" if run.pauses[1:] else ""
        return f"`keelson-mcp workflow respond {run.id}{which} --approve`, or `--reject`"


@dataclass(frozen=True)
class RunView:
    id: str
    workflow: str
    status: RunStatus
    """It is `paused` only while nothing else runs. A `running` run may have pauses too."""
    project: str | None
    checkout: str | None
    actor: str
    """Who started it."""
    trace: str
    started: float
    ended: float | None = None
    parent: str | None = None
    """The run whose node started this one."""
    arguments: str = ""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    error: str | None = None
    code: str | None = None
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    """What the run left behind, such as a branch or a worktree."""
    despite: tuple[str, ...] = ()
    """The nodes that failed, were rejected or were waived, if the run succeeded all the same."""
    result: Any = None
    """What the workflow `returns`, once it has succeeded."""
    artifacts: str | None = None
    round: int = 1
    pauses: tuple[PauseView, ...] = ()
    nodes: tuple[NodeView, ...] = ()
    """In the file's order. A list of runs leaves them out."""

    @property
    def listed_items(self) -> list[ItemView]:
        return [item for node in self.nodes if node.items for item in node.items.listed]

    @property
    def over(self) -> bool:
        return self.status not in ("running", "paused")

    @property
    def resumable(self) -> bool:
        return self.status in ("failed", "cancelled")


@dataclass(frozen=True)
class RunFilter:
    """Each text matches any part of the run's field, in either case."""

    workflow: str = ""
    status: RunStatus | None = None
    checkout: str = ""
    actor: str = ""


@dataclass(frozen=True)
class Event:
    """`data` by type:

    run_started        workflow, actor, resumed
    node_started       attempt, round
    node_chunk         text: whole lines of output
    node_log           text
    node_held          text: a call waits for a policy's approval; it repeats while that lasts
    node_done          status, error; repeated with `waived` if it is waived
    run_warning        text
    approval_awaiting  pause_id, message
    approval_resolved  pause_id, decision, text, answered_by
    run_done           status, error
    """

    run: str
    seq: int
    """Counts up within the run. Old chunks and logs are dropped, which leaves gaps."""
    at: float
    type: EventType
    node: str | None
    data: Json

    @property
    def is_output(self) -> bool:
        """Whether its `text` belongs in its node's live output."""
        return self.type in ("node_chunk", "node_log", "node_held")

"""Decides which node runs next, from trigger rules and converge rounds. It does no I/O.

A schedule is rebuilt from only the node statuses and the round, so it is the same after a restart.
Scheduling a whole run takes time linear in its nodes and edges.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from keelson_mcp.features.workflows.engine.views import NodeStatus
from keelson_mcp.features.workflows.format.definition import Node, Workflow

ENDED = ("succeeded", "failed", "skipped")


@dataclass(frozen=True)
class Start:
    """The node's trigger rule holds. Its `when` is still to be checked."""

    id: str


@dataclass(frozen=True)
class Skip:
    id: str


@dataclass(frozen=True)
class Again:
    """The gate did not pass. These nodes are pending again, in the next round."""

    ids: Sequence[str]


@dataclass(frozen=True)
class Exhausted:
    """The gate did not pass in the last round. Nothing more happens until `waive` or `abandon`."""


Move = Start | Skip | Again | Exhausted


class Schedule:
    def __init__(self, workflow: Workflow, statuses: Mapping[str, NodeStatus], round: int = 1) -> None:
        self.round = round
        self._workflow = workflow
        self._gate = workflow.converge.gate if workflow.converge else ""
        self._max_rounds = workflow.converge.max_rounds if workflow.converge else 1
        self._statuses = dict(statuses)
        self._abandoned = False
        self._reset_queue()

    def _reset_queue(self) -> None:
        self._waiting: dict[str, int] = {}
        self._dependents: dict[str, list[str]] = {id: [] for id in self._statuses}
        for id, waits in self._workflow.waits_for.items():
            if self._gate and id not in self._workflow.converging:
                waits = (*waits, self._gate)
            self._waiting[id] = len(waits)
            for other in waits:
                self._dependents[other].append(id)
        self._due = deque(id for id, count in self._waiting.items() if not count)
        self._in_progress = set[str]()
        """The nodes that are due and have not ended."""

    def next(self) -> Move | None:
        """The next thing to do, or None until some node ends."""
        while self._due:
            id = self._due.popleft()
            status = self._statuses[id]
            if status == "pending":
                if self._abandoned or not self._triggered(self._workflow.by_id[id]):
                    self._statuses[id] = "skipped"
                    self._due.append(id)
                    return Skip(id)
                self._statuses[id] = "running"
                self._in_progress.add(id)
                return Start(id)
            if status not in ENDED:
                self._in_progress.add(id)
            elif id == self._gate and status != "succeeded" and not self._abandoned:
                return self._gate_failed()
            else:
                # A reused node is released in order too, so its dependents wait for its ancestors.
                self._release(id)
        return None

    def end(self, id: str, status: NodeStatus) -> None:
        self._statuses[id] = status
        if id in self._in_progress:
            self._in_progress.remove(id)
            self._due.append(id)

    def waive(self) -> list[str]:
        """Let an exhausted gate pass. Returns the failed ancestors, which now count as succeeded."""
        self.end(self._gate, "succeeded")
        waived = [id for id in self._converging() if self._statuses[id] == "failed"]
        self._statuses.update((id, "succeeded") for id in waived)
        return waived

    def abandon(self) -> None:
        """Fail an exhausted gate, and skip the rest."""
        self._abandoned = True
        self.end(self._gate, "failed")

    def failures(self) -> list[str]:
        """The failed nodes that no direct dependent has handled. These fail the run."""
        if self._abandoned:
            return [self._gate]
        handled = {
            id
            for node in self._workflow.nodes
            if node.trigger_rule != "all_success" and self._statuses[node.id] == "succeeded"
            for id in node.depends_on
        }
        return [id for id, status in self._statuses.items() if status == "failed" and id not in handled]

    def _converging(self) -> list[str]:
        return [id for id in self._statuses if id in self._workflow.converging]

    def _release(self, id: str) -> None:
        for dependent in self._dependents[id]:
            self._waiting[dependent] -= 1
            if not self._waiting[dependent]:
                self._due.append(dependent)

    def _gate_failed(self) -> Again | Exhausted:
        if self.round >= self._max_rounds:
            self._in_progress.add(self._gate)
            return Exhausted()
        self.round += 1
        converging = self._converging()
        self._statuses.update((id, "pending") for id in converging)
        self._reset_queue()
        return Again(converging)

    def _triggered(self, node: Node) -> bool:
        found = {self._statuses[id] for id in node.depends_on}
        match node.trigger_rule:
            case "all_success":
                return found <= {"succeeded"}
            case "one_success":
                return not found or "succeeded" in found
            case "none_failed_min_one_success":
                return not found or ("succeeded" in found and "failed" not in found)
            case "all_done":
                return True

"""Which node goes next: trigger rules, converge rounds and the run's outcome. It does no I/O.

A schedule is rebuilt from the nodes' statuses and the round alone, so it is the same after a restart. A
whole run costs time in proportion to its nodes and edges.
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


def reusable(workflow: Workflow, statuses: Mapping[str, NodeStatus]) -> set[str]:
    """The nodes that a resumed run does not run again."""
    kept = {node.id for node in workflow.nodes if statuses[node.id] == "succeeded" and not node.always_run}
    unpassed = workflow.converge and statuses[workflow.converge.gate] != "succeeded"
    return kept - workflow.converging if unpassed else kept


class Schedule:
    def __init__(self, workflow: Workflow, statuses: Mapping[str, NodeStatus], round: int = 1) -> None:
        self.round = round
        self._workflow = workflow
        self._gate = workflow.converge.gate if workflow.converge else ""
        self._max_rounds = workflow.converge.max_rounds if workflow.converge else 1
        self._statuses = dict(statuses)
        self._abandoned = False
        self._line_up()

    def _line_up(self) -> None:
        self._waiting: dict[str, int] = {}
        self._followers: dict[str, list[str]] = {id: [] for id in self._statuses}
        for id, waits in self._workflow.waits_for.items():
            if self._gate and id not in self._workflow.converging:
                waits = (*waits, self._gate)
            self._waiting[id] = len(waits)
            for other in waits:
                self._followers[other].append(id)
        self._due = deque(id for id, count in self._waiting.items() if not count)
        self._out = set[str]()
        """The nodes whose turn has come, and which have not ended."""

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
                self._out.add(id)
                return Start(id)
            if status not in ENDED:
                self._out.add(id)
            elif id == self._gate and status != "succeeded" and not self._abandoned:
                return self._missed()
            else:
                # A reused node passes here in its turn, so what follows it also follows all before it.
                self._release(id)
        return None

    def end(self, id: str, status: NodeStatus) -> None:
        self._statuses[id] = status
        if id in self._out:
            self._out.remove(id)
            self._due.append(id)

    def waive(self) -> list[str]:
        """Let an exhausted gate pass. Returns the failed ancestors, which now count as succeeded."""
        self.end(self._gate, "succeeded")
        forgiven = [id for id in self._region() if self._statuses[id] == "failed"]
        self._statuses.update((id, "succeeded") for id in forgiven)
        return forgiven

    def abandon(self) -> None:
        """Fail an exhausted gate, and skip the rest."""
        self._abandoned = True
        self.end(self._gate, "failed")

    def failures(self) -> list[str]:
        """The failed nodes that fail the run: those that no direct dependent has dealt with."""
        if self._abandoned:
            return [self._gate]
        handled = {
            id
            for node in self._workflow.nodes
            if node.trigger_rule != "all_success" and self._statuses[node.id] == "succeeded"
            for id in node.depends_on
        }
        return [id for id, status in self._statuses.items() if status == "failed" and id not in handled]

    def _region(self) -> list[str]:
        return [id for id in self._statuses if id in self._workflow.converging]

    def _release(self, id: str) -> None:
        for follower in self._followers[id]:
            self._waiting[follower] -= 1
            if not self._waiting[follower]:
                self._due.append(follower)

    def _missed(self) -> Again | Exhausted:
        if self.round >= self._max_rounds:
            self._out.add(self._gate)
            return Exhausted()
        self.round += 1
        region = self._region()
        self._statuses.update((id, "pending") for id in region)
        self._line_up()
        return Again(region)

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

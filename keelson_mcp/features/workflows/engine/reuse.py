"""Decides what a resumed run reuses, so that it ends as a fresh run would. It does no I/O.

Nodes pass data through files as well as through outputs, and the engine sees only the outputs. So when a node
runs again, so does everything that waits for it, even if its output turns out the same.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from keelson_mcp.features.workflows.engine.views import NodeStatus
from keelson_mcp.features.workflows.format.definition import (
    ApprovalNode,
    CommandNode,
    ModelNode,
    Node,
    Workflow,
    reachable,
)

_NO_EFFECT_ON_RESULT = {"description", "always_run", "retry", "timeout", "idle_timeout", "max_parallel"}


@dataclass(frozen=True)
class Reuse:
    kept: frozenset[str]
    """These nodes keep their status and output. Every other node is pending again."""
    unfinished: frozenset[str]
    """These run again with the same definition and inputs, so the parts that they finished still hold."""
    edited: frozenset[str]
    """These are new, or their definition has changed."""


def plan_reuse(
    before: Workflow, after: Workflow, statuses: Mapping[str, NodeStatus], *, inputs_changed: bool = False
) -> Reuse:
    """`before` is the workflow that gave `statuses`, and `after` is the one that the run continues with."""
    edited = {
        id
        for id, node in after.by_id.items()
        if id not in before.by_id or _definition(before, before.by_id[id]) != _definition(after, node)
    }
    repeated = {node.id for node in after.nodes if node.always_run and statuses.get(node.id) != "skipped"}
    outdated = set(after.by_id) if inputs_changed else edited | repeated
    incomplete = {id for id in after.by_id if statuses.get(id) not in ("succeeded", "skipped")}
    if after.converge and (
        statuses.get(after.converge.gate) != "succeeded" or after.converging & (outdated | incomplete)
    ):
        # The rounds start again from the first, and all other nodes come after them.
        return Reuse(frozenset(), frozenset(), frozenset(edited))
    dependents: dict[str, list[str]] = {id: [] for id in after.by_id}
    for id, waits in after.waits_for.items():
        for other in waits:
            dependents[other].append(id)
    outdated |= reachable((each for id in outdated | incomplete for each in dependents[id]), dependents)
    succeeded = (id for id in after.by_id if id not in outdated and statuses[id] == "succeeded")
    # A skip holds only if a kept node came after it. Any other may be due to a cancellation.
    kept = reachable(succeeded, after.waits_for)
    return Reuse(frozenset(kept), frozenset(after.by_id.keys() - outdated - kept), frozenset(edited))


def _definition(workflow: Workflow, node: Node) -> object:
    """Everything in the workflow's files that the node's result depends on."""
    asks_model = isinstance(node, ModelNode) or (isinstance(node, ApprovalNode) and node.approval.on_reject)
    return (
        json.dumps(node.model_dump(mode="json", exclude=_NO_EFFECT_ON_RESULT), sort_keys=True),
        workflow.files.get(node.file) if isinstance(node, CommandNode) else [*node.sources(workflow.files)],
        workflow.waits_for[node.id],
        workflow.converge,
        (workflow.provider, workflow.model, workflow.effort) if asks_model else None,
    )

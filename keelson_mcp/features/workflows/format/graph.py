"""Checks of a workflow as a whole: its ids, its edges, and keys that need each other."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from keelson_mcp.contract.refusal import nearest
from keelson_mcp.features.workflows.format.definition import (
    EXHAUST,
    LoopNode,
    ModelNode,
    Node,
    ScriptNode,
    Workflow,
)
from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.format.substitution import env_name

RESERVED_IDS = ("inputs", "ARGUMENTS", "ARTIFACTS_DIR", "memory", "converge")
MAX_SUGGESTIONS = 20
"""Each suggestion compares the name with every id, which is slow."""


class UnknownIds:
    """Describes unknown node ids, with a suggestion for the first few."""

    def __init__(self, workflow: Workflow) -> None:
        self._ids, self._suggestions = workflow.by_id, MAX_SUGGESTIONS

    def fault(self, name: str) -> tuple[str, str]:
        self._suggestions -= 1
        hint = nearest(name, self._ids, 1) if self._suggestions >= 0 else ""
        return f"No node has the id `{name}`.", hint or "Name a node of this file."


def check_edges(workflow: Workflow) -> Iterator[FormatFinding]:
    """Check ids and dependencies. If this finds nothing, the nodes can be ordered."""
    seen: dict[str, str] = {}
    unknown = UnknownIds(workflow)
    for index, node in enumerate(workflow.nodes):
        keys, name = ("nodes", index, "id"), env_name(node.id)
        if seen.get(name) == node.id:
            yield FormatFinding(keys, f"Two nodes have the id `{node.id}`.", "Rename one.")
        elif name in seen:
            message = f"`{seen[name]}` and `{node.id}` would share KEELSON_NODE_{name}_OUTPUT."
            yield FormatFinding(keys, message, "Rename one.")
        seen[name] = node.id
        for place, other in enumerate(node.depends_on):
            if other not in workflow.by_id:
                yield FormatFinding(("nodes", index, "depends_on", place), *unknown.fault(other))
    if workflow.converge and workflow.converge.gate not in workflow.by_id:
        yield FormatFinding(("converge", "gate"), *unknown.fault(workflow.converge.gate))
    yield from _cycles(workflow)


def _cycles(workflow: Workflow) -> Iterator[FormatFinding]:
    edges = {node.id: node.depends_on for node in workflow.nodes}
    places = {node.id: index for index, node in enumerate(workflow.nodes)}
    for _ in range(10):
        try:
            TopologicalSorter(edges).prepare()
            return
        except CycleError as error:
            cycle = error.args[1][::-1]
        shown = " -> ".join(cycle if len(cycle) < 12 else [*cycle[:5], "…", *cycle[-5:]])
        keys = ("nodes", places[cycle[0]], "depends_on")
        yield FormatFinding(
            keys, f"The dependencies form a cycle: {shown}.", "Remove one. To repeat, use `converge`."
        )
        edges |= dict.fromkeys(cycle, ())


def check_keys(workflow: Workflow) -> Iterator[FormatFinding]:
    if workflow.name == "runs":
        yield FormatFinding(("name",), "The name `runs` is reserved.", "Choose another.")
    if not workflow.name.isprintable() or len(workflow.name) > 200:
        yield FormatFinding(("name",), "A name is one line of at most 200 characters.", "Shorten it.")
    if workflow.provider_required and not workflow.provider:
        yield FormatFinding(("provider_required",), "There is no provider to require.", "Add `provider:`.")
    if "branch" in workflow.worktree.model_fields_set and "enabled" not in workflow.worktree.model_fields_set:
        yield FormatFinding(
            ("worktree",), "The worktree is not enabled.", "Add `enabled: true`.", fatal=False
        )
    if isinstance(workflow.returns, str) and workflow.returns in workflow.by_id:
        yield FormatFinding(
            ("returns",), "`returns` is a template, not an id.", f"Write `${workflow.returns}.output`."
        )
    seen: dict[str, str] = {}
    for name in workflow.inputs:
        if not re.fullmatch(r"\w+(-\w+)*", name, re.ASCII):
            yield FormatFinding(
                ("inputs", name), f"`$inputs.{name}` cannot be written.", "Use a-z, 0-9, _ and -."
            )
        elif (first := seen.setdefault(env_name(name), name)) != name:
            message = f"`{first}` and `{name}` would share KEELSON_INPUTS_{env_name(name)}."
            yield FormatFinding(("inputs", name), message, "Rename one.")
    for index, node in enumerate(workflow.nodes):
        yield from _node(workflow, node, ("nodes", index))


def _node(workflow: Workflow, node: Node, at: Keys) -> Iterator[FormatFinding]:
    gate = workflow.converge.gate if workflow.converge else None
    if node.id in RESERVED_IDS or (gate and node.id == gate + EXHAUST):
        yield FormatFinding((*at, "id"), f"The id `{node.id}` is reserved.", "Rename the node.")
    if node.id == gate and (isinstance(node, LoopNode) or node.retry):
        message = "The gate cannot be a loop or have `retry`, since `converge` repeats it."
        yield FormatFinding(("converge", "gate"), message, "Gate on a plain node.")
    if isinstance(node, ModelNode) and node.hooks:
        message = "`hooks` is Claude's alone: the node fails under a provider that cannot honour it."
        yield FormatFinding(
            (*at, "hooks"), message, "Use `allowed_tools` and `denied_tools` if you can.", fatal=False
        )
    if isinstance(node, ScriptNode) and node.deps and node.runtime != "uv":
        yield FormatFinding((*at, "deps"), "`deps` has no effect under bun.", "Remove it.", fatal=False)
    if isinstance(node, LoopNode):
        loop, keys = node.loop, (*at, "loop", "interactive")
        if node.retry:
            yield FormatFinding(
                (*at, "retry"), "A loop cannot have `retry`.", "Raise `max_iterations` instead."
            )
        if loop.interactive and not loop.gate_message:
            yield FormatFinding(keys, "An interactive loop needs something to ask.", "Add `gate_message:`.")
        if loop.interactive and not workflow.interactive:
            message = "The loop is interactive, but the workflow is not."
            yield FormatFinding(keys, message, "Add a top-level `interactive: true`.", fatal=False)
        if loop.gate_message and not loop.interactive:
            message = "`gate_message` is shown only by an interactive loop."
            yield FormatFinding(
                (*at, "loop", "gate_message"), message, "Add `interactive: true`.", fatal=False
            )

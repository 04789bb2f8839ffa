"""Checks `for_each`, and that an item is read only where it has a value."""

import re
from collections.abc import Iterator
from dataclasses import replace

from keelson_mcp.features.workflows.format import archon_checks, conditions
from keelson_mcp.features.workflows.format.definition import ModelNode, Node, ScriptNode, Workflow
from keelson_mcp.features.workflows.format.item_lists import node_of
from keelson_mcp.features.workflows.format.problems import FormatFinding
from keelson_mcp.features.workflows.format.substitution import ITEM, REFERENCE

_ADD = "Add `for_each` to this node."


def check(workflow: Workflow) -> Iterator[FormatFinding]:
    fanning = {node.id for node in workflow.nodes if node.for_each is not None}
    for index, node in enumerate(workflow.nodes):
        if node.id in fanning:
            findings = list(_with_items(workflow, node))
        else:
            findings = list(_without_items(workflow, node, bool(fanning)))
        if (fanning and node.id == ITEM) or (node_of(node.id) != node.id and node_of(node.id) in fanning):
            message = f"The id `{node.id}` is reserved for the items of `for_each`."
            findings.append(FormatFinding(("id",), message, "Rename the node."))
        yield from (replace(finding, keys=("nodes", index, *finding.keys)) for finding in findings)


def _with_items(workflow: Workflow, node: Node) -> Iterator[FormatFinding]:
    if isinstance(node, ModelNode) and node.context == "shared" and node.max_parallel > 1:
        yield FormatFinding(("context",), "Items cannot use one session at once.", "Add `max_parallel: 1`.")
    for keys, text in node.sources(workflow.files):
        language: archon_checks.Language = node.runtime if isinstance(node, ScriptNode) else "bash"
        yield from archon_checks.item_in_source(keys, text, language)


def _without_items(workflow: Workflow, node: Node, others_have: bool) -> Iterator[FormatFinding]:
    if "max_parallel" in node.model_fields_set:
        yield FormatFinding(("max_parallel",), "`max_parallel` limits the items of `for_each`.", _ADD)
    if conditions.reads_item(node.when, workflow.by_id):
        yield FormatFinding(("when",), "`$item` has no value here.", _ADD)
    for keys, text in node.sources(workflow.files):
        if match := re.search(r"\bKEELSON_ITEM(_FILE)?\b", text):
            yield FormatFinding(keys, f"{match[0]} will be unset.", _ADD, False, match)
    for keys, text in node.templates(workflow.files) if others_have else ():
        if match := next((match for match in REFERENCE.finditer(text) if match["item"] is not None), None):
            fix = f"{_ADD} To keep it as text, write `\\$item`."
            yield FormatFinding(keys, "`$item` is not filled in here.", fix, False, match)

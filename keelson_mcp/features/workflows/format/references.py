"""Checks that each reference in a workflow's texts will have a value when it is read."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from keelson_mcp.contract.refusal import nearest
from keelson_mcp.features.workflows.format import archon_checks, conditions
from keelson_mcp.features.workflows.format.definition import CommandNode, Node, ScriptNode, Workflow, strings
from keelson_mcp.features.workflows.format.graph import UnknownIds
from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.format.substitution import (
    ITEM,
    REFERENCE,
    VARIABLE,
    env_name,
    input_named,
)

MAX_PER_TEXT = 20
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_LOCAL_NAMES = {"LOOP_PREV_OUTPUT": "loop", "LOOP_USER_INPUT": "loop", "REJECTION_REASON": "on_reject"}
_LENIENT_KEYS = {"approval", "systemPrompt", "command"}
"""Keelson does not check these texts, so a bad reference in them is only a warning."""


class References:
    def __init__(self, workflow: Workflow, *, ordered: bool) -> None:
        self._workflow = workflow
        self._ordered = ordered
        """False if the edges are invalid, so the order of the nodes is unknown."""
        self._unknown = UnknownIds(workflow)
        self._input_variables = {env_name(name) for name in workflow.inputs} | {"ARGUMENTS"}

    def check(self) -> Iterator[FormatFinding]:
        workflow = self._workflow
        for index, node in enumerate(workflow.nodes):
            for finding in self._node(node):
                yield replace(finding, keys=("nodes", index, *finding.keys))
        for keys, text in strings(workflow.model_dump(include={"returns"}), ()):
            if keys[2:] in ((), ("value",)):
                yield from islice(self._template(None, keys, text), MAX_PER_TEXT)

    def _node(self, node: Node) -> Iterator[FormatFinding]:
        files = self._workflow.files
        for group in conditions.parse(node.when) if node.when else ():
            for comparison in group:
                if fault := self._unreadable(comparison.node, node):
                    yield FormatFinding(("when",), *fault)
        for keys, text in node.templates(files):
            file = node.file if isinstance(node, CommandNode) and keys == ("command",) else None
            yield from (replace(f, file=file) for f in islice(self._template(node, keys, text), MAX_PER_TEXT))
        for keys, text in node.sources(files):
            file = node.file(files) if isinstance(node, ScriptNode) else None
            yield from (replace(f, file=file) for f in islice(self._source(node, keys, text), MAX_PER_TEXT))

    def _unreadable(self, name: str, reader: Node | None) -> tuple[str, str] | None:
        """Why an output would be missing, and the fix."""
        if not name or (name == ITEM and reader and reader.for_each is not None):
            return None  # It is `$item`, which `for_each_checks` covers.
        if name not in self._workflow.by_id:
            return self._unknown.fault(name)
        if reader and name == reader.id:
            return f"`{name}` reads its own output, which does not exist yet.", "Name an earlier node."
        if reader and self._ordered and not self._workflow.precedes(name, reader.id):
            message = f"`{reader.id}` reads `{name}`, which does not run before it."
            return message, f"Add {name} to `depends_on`."
        return None

    def _template(self, node: Node | None, keys: Keys, text: str) -> Iterator[FormatFinding]:
        if "$" not in text:
            return
        yield from archon_checks.misuses(keys, text, "template", self._workflow.by_id)
        workflow, code = self._workflow, [edge for match in _CODE.finditer(text) for edge in match.span()]
        afterwards = keys[0] == "notebook" or keys[:2] == ("memory", "writeback")
        for match in REFERENCE.finditer(text):
            name = match["name"]
            if match["node"]:
                own = afterwards and node and match["node"] == node.id
                if not own and (fault := self._unreadable(match["node"], node)):
                    fatal = keys[0] not in _LENIENT_KEYS and bisect_right(code, match.start()) % 2 == 0
                    message = fault[0] if fatal else f"{fault[0]} The reference will be empty."
                    yield FormatFinding(
                        keys, message, f"{fault[1]} To keep it as text, write `\\$`.", fatal, match
                    )
            elif match["input"]:
                if workflow.inputs and not input_named(match["input"], (*workflow.inputs, "ARGUMENTS")):
                    fix = nearest(match["input"], workflow.inputs, 1) or "Add it to `inputs`."
                    yield FormatFinding(keys, f"No input is called `{match['input']}`.", fix, True, match)
            elif name in _LOCAL_NAMES and _LOCAL_NAMES[name] not in keys:
                message = f"`${name}` is filled in only under `{_LOCAL_NAMES[name]}`."
                yield FormatFinding(keys, message, "Use a node's output instead.", False, match)
            elif name == "converge.round" and not workflow.converge:
                yield FormatFinding(
                    keys, "`$converge.round` will be empty.", "Add `converge:`.", False, match
                )
        for match in re.finditer(r"(?<!\\)\$(\d[\w-]*)\.output", text):
            if match[1] in workflow.by_id:
                message = f"`{match[0]}` is not filled in, since the id starts with a digit."
                yield FormatFinding(keys, message, "Rename the node.", True, match)

    def _source(self, node: Node, keys: Keys, text: str) -> Iterator[FormatFinding]:
        workflow = self._workflow
        language: archon_checks.Language = node.runtime if isinstance(node, ScriptNode) else "bash"
        yield from archon_checks.misuses(keys, text, language, workflow.by_id)
        for match in VARIABLE.finditer(text):
            name = workflow.by_env_name.get(match[1], match[1])
            if fault := self._unreadable(name, node):
                yield FormatFinding(keys, f"{fault[0]} {match[0]} will be unset.", fault[1], False, match)
        for match in re.finditer(r"\bKEELSON_NODE_(\w+-[\w-]{0,200})_OUTPUT", text):
            if match[1] in workflow.by_id:
                fix = f"Write {env_name(match[0])}."
                yield FormatFinding(keys, "A variable's name has no hyphen.", fix, True, match)
        for match in re.finditer(r"KEELSON_INPUTS_(\w+)", text) if workflow.inputs else ():
            if not {match[1], match[1].removesuffix("_FILE")} & self._input_variables:
                fix = nearest(match[1], self._input_variables, 1) or "Add it to `inputs`."
                yield FormatFinding(keys, f"No input sets {match[0]}.", fix, True, match)

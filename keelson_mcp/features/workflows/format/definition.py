"""A workflow and its nodes, as frozen values under the file's own key names. Times are milliseconds.

The types check each value. How nodes refer to each other is checked by the loader.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from graphlib import TopologicalSorter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Effort
from keelson_mcp.features.workflows.format import conditions, signature
from keelson_mcp.features.workflows.format.node_options import (
    Approval,
    Loop,
    Memory,
    Notebook,
    Part,
    Retry,
    Schema,
    Text,
)
from keelson_mcp.features.workflows.format.problems import Keys
from keelson_mcp.features.workflows.format.signature import Input, Return
from keelson_mcp.features.workflows.format.substitution import REFERENCE, VARIABLE, TemplateValues, env_name

EXHAUST = "__converge_exhaust"
"""After a gate's id, it names the approval that `on_exhaust` asks for."""

TriggerRule = Literal["all_success", "one_success", "none_failed_min_one_success", "all_done"]
Milliseconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_WrittenEffort = Annotated[
    Effort,
    BeforeValidator(
        lambda effort: "xhigh" if effort == "max" else effort, json_schema_input_type=Effort | Literal["max"]
    ),
]
_Names = Annotated[
    tuple[Text, ...],
    BeforeValidator(
        lambda names: [names] if isinstance(names, str) else names, json_schema_input_type=list[str] | str
    ),
]


def _condition(when: str) -> str:
    conditions.parse(when)
    return when


def _list_source(source: str | tuple[Any, ...]) -> str | tuple[Any, ...]:
    if isinstance(source, str):
        match = REFERENCE.fullmatch(source)
        if not (match and (match["node"] or match["input"] or match["run"] in ("ARGUMENTS", "USER_MESSAGE"))):
            raise ValueError("it is a list, or one reference such as `$id.output` or `$inputs.name`")
    return source


def _file_name(name: str) -> str:
    if re.search(r"[/\\\0]|\.\.|^\.", name):
        raise ValueError("a file's name has no slash, `..` or leading dot")
    return name


def _is_name(script: str) -> bool:
    return not re.search(r"""[\s"'`;(){}&|<>$]""", script)


class BaseNode(Part):
    kind: ClassVar[str]
    """The key that makes a node one of this kind."""

    id: Text
    """What `depends_on` and `$id.output` call this node."""
    description: str = ""
    depends_on: _Names = ()
    when: Annotated[Text, AfterValidator(_condition)] | None = None
    """Such as `$check.output.kind == 'bug' && $count.output > '3'`. If it misses, the node is skipped."""
    trigger_rule: TriggerRule = "all_success"
    """How the dependencies must have ended for this node to run."""
    for_each: Annotated[Text | tuple[Any, ...], AfterValidator(_list_source)] | None = None
    """Run once for each item of a list, or of `$id.output` (a JSON array, or lines). Templates read `$item`,
    and shells `$KEELSON_ITEM`. The output is a JSON array, in order."""
    max_parallel: int = Field(default=4, ge=1)
    """How many items of `for_each` run, or wait for an answer, at once."""
    retry: Retry | None = None
    always_run: bool = False
    """Run again on `resume`, even after success."""
    memory: Memory | None = None
    notebook: Notebook | None = None
    output_schema: Schema | None = None
    """A JSON Schema that the output must meet, or the node fails without a retry."""

    def templates(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        """Each text in which references are filled."""
        written = self.model_dump(by_alias=True, exclude_unset=True, include={key for key, *_ in _TEMPLATES})
        for path in _TEMPLATES:
            value: Any = written
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            yield from strings(value, path)

    def sources(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        """Each text that is run as a program, and so gets its values from the environment."""
        return iter(())


_TEMPLATES: tuple[tuple[str, ...], ...] = (
    ("for_each",),
    ("prompt",),
    ("systemPrompt",),
    ("cancel",),
    ("loop", "prompt"),
    ("loop", "gate_message"),
    ("approval", "message"),
    ("approval", "on_reject", "prompt"),
    ("memory",),
    ("notebook",),
)


def strings(value: Any, path: Keys) -> Iterator[tuple[Keys, str]]:
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from strings(item, (*path, key))


def reachable(ids: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    """Return `ids` and every node that can be reached from them."""
    found, pending = set[str](), list(ids)
    while pending:
        if (id := pending.pop()) not in found:
            found.add(id)
            pending += edges[id]
    return found


class ModelNode(BaseNode):
    """What the kinds that ask a model share."""

    provider: Text | None = None
    model: Text | None = None
    """A model's name, `fast`, `balanced`, `deep` or `auto`."""
    model_by_provider: Mapping[str, Text] = {}
    effort: _WrittenEffort | None = None
    context: Literal["fresh", "shared"] = "fresh"
    """`shared` goes on in the session of the nearest model node upstream."""
    systemPrompt: Text | None = None
    thinking: Any = None
    hooks: Json | None = None
    allowed_tools: _Names | None = None
    """Host tools by name or pattern, and Read, Glob, Grep, Write, Edit, Bash. `[]` is none."""
    denied_tools: _Names = ()
    fail_on_tool_error: bool = False
    require_tool_call: _Names = ()
    """Host tools that must each be called with success."""
    idle_timeout: Milliseconds = 600_000
    timeout: Milliseconds | None = None


class PromptNode(ModelNode):
    kind = "prompt"
    prompt: Text
    output_format: Schema | None = None
    """A JSON Schema. The model is asked for such JSON, and the output is checked against it."""


class CommandNode(ModelNode):
    kind = "command"
    command: Annotated[Text, AfterValidator(_file_name)]
    """The prompt is `NAME.md` in `.keelson/commands`, or in the home's `commands`."""
    output_format: Schema | None = None

    @property
    def file(self) -> str:
        """Its key in `files`."""
        return f"commands/{self.command}"

    def templates(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        yield from super().templates(files)
        yield ("command",), files.get(self.file, "")


class LoopNode(ModelNode):
    kind = "loop"
    loop: Loop

    def sources(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        return strings(self.loop.until_bash, ("loop", "until_bash"))


class BashNode(BaseNode):
    kind = "bash"
    bash: Text
    """Run by `bash -c`. Values come as `$KEELSON_NODE_<id>_OUTPUT` and `$KEELSON_INPUTS_<name>`."""
    timeout: Milliseconds = 300_000

    def sources(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        yield ("bash",), self.bash


class ScriptNode(BaseNode):
    kind = "script"
    script: Annotated[Text, AfterValidator(lambda text: _file_name(text) if _is_name(text) else text)]
    """Source, or the name of a file in `.keelson/scripts` or the home's `scripts`."""
    runtime: Literal["bun", "uv"]
    deps: _Names = ()
    """Python packages, for `runtime: uv`."""
    timeout: Milliseconds = 300_000

    @property
    def candidates(self) -> tuple[str, ...]:
        """The keys in `files` that it may have, best first. Inline source has none."""
        if not _is_name(self.script):
            return ()
        endings = (".py",) if self.runtime == "uv" else (".ts", ".js")
        return tuple(
            f"scripts/{self.script}{e}" for e in (("",) if self.script.endswith(endings) else endings)
        )

    def file(self, files: Mapping[str, str]) -> str | None:
        """Its key in `files`, or None for inline source."""
        return next((key for key in self.candidates if key in files), None)

    def sources(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        yield ("script",), files[key] if (key := self.file(files)) else self.script


class ApprovalNode(BaseNode):
    kind = "approval"
    approval: Approval


class CancelNode(BaseNode):
    kind = "cancel"
    cancel: Text
    """The reason for which the whole run is cancelled."""


class ToolNode(BaseNode):
    kind = "tool"
    tool: Text
    """A registered tool's full name, such as `mcp__git__git_status`."""
    arguments: Json = Field(default={}, alias="with")
    timeout: Milliseconds | None = None

    def templates(self, files: Mapping[str, str]) -> Iterator[tuple[Keys, str]]:
        yield from super().templates(files)
        yield from strings(self.arguments, ("with",))


Node = PromptNode | CommandNode | BashNode | ScriptNode | LoopNode | ApprovalNode | CancelNode | ToolNode


class Converge(Part):
    gate: Text = Field(description="This node and its ancestors run again until it succeeds.")
    max_rounds: int = Field(ge=1, le=10)
    on_exhaust: Literal["fail", "approval"] = "fail"


class Worktree(Part):
    enabled: bool = False
    branch: Text = "keelson/{workflow}/{run_id_short}"


class Workflow(Part):
    name: Text
    description: Text
    """What it does and when to use it. An agent chooses by this."""
    nodes: tuple[Node, ...] = Field(min_length=1)
    inputs: Mapping[Text, Input] = {}
    returns: Text | Mapping[Text, Text | Return] | None = None
    """The run's result: one template, or an object of them."""
    expose: bool = False
    """Offer the workflow as the tool `mcp__flow__<name>`."""
    agents_may_answer: bool = False
    """Let an agent answer its approvals. By default only a person does."""
    provider: Text | None = None
    provider_required: bool = False
    """Model nodes fail under any provider but `provider`."""
    model: Text | None = None
    effort: _WrittenEffort | None = None
    interactive: bool = False
    tags: _Names = ()
    requiresProject: bool = False
    """It runs only in a git repository."""
    worktree: Worktree = Worktree()
    mutates_checkout: bool = True
    locking: Literal["exclusive", "shared"] | None = None
    """How a run in place holds the project. By default `exclusive`, unless `mutates_checkout` is false."""
    converge: Converge | None = None
    files: SkipJsonSchema[Mapping[str, str]] = Field(default={}, exclude=True, repr=False)
    """Not a key of the file: the commands and named scripts that it was loaded with."""

    @cached_property
    def by_id(self) -> Mapping[str, Node]:
        return {node.id: node for node in self.nodes}

    @cached_property
    def by_env_name(self) -> Mapping[str, str]:
        return {env_name(node.id): node.id for node in self.nodes}

    @cached_property
    def layers(self) -> Mapping[str, int]:
        """Each node's longest distance from a root, dependencies first."""
        layers: dict[str, int] = {}
        for node in TopologicalSorter({node.id: node.depends_on for node in self.nodes}).static_order():
            layers[node] = max((layers[other] + 1 for other in self.by_id[node].depends_on), default=0)
        return layers

    @cached_property
    def converging(self) -> frozenset[str]:
        """The gate and its ancestors, which run in rounds before all the rest."""
        edges = {node.id: node.depends_on for node in self.nodes}
        return frozenset(reachable([self.converge.gate] if self.converge else [], edges))

    def precedes(self, first: str, second: str) -> bool:
        """Whether `second` may read the output of `first`."""
        a, b = ((node not in self.converging, self.layers[node]) for node in (first, second))
        return a < b

    @cached_property
    def waits_for(self) -> Mapping[str, tuple[str, ...]]:
        """`depends_on`, then the earlier nodes whose output a node names. These are all the outputs that it
        can read. Only `depends_on` counts for its trigger rule."""
        return {
            node.id: tuple(dict.fromkeys((*node.depends_on, *self._read_by(node)))) for node in self.nodes
        }

    def _read_by(self, node: Node) -> Iterator[str]:
        named = [atom.node for group in conditions.parse(node.when) for atom in group] if node.when else []
        for _, text in node.templates(self.files):
            named += (match["node"] for match in REFERENCE.finditer(text))
        for _, text in node.sources(self.files):
            named += (self.by_env_name.get(name, "") for name in VARIABLE.findall(text))
        return (other for other in named if other in self.by_id and self.precedes(other, node.id))

    def mentions(self, word: str) -> bool:
        """Whether any template or source holds the word."""
        texts = [
            pair for node in self.nodes for pair in (*node.templates(self.files), *node.sources(self.files))
        ]
        return any(word in text for _, text in (*texts, *strings(self.model_dump(include={"returns"}), ())))

    def input_schema(self) -> Json:
        takes_arguments = not self.inputs or self.mentions("ARGUMENTS") or self.mentions("USER_MESSAGE")
        return signature.input_schema(self.inputs, takes_arguments)

    def output_schema(self) -> Json | None:
        """None unless `returns` is a mapping."""
        return signature.output_schema(self.returns) if isinstance(self.returns, Mapping) else None

    def bind(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Convert inputs to their declared types and fill in defaults. Raises `bad_arguments`."""
        return signature.bind(self.name, self.inputs, given)

    def result(self, values: TemplateValues) -> str | Json | None:
        """Evaluate `returns`, if there is one. Raises `bad_return` if a value has the wrong type."""
        return None if self.returns is None else signature.result(self.returns, values)

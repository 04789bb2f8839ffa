"""Converts the YAML tree to a typed workflow, and reports each invalid key and value.

Invalid parts are dropped or replaced by placeholders, so that later checks still see the rest of the file.
"""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from keelson_mcp.contract.provider import Effort
from keelson_mcp.contract.refusal import nearest
from keelson_mcp.features.workflows.format.definition import CancelNode, Node, Workflow
from keelson_mcp.features.workflows.format.node_options import Part
from keelson_mcp.features.workflows.format.problems import FormatFinding, Keys
from keelson_mcp.features.workflows.format.yaml_tree import Item

P = TypeVar("P", bound=Part)
KINDS: Mapping[str, type[Node]] = {node.kind: node for node in get_args(Node)}
_FREE_JSON = {
    "with",
    "for_each",
    "output_format",
    "output_schema",
    "hooks",
    "thinking",
    "default",
    "enum",
    "items",
    "properties",
}
_ARCHON_KINDS = {
    "workflow": "Give the child `expose: true`, and call it with `tool: mcp__flow__NAME` and `with:`.",
    "include": "Copy its nodes in, or give it `expose: true` and call it with `tool: mcp__flow__NAME`.",
    "loop_group": "Make its nodes ordinary ones, and repeat them with a top-level `converge:`.",
}
_ARCHON_LOOP = {
    "command": "Put the command's text in `loop.prompt`.",
    "until_field": "End the loop with `until` or `until_bash`.",
}
_UNSUPPORTED = {
    "mcp": "Add the server with `keelson-mcp add`, and name its tools in `allowed_tools`.",
    **dict.fromkeys(
        ("sandbox", "additionalDirectories", "container"),
        "Only the operator's config changes a run's sandbox.",
    ),
    "maxBudgetUsd": "Set `[budgets]` in config.toml.",
    **dict.fromkeys(("agents", "skills", "betas", "requires", "decisions"), "Remove it."),
}
_HARMLESS = {
    *("$schema", "version", "author", "license", "metadata", "name", "title", "label", "tags"),
    *("description", "comment", "note", "notes", "webSearchMode", "fallbackModel"),
}
"""Notes for readers, and settings without which a run gives the same result or fails visibly."""
_MODEL_CHOICES = {"provider", "model", "model_by_provider", "effort", "context", "systemPrompt", "thinking"}
"""Harmless on a node that asks no model."""
_EFFORTS = (*get_args(Effort), "max")
_TOP_CHOICES = {
    "effort": _EFFORTS,
    "modelReasoningEffort": (*_EFFORTS, "minimal"),
    "locking": ("exclusive", "shared"),
}


class Parser:
    def __init__(self) -> None:
        self.findings: list[FormatFinding] = []

    def workflow(self, root: Item) -> Workflow | None:
        """Build the workflow. Each node keeps the index that it has in the file."""
        if not isinstance(root.value, dict):
            self._error((), "A workflow is a mapping.", "Give it `name`, `description` and `nodes`.")
            return None
        top = dict(root.value)
        if steps := top.pop("steps", None):
            self._error(
                ("steps",), "`steps` is not a key.", "Write `nodes:`, and order them with `depends_on`."
            )
        listed = top.pop("nodes", None)
        items = listed.value if listed and isinstance(listed.value, list) else []
        if not items and not steps:
            self._error(("nodes",), "`nodes` must list at least one node.", "Start each with `- id: NAME`.")
        nodes = [self._node(item, ("nodes", index)) for index, item in enumerate(items)]
        data = self._settings(top) | {"nodes": nodes or [_placeholder(0, {})]}
        return self._build(Workflow, data, (), {"name": "?", "description": "?"})

    def _settings(self, top: dict[str, Item]) -> dict[str, Any]:
        for key, choices in _TOP_CHOICES.items():
            if key in top and top[key].value not in choices:
                del top[key]
                self._refuse_key((key,), f"`{key}` has no such value.", f"Use {', '.join(choices)}.")
        older = top.pop("modelReasoningEffort", None)
        data = self._fields(top, Workflow, ())
        if older and "effort" in data:
            self._warn(("modelReasoningEffort",), "`effort` overrides `modelReasoningEffort`.", "Keep one.")
        elif older:
            data["effort"] = "low" if older.value == "minimal" else older.value
        required = data.get("provider_required")
        if isinstance(required, str) and not _is_boolean(required):
            if data.setdefault("provider", required) != required:
                self._error(("provider_required",), "It names another provider than `provider`.", "Keep one.")
            data["provider_required"] = True
        return data

    def _node(self, item: Item, keys: Keys) -> Node:
        if not isinstance(item.value, dict):
            self._error(keys, "A node is a mapping.", "Write `- id: NAME`, with its kind on the next line.")
            return _placeholder(keys[-1], {})
        kinds = [key for key in item.value if key in KINDS]
        foreign = [key for key in item.value if key in _ARCHON_KINDS]
        for key in foreign:
            self._error((*keys, key), f"`{key}` is a kind of node that only Archon has.", _ARCHON_KINDS[key])
        if len(kinds) == 1 and not foreign:
            kind = KINDS[kinds[0]]
            if node := self._build(kind, self._fields(item.value, kind, keys), keys, {}):
                return node
        elif kinds and not foreign:
            self._error(keys, f"A node has one kind, and this has {' and '.join(kinds)}.", "Split it up.")
        elif not foreign:
            hint = next(filter(None, (nearest(key, KINDS, 1) for key in list(item.value)[:20])), "")
            self._error(keys, "The node has no kind.", f"{hint} Give it one of {', '.join(KINDS)}.".strip())
        return _placeholder(keys[-1], item.value)

    def _fields(self, items: Mapping[str, Item], model: type[Part], keys: Keys) -> dict[str, Any]:
        known, data = _keys_of(model), {}
        for key, item in items.items():
            if key not in known:
                self._unknown(key, items, model, keys)
            elif item.is_null and key == "allowed_tools":
                self._error((*keys, key), "`allowed_tools` is blank.", "Write `[]` for none, or remove it.")
            elif item.is_null and key == "for_each":
                self._error((*keys, key), "`for_each` is blank.", "Name a list, such as `$id.output`.")
            elif not item.is_null:
                data[key] = item.json() if key in _FREE_JSON else self._value(item, known[key], (*keys, key))
        if "type" in known and "default" in known and data.get("type", "string") == "string":
            # The default of a text input is what was typed, even if that is `1.10`.
            data |= {key: self._value(items[key], None, keys) for key in ("default", "enum") if key in data}
        return data

    def _value(self, item: Item, annotation: Any, keys: Keys) -> Any:
        model, named = _nested(annotation)
        if isinstance(item.value, list):
            return [self._value(each, model, (*keys, index)) for index, each in enumerate(item.value)]
        if isinstance(item.value, dict):
            if model and not named:
                return self._fields(item.value, model, keys)
            return {key: self._value(each, model, (*keys, key)) for key, each in item.value.items()}
        if "\0" in item.value:
            self._error(
                keys, "The text holds a NUL character.", "Use single quotes, so `\\0` stays as typed."
            )
        return {} if item.is_null and model else item.value

    def _unknown(self, key: str, items: Mapping[str, Item], model: type[Part], parent: Keys) -> None:
        keys, in_node = (*parent, key), len(parent) == 2 and parent[0] == "nodes"
        if key.startswith("x-") or (not parent and items[key].only_defines_anchors):
            return
        if parent[-1:] == ("loop",) and key in _ARCHON_LOOP:
            self._error(keys, f"Only Archon has `loop.{key}`.", _ARCHON_LOOP[key])
        elif key in _UNSUPPORTED:
            self._refuse_key(keys, f"`{key}` is not supported.", _UNSUPPORTED[key])
        elif in_node and (kinds := _kinds_with(key)):
            approval = items["approval"].value if "approval" in items else ""
            harmless = key in _MODEL_CHOICES and not (isinstance(approval, dict) and "on_reject" in approval)
            report = self._warn if harmless else self._refuse_key
            report(keys, f"`{key}` has no effect here: it is for {', '.join(kinds)} nodes.", "Remove it.")
        elif key in _HARMLESS and parent[2:3] not in (("memory",), ("notebook",)):
            self._warn(keys, f"`{key}` has no effect.", f"Remove it, or write `x-{key}`.")
        else:
            # Suggestions are slow, and nobody reads the thousandth.
            hint = nearest(key, _keys_of(model), 1) if len(self.findings) < 200 else ""
            fix = hint or f"The keys here are {', '.join(_keys_of(model))}. Start your own with `x-`."
            self._refuse_key(keys, f"`{key}` is not a key.", fix)

    def _build(self, model: type[P], data: dict[str, Any], keys: Keys, defaults: dict[str, Any]) -> P | None:
        try:
            return model.model_validate(data)
        except ValidationError as failure:
            errors = failure.errors()
        faulty = {error["loc"][0] for error in errors}
        # Every member of a union reports an error. The deepest one is the most useful.
        located = [(_real_keys(data, error), error) for error in errors]
        inner = {where[:end] for where, _ in located for end in range(len(where))}
        for where, error in dict(reversed(located)).items():
            if where not in inner:
                self._error((*keys, *where), *_explain(where, error))
        try:
            return model.model_validate(defaults | {key: data[key] for key in data if key not in faulty})
        except ValidationError:
            return None

    def _error(self, keys: Keys, message: str, fix: str) -> None:
        self.findings.append(FormatFinding(keys, message, fix))

    def _refuse_key(self, keys: Keys, message: str, fix: str) -> None:
        self.findings.append(FormatFinding(keys, message, fix, spares_stored=True))

    def _warn(self, keys: Keys, message: str, fix: str) -> None:
        self.findings.append(FormatFinding(keys, message, fix, fatal=False))


def _placeholder(index: str | int, items: Mapping[str, Item]) -> Node:
    """Keeps a broken node's place in the graph."""
    named, needs = (items[key].value if key in items else "" for key in ("id", "depends_on"))
    others = [item.value for item in needs] if isinstance(needs, list) else [needs]
    return CancelNode(
        id=named if isinstance(named, str) and named.strip() else f"(node {index})",
        depends_on=tuple(other for other in others if isinstance(other, str) and other.strip()),
        cancel="broken",
    )


def _is_boolean(text: str) -> bool:
    try:
        TypeAdapter(bool).validate_python(text)
    except ValidationError:
        return False
    return True


@cache
def _keys_of(model: type[Part]) -> Mapping[str, Any]:
    fields = model.model_fields.items()
    return {field.alias or name: field.annotation for name, field in fields if not field.exclude}


def _kinds_with(key: str) -> list[str]:
    return [kind for kind, model in KINDS.items() if key in _keys_of(model)]


def _nested(annotation: Any) -> tuple[type[Part] | None, bool]:
    """The block that a field holds, and whether it holds several under names of the author's choice."""
    if isinstance(annotation, type) and issubclass(annotation, Part):
        return annotation, False
    for argument in get_args(annotation):
        model, named = _nested(argument)
        if model:
            return model, named or get_origin(annotation) is Mapping
    return None, False


def _real_keys(data: Any, error: ErrorDetails) -> Keys:
    """An error's place, without the names that pydantic gives to the sides of a union."""
    keys: list[str | int] = []
    for key in error["loc"]:
        if key in (data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()):
            keys.append(key)
            data = data[key]
    return (*keys, error["loc"][-1]) if error["type"] == "missing" else tuple(keys)


def _explain(keys: Keys, error: ErrorDetails) -> tuple[str, str]:
    name, given = ".".join(map(str, keys)), error["input"]
    match error["type"]:
        case "missing":
            return f"`{name}` is missing or blank.", f"Add `{keys[-1]}:` with a value."
        case "string_too_short":
            return f"`{name}` is blank.", "Give it a value."
        case "string_type":
            return f"`{name}` must be text.", "Text that starts with `[` or `{` needs quotes, or a `|` block."
        case "model_type" | "dict_type":
            return f"`{name}` must be a mapping.", "Put its keys on the lines below, indented."
        case "tuple_type" | "list_type":
            return f"`{name}` must be a list.", "Write `[a, b]`."
        case "value_error" if name == "when":
            fix = (
                "Write `$id.output.field == 'text'`, with single quotes even for numbers, joined by && or ||."
            )
            return f"`when` is malformed: {error['ctx']['error']}.", fix
        case "value_error":
            return f"`{name}` is wrong: {error['ctx']['error']}.", "Correct it."
    unit = " of milliseconds" if name.endswith(("timeout", "_ms")) and "parsing" in error["type"] else ""
    wanted = error["msg"].split(", unable")[0].replace("Input should", "It should")
    return f"`{name}` cannot be {given!r:.60}.", f"{wanted}{unit}."

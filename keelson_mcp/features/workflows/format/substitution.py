"""References such as `$id.output`, and how they are filled.

A template is read once, left to right. What a reference brings in is never read again, so upstream text
stays text whatever it holds.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.conversion import (
    ABSENT,
    as_text,
    at_index,
    at_key,
    convert_to,
    parse_json,
    shapes_of,
)

ITEM = "item"
ITEM_FIELDS = r"item(?!\w)(?P<item>(?:\.[A-Za-z_]\w*)*)"
RUN_VARIABLES = ("ARGUMENTS", "USER_MESSAGE", "WORKFLOW_ID", "BASE_BRANCH", "DOCS_DIR")
"""References in a template, and environment variables of the same names in shells and scripts."""
OUTPUT = r"(?P<node>[A-Za-z_][\w-]*)\.output(?!\w)(?P<fields>(?:\.[A-Za-z_]\w*)*)"
REFERENCE = re.compile(
    r"(?P<escape>\\\$)|\$(?:inputs\.(?P<input>\w+(?:-\w+)*)"
    rf"|{OUTPUT}|{ITEM_FIELDS}"
    rf"|(?P<run>ARGUMENTS(?!-)|{'|'.join(RUN_VARIABLES[1:])})(?!\w)"
    r"|(?P<name>converge\.round|memory\.recall\.(?:items|trace)|[A-Z][A-Z_]*)(?![\w-]))",
    re.ASCII,
)
VARIABLE = re.compile(r"\bKEELSON_NODE_(\w+)_OUTPUT(?:_FILE)?(?!\w)", re.ASCII)


@dataclass(frozen=True)
class TemplateValues:
    """What references stand for. The mappings are held, not copied."""

    inputs: Mapping[str, Any] = field(default_factory=dict)
    outputs: Mapping[str, str] = field(default_factory=dict)
    artifacts: str = ""
    round: int = 0
    """Of `converge`, from 1. Without one it is 0, and `$converge.round` is empty."""
    recall: Mapping[str, Any] = field(default_factory=dict)
    """`items` and `trace`."""
    extra: Mapping[str, str] = field(default_factory=dict)
    """Names that only some texts have, such as `LOOP_PREV_OUTPUT` and `REJECTION_REASON`."""
    item: Any = ABSENT
    """The item of `for_each`. Without one, `$item` is plain text."""
    parsed: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """Outputs as JSON, by their text. Copies share it, so a fan-out does not parse them for each item."""
    run: Mapping[str, str] = field(default_factory=dict)
    """The run variables that are not the user's request."""

    def run_variable(self, name: str) -> str | None:
        if name in ("ARGUMENTS", "USER_MESSAGE"):
            return as_text(self.inputs.get("ARGUMENTS") or "")
        return self.run.get(name)


def no_base_branch() -> Refusal:
    return Refusal(
        "no_base_branch",
        "`$BASE_BRANCH` has no value: git knows no remote's default branch here, and no main or master.",
        "Run `git remote set-head origin --auto`, or give the input BASE_BRANCH.",
    )


class Lookup:
    """Resolves the references of one template, parsing each output at most once."""

    def __init__(self, values: TemplateValues) -> None:
        self._values = values

    def output(self, node: str, fields: Sequence[str]) -> tuple[Any, Sequence[str]]:
        """The value, and the fields left over once it is no object: the `md` of `$a.output.name.md`."""
        if node == ITEM and self._values.item is not ABSENT:
            return self.item(("output", *fields))
        if node not in self._values.outputs:
            return ABSENT, fields[1:]
        if not fields:
            return self._values.outputs[node], ()
        text, parsed = self._values.outputs[node], self._values.parsed
        if text not in parsed:
            parsed[text] = parse_json(text)
        return _field(parsed[text], fields) if isinstance(parsed[text], dict) else (ABSENT, fields[1:])

    def item(self, fields: Sequence[str]) -> tuple[Any, Sequence[str]]:
        """As `output`. A line that is a JSON object has fields too."""
        item = self._values.item
        if fields and isinstance(item, str) and isinstance(parsed := parse_json(item), dict):
            item = parsed
        return _field(item, fields)

    def input(self, name: str) -> Any:
        value = self._values.inputs.get(name)
        return ABSENT if value is None else value

    def resolve(self, match: re.Match[str]) -> tuple[Any, str]:
        """The value of a reference, and the end of the match that turned out to be plain text."""
        values = self._values
        if match["escape"]:
            return ABSENT, "$"
        if match["node"]:
            value, rest = self.output(match["node"], match["fields"].split(".")[1:])
            return value, "".join(f".{name}" for name in rest)
        if match["item"] is not None and values.item is not ABSENT:
            value, rest = self.item(match["item"].split(".")[1:])
            return value, "".join(f".{name}" for name in rest)
        if written := match["input"]:
            name = input_named(written, values.inputs) or written
            return self.input(name), written[len(name) :]
        match match["run"] or match["name"]:
            case "ARGUMENTS" | "USER_MESSAGE":
                return self.input("ARGUMENTS"), ""
            case name if name in values.run:
                return values.run[name], ""
            case "BASE_BRANCH":
                raise no_base_branch()
            case "ARTIFACTS_DIR":
                return values.artifacts, ""
            case "converge.round":
                return values.round or ABSENT, ""
            case "memory.recall.items":
                return values.recall.get("items", []), ""
            case "memory.recall.trace":
                return values.recall.get("trace", ""), ""
            case name if name in values.extra:
                return values.extra[name], ""
        return ABSENT, match[0]

    def fill(self, template: str) -> str:
        def text(match: re.Match[str]) -> str:
            value, rest = self.resolve(match)
            return as_text(value) + rest

        return REFERENCE.sub(text, template)


def _field(value: Any, fields: Sequence[str]) -> tuple[Any, Sequence[str]]:
    for depth, name in enumerate(fields):
        if not isinstance(value, dict):
            return value, fields[depth:]
        value = value.get(name, ABSENT)
    return value, ()


def input_named(written: str, names: Iterable[str]) -> str | None:
    """The input that `$inputs.a-b` means: `a-b` if there is one, else `a`."""
    return max((name for name in names if f"{written}-".startswith(f"{name}-")), key=len, default=None)


def substitute(template: str, values: TemplateValues) -> str:
    return Lookup(values).fill(template)


def substitute_round(source: str, values: TemplateValues) -> str:
    """Fill in the one reference that shell and script source may hold, since it is only ever digits."""
    return re.sub(r"(?<!\\)\$converge\.round(?![\w-])", str(values.round or ""), source)


def substitute_value(template: Any, values: TemplateValues, schema: Json | None = None) -> Any:
    """Fill the strings of a JSON value. One that is exactly a reference keeps its type, or takes the type
    that `schema` wants there. A key whose reference is absent is left out, so that its default applies."""
    lookup, root = Lookup(values), schema or {}

    def fill(part: Any, schemas: Iterable[Any]) -> Any:
        shapes = shapes_of(schemas, root)
        if isinstance(part, Mapping):
            pairs = ((key, fill(item, at_key(shapes, key))) for key, item in part.items())
            return {key: item for key, item in pairs if item is not ABSENT}
        if isinstance(part, list | tuple):
            items = (fill(item, at_index(shapes, index)) for index, item in enumerate(part))
            return [item for item in items if item is not ABSENT]
        if not isinstance(part, str):
            return part
        if match := REFERENCE.fullmatch(part.removesuffix("\n")):
            value, rest = lookup.resolve(match)
            if not rest:
                return value if value is ABSENT else convert_to(value, shapes)
        return lookup.fill(part)

    filled = fill(template, [root])
    return "" if filled is ABSENT else filled


def env_name(name: str) -> str:
    """An id or an input's name, as it stands in `KEELSON_NODE_<id>_OUTPUT` or `KEELSON_INPUTS_<name>`."""
    return re.sub(r"\W", "_", name, flags=re.ASCII)

"""The list that `for_each` names, the ids of its items, and the array of their outputs. No I/O."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from keelson_mcp.contract.json import decode, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.conversion import ABSENT, as_text, parse_json
from keelson_mcp.features.workflows.format.substitution import TemplateValues, substitute_value

MAX_ITEMS = 10_000
_ARRAY_START = re.compile(r"""\s*\[\s*["'{\n]""")


def item_id(node: str, index: int) -> str:
    return f"{node}[{index}]"


def node_of(id: str) -> str:
    """The node that an item belongs to. Any other id is returned as it is."""
    return re.sub(r"\[\d+\]\Z", "", id)


def items_of(for_each: str | Sequence[Any], values: TemplateValues) -> list[Any]:
    """Raises `bad_list` or `too_many_items`."""
    name = for_each if isinstance(for_each, str) else "`for_each`"
    listed = substitute_value({"items": for_each}, values).get("items", ABSENT)
    if isinstance(listed, str):
        listed = _from_text(listed, name)
    if not isinstance(listed, list):
        found = (
            "missing" if listed is ABSENT else "an object" if isinstance(listed, dict) else as_text(listed)
        )
        message = f"`for_each` needs a JSON array or lines, but {name} is {found}."
        remedy = "Name the output or the field that holds the list."
        if isinstance(listed, dict):
            remedy += " If the object is the only item, print it in an array, as `jq -s` does."
        raise Refusal("bad_list", message, remedy)
    if len(listed) > MAX_ITEMS:
        message = f"{name} has {len(listed):,} items, and the limit is {MAX_ITEMS:,}."
        raise Refusal("too_many_items", message, "Put several in each item.")
    return listed


def _from_text(text: str, name: str) -> Any:
    text = text.removeprefix("\ufeff")
    lines = [line.removesuffix("\r") for line in text.split("\n") if line.strip()]
    value = parse_json(text)
    if isinstance(value, list | dict):
        return value
    if _ARRAY_START.match(text) and parse_json(lines[0]) is ABSENT:
        message = f"{name} starts as a JSON array, but is not valid JSON."
        raise Refusal("bad_list", message, "Make it one array and nothing else, or plain lines.")
    return lines


def as_array(outputs: Iterable[str | None]) -> str:
    return to_text([None if output is None else _element(output) for output in outputs], compact=True)


def _element(output: str) -> Any:
    """Only objects and arrays are parsed, so that text such as `1.10` or `null` stays what it is."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := decode(output), dict | list):
            return value
    return output.removesuffix("\n")

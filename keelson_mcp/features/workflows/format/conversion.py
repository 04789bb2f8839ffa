"""Converts between text and JSON. Node outputs are text, and a schema says which type is needed."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from contextlib import suppress
from typing import Any, Final

from keelson_mcp.contract.json import Json

ABSENT: Final = object()
"""An input that was not given, or an output or field that does not exist."""
MAX_DEPTH = 500
"""Deeper JSON counts as text. Python might read it, and then run out of stack to write it."""


def as_text(value: object) -> str:
    if value is ABSENT:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def _number(text: str) -> float:
    """JSON has one kind of number, so `1.0` is `1`; and it has no NaN or infinity."""
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def parse_json(text: str) -> Any:
    try:
        value = json.loads(text, parse_float=_number, parse_constant=_number)
    except (ValueError, RecursionError):
        return ABSENT
    return ABSENT if _is_too_deep(value) else value


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        parents = (each.values() if isinstance(each, dict) else each for each in level)
        level = [child for parent in parents if isinstance(parent, list | ValuesView) for child in parent]
        if not level:
            return False
    return True


def convert(value: Any, schema: Json) -> Any:
    """Convert the value to the schema's type if possible. Otherwise leave it for validation to refuse."""
    return convert_to(value, shapes_of([schema], schema))


def convert_to(value: Any, shapes: Sequence[Json]) -> Any:
    choices = [choice for shape in shapes for choice in _listed(shape.get("enum", shape.get("const")))]
    wanted = {kind for shape in shapes for kind in _listed(shape.get("type")) if isinstance(kind, str)}
    wanted.update(*map(json_types, choices))
    if isinstance(value, str) and value not in choices and value.strip() in choices:
        return value.strip()
    if not wanted or wanted & json_types(value):
        return value
    if not isinstance(value, str):
        return as_text(value) if "string" in wanted and value is not None else value
    parsed = parse_json(value)
    if parsed is ABSENT and re.fullmatch(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)\s*", value, re.ASCII):
        with suppress(ValueError):  # As `date` and `bc` print them: 08, .5
            parsed = _number(value) if "." in value else int(value)
    return parsed if wanted & json_types(parsed) else value


def json_types(value: object) -> set[str]:
    """The JSON Schema types that a value has."""
    names = {
        bool: "boolean",
        int: "integer number",
        float: "number",
        str: "string",
        list: "array",
        dict: "object",
        type(None): "null",
    }
    return set(names.get(type(value), "").split())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def shapes_of(schemas: Iterable[Any], root: Json) -> list[Json]:
    """The schemas, with all that they point to or offer as alternatives."""
    found: dict[int, Json] = {}
    pending = list(schemas)
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in found:
            continue
        found[id(schema)] = schema
        pending += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(schema.get(key))]
        if isinstance(pointer := schema.get("$ref"), str) and pointer.startswith("#"):
            target: Any = root
            for token in pointer.split("/")[1:]:
                target = _member(target, token.replace("~1", "/").replace("~0", "~"))
            pending.append(target)
    return list(found.values())


def _member(value: Any, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def at_key(shapes: Sequence[Json], key: str) -> list[Any]:
    return [_member(shape.get("properties"), key) or shape.get("additionalProperties") for shape in shapes]


def at_index(shapes: Sequence[Json], index: int) -> Iterator[Any]:
    for shape in shapes:
        leading = _listed(shape.get("prefixItems"))
        yield leading[index] if index < len(leading) else shape.get("items")

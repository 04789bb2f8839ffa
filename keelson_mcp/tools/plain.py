"""A quick yes for arguments that plainly fit a plain schema, as nearly all do.

It spares those calls the full check, and the host the library. It never refuses: whatever it is not
sure of goes to `arguments`. It reads only keywords that mean the same in every draft.
"""

from collections.abc import Iterator
from typing import Any

MAX_STEPS = 500
_TYPES: dict[type, tuple[str, ...]] = {
    str: ("string",),
    int: ("integer", "number"),
    float: ("number",),
    bool: ("boolean",),
    list: ("array",),
    dict: ("object",),
    type(None): ("null",),
}
_NOTES = frozenset(
    {"title", "description", "default", "examples", "format", "deprecated", "$schema", "$defs"}
)


def plainly_fits(schema: object, value: object) -> bool:
    try:
        return _fits(schema, value, iter(range(MAX_STEPS, -1, -1)))
    except (TypeError, KeyError, AttributeError, RecursionError):  # The schema is not what it should be.
        return False


def _fits(schema: Any, value: Any, steps: Iterator[int]) -> bool:
    if not next(steps, 0):
        return False
    kinds = _TYPES[type(value)]
    for keyword, rule in schema.items():
        if keyword == "type":
            holds = rule in kinds or (isinstance(rule, list) and any(kind in rule for kind in kinds))
        elif keyword in _NOTES:
            continue
        elif keyword == "properties":
            for name, inner in value.items():
                if name in rule and not _fits(rule[name], inner, steps):
                    return False
            continue
        elif keyword == "required":
            holds = type(value) is dict and value.keys() >= set(rule)
        elif keyword == "additionalProperties":
            holds = rule is True or value.keys() <= schema["properties"].keys()
        elif keyword == "items":
            holds = type(value) is list and all(_fits(rule, inner, steps) for inner in value)
        elif keyword == "anyOf":
            holds = any(_fits(branch, value, steps) for branch in rule)
        elif keyword == "enum":
            holds = type(value) is str and isinstance(rule, list) and value in rule
        elif keyword in ("minimum", "maximum"):
            holds = "number" in kinds and (value >= rule if keyword == "minimum" else value <= rule)
        else:
            return False
        if not holds:
            return False
    return True

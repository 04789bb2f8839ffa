"""The values that a server might coerce an argument to. The host does not check its type first.

The tool's schema says which conversions are likely. The value as written is always checked too.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property

from keelson_mcp.contract.json import Json
from keelson_mcp.tools.definitions import COMBINERS, follow

ABSENT = object()
_EVERY = ("*", "[*]")
_MAX_BITS = 1024
"""Longer hex is data, and Python would refuse to write it in decimal."""
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "off"), False
)
_STARTS_AS_JSON = re.compile(r'\s*[\[{"]')
_LEADING_NUMBERS = (
    re.compile(r"\s*[+-]?\d+"),
    re.compile(r"\s*[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"),
    re.compile(r"\s*[+-]?0[xX][\da-fA-F]+"),
)


@dataclass(frozen=True)
class Subschemas:
    """The subschemas for one position in the arguments. They may be malformed in any way."""

    root: Json
    schemas: Sequence[object]

    @cached_property
    def branches(self) -> list[Json]:
        found, waiting = dict[int, Json](), list(self.schemas)
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in found:
                found[id(schema)] = schema
                waiting += [inner for key in COMBINERS for inner in _listed(schema.get(key))]
                waiting.append(follow(schema.get("$ref"), self.root))
        return list(found.values())

    @cached_property
    def types(self) -> set[str]:
        """The declared types, except null. A branch with no type counts as `any`."""
        leaves = (b for b in self.branches if "type" in b or b.keys().isdisjoint((*COMBINERS, "$ref")))
        return {str(name) for leaf in leaves for name in _listed(leaf.get("type", "any"))} - {"null"}

    @cached_property
    def item(self) -> "Subschemas":
        """The schema of a list's items. A caller may also pass a list where one value is expected."""
        return Subschemas(
            self.root, [b.get("items", {}) if b.get("type") == "array" else b for b in self.branches]
        )

    def member(self, name: str) -> "Subschemas":
        groups = (branch.get("properties") for branch in self.branches)
        return Subschemas(self.root, [group.get(name) for group in groups if isinstance(group, dict)])


def select(value: object, steps: Sequence[str], subschemas: Subschemas, *, surely: bool) -> Iterator[object]:
    """Yield every scalar at or below a position, in each possible coercion. A missing one is `ABSENT`.

    With `surely`, only the coercions that the schema makes likely are included.
    """
    step, rest = (steps[0], steps[1:]) if steps else ("*", ())
    arrived = all(step in _EVERY for step in steps)
    if arrived and "boolean" in subschemas.types and not _is_declared(value, subschemas.types):
        # Some servers take any text for true, even "false". Others take only `true` itself.
        yield from (False,) if value in (None, 0, "") else (False, True)
    if isinstance(value, list | tuple):
        for item in value or [ABSENT]:
            yield from select(item, rest if step in _EVERY else steps, subschemas.item, surely=surely)
    elif isinstance(value, dict):
        names = [name for name in value if step in _EVERY or _folded(name) == _folded(step)]
        if not names or (step not in _EVERY and step not in value):
            yield ABSENT
        for name in names:
            yield from select(value[name], rest, subschemas.member(name), surely=surely)
        if step == "[*]" and not arrived and not surely:  # One object, for a list of one.
            yield from select(value, rest, subschemas.item, surely=surely)
    else:
        yield value if arrived else ABSENT
        if arrived and value is not ABSENT:
            yield from _converted(value, subschemas.item, surely)
        for inner in _unpacked(value, subschemas.types) if isinstance(value, str) else ():
            yield from (
                found for found in select(inner, steps, subschemas, surely=surely) if found is not ABSENT
            )


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _folded(name: object) -> str:
    """Go matches names in any case, and pydantic may take `dry_run` for `dryRun`."""
    return str(name).casefold().replace("_", "").replace("-", "")


def _is_declared(value: object, types: set[str]) -> bool:
    names = {bool: "boolean", str: "string", int: "integer", list: "array", dict: "object"}
    is_number = type(value) in (int, float, Decimal)
    return value is ABSENT or names.get(type(value)) in types or (is_number and "number" in types)


def _unpacked(text: str, types: set[str]) -> Iterator[object]:
    """Parse a list or an object that was passed as a string."""
    if types == {"string"}:
        return
    if _STARTS_AS_JSON.match(text):
        with contextlib.suppress(ValueError):
            yield json.loads(text, strict=False, parse_int=Decimal)
            return
    if "array" in types and "string" not in types and "," in text:
        yield [part.strip() for part in text.split(",")]


def _converted(value: object, subschemas: Subschemas, surely: bool) -> Iterator[object]:
    types, word = subschemas.types, value.strip().casefold() if isinstance(value, str) else None
    choices = [choice for branch in subschemas.branches for choice in _listed(branch.get("enum", []))]
    if value not in choices:
        yield from (choice for choice in choices if isinstance(choice, str) and choice.casefold() == word)
    if types & {"integer", "number"} and not _is_declared(value, types):
        starts = (start.match(value) for start in _LEADING_NUMBERS) if isinstance(value, str) else ()
        for written in (
            0 if value is None or word == "" else value,
            *(found[0] for found in starts if found),
        ):
            for number in _numbers(written):
                yield from (number,) if "number" in types else (math.floor(number), math.ceil(number))
    if surely:
        return
    if isinstance(value, bool):
        yield from (str(value), int(value)) if types != {"boolean"} else ()
        return
    if word in _BOOLEANS:
        yield _BOOLEANS[word]
    for number in _numbers(value):
        yield from (number, bool(number)) if number in (0, 1) else (number,)


def _numbers(value: object) -> Iterator[int | float]:
    """As a float, and as an integer in each base that it may be written in."""
    if isinstance(value, str | int | float | Decimal):
        with contextlib.suppress(ValueError, OverflowError):
            if math.isfinite(number := float(value)):
                yield number
    if isinstance(value, str):
        for base in (10, 0):
            with contextlib.suppress(ValueError):
                if (whole := int(value, base)).bit_length() <= _MAX_BITS:
                    yield whole

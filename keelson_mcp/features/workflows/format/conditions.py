"""A node's `when`: comparisons of outputs, joined by `&&` and `||`."""

import operator
import re
from collections.abc import Container
from dataclasses import dataclass

from keelson_mcp.features.workflows.format.conversion import as_text
from keelson_mcp.features.workflows.format.substitution import (
    ITEM,
    ITEM_FIELDS,
    OUTPUT,
    Lookup,
    TemplateValues,
)

_ATOM = re.compile(
    rf"\s*(?P<left>\$(?!inputs\.)(?:{OUTPUT}|{ITEM_FIELDS}))"
    r"\s*(?P<operator>[=!<>]=|[<>])\s*'(?P<text>[^']*)'\s*(?P<joint>&&|\|\||\Z)",
    re.ASCII,
)
_LEADING_NUMBER = re.compile(r"\s*[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_ORDERINGS = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}


@dataclass(frozen=True)
class Comparison:
    node: str
    """Empty for `$item`."""
    fields: tuple[str, ...]
    operator: str
    text: str


Condition = tuple[tuple[Comparison, ...], ...]
"""It holds if all the comparisons of any one group do."""


@dataclass(frozen=True)
class ConditionResult:
    holds: bool
    warning: str | None = None

    def __bool__(self) -> bool:
        return self.holds


def parse(when: str) -> Condition:
    """Raises `ValueError`, which says where the text stops making sense."""
    groups: list[list[Comparison]] = [[]]
    position = 0
    while match := _ATOM.match(when, position):
        if match["operator"] in _ORDERINGS and _leading_number(match["text"]) is None:
            raise ValueError(f"{match['operator']} compares numbers, and '{match['text']}' is not one")
        fields = tuple((match["fields"] or match["item"] or "").split(".")[1:])
        groups[-1].append(Comparison(match["node"] or "", fields, match["operator"], match["text"]))
        if not match["joint"]:
            return tuple(map(tuple, groups))
        if match["joint"] == "||":
            groups.append([])
        position = match.end()
    rest = when[position:].strip()
    if re.match(r"\$(inputs\.|INPUTS\.|ARGUMENTS|ARTIFACTS_DIR)", rest):
        raise ValueError("only outputs can be compared, so echo the input from a bash node and test that")
    raise ValueError(f"`{rest[:60]}` is not a comparison" if rest else "a comparison is missing at the end")


def reads_item(when: str | None, ids: Container[str]) -> bool:
    """Whether it names `$item`. If one of the node `ids` is `item`, then `$item.output` is that node's."""
    named = {comparison.node for group in parse(when) for comparison in group} if when else set()
    return "" in named or (ITEM in named and ITEM not in ids)


def evaluate(when: str | None, values: TemplateValues) -> ConditionResult:
    """Evaluate from the left, with short-circuiting. Ordering a non-number gives false and a warning."""
    if when is None:
        return ConditionResult(True)
    lookup = Lookup(values)
    for group in parse(when):
        for comparison in group:
            result = _compare(comparison, lookup)
            if result.warning:
                return result
            if not result:
                break
        else:
            return ConditionResult(True)
    return ConditionResult(False)


def _compare(comparison: Comparison, lookup: Lookup) -> ConditionResult:
    node, fields = comparison.node, comparison.fields
    value, rest = lookup.output(node, fields) if node else lookup.item(fields)
    left = "" if rest or value is None or isinstance(value, dict | list) else as_text(value).strip()
    if comparison.operator not in _ORDERINGS:
        return ConditionResult((left == comparison.text) == (comparison.operator == "=="))
    number, bound = _leading_number(left), _leading_number(comparison.text)
    if number is None or bound is None:
        name = ".".join((node, "output", *fields) if node else (ITEM, *fields))
        return ConditionResult(
            False, f"`when` needs a number for {comparison.operator}, but ${name} is {left[:60]!r}."
        )
    return ConditionResult(_ORDERINGS[comparison.operator](number, bound))


def _leading_number(text: str) -> float | None:
    match = _LEADING_NUMBER.match(text)
    return float(match[0]) if match else None

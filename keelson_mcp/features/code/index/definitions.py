"""Turns the definitions that a query found into symbols, each named after those that it is inside."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from keelson_mcp.code.languages.language import Access
from keelson_mcp.contract.tree_queries import Span

MAX_NAME = _SIGNATURE = 200
_CALLABLE = ("function", "method")
_HAS_METHODS = ("class", "interface", "scope")
_HAS_FIELDS = ("class", "struct", "interface", "enum", "type", "field")
_VALUES = ("variable", "field", "attribute")


class Symbol(NamedTuple):
    name: str
    qualified: str
    kind: str
    line: int
    first_line: int
    """That of its first decorator."""
    end_line: int
    signature: str
    local: bool
    """It is inside a function."""
    name_line: int
    name_column: int
    """In characters, from 0."""
    overload: bool
    """It only declares another way to call a namesake."""
    access: int = Access.PUBLIC.value


class Definition(NamedTuple):
    kind: str
    """As `Language.queries` captures it."""
    name: str
    owner: str
    span: Span
    body: int | None
    """Where its signature ends."""
    inner: int
    """Where the definitions that belong to it may start."""
    decorated: int | None = None
    """Where its first decorator starts."""
    overload: bool = False


class _Scope(NamedTuple):
    definition: Definition
    symbol: Symbol


def nest(definitions: Mapping[int, Definition], data: bytes) -> dict[int, Symbol]:
    """Both are keyed by the offset of the name, and the symbols are in that order."""
    offsets, line_starts = sorted(definitions), [0, *(found.end() for found in re.finditer(b"\n", data))]
    symbols: dict[int, Symbol] = {}
    attributes: dict[str, int] = {}
    outer: list[_Scope] = []
    for at, place in zip(offsets, places(data, offsets), strict=True):
        found = definitions[at]
        while outer and outer[-1].definition.span[1] <= at:
            outer.pop()
        around = (scope for scope in reversed(outer) if scope.definition.inner <= at)
        scope = next((s for s in around if found.kind != "attribute" or s.symbol.kind == "class"), None)
        parent = scope.symbol if scope else None
        local = parent is not None and (parent.local or parent.kind in _CALLABLE)
        if found.kind in _VALUES and (local or not _is_kept(found, scope)):
            continue
        kind = "variable" if found.kind in _VALUES else found.kind
        if kind == "function" and parent and parent.kind in _HAS_METHODS:
            kind = "method"
        qualified = ".".join(filter(None, (parent and parent.qualified[-MAX_NAME:], found.owner, found.name)))
        start, end = found.span
        starts = start, start if found.decorated is None else found.decorated, end - 1
        line, first_line, end_line = (bisect_right(line_starts, offset) for offset in starts)
        symbol = Symbol(
            *(found.name, qualified, kind, line, first_line, end_line, _signature(found, data), local),
            *(*place, found.overload),
        )
        outer.append(_Scope(found, symbol))
        if found.kind == "attribute":
            if attributes.setdefault(qualified, at) == at:
                symbols[at] = symbol
        elif kind != "scope":
            symbols[at] = symbol
    # An attribute that the class declares, or has a property for, is only assigned.
    declared = {symbol.qualified for at, symbol in symbols.items() if definitions[at].kind != "attribute"}
    assigned = {at for qualified, at in attributes.items() if qualified in declared}
    return {at: symbol for at, symbol in symbols.items() if at not in assigned}


def _is_kept(value: Definition, scope: _Scope | None) -> bool:
    """A field or an attribute needs a type to belong to."""
    if value.name == "_":
        return False
    return value.kind == "variable" or (scope is not None and scope.definition.kind in _HAS_FIELDS)


def _signature(found: Definition, data: bytes) -> str:
    start, end = found.span
    head = data[start : min(found.body or end, start + 4 * _SIGNATURE)].decode(errors="ignore")
    words = (head if found.body else head.partition("\n")[0]).split()
    return (
        " ".join(words)
        .replace("( ", "(")
        .replace(", )", ")")
        .replace(" )", ")")
        .rstrip(" :;{([=")[:_SIGNATURE]
    )


def places(data: bytes, offsets: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The line, from 1, and the column, in characters from 0, of each of these ascending offsets."""
    line, column, done = 1, 0, 0
    for offset in offsets:
        between = data[done:offset].decode(errors="replace")
        if (newline := between.rfind("\n")) < 0:
            column += len(between)
        else:
            line, column = line + between.count("\n"), len(between) - newline - 1
        done = offset
        yield line, column

"""What a language pack declares. Its grammar and queries are loaded on first use."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from keelson_mcp.contract.tree_queries import Span

if TYPE_CHECKING:
    import tree_sitter
    from tree_sitter import Node


class Range(NamedTuple):
    """Lines and columns count from 1, columns in characters. The end is exclusive."""

    line: int
    column: int
    end_line: int
    end_column: int

    @classmethod
    def of(cls, node: "Node", data: bytes) -> "Range":
        def place(offset: int, row: int, column: int) -> tuple[int, int]:
            return row + 1, len(data[offset - column : offset].decode("utf-8-sig", "replace")) + 1

        return cls(*place(node.start_byte, *node.start_point), *place(node.end_byte, *node.end_point))


class SyntaxProblem(NamedTuple):
    range: Range
    message: str
    evidence: str
    """The line at fault."""


class Import(NamedTuple):
    module: str
    """As it is written."""
    line: int
    deferred: bool = False
    """It does not run when the file loads: it is inside a function, or only for types."""
    member: str = ""
    """The name taken from the module, where that may be a module itself."""
    star: bool = False
    """It passes on all the module's public names."""
    private: bool = False
    """It declares the module, and keeps it from other packages."""


class Access(IntEnum):
    """Whom a definition is meant for."""

    PUBLIC = 0
    PRIVATE = 1
    TEST = 2


@dataclass(frozen=True, eq=False)
class Language:
    id: str
    suffixes: tuple[str, ...]
    grammar: str
    """The `module:function` of a grammar wheel that returns the language."""
    queries: str = ""
    """Tree-sitter patterns. A definition is captured under its kind, such as `@function`, with its `@name`
    and perhaps the `@owner` that it belongs to. A `@field` is a variable of the type around it, and an
    `@attribute` one that a method gives its class. `@whole` is a definition with its decorators, `@overload`
    the name of one that only declares a signature, and `@scope` only qualifies the names inside it.
    `@import`, `@export` and `@quoted` capture nodes for the functions below. Uses need no patterns: every
    identifier is one."""
    imports: Callable[["Node"], Iterable[Import]] | None = None
    dialects: Mapping[str, str] = field(default_factory=dict)
    """The `grammar` of each suffix that has its own."""
    stand_ins: Mapping[bytes, bytes] = field(default_factory=dict)
    """Regular expressions for valid text that the grammar rejects, each with a byte that can fill its place
    and leave broken code broken. They are tried if a parse fails."""
    quoted: Callable[["Node"], Iterable[Span]] | None = None
    """Finds the names in strings that hold code."""
    access: Callable[["Node", str], Access] = lambda node, name: Access.PUBLIC
    """Judges a definition by its node and its name."""
    exports: Callable[["Node"], Iterable[str]] | None = None
    """Finds the names in a list of exports."""
    exports_are_all: bool = False
    """In a file that lists its exports, all else is private."""

    def parse(self, suffix: str, data: bytes) -> "tree_sitter.Tree":
        import tree_sitter

        ended = data if data.endswith(b"\n") else data + b"\n"  # Go's grammar needs it, though Go does not.
        parser = tree_sitter.Parser(_loaded(self.dialects.get(suffix, self.grammar)))
        tree = parser.parse(ended)
        if not tree.root_node.has_error:
            return tree
        source = bytearray(ended)
        for pattern, filler in self.stand_ins.items():
            for found in re.finditer(pattern, ended):
                source[found.start() : found.end()] = re.sub(rb"[^\n]", filler, found[0])
        if source != ended:
            tree = parser.parse(source)
            source[:] = ended  # Nodes take their text from it, so names stay as they were written.
        return tree


@cache
def _loaded(grammar: str) -> "tree_sitter.Language":
    import tree_sitter

    return tree_sitter.Language(resolve_name(grammar)())


def text_of(node: "Node | None") -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


def line_of(node: "Node") -> int:
    return node.start_point[0] + 1


def ancestors(node: "Node") -> Iterator["Node"]:
    while (parent := node.parent) is not None:
        yield (node := parent)

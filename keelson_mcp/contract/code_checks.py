"""The input and output types of quality checks, for built-in checks and those of ribs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tree_sitter import Node, Tree

LANGUAGES = ("python", "javascript", "typescript", "go", "rust")
"""The built-in languages, which a check may name without declaring them."""
MAX_EVIDENCE = 200


@dataclass(frozen=True)
class SourceFile:
    path: str
    """Relative to the project root. With `since`, `text` may be an earlier version of the file."""
    language: str
    text: str


@dataclass(frozen=True)
class Diagnostic:
    """Lines and columns count from 1, columns in characters. `end_column` is the first one past the range."""

    path: str
    line: int
    column: int
    end_line: int
    end_column: int
    rule: str
    message: str
    evidence: str
    """The source that shows the fault."""

    @classmethod
    def at(cls, path: str, source: bytes, node: "Node", rule: str, message: str) -> Self:
        """For a tree-sitter node of `source`. The evidence is the line on which it starts."""
        (row, offset), (end_row, end_offset) = node.start_point, node.end_point
        start, end = node.start_byte, node.end_byte
        before = source[start - offset : start].decode(errors="replace")
        after = source[start : start + MAX_EVIDENCE].partition(b"\n")[0].decode(errors="ignore")
        end_column = len(source[end - end_offset : end].decode(errors="replace")) + 1
        evidence = (before[-MAX_EVIDENCE // 2 :] + after).strip()
        return cls(path, row + 1, len(before) + 1, end_row + 1, end_column, rule, message, evidence)


@dataclass(frozen=True)
class Grammar:
    """A rib's language. It is loaded where the rib runs, and never by the host."""

    load: Callable[[], object]
    """A tree-sitter package's `language` function."""

    def parse(self, source: bytes) -> "Tree":
        from tree_sitter import Language, Parser

        return Parser(Language(self.load())).parse(source)

    def errors(self, file: SourceFile) -> list[Diagnostic]:
        source = file.text.encode()
        return [
            Diagnostic.at(
                file.path,
                source,
                node,
                "syntax",
                f"{node.type!r} is missing." if node.is_missing else f"This is not valid {file.language}.",
            )
            for node in _broken(self.parse(source).root_node)
        ]


def _broken(root: "Node") -> Iterator["Node"]:
    stack = [root] if root.has_error else []
    while stack:
        node = stack.pop()
        inner = [] if node.is_error else [c for c in reversed(node.children) if c.has_error or c.is_missing]
        stack += inner
        if not inner:
            yield node

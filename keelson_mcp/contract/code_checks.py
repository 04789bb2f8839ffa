"""The input and output types of quality checks, for built-in checks and those of ribs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from tree_sitter import Node

LANGUAGES = ("python", "javascript", "typescript", "go", "rust")
"""The built-in languages, which a check may name without declaring them."""
MAX_EVIDENCE = 200
MAX_SYNTAX_ERRORS = 100
"""The most that are reported for one file."""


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

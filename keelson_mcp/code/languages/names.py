"""Finds the names in a syntax tree of any grammar, and the line and column of each."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Span, captured

if TYPE_CHECKING:
    import tree_sitter

_KIND = re.compile(r"identifier|(^|_)(ident|name|constant|variable|constructor|symbol|word)$")
"""What grammars call the tokens that hold a name. Some nodes with children are called so too."""


def name_spans(tree: "tree_sitter.Tree") -> list[Span]:
    """Every identifier, in no order. Keywords, comments and the text of strings are other kinds of token."""
    nodes = captured(tree, _name_patterns(tree.language)).get("name", ())
    return [node.byte_range for node in nodes if not (node.child_count or node.is_missing)]


@cache
def _name_patterns(grammar: "tree_sitter.Language") -> str:
    ids = filter(grammar.node_kind_is_named, range(grammar.node_kind_count))
    kinds = {grammar.node_kind_for_id(id) or "" for id in ids if grammar.node_kind_is_visible(id)}
    return "".join(f"({kind}) @name\n" for kind in sorted(kinds) if _KIND.search(kind))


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

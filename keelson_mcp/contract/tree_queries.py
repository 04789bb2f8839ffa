"""Queries on a tree-sitter tree of any grammar. The host's workers and ribs' processes both run them."""

import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tree_sitter import Language, Node, Query, Tree

Span = tuple[int, int]
"""Where some bytes start and end."""

_NAME_KIND = re.compile(r"identifier|(^|_)(ident|name|constant|variable|constructor|symbol|word)$")
"""What grammars call the tokens that hold a name. Some nodes with children are called so too."""


@cache
def compiled(grammar: "Language", patterns: str) -> "Query":
    from tree_sitter import Query

    return Query(grammar, patterns)


def matches(tree: "Tree", patterns: str) -> Iterator[dict[str, list["Node"]]]:
    """The captures of each match of a query."""
    from tree_sitter import QueryCursor

    cursor = QueryCursor(compiled(tree.language, patterns))
    return (captures for _, captures in cursor.matches(tree.root_node))


def name_spans(tree: "Tree") -> list[Span]:
    """Every identifier, in no order. Keywords, comments and the text of strings are other kinds of token."""
    from tree_sitter import QueryCursor

    captures = QueryCursor(compiled(tree.language, _name_patterns(tree.language))).captures(tree.root_node)
    return [node.byte_range for node in captures.get("name", ()) if not (node.child_count or node.is_missing)]


@cache
def _name_patterns(grammar: "Language") -> str:
    ids = filter(grammar.node_kind_is_named, range(grammar.node_kind_count))
    kinds = {grammar.node_kind_for_id(id) or "" for id in ids if grammar.node_kind_is_visible(id)}
    return "".join(f"({kind}) @name\n" for kind in sorted(kinds) if _NAME_KIND.search(kind))


def body_start(definition: "Node") -> int | None:
    """Where its signature ends, if it has a body or its value does."""
    value = definition.child_by_field_name("value") or definition.child_by_field_name("right")
    body = definition.child_by_field_name("body") or (value and value.child_by_field_name("body"))
    if not body:
        return None
    comment = next((child for child in definition.children if child.is_extra), body)
    return min(body.start_byte, comment.start_byte)

"""The language pack for Rust."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Access, Import, Language, ancestors, line_of, text_of
from keelson_mcp.contract.tree_queries import Span

if TYPE_CHECKING:
    from tree_sitter import Node

_QUERIES = """
(function_item name: (_) @name) @function
(function_signature_item name: (_) @name) @function
(struct_item name: (_) @name) @struct
(union_item name: (_) @name) @struct
(enum_item name: (_) @name) @enum
(trait_item name: (_) @name) @interface
(type_item name: (_) @name) @type
(mod_item name: (_) @name body: (_)) @module
(macro_definition name: (_) @name) @macro
(const_item name: (_) @name) @variable
(static_item name: (_) @name) @variable
(field_declaration name: (_) @name) @field
(enum_variant name: (_) @name) @field
(impl_item type: (_) @name) @scope
(token_tree [(string_literal) (raw_string_literal)] @quoted)
(use_declaration) @import
(use_declaration (visibility_modifier)) @export
(mod_item !body) @import
"""
_PATH = re.compile(r'#\[\s*path\s*=\s*"([^"]+)"\s*\]')
_TEST = re.compile(r"#\[\s*(cfg\((all\()?test\b|(\w+::)?(test|bench)\b)")
_PLACEHOLDER = re.compile(rb"\{\{|\{([A-Za-z_]\w*)(?=[:}])|(?<=[:.<^>0])([A-Za-z_]\w*)\$(?=[^{}]*\})")


def _imports(node: "Node") -> Iterator[Import]:
    """Paths are given from the file's own module, and `#[path = "x.rs"] mod x;` as `./x.rs`."""
    inline = [text_of(n.child_by_field_name("name")) for n in ancestors(node) if n.type == "mod_item"][::-1]
    private = node.type == "mod_item" and _access(node, "") != Access.PUBLIC
    if node.type != "mod_item":
        paths = list(_paths(node.child_by_field_name("argument")))
    elif file := _file_of(node):
        yield Import(f"./{file}", line_of(node), private=private)
        return
    else:
        paths = [["self", text_of(node.child_by_field_name("name"))]]
    star = "*" in text_of(node) and _access(node, "") == Access.PUBLIC
    for path in paths:
        if path[:1] in (["self"], ["super"]):
            path = ["self", *inline, *path]
        module = "::".join(part for at, part in enumerate(path) if part != "self" or not at)
        yield Import(module, line_of(node), star=star, private=private)


def _file_of(node: "Node") -> str | None:
    return next((found[1] for found in map(_PATH.match, _attributes(node)) if found), None)


def _attributes(node: "Node") -> Iterator[str]:
    before = node.prev_named_sibling
    while before is not None and (before.type == "attribute_item" or before.is_extra):
        if not before.is_extra:
            yield text_of(before)
        before = before.prev_named_sibling


def _is_pub(node: "Node") -> bool:
    """`pub(crate)` and the like are not."""
    return any(child.type == "visibility_modifier" and child.text == b"pub" for child in node.children)


def _access(node: "Node", name: str) -> Access:
    attributes = [text for item in (node, *ancestors(node)) for text in _attributes(item)]
    if any(map(_TEST.match, attributes)):
        return Access.TEST
    if "#[doc(hidden)]" in attributes:
        return Access.PRIVATE
    # What is in a trait or an enum is as public as that is.
    holders = (outer.type for outer in islice(ancestors(node), 2))
    inherits = node.type == "enum_variant" or not {"trait_item", "enum_variant"}.isdisjoint(holders)
    is_public = inherits or _is_pub(node) or any(text.startswith("#[macro_export") for text in attributes)
    return Access.PUBLIC if is_public else Access.PRIVATE


def _exports(node: "Node") -> Iterator[str]:
    paths = _paths(node.child_by_field_name("argument")) if _access(node, "") == Access.PUBLIC else ()
    return (path[-1] for path in paths if path)


def _paths(node: "Node | None") -> Iterator[list[str]]:
    """Each path of a tree such as `a::{b, c::{d as e, *}}`."""
    if node is None:
        yield []
    elif node.type == "use_list":
        yield from (path for child in node.named_children if not child.is_extra for path in _paths(child))
    elif node.type == "scoped_use_list":
        stem = next(_paths(node.child_by_field_name("path")))
        yield from (stem + path for path in _paths(node.child_by_field_name("list")))
    elif node.type in ("use_as_clause", "use_wildcard"):
        yield from _paths(next(iter(node.named_children), None))
    else:
        yield text_of(node).replace("::", " ").split()


def _quoted(node: "Node") -> Iterator[Span]:
    """The names that a format string captures, as in `"{name:>width$}"`."""
    for found in _PLACEHOLDER.finditer(node.text or b""):
        if group := found.lastindex:
            yield node.start_byte + found.start(group), node.start_byte + found.end(group)


_STAND_INS = {rb"\bsafe(?= +(?:fn|static) )": b" "}
RUST = Language(
    "rust",
    (".rs",),
    "tree_sitter_rust:language",
    _QUERIES,
    _imports,
    stand_ins=_STAND_INS,
    quoted=_quoted,
    access=_access,
    exports=_exports,
)

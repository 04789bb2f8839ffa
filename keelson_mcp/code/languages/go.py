"""The language pack for Go."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Access, Import, Language, ancestors, line_of, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_QUERIES = """
(function_declaration name: (_) @name) @function
(method_declaration receiver: (parameter_list (parameter_declaration type: (_) @owner))
  name: (_) @name) @method
(method_elem name: (_) @name) @method
(type_spec name: (_) @name type: (struct_type)) @struct
(type_spec name: (_) @name type: (interface_type)) @interface
(type_spec name: (_) @name) @type
(type_alias name: (_) @name) @type
(const_spec (identifier) @name) @variable
(var_spec (identifier) @name) @variable
(field_declaration (field_identifier) @name) @field
(import_spec path: (_) @import)
"""
# The grammar takes these for keywords whose first argument is a type. To Go they are names like any other.
_STAND_INS = {
    rb"\b(?:make|new)(?=\((?![\s*(]*(?:\[|<-\s*chan\b|(?:map|chan|struct|interface|func)\b)))": b"_"
}


def _imports(node: "Node") -> Iterator[Import]:
    *_, file = ancestors(node)
    unbuilt = any(c.is_extra and text_of(c).split() == ["//go:build", "ignore"] for c in file.children)
    yield Import(text_of(node)[1:-1], line_of(node), unbuilt)


def _access(node: "Node", name: str) -> Access:
    return Access.PUBLIC if name[:1].isupper() else Access.PRIVATE


GO = Language(
    "go", (".go",), "tree_sitter_go:language", _QUERIES, _imports, stand_ins=_STAND_INS, access=_access
)

"""The language pack for Python."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Import, Language, ancestors, line_of, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_QUERIES = """
(function_definition name: (identifier) @name) @function
(class_definition name: (identifier) @name) @class
(decorated_definition definition: (_ name: (identifier) @name)) @whole
(type_alias_statement left: (type [(identifier) @name (generic_type (identifier) @name)])) @type
(assignment left: (identifier) @name) @variable
(call function: [(identifier) @call (attribute attribute: (identifier) @call)])
(decorator [(identifier) @call (attribute attribute: (identifier) @call)])
(class_definition superclasses: (argument_list [(identifier) @use (attribute attribute: (identifier) @use)]))
(type (identifier) @use)
[(import_statement) (import_from_statement)] @import
"""


def _imports(node: "Node") -> Iterator[Import]:
    deferred = any(map(_defers, ancestors(node)))
    names = [_dotted(n.child_by_field_name("name") or n) for n in node.children_by_field_name("name")]
    if source := node.child_by_field_name("module_name"):
        return (Import(_dotted(source), line_of(node), deferred, name) for name in names or [""])
    return (Import(name, line_of(node), deferred) for name in names)


def _dotted(node: "Node") -> str:
    return "".join(text_of(node).replace("\\", "").split())


def _defers(node: "Node") -> bool:
    if node.type != "block" or node.parent is None:
        return False
    condition = text_of(node.parent.child_by_field_name("condition")).replace("'", '"')
    unrun = condition.rpartition(".")[2] == "TYPE_CHECKING" or condition == '__name__ == "__main__"'
    return unrun or node.parent.type == "function_definition"


PYTHON = Language("python", (".py", ".pyi"), "tree_sitter_python:language", _QUERIES, _imports)

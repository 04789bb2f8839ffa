"""The language pack for Python."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Access, Import, Language, ancestors, line_of, text_of
from keelson_mcp.contract.tree_queries import Span

if TYPE_CHECKING:
    from tree_sitter import Node


def _targets(target: str) -> str:
    """A pattern for the target of an assignment, alone or among several."""
    nested = f"[{target} (tuple_pattern {target}) (list_splat_pattern {target})]"
    several = " ".join(f"({kind} {nested})" for kind in ("pattern_list", "tuple_pattern", "list_pattern"))
    return f"[{target} {several}]"


def _all(capture: str) -> str:
    """A pattern for what is put in `__all__`."""
    assigned = f"left: (identifier) @_all right: (_) {capture}"
    added = f"function: (attribute object: (identifier) @_all) arguments: (_) {capture}"
    statements = f"[(assignment {assigned}) (augmented_assignment {assigned}) (call {added})]"
    return f'({statements} (#eq? @_all "__all__"))'


_QUERIES = f"""
(function_definition name: (identifier) @name) @function
(class_definition name: (identifier) @name) @class
(decorated_definition definition: (_ name: (identifier) @name)) @whole
(type_alias_statement left: (type [(identifier) @name (generic_type (identifier) @name)])) @type
((decorated_definition (decorator) @_decorator definition: (_ name: (identifier) @overload))
  (#match? @_decorator "[@.]overload$"))
(assignment left: {_targets("(identifier) @name")}) @variable
((assignment left: {_targets("(attribute object: (identifier) @_self attribute: (_) @name)")}) @attribute
  (#eq? @_self "self"))
([(typed_parameter type: (_) @quoted) (typed_default_parameter type: (_) @quoted)
  (assignment type: (_) @quoted) (function_definition return_type: (_) @quoted)
  (type_alias_statement right: (_) @quoted)] (#match? @quoted "[\\"']"))
{_all("@quoted")}
{_all("@export")}
((assignment type: (_) @_alias right: (_) @quoted) (#match? @_alias "TypeAlias$"))
((call function: (_) @_called arguments: (argument_list . (string) @quoted))
  (#match? @_called "(^|[.])cast$"))
((keyword_argument name: (_) @_keyword value: (string) @quoted) (#eq? @_keyword "bound"))
((subscript value: (_) @_generic subscript: (string)) @quoted (#match? @_generic "(^|[.])[A-Z][a-z]\\\\w*$"))
[(import_statement) (import_from_statement)] @import
"""
_NAME_OR_LITERAL = re.compile(rb"""\bLiteral\[[^\]]*|([A-Za-z_\x80-\xff][\w\x80-\xff]*)|\w+""")


def _imports(node: "Node") -> Iterator[Import]:
    deferred = any(map(_defers, ancestors(node)))
    names = [_dotted(n.child_by_field_name("name") or n) for n in node.children_by_field_name("name")]
    if source := node.child_by_field_name("module_name"):
        return (Import(_dotted(source), line_of(node), deferred, name, not names) for name in names or [""])
    return (Import(name, line_of(node), deferred) for name in names)


def _dotted(node: "Node") -> str:
    return "".join(text_of(node).replace("\\", "").split())


def _defers(node: "Node") -> bool:
    if node.type != "block" or node.parent is None:
        return False
    for_types = text_of(node.parent.child_by_field_name("condition")).rpartition(".")[2] == "TYPE_CHECKING"
    return for_types or _is_main(node.parent) or node.parent.type == "function_definition"


def _is_main(node: "Node") -> bool:
    return text_of(node.child_by_field_name("condition")).replace("'", '"') == '__name__ == "__main__"'


def _quoted(node: "Node") -> Iterator[Span]:
    """The names in the strings of a type, or of `__all__`. `Literal` and `Annotated` hold plain text."""
    waiting = [node]
    while waiting:
        match (node := waiting.pop()).type:
            case "string_content":
                names = (found for found in _NAME_OR_LITERAL.finditer(node.text or b"") if found[1])
                yield from ((node.start_byte + name.start(), node.start_byte + name.end()) for name in names)
            case "subscript" | "generic_type":
                generic, *rest = node.named_children
                arguments = rest[0].named_children if node.type == "generic_type" else rest
                waiting += arguments[
                    : {"Literal": 0, "Annotated": 1}.get(text_of(generic).rpartition(".")[2])
                ]
            case kind if kind != "call":
                waiting += node.named_children


def _exports(node: "Node") -> Iterator[str]:
    text = node.text or b""
    return (text[start - node.start_byte : end - node.start_byte].decode() for start, end in _quoted(node))


def _access(node: "Node", name: str) -> Access:
    """What `if __name__ == "__main__"` defines, no importer gets."""
    is_private = (name.startswith("_") and name != "__init__") or any(map(_is_main, ancestors(node)))
    return Access.PRIVATE if is_private else Access.PUBLIC


PYTHON = Language(
    "python",
    (".py", ".pyi"),
    "tree_sitter_python:language",
    _QUERIES,
    _imports,
    quoted=_quoted,
    access=_access,
    exports=_exports,
    exports_are_all=True,
)

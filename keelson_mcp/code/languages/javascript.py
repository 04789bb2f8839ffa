"""The language packs for JavaScript and TypeScript, whose grammars share most of their nodes."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Import, Language, ancestors, line_of, text_of

if TYPE_CHECKING:
    from tree_sitter import Node

_FUNCTION = "[(arrow_function) (function_expression) (generator_function)]"
_VARIABLE = "(_ (variable_declarator name: (identifier) @name) @variable)"
FUNCTION_NODES = (
    "arrow_function",
    "function_declaration",
    "function_expression",
    "generator_function",
    "generator_function_declaration",
    "method_definition",
)
_VALUES = ("identifier", "shorthand_property_identifier")
_TYPE_PLACES = ("type_query", "nested_type_identifier", "import_statement")
_STAND_INS = {
    # JSX may hold a bare `&`, as in `R&D`. In code, `|` can stand wherever `&` can.
    rb"(?<![|&])&++(?!\|)": b"|",
    rb"""(?<=["'] )with ?\{ ?type: ?["']\w+["'] ?\}""": b" ",
}
# The variance of a type parameter, and the `type` of `export type *`.
_NEWER_TYPESCRIPT = (
    rb"(?:(?<=<)|(?<=, )|(?<=\*/ )|(?<=  )|(?<=\t))(?:in out|in|out) (?=[\w$]+(?: extends | =|,|>|\r?\n))"
    rb"|(?<=export )type(?= \*)"
)
_IMPORTED = rb"""import\((?:"[^"\n]*"|'[^'\n]*')\)"""
_TYPED_STAND_INS = {
    _NEWER_TYPESCRIPT: b" ",
    rb"(?<=keyof )readonly(?= )|(?<=  )global(?= \{)": b" ",
    rb"\b" + _IMPORTED + rb"(?=(?:\.[\w$]+)+[<\[])": b"_",
    rb"(?<=typeof )" + _IMPORTED: b"_",
}

_SHARED = f"""
(function_declaration name: (_) @name) @function
(generator_function_declaration name: (_) @name) @function
(class_declaration name: (_) @name) @class
(method_definition name: (_) @name) @method
(variable_declarator name: (identifier) @name value: {_FUNCTION}) @function
(variable_declarator name: (identifier) @name value: (class)) @class
((program [{_VARIABLE} (export_statement {_VARIABLE})]) (#not-match? @variable "= *require[(]"))
(assignment_expression
  left: (member_expression object: (_) @owner property: (_) @name) right: {_FUNCTION}) @function
(pair key: (property_identifier) @name value: {_FUNCTION}) @method
(import_statement) @import
(export_statement source: (_)) @import
(call_expression function: (import)) @import
((call_expression function: (identifier) @_loader arguments: (arguments . (string))) @import
  (#eq? @_loader "require"))
"""

_JAVASCRIPT = f"""
(field_definition property: (_) @name value: {_FUNCTION}) @method
"""

_TYPESCRIPT = f"""
(function_signature name: (_) @name) @function
(abstract_class_declaration name: (_) @name) @class
(method_signature name: (_) @name) @method
(abstract_method_signature name: (_) @name) @method
(public_field_definition name: (_) @name value: {_FUNCTION}) @method
(interface_declaration name: (_) @name) @interface
(type_alias_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @enum
(internal_module name: (_) @name) @module
"""


def _imports(node: "Node") -> Iterator[Import]:
    if arguments := node.child_by_field_name("arguments"):
        source = next((child for child in arguments.named_children if not child.is_extra), None)
        dynamic = text_of(node.child_by_field_name("function")) == "import"
        deferred = dynamic or any(outer.type in FUNCTION_NODES for outer in ancestors(node))
    else:
        holder = next((child for child in node.children if child.type == "import_require_clause"), node)
        source, deferred = holder.child_by_field_name("source"), False
    if source is not None and source.type == "string":
        yield Import(text_of(source)[1:-1], line_of(node), deferred)


def _typed_imports(node: "Node") -> Iterator[Import]:
    return (found._replace(deferred=found.deferred or _is_erased(node)) for found in _imports(node))


def _is_erased(node: "Node") -> bool:
    """The compiler drops an import whose names serve only as types, whether or not it says `type`."""
    if _says_type(node):
        return True
    if not (clause := next((child for child in node.children if child.type.endswith("port_clause")), None)):
        return False
    parts = [part for child in clause.named_children for part in _bindings(child) if not part.is_extra]
    values = [part.named_children[-1] if part.children else part for part in parts if not _says_type(part)]
    if node.type == "export_statement":
        return not values
    *_, file = ancestors(node)
    return not any(_is_value(text_of(name), file, node) for name in values)


def _bindings(node: "Node") -> list["Node"]:
    return node.named_children if node.type == "named_imports" else [node]


def _says_type(node: "Node") -> bool:
    return any(child.type == "type" for child in node.children)


def _is_value(name: str, file: "Node", statement: "Node") -> bool:
    text, word, at = file.text or b"", name.encode(), -1
    while (at := text.find(word, at + 1)) >= 0:
        start = file.start_byte + at
        use = file.descendant_for_byte_range(start, start + len(word))
        if use is None or use.type not in _VALUES or use.text != word:
            continue
        outside = not statement.start_byte <= start < statement.end_byte
        if outside and not any(outer.type in _TYPE_PLACES for outer in ancestors(use)):
            return True
    return False


JAVASCRIPT = Language(
    "javascript",
    (".js", ".jsx", ".mjs", ".cjs"),
    "tree_sitter_javascript:language",
    _SHARED + _JAVASCRIPT,
    _imports,
    stand_ins=_STAND_INS,
)
TYPESCRIPT = Language(
    "typescript",
    (".ts", ".tsx", ".mts", ".cts"),
    "tree_sitter_typescript:language_typescript",
    _SHARED + _TYPESCRIPT,
    _typed_imports,
    {".tsx": "tree_sitter_typescript:language_tsx"},
    _STAND_INS | _TYPED_STAND_INS,
)

"""The language packs for JavaScript and TypeScript, whose grammars share most of their nodes."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from keelson_mcp.code.languages.language import Access, Import, Language, ancestors, line_of, text_of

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
_NEED_EXPORT = (
    *("function_declaration", "generator_function_declaration", "function_signature", "variable_declarator"),
    *("class_declaration", "abstract_class_declaration", "interface_declaration", "enum_declaration"),
    *("type_alias_declaration", "internal_module"),
)
_WRAPPERS = ("lexical_declaration", "variable_declaration", "ambient_declaration")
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
(export_statement (_ (variable_declarator name: [
  (object_pattern [(shorthand_property_identifier_pattern) @name (pair_pattern value: (identifier) @name)])
  (array_pattern (identifier) @name)]) @variable))
(assignment_expression
  left: (member_expression object: (_) @owner property: (_) @name) right: {_FUNCTION}) @function
(pair key: (property_identifier) @name value: {_FUNCTION}) @method
(export_specifier name: (_) @export)
(export_statement value: (identifier) @export)
((assignment_expression left: (_) @_target right: [(identifier) (object)] @export)
  (#match? @_target "^(module[.])?exports([.]|$)"))
(method_definition "set" name: (_) @overload)
(import_statement) @import
(export_statement source: (_)) @import
(call_expression function: (import)) @import
((call_expression function: (identifier) @_loader arguments: (arguments . (string))) @import
  (#eq? @_loader "require"))
"""

_JAVASCRIPT = f"""
(field_definition property: (_) @name value: {_FUNCTION}) @method
(field_definition property: (_) @name) @field
(assignment_expression left: (member_expression object: (this) property: (_) @name)) @attribute
"""

_TYPESCRIPT = f"""
(function_signature name: (_) @name) @function
(abstract_class_declaration name: (_) @name) @class
(method_signature name: (_) @name) @method
(abstract_method_signature name: (_) @name) @method
(public_field_definition name: (_) @name value: {_FUNCTION}) @method
(public_field_definition name: (_) @name) @field
(property_signature name: (_) @name) @field
(enum_body name: (_) @name @field)
(enum_assignment name: (_) @name) @field
(required_parameter [(accessibility_modifier) "readonly"] pattern: (identifier) @name) @attribute
(optional_parameter [(accessibility_modifier) "readonly"] pattern: (identifier) @name) @attribute
[(function_signature name: (_) @overload) (method_signature name: (_) @overload)]
(export_statement "=" (identifier) @export)
(interface_declaration name: (_) @name) @interface
(type_alias_declaration name: (_) @name) @type
(enum_declaration name: (_) @name) @enum
(internal_module name: (_) @name) @module
(ambient_declaration {_VARIABLE})
(internal_module body: (_ [{_VARIABLE} (export_statement {_VARIABLE})]))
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
        star = node.type == "export_statement" and any(child.type == "*" for child in node.children)
        yield Import(text_of(source)[1:-1], line_of(node), deferred, star=star)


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


def _exports(node: "Node") -> Iterator[str]:
    """A name, or the names in an object, as in `module.exports = {a, b: c}`."""
    values = (child.child_by_field_name("value") or child for child in node.named_children)
    return (text_of(value) for value in (node, *values) if value.type in _VALUES)


def _access(node: "Node", name: str) -> Access:
    modifiers = (child.text for child in node.children if child.type == "accessibility_modifier")
    if name.startswith(("#", "_")) or next(modifiers, b"public") != b"public":
        return Access.PRIVATE
    if node.type not in _NEED_EXPORT:
        return Access.PUBLIC  # A member is as public as what it is in.
    holders = (outer.type for outer in islice(ancestors(node), 3))
    is_exported = next((kind for kind in holders if kind not in _WRAPPERS), None) == "export_statement"
    value = node.child_by_field_name("value")  # As in `var app = module.exports = {}`.
    is_assigned = value is not None and text_of(value.child_by_field_name("left")).endswith("exports")
    return Access.PUBLIC if is_exported or is_assigned else Access.PRIVATE


JAVASCRIPT = Language(
    "javascript",
    (".js", ".jsx", ".mjs", ".cjs"),
    "tree_sitter_javascript:language",
    _SHARED + _JAVASCRIPT,
    _imports,
    stand_ins=_STAND_INS,
    access=_access,
    exports=_exports,
)
TYPESCRIPT = Language(
    "typescript",
    (".ts", ".tsx", ".mts", ".cts"),
    "tree_sitter_typescript:language_typescript",
    _SHARED + _TYPESCRIPT,
    _typed_imports,
    {".tsx": "tree_sitter_typescript:language_tsx"},
    _STAND_INS | _TYPED_STAND_INS,
    access=_access,
    exports=_exports,
)

"""Each language's quality pack, and the checks that read one file's tree. They run in worker processes.

A comment in an error handler shows that it is deliberate, so `swallowed-error` skips such handlers.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from keelson_mcp.code.languages import Language, Range, parse, syntax_errors
from keelson_mcp.code.languages.go import GO
from keelson_mcp.code.languages.javascript import FUNCTION_NODES, JAVASCRIPT, TYPESCRIPT
from keelson_mcp.code.languages.language import ancestors, text_of
from keelson_mcp.code.languages.python import PYTHON
from keelson_mcp.code.languages.registry import require_language
from keelson_mcp.code.languages.rust import RUST
from keelson_mcp.contract.code_checks import MAX_EVIDENCE, Diagnostic
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tree_queries import matches

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_COMPLEXITY = 20


@dataclass(frozen=True)
class Pack:
    functions: tuple[str, ...]
    branches: tuple[str, ...]
    """The nodes that add a path through a function. A `switch` or a `match` adds one, however long it is."""
    handlers: str
    """Patterns that capture each `@handler` of errors."""
    swallows: Callable[["Node"], bool]

    def enclosing_function(self, node: "Node") -> "Node | None":
        return next((outer for outer in ancestors(node) if outer.type in self.functions), None)


def _python_swallows(clause: "Node") -> bool:
    """A narrow `except` states what it expects, and an `else` makes the `try` a test."""
    *caught, body = clause.named_children
    words = {word.strip("(),") for node in caught for word in text_of(node).split()}
    is_broad = not caught or bool(words & {"Exception", "BaseException"})
    is_empty = all(text_of(statement) in ("pass", "...", "continue") for statement in body.named_children)
    siblings = clause.parent.children if clause.parent else []
    return is_broad and is_empty and all(sibling.type != "else_clause" for sibling in siblings)


def _javascript_swallows(handler: "Node") -> bool:
    body = handler.child_by_field_name("body")
    return body is not None and body.type == "statement_block" and not body.named_children


def _go_swallows(test: "Node") -> bool:
    condition = text_of(test.child_by_field_name("condition")).split()
    if condition != ["err", "!=", "nil"] or test.child_by_field_name("alternative"):
        return False
    body = text_of(test.child_by_field_name("consequence"))[1:-1].split()
    function = _GO.enclosing_function(test)
    result = text_of(function and function.child_by_field_name("result")).strip("()").split()
    returns_nil = body[:1] == ["return"] and set(body[1:]) <= {"nil,", "nil"} and len(body) > 1
    return not body or (returns_nil and result[-1:] == ["error"])


def _rust_swallows(handler: "Node") -> bool:
    """Only `Err(_)`: any other pattern states what it expects. So does a `match` that otherwise panics."""
    if handler.type == "match_arm":
        pattern, body = handler.child_by_field_name("pattern"), handler.child_by_field_name("value")
        if any(macro in text_of(handler.parent) for macro in ("panic!", "unreachable!", "assert!(false")):
            return False
    else:
        condition = handler.child_by_field_name("condition")
        pattern = condition.child_by_field_name("pattern") if condition else None
        body = None if handler.child_by_field_name("alternative") else handler.children[-1]
    caught, done = ("".join(text_of(node).split()) for node in (pattern, body))
    return caught in ("Err(_)", "Err(..)", "Err(e)", "Err(_e)", "Err(err)") and done in ("{}", "()")


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_PYTHON = Pack(
    _words("function_definition lambda"),
    _words(
        "if_statement elif_clause for_statement while_statement except_clause conditional_expression "
        "match_statement for_in_clause"
    ),
    "(except_clause) @handler",
    _python_swallows,
)
_JAVASCRIPT = Pack(
    FUNCTION_NODES,
    _words(
        "if_statement for_statement for_in_statement while_statement do_statement catch_clause "
        "ternary_expression switch_statement"
    ),
    """
    (catch_clause) @handler
    ((call_expression
       function: (member_expression property: (_) @_method)
       arguments: (arguments . [(arrow_function) (function_expression)] @handler))
     (#eq? @_method "catch"))
    """,
    _javascript_swallows,
)
_GO = Pack(
    _words("function_declaration method_declaration func_literal"),
    _words("if_statement for_statement expression_switch_statement type_switch_statement select_statement"),
    "(if_statement condition: (binary_expression right: (nil))) @handler",
    _go_swallows,
)
_RUST = Pack(
    _words("function_item closure_expression"),
    _words("if_expression for_expression while_expression loop_expression match_expression"),
    "(match_arm) @handler (if_expression condition: (let_condition)) @handler",
    _rust_swallows,
)
PACKS: dict[Language, Pack] = {
    PYTHON: _PYTHON,
    JAVASCRIPT: _JAVASCRIPT,
    TYPESCRIPT: _JAVASCRIPT,
    GO: _GO,
    RUST: _RUST,
}


def syntax(path: str, data: bytes) -> list[Diagnostic]:
    found = syntax_errors(path, data)
    return [Diagnostic(path, *each.range, "syntax", each.message, each.evidence) for each in found]


def swallowed_error(path: str, data: bytes) -> list[Diagnostic]:
    pack, found = PACKS[require_language(path)], []
    for handler in _captured(path, data, pack.handlers, "handler"):
        if pack.swallows(handler) and not _is_explained(handler):
            function = pack.enclosing_function(handler)
            where = _name(function)[0] if function else "This module"
            message = f"{where} discards an error. Handle it, or say in a comment why it does not matter."
            evidence = " ".join(text_of(handler).split())[:MAX_EVIDENCE]
            found.append(Diagnostic(path, *Range.of(handler, data), "swallowed-error", message, evidence))
    return found


def complexity(path: str, data: bytes) -> list[Diagnostic]:
    pack, found = PACKS[require_language(path)], []
    patterns = f"[{' '.join(f'({kind})' for kind in pack.branches)}] @branch"
    branches = Counter(
        pack.enclosing_function(branch) for branch in _captured(path, data, patterns, "branch")
    )
    for function, count in branches.items():
        if function is not None and count + 1 > MAX_COMPLEXITY:
            name, node = _name(function)
            message = f"{name} has a complexity of {count + 1}, over the limit of {MAX_COMPLEXITY}."
            found.append(Diagnostic.at(path, data, node, "complexity", message))
    return found


def unparsable(path: str, line: int) -> Refusal:
    message = f"{path} cannot be parsed at line {line}."
    return Refusal("unparsable_file", message, "Correct it, or choose other `paths` or `checks`.")


def _captured(path: str, data: bytes, patterns: str, name: str) -> Iterator["Node"]:
    tree = parse(path, data)
    if (node := tree.root_node).has_error:
        while inner := next((child for child in node.children if child.has_error), None):
            node = inner
        raise unparsable(path, node.start_point[0] + 1)
    return (captures[name][0] for captures in matches(tree, patterns))


def _is_explained(handler: "Node") -> bool:
    """Whether a comment stands in it, at the end of its last line, or on the line above it."""
    first, last, inside = handler.start_point[0], handler.end_point[0], [handler]
    while inside:
        if (node := inside.pop()).is_extra:
            return True
        inside += node.children
    for node in (handler, *ancestors(handler)):
        before, after = node.prev_named_sibling, node.next_named_sibling
        if before and before.is_extra and first - 1 <= before.end_point[0] <= first:
            return True
        if after and after.is_extra and after.start_point[0] == last:
            return True
    return False


def _name(function: "Node") -> tuple[str, "Node"]:
    """What to call it, and the node to point at. One without a name takes that of what it is assigned to."""
    holder = function.parent or function
    fields = ((function, "name"), (holder, "name"), (holder, "key"), (holder, "left"))
    if name := next(filter(None, (node.child_by_field_name(field) for node, field in fields)), None):
        return f"`{text_of(name)[:80]}`", name
    return "An anonymous function", function.children[0]

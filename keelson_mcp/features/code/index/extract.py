"""What one file defines, refers to and imports. This runs in a worker."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import decode_source
from typing import TYPE_CHECKING, NamedTuple

from keelson_mcp.code.languages.language import Import, Span, line_of, matches, text_of
from keelson_mcp.code.languages.names import name_spans, places
from keelson_mcp.code.languages.python import PYTHON
from keelson_mcp.code.languages.registry import language_of, require_language, suffix_of

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_BYTES = 2 << 20
_MINIFIED_BYTES, _MINIFIED_LINE = 2000, 500
_SIGNATURE = _NAME = 200
_CALLABLE = ("function", "method")
_HAS_METHODS = ("class", "interface", "scope")
_VAGUE = ("variable", "type")
"""Kinds that give way when another pattern matches the same name."""


class Symbol(NamedTuple):
    name: str
    qualified: str
    kind: str
    line: int
    first_line: int
    """That of its first decorator."""
    end_line: int
    signature: str
    local: bool
    """It is inside a function."""
    name_line: int
    name_column: int
    """In characters, from 0."""


class FileSymbols(NamedTuple):
    symbols: list[Symbol]
    mentions: dict[str, list[tuple[int, int]]]
    """The line and column of every use of each name. The names of `symbols` are not uses."""
    imports: list[Import]
    broken: bool
    """The grammar could not read all of it."""


class ParseResult(NamedTuple):
    digest: bytes | None
    """None if the file could not be read."""
    facts: FileSymbols | None = None
    skipped: str | None = None


class _Definition(NamedTuple):
    node: "Node"
    kind: str
    name: str
    owner: str


def read(path: str, data: bytes) -> ParseResult:
    digest = digest_of(data)
    if b"\0" in data:
        return ParseResult(digest, skipped="It is binary, or UTF-16.")
    text = decoded(path, data)
    if len(text) > max(_MINIFIED_BYTES, _MINIFIED_LINE * text.count("\n")):
        return ParseResult(digest, skipped="It is minified.")
    return ParseResult(digest, symbols_of(path, text.encode(errors="replace")))


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def decoded(path: str, data: bytes) -> str:
    if language_of(path) is PYTHON:
        with suppress(SyntaxError, ValueError, LookupError):  # A few bad bytes should not hide its symbols.
            return decode_source(data)
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").replace("\r", "\n")


def symbols_of(path: str, data: bytes) -> FileSymbols:
    language = require_language(path)
    tree = language.parse(suffix_of(path), data)
    # Each is keyed by the offset of its name.
    definitions: dict[int, _Definition] = {}
    decorated: dict[int, int] = {}
    names = dict(name_spans(tree))
    imports: list[Import] = []
    for captures in matches(tree, language.queries):
        if "quoted" in captures and language.quoted:
            names.update(language.quoted(captures["quoted"][0]))
        elif "import" in captures and language.imports:
            imports += language.imports(captures["import"][0])
        elif "whole" in captures:
            decorated[captures["name"][0].start_byte] = line_of(captures["whole"][0])
        elif "name" in captures:
            [name], owner = captures.pop("name"), captures.pop("owner", None)
            [(kind, [node])] = captures.items()
            if kind not in _VAGUE or name.start_byte not in definitions:
                named = _type_name(name) if kind == "scope" else text_of(name)[:_NAME]
                definitions[name.start_byte] = _Definition(
                    node, kind, named, _type_name(owner[0]) if owner else ""
                )
    symbols = dict(_nested(definitions, decorated, data))
    mentions = _mentions(sorted(span for span in names.items() if span[0] not in symbols), data)
    return FileSymbols(list(symbols.values()), mentions, imports, tree.root_node.has_error)


def _mentions(spans: list[Span], data: bytes) -> dict[str, list[tuple[int, int]]]:
    found = defaultdict(list)
    for (start, end), place in zip(spans, places(data, (start for start, _ in spans)), strict=True):
        found[data[start:end]].append(place)
    return {name.decode(errors="replace")[:_NAME]: uses for name, uses in found.items()}


def _nested(
    definitions: dict[int, _Definition], decorated: dict[int, int], data: bytes
) -> Iterator[tuple[int, Symbol]]:
    outer: list[tuple[int, Symbol]] = []
    offsets = sorted(definitions)
    for at, place in zip(offsets, places(data, offsets), strict=True):
        node, kind, name, owner = definitions[at]
        while outer and outer[-1][0] <= at:
            outer.pop()
        parent = outer[-1][1] if outer else None
        local = parent is not None and (parent.local or parent.kind in _CALLABLE)
        if kind == "variable" and (local or name == "_"):
            continue
        if kind == "function" and parent and parent.kind in _HAS_METHODS:
            kind = "method"
        qualified = ".".join(filter(None, (parent and parent.qualified[-_NAME:], owner, name)))
        line, (last_row, last_column) = line_of(node), node.end_point
        lines = line, decorated.get(at, line), last_row + bool(last_column)
        symbol = Symbol(name, qualified, kind, *lines, _signature(node, data), local, *place)
        if kind != "variable" or node.type == "variable_declarator":  # An object literal holds methods.
            outer.append((node.end_byte, symbol))
        if kind != "scope":
            yield at, symbol


def _signature(node: "Node", data: bytes) -> str:
    value = node.child_by_field_name("value") or node.child_by_field_name("right")
    body = node.child_by_field_name("body") or (value and value.child_by_field_name("body"))
    end = body.start_byte if body else node.end_byte
    if body and (comment := next((child for child in node.children if child.is_extra), None)):
        end = min(end, comment.start_byte)
    head = data[node.start_byte : min(end, node.start_byte + 4 * _SIGNATURE)].decode(errors="ignore")
    return " ".join((head if body else head.partition("\n")[0]).split()).rstrip(" :;{([=")[:_SIGNATURE]


def _type_name(node: "Node") -> str:
    """`List` of `*List[T]`, `&mut a::List<T>` or `List.prototype`; nothing of `this` or `module.exports`."""
    words = re.findall(r"[\w$]+", re.split(r"(?<=\w)[<\[]", text_of(node)[:_NAME])[0])
    return next((w for w in reversed(words) if w not in ("prototype", "this", "module", "exports")), "")

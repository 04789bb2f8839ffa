"""What one file defines, uses, imports and exports. This runs in a worker."""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from keelson_mcp.code.files.text import decode, shown
from keelson_mcp.code.languages.language import Access, Import, Language, text_of
from keelson_mcp.code.languages.registry import require_language, suffix_of
from keelson_mcp.contract.grammar import TaggedFile
from keelson_mcp.contract.tree_queries import body_start, matches, name_spans
from keelson_mcp.features.code.index.definitions import MAX_NAME, Definition, Symbol, nest, places

if TYPE_CHECKING:
    from tree_sitter import Node

MAX_BYTES = 2 << 20
_MINIFIED_BYTES, _MINIFIED_LINE = 2000, 500
_VAGUE = ("variable", "field", "attribute", "type")
"""Kinds that give way when another pattern matches the same name."""
_GENERATED = re.compile(
    rb"(?m)^\W*(@generated|Generated (by|from) "
    rb"|(Code |Auto\w*[ -]?|This file (is|was) (auto\w*[ -]?)?)generated\b)"
)
_HEADER_BYTES = 1000
_TAG_KINDS = {
    **{kind: kind for kind in ("function", "method", "class", "struct", "interface", "enum", "type")},
    "module": "module",
    "namespace": "module",
    "macro": "macro",
    "constructor": "method",
    "object": "class",
    "trait": "interface",
    "protocol": "interface",
    "union": "struct",
}
"""The kind of symbol for each `@definition.KIND` of a tags query. Any other is a variable."""
_OWNER = re.compile(rb"\b(?!self\b|this\b)(\w+)(?:\.|::?)$")


class FileSymbols(NamedTuple):
    symbols: list[Symbol]
    mentions: str
    """A JSON object with the line and column of every use of each name. The names of `symbols` are not uses.

    The host stores it as it is, since decoding so many numbers would pause its loop.
    """
    imports: list[Import]
    exports: list[str]
    """The names from other files that it passes on, and `*` if it does so with a whole module."""
    broken: bool
    """The grammar could not read all of it."""
    generated: bool


class ParseResult(NamedTuple):
    digest: bytes | None
    """None if the file could not be read."""
    facts: FileSymbols | None = None
    skipped: str | None = None
    retry: bool = False
    """The file is not why it was skipped, so the next question tries it again."""


def read(path: str, data: bytes) -> ParseResult:
    if isinstance(text := source_of(data), ParseResult):
        return text
    return ParseResult(digest_of(data), symbols_of(path, text.encode(errors="replace")))


def source_of(data: bytes) -> str | ParseResult:
    """The text to parse, or why there is none."""
    if (text := decoded(data)) is None:
        return ParseResult(digest_of(data), skipped="It is binary.")
    if len(text) > max(_MINIFIED_BYTES, _MINIFIED_LINE * text.count("\n")):
        return ParseResult(digest_of(data), skipped="It is minified.")
    return text


def digest_of(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def decoded(data: bytes) -> str | None:
    """As the editor reads it, with LF for every line end. None for a binary."""
    found = decode(data)
    return found and shown(found[0]).replace("\r\n", "\n").replace("\r", "\n")


def symbols_of(path: str, data: bytes) -> FileSymbols:
    """For a built-in language."""
    language = require_language(path)
    tree = language.parse(suffix_of(path), data)
    # Each is keyed by the offset of its name.
    names, definitions, decorated = dict(name_spans(tree)), dict[int, Definition](), dict[int, int]()
    nodes: dict[int, Node] = {}
    overloads: set[int] = set()
    imports: list[Import] = []
    exports: set[str] | None = None
    for captures in matches(tree, language.queries):
        if "quoted" in captures and language.quoted:
            names.update(language.quoted(captures["quoted"][0]))
        elif "import" in captures and language.imports:
            imports += language.imports(captures["import"][0])
        elif "export" in captures and language.exports:
            exports = exports or set()
            exports.update(language.exports(captures["export"][0]))
        elif "overload" in captures:
            overloads.add(captures["overload"][0].start_byte)
        elif "whole" in captures:
            decorated[captures["name"][0].start_byte] = captures["whole"][0].start_byte
        elif "name" in captures:
            at = captures["name"][0].start_byte
            node, found = _definition(captures)
            if found.kind not in _VAGUE or at not in definitions:
                nodes[at], definitions[at] = node, found
    for at in definitions.keys() & (decorated.keys() | overloads):
        definitions[at] = definitions[at]._replace(decorated=decorated.get(at), overload=at in overloads)
    symbols = {
        at: symbol._replace(access=_access(language, nodes[at], symbol, exports).value)
        for at, symbol in nest(definitions, data).items()
    }
    passed_on = sorted((exports or set()) - {symbol.qualified for symbol in symbols.values()})
    passed_on += ["*"] * any(imported.star for imported in imports)
    mentions = _mentions(names, symbols, data)
    return FileSymbols(
        list(symbols.values()), mentions, imports, passed_on, tree.root_node.has_error, _is_generated(data)
    )


def _definition(captures: dict[str, list["Node"]]) -> tuple["Node", Definition]:
    [name], owners = captures.pop("name"), captures.pop("owner", None)
    [(kind, [node])] = (capture for capture in captures.items() if not capture[0].startswith("_"))
    named = _type_name(name) if kind == "scope" else text_of(name)[:MAX_NAME]
    owner, body, inner = _type_name(owners[0]) if owners else "", body_start(node), name.end_byte
    if kind in _VAGUE:  # Several names may share one declaration, and none is inside another.
        holder = node.child_by_field_name("type") or node.child_by_field_name("value")
        inner = holder.start_byte if holder else body or node.end_byte
    return node, Definition(kind, named, owner, node.byte_range, body, inner)


def _access(language: Language, node: "Node", symbol: Symbol, exports: set[str] | None) -> Access:
    if symbol.local:
        return Access.PRIVATE
    access = language.access(node, symbol.name)
    if exports is None or symbol.name != symbol.qualified or access == Access.TEST:
        return access
    return Access.PUBLIC if symbol.name in exports else Access.PRIVATE if language.exports_are_all else access


def _type_name(node: "Node") -> str:
    """`List` of `*List[T]`, `&mut a::List<T>` or `List.prototype`; nothing of `this` or `module.exports`."""
    words = re.findall(r"[\w$]+", re.split(r"(?<=\w)[<\[]", text_of(node)[:MAX_NAME])[0])
    return next((w for w in reversed(words) if w not in ("prototype", "this", "module", "exports")), "")


def read_tagged(raw: bytes, file: TaggedFile) -> ParseResult:
    """For a rib's language, from what the rib reported."""
    data = (decoded(raw) or "").encode()
    spans = [*file.names, *(span for tag in file.tags for span in (tag.span, tag.name))]
    if not all(0 <= start <= end <= len(data) for start, end in spans) or not all(
        tag.body is None or tag.span[0] <= tag.body <= tag.span[1] for tag in file.tags
    ):
        return ParseResult(digest_of(raw), skipped="Its rib reported places that the file does not have.")
    definitions = {}
    for kind, span, (at, end), body in reversed(file.tags):  # By convention, the first match of a name wins.
        name = data[at : min(end, at + MAX_NAME)].decode(errors="replace")
        owner = _OWNER.search(data, max(span[0], at - MAX_NAME), at)  # As in `function M.add()`.
        definitions[at] = Definition(
            _TAG_KINDS.get(kind, "variable"), name, owner[1].decode() if owner else "", span, body, end
        )
    symbols = {
        at: symbol._replace(access=Access.PRIVATE.value) if _looks_private(symbol) else symbol
        for at, symbol in nest(definitions, data).items()
    }
    mentions = _mentions(dict(file.names), symbols, data)
    facts = FileSymbols(list(symbols.values()), mentions, [], [], file.broken, _is_generated(data))
    return ParseResult(digest_of(raw), facts)


def _looks_private(symbol: Symbol) -> bool:
    modifiers = symbol.signature.partition("(")[0].split()
    return symbol.name.startswith("_") or not {"private", "protected", "local"}.isdisjoint(modifiers)


def _mentions(names: Mapping[int, int], symbols: Mapping[int, Symbol], data: bytes) -> str:
    """`names` has the end of each name, by its start."""
    starts, found = sorted(names.keys() - symbols.keys()), defaultdict(list)
    for start, place in zip(starts, places(data, starts), strict=True):
        found[data[start : names[start]]].append(place)
    by_name = {name[:MAX_NAME].decode(errors="replace"): uses for name, uses in found.items()}
    return json.dumps(by_name, separators=(",", ":"), check_circular=False)


def _is_generated(data: bytes) -> bool:
    return bool(_GENERATED.search(data, 0, _HEADER_BYTES))

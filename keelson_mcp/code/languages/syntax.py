"""Finds syntax errors, with the strictest available parser for each language."""

import json
import re
import warnings
from collections.abc import Awaitable, Callable, Iterator
from pathlib import PurePath
from typing import TYPE_CHECKING

from keelson_mcp.code.files.text import Encoding, decode, plain, shown
from keelson_mcp.code.languages.language import Range, SyntaxProblem, text_of
from keelson_mcp.code.languages.python import PYTHON
from keelson_mcp.code.languages.registry import FilePath, language_of, parse, suffix_of
from keelson_mcp.contract.code_checks import MAX_SYNTAX_ERRORS
from keelson_mcp.contract.tree_queries import matches

if TYPE_CHECKING:
    from tree_sitter import Node

SyntaxChecker = Callable[[str, bytes], Awaitable[list[tuple[str, str]]]]
"""Runs `file_errors`, or its like for another language."""

_Found = Iterator[tuple[Range, str]]
_STRING = r'("(?:[^"\\\n]|\\.)*+"?)'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*(?s:.*?)\*/")
_LAST_COMMA = re.compile(_STRING + r"|,(?=\s*+[}\]])")
_NO_NUMBER = re.compile(_STRING + r"|NaN|Infinity")
_WITH_COMMENTS = re.compile(
    r"(\.jsonc|(^|/)([tj]sconfig[^/]*|\.?devcontainer|\.eslintrc|deno|turbo|\.vscode/[^/]*)\.json)$"
)
_NEWER_PYTHON = """
(function_definition type_parameters: (_) @erase)
(class_definition type_parameters: (_) @erase)
(type_alias_statement "type" @alias left: (type (generic_type (type_parameter) @erase)?))
(except_clause "," @either)
((string (string_start) @_prefix) @template (#match? @_prefix "[fFtT]"))
(_ body: (list_splat "*" @erase))
"""


def has_syntax(path: FilePath) -> bool:
    """Whether `syntax_errors` can check this file."""
    return language_of(path) is not None or suffix_of(path) in (".json", ".jsonc", ".toml")


def syntax_errors(path: FilePath, data: bytes) -> list[SyntaxProblem]:
    """Python, JSON and TOML give their first error only. A file without `has_syntax` gives none."""
    language, text = language_of(path), data.decode("utf-8-sig", "replace")
    if language is PYTHON:
        found = _in_python(data)
    elif language is not None:
        found = _in_tree(parse(path, data).root_node, data)
    elif suffix_of(path) == ".toml":
        found = _in_toml(text)
    elif has_syntax(path):
        found = _in_json(uncommented(text) if _WITH_COMMENTS.search(PurePath(path).as_posix()) else text)
    else:
        return []
    lines = text.split("\n")
    return [
        SyntaxProblem(at, message, lines[min(at.line, len(lines)) - 1].strip()[:200])
        for (at, message), _ in zip(found, range(MAX_SYNTAX_ERRORS), strict=False)
    ]


def file_errors(name: str, data: bytes) -> list[tuple[str, str]]:
    """Each error's message and source line, for a file in any encoding."""
    text, encoding = decode(data) or ("", Encoding())
    # No parser reads UTF-16, and Python's honours the encoding that a file declares.
    source = shown(plain(text)).encode() if encoding.is_wide else encoding.encode(plain(text))
    return [(f"Line {at.line}: {message}", line) for at, message, line in syntax_errors(name, source)]


def uncommented(text: str) -> str:
    """JSON with spaces in place of its comments and trailing commas."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda found: found[1] or re.sub(r"[^\n]", " ", found[0]), text)
    return text


def _at(line: int, column: int) -> Range:
    return Range(line, column, line, column + 1)


def _in_tree(root: "Node", data: bytes) -> _Found:
    waiting = [root] if root.has_error else []
    while waiting:
        node = waiting.pop()
        broken = [child for child in node.children if child.has_error or child.is_error]
        if node.is_missing:
            yield Range.of(node, data), f"missing {node.type if node.is_named else repr(node.type)}"
        elif node.is_error or not broken:
            yield Range.of(node, data), "invalid syntax"
        else:
            waiting += reversed(broken)


def _in_json(text: str) -> _Found:
    try:
        json.loads(text, parse_int=str)
        if word := next((found for found in _NO_NUMBER.finditer(text) if not found[1]), None):
            raise json.JSONDecodeError(f"{word[0]} is not JSON", text, word.start())
    except json.JSONDecodeError as error:
        yield _at(error.lineno, error.colno), error.msg


def _in_toml(text: str) -> _Found:
    import tomllib

    try:
        tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        message, _, place = str(error).rpartition(" (at ")
        line, column = map(int, re.findall(r"\d+", place) or (text.rstrip().count("\n") + 1, 1))
        yield _at(line, column), message


def _in_python(data: bytes) -> _Found:
    """Tree-sitter accepts much that CPython rejects, such as bad indentation, so CPython decides."""
    if _compile_error(data) and (error := _compile_error(_as_older_python(data))):
        line, column = max(error.lineno or 1, 1), max(error.offset or 1, 1)
        end = max((error.end_lineno or line, error.end_offset or 0), (line, column + 1))
        yield Range(line, column, *end), error.msg


def _compile_error(data: bytes) -> SyntaxError | None:
    from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT

    try:
        with warnings.catch_warnings(action="ignore"):
            compile(data, "", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except SyntaxError as error:
        return error
    except ValueError as error:
        return SyntaxError(str(error))
    return None


def _as_older_python(data: bytes) -> bytes:
    """The project's Python may be newer than ours. Reword what 3.11 lacks, keeping each line in place."""
    data = re.sub(rb"(?m)^([ \t]*)lazy +(?=import |from )", rb"\1", data)
    edits = {
        (node.start_byte, -node.end_byte): _rewritten(role, node)
        for captures in matches(PYTHON.parse(".py", data), _NEWER_PYTHON)
        for role, nodes in captures.items()
        for node in nodes
        if role != "_prefix" and not (role == "template" and node.has_error)
    }
    pieces, done = [], 0
    for (start, negated_end), wording in sorted(edits.items()):
        if start >= done:
            pieces += [data[done:start], wording.encode()]
            done = -negated_end
    return b"".join([*pieces, data[done:]])


def _rewritten(role: str, node: "Node") -> str:
    text = text_of(node)
    blank = re.sub(r"[^\n]", " ", text).replace("\n", "\\\n")
    if role == "template":
        return f'"""{blank[6:]}"""' if len(text) > 6 and "\n" not in text[:6] else f'"""{blank}"""'
    return {"erase": blank, "alias": "_  =", "either": "|"}[role]

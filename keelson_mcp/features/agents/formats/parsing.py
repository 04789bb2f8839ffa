"""Parses a client's file: JSON with comments, TOML, or a snippet of either from a README."""

import re
import tomllib
from pathlib import Path
from typing import Any, BinaryIO

import jsonc  # type: ignore[import-untyped]

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

MAX_BYTES = 64 * 1024 * 1024
"""Generous, since Claude Code keeps its whole state beside its servers."""

_FENCE = re.compile(r"^[ \t]*```\w*[ \t\r]*$", re.M)
_TOML = re.compile(r"""\s*(#|\[\s*[\w"'\[]|[\w.-]+\s*=)""")
_MEMBER = re.compile(r'(?:\s|//[^\n]*\n)*+"')


def read_file(path: Path) -> Json:
    return parse(file_text(path), str(path))


def file_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return stream_text(file, str(path))
    except FileNotFoundError:
        raise Refusal("unknown_file", f"There is no file {path}.") from None
    except OSError as error:
        raise Refusal("bad_import", f"{path} cannot be read: {error.strerror}.") from None


def stream_text(stream: BinaryIO, origin: str) -> str:
    data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise Refusal("bad_import", f"{origin} is over the limit of {MAX_BYTES >> 20} MiB.")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refusal("bad_import", f"{origin}, line {line}: it is not UTF-8.", "Save it as UTF-8.") from None


def parse(text: str, origin: str) -> Json:
    """Parse a config. An error gives the line and the cause, but never the text, which may hold API keys."""
    text = _FENCE.sub("", text)
    is_toml = origin.endswith(".toml") or (not origin.endswith((".json", ".jsonc")) and _TOML.match(text))
    try:
        document = tomllib.loads(text) if is_toml else _json(text)
    except jsonc.JSONDecodeError as error:
        cause = error.msg.removesuffix(" at")
        message = f"{origin}, line {_line(text, error)}: it is not valid JSON: {cause}."
        remedy = "Look for a missing comma or brace, a curly quote, or a backslash that is not doubled."
        raise Refusal("bad_import", message, remedy) from None
    except (ValueError, RecursionError) as error:
        message = f"{origin} is not valid {'TOML' if is_toml else 'JSON'}: {error}."
        raise Refusal("bad_import", message) from None
    if not isinstance(document, dict):
        raise Refusal("bad_import", f"{origin} is not an MCP config: it should be one object, in braces.")
    return document


def _json(text: str) -> Any:
    braced = f"{{{text}\n}}" if _MEMBER.match(text) or not text.strip() else text
    return jsonc.loads(braced, object_pairs_hook=_members)


def _members(pairs: list[tuple[str, Any]]) -> Json:
    """Reject duplicate keys. A second `mcpServers`, pasted below the first, would silently replace it."""
    members: Json = {}
    for key, value in pairs:
        if members.setdefault(key, value) is not value and members[key] != value:
            raise ValueError(f"the key {key[:80]!r} stands twice in one object; keep one")
    return members


def _line(text: str, error: jsonc.JSONDecodeError) -> int:
    """Find the error's line in the original text. The parser counts lines after it strips comments."""
    rest = error.doc[error.pos : error.pos + 80].partition("\n")[0].strip()
    # Stripping a comment can join two lines, so only a prefix of `rest` may be in the original.
    starts = (text.find(rest[:size], max(error.pos - 1, 0)) for size in range(len(rest), 0, -1))
    return text.count("\n", 0, next((start for start in starts if start >= 0), len(text.rstrip()))) + 1


def at(value: object, *keys: str) -> Any:
    """Return the value at this key path, or None."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def table(value: object, *keys: str) -> Json:
    """Return the object at this key path, or an empty one."""
    return found if isinstance(found := at(value, *keys), dict) else {}

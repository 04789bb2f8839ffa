"""Formats a preview for reading. It may be cut anywhere, so it is not parsed as JSON."""

import json
import re

_MAX_INDENTS = 20
_TOKEN = re.compile(r'"(?:[^"\\]|\\.?)*"?|\{\}|\[\]|[][{},:]|[^][{},:"]+', re.DOTALL)
_ESCAPE = re.compile(r"((?:\\u[0-9a-fA-F]{4})+)|\\.")


def formatted(preview: str) -> str:
    """Indented, with the printable characters outside ASCII as text. Invisible ones stay escaped."""
    parts, depth = [], 0
    for token in _TOKEN.findall(preview):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _MAX_INDENTS)
        if token in ("{", "[", ","):
            parts.append(token + new_line)
        elif token in ("}", "]"):
            parts.append(new_line + token)
        else:
            parts.append(": " if token == ":" else _ESCAPE.sub(_unescaped, token))
    return "".join(parts)


def _unescaped(escape: re.Match[str]) -> str:
    if not escape[1]:
        return escape[0]
    text = json.loads(f'"{escape[1]}"')
    return "".join(c if c.isprintable() and not c.isascii() else json.dumps(c)[1:-1] for c in text)

"""Reads and edits the YAML front matter of an agent's or a skill's Markdown file, one key at a time.

Clients accept front matter that is not valid YAML as a whole, such as a description with a colon in it.
"""

import json
import re
from typing import Any

import yaml

_FRONT_MATTER = re.compile(r"\ufeff?\s*---[ \t]*\r?\n(.*?)^---", re.S | re.M)
_ITEM = re.compile(r"(?:[^\s,(]|\([^)]*\))+")


def get(text: str, key: str) -> Any:
    """Return a key's value, or None. A value that is not valid YAML is returned as text."""
    if (found := _find(text, key)) is None:
        return None
    try:
        return yaml.safe_load(found[0])[key]
    except (yaml.YAMLError, TypeError, ValueError):
        return found[1].strip()


def items(text: str, key: str) -> list[str]:
    """Return a list that is written either in YAML, or as text with commas or spaces between its items."""
    value = get(text, key)
    return [*map(str, value)] if isinstance(value, list) else _ITEM.findall(str(value or ""))


def extend(text: str, key: str, added: list[str]) -> str:
    """Append to such a list, and put it on one line."""
    found = _find(text, key)
    assert found
    value = get(text, key)
    if isinstance(value, list):
        written = json.dumps([*value, *added], ensure_ascii=False, default=str)
    else:
        written = yaml.safe_dump(", ".join([str(value).strip(), *added]), width=1 << 30, allow_unicode=True)
        written = written.removesuffix("...\n").strip()
    return f"{text[: found.start(1)]} {written}{text[found.end(1) :]}"


def _find(text: str, key: str) -> re.Match[str] | None:
    """Match a key's line, and the indented lines and list items that continue it."""
    if (front := _FRONT_MATTER.match(text)) is None:
        return None
    continued = r"(?:(?:\r?\n(?:#[^\r\n]*)?)*\r?\n[ \t\]-][^\r\n]*)*"
    return re.compile(rf"^{re.escape(key)}[ \t]*:([^\r\n]*{continued})", re.M).search(text, *front.span(1))

"""Resource URIs. Two servers may use the same one, so clients see `keelson://<id>/<the server's own URI>`."""

import re
from collections.abc import Callable
from typing import Any

from keelson_mcp.contract.json import Json

Rename = Callable[[str], str]

_PREFIX = "keelson://"
_EXPRESSION = re.compile(r"\{[^{}]*\}")


def qualify(id: str, uri: str) -> str:
    """A template stays a template, since only literal text is put before it."""
    return f"{_PREFIX}{id}/{uri}"


def unqualify(uri: str) -> tuple[str, str] | None:
    id, slash, own = uri.removeprefix(_PREFIX).partition("/")
    return (id, own) if slash and uri.startswith(_PREFIX) else None


def covers(subscribed: str, updated: str) -> bool:
    """Whether an update is to the subscribed resource, or to a part of it."""
    rest = updated.removeprefix(subscribed)
    return updated.startswith(subscribed) and (rest[:1] in "/?#" or subscribed.endswith("/"))


def could_expand_to(template: str, uri: str) -> bool:
    """Whether a URI has a template's literal parts, in order. The server checks the rest."""
    first, *others = _EXPRESSION.split(template)
    at = len(first)
    for literal in others:
        if (found := uri.find(literal, at)) < 0:
            return False
        at = found + len(literal)
    return uri.startswith(first) and uri.endswith(others[-1]) if others else uri == first


def renamed(result: Json, rename: Rename) -> Json:
    """Rewrite the URI of each resource that a result holds or links to. Unknown shapes are kept."""
    changed = {
        member: [rewrite(item, rename) for item in result[member]]
        for member, rewrite in _HOLDERS.items()
        if isinstance(result.get(member), list)
    }
    return result | changed


def _resource(item: Any, rename: Rename) -> Any:
    if isinstance(item, dict) and isinstance(item.get("uri"), str):
        return item | {"uri": rename(item["uri"])}
    return item


def _block(item: Any, rename: Rename) -> Any:
    kind = item.get("type") if isinstance(item, dict) else None
    if kind == "resource" and "resource" in item:
        return item | {"resource": _resource(item["resource"], rename)}
    return _resource(item, rename) if kind == "resource_link" else item


def _message(item: Any, rename: Rename) -> Any:
    if isinstance(item, dict) and "content" in item:
        return item | {"content": _block(item["content"], rename)}
    return item


_HOLDERS = {"content": _block, "contents": _resource, "messages": _message}

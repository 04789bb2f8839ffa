"""Resource URIs. Two servers may use the same one, so clients see `keelson://<id>/<the server's own URI>`.

An MCP App's page must keep its scheme, so `ui://<rest>` becomes `ui://keelson/<id>/<rest>`.
"""

import re
from collections.abc import Callable
from typing import Any

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import apps

Rename = Callable[[str], str]

UI = "ui://"
_PREFIX = "keelson://"
_UI_PREFIX = "ui://keelson/"
_EXPRESSION = re.compile(r"\{[^{}]*\}")


def qualify(id: str, uri: str) -> str:
    """A template stays a template, since only literal text is put before it."""
    return f"{_UI_PREFIX}{id}/{uri.removeprefix(UI)}" if uri.startswith(UI) else f"{_PREFIX}{id}/{uri}"


def unqualify(uri: str) -> tuple[str, str] | None:
    for prefix, scheme in ((_PREFIX, ""), (_UI_PREFIX, UI)):
        id, slash, own = uri.removeprefix(prefix).partition("/")
        if slash and uri.startswith(prefix):
            return id, scheme + own
    return None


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
    return apps.with_page_renamed(result | changed, rename)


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

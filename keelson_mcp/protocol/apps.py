"""MCP Apps: the extension in which a tool names a `ui://` page that the client shows with its result."""

from collections.abc import Callable

from keelson_mcp.contract.json import Json

EXTENSION = "io.modelcontextprotocol/ui"
SETTINGS: Json = {"mimeTypes": ["text/html;profile=mcp-app"]}
_OLDER_PAGE_KEYS = ("ui/resourceUri", "openai/outputTemplate")


def is_declared(capabilities: Json) -> bool:
    return EXTENSION in _member(capabilities, "extensions")


def is_visible(definition: Json, to: str) -> bool:
    """Whether a tool is for the `model`, or for the `app`. By default it is for both."""
    visibility = _member(_member(definition, "_meta"), "ui").get("visibility")
    return not isinstance(visibility, list) or to in visibility


def has_page(definition: Json) -> bool:
    meta = _member(definition, "_meta")
    return "resourceUri" in _member(meta, "ui") or any(key in meta for key in _OLDER_PAGE_KEYS)


def for_apps_only(definition: Json) -> Json:
    meta = _member(definition, "_meta")
    return definition | {"_meta": meta | {"ui": _member(meta, "ui") | {"visibility": ["app"]}}}


def with_page_renamed(item: Json, rename: Callable[[str], str]) -> Json:
    """A tool's definition or result, with the URI of its page rewritten."""
    if not has_page(item):
        return item

    def renamed(holder: Json, *keys: str) -> Json:
        return holder | {key: rename(holder[key]) for key in keys if isinstance(holder.get(key), str)}

    meta = renamed(item["_meta"], *_OLDER_PAGE_KEYS)
    if ui := _member(meta, "ui"):
        meta["ui"] = renamed(ui, "resourceUri")
    return item | {"_meta": meta}


def _member(holder: Json, key: str) -> Json:
    return value if isinstance(value := holder.get(key), dict) else {}

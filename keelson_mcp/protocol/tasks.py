"""How each protocol version spells MCP tasks: calls that are answered with an id, and fetched later.

In 2025-11-25 the client asks for a task, and the tool's definition says whether it may or must. In 2026-07-28
tasks are an extension: the client declares it, and the server decides.
"""

from keelson_mcp.contract.json import Json
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.errors import MISSING_CAPABILITY, RpcError

EXTENSION = "io.modelcontextprotocol/tasks"
RELATED_KEY = "io.modelcontextprotocol/related-task"
ENDED = ("completed", "failed", "cancelled")


def _member(value: object, *path: str) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def has_extension(capabilities: object) -> bool:
    return _member(capabilities, "extensions", EXTENSION) is not None


def with_extension(capabilities: Json) -> Json:
    others = capabilities.get("extensions")
    return capabilities | {"extensions": (others if isinstance(others, dict) else {}) | {EXTENSION: {}}}


def takes_task_requests(capabilities: object) -> bool:
    """Whether a handshake server accepts `task` on a tool's call."""
    return _member(capabilities, "tasks", "requests", "tools", "call") is not None


def advertised(version: str, capabilities: Json) -> Json:
    """A server's capabilities, with tasks added if this version has them."""
    if version == versions.STATELESS:
        return with_extension(capabilities)
    if version == versions.HANDSHAKE:
        return capabilities | {"tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
    return capabilities


def support(definition: Json) -> object:
    """A tool's `taskSupport`: `required`, `optional`, `forbidden` or None."""
    return _member(definition, "execution", "taskSupport")


def extension_required(method: str) -> RpcError:
    message = f"{method} needs the client capability {EXTENSION}."
    return RpcError(MISSING_CAPABILITY, message, {"requiredCapabilities": with_extension({})})


def is_extension_required(error: RpcError) -> bool:
    return error.code == MISSING_CAPABILITY and has_extension(_member(error.data, "requiredCapabilities"))


def related_id(body: Json) -> object:
    """The id of the task that a handshake message's params or result belong to, if any."""
    return _member(body, "_meta", RELATED_KEY, "taskId")


def related_to(id: object, body: Json) -> Json:
    meta = body.get("_meta")
    return body | {"_meta": (meta if isinstance(meta, dict) else {}) | {RELATED_KEY: {"taskId": id}}}


def unrelated(body: Json) -> Json:
    """The params or result without their task's id, which means nothing on the next hop."""
    if related_id(body) is None:
        return body
    meta = {key: value for key, value in body["_meta"].items() if key != RELATED_KEY}
    return {key: value for key, value in body.items() if key != "_meta"} | ({"_meta": meta} if meta else {})

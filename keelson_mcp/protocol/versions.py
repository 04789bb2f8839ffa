"""The protocol's versions, and the translation between them.

Handshake versions start with `initialize` and let a server send requests. The stateless version puts an
envelope on each request, and a server that needs something answers `input_required`. The shim imports this
module, so it imports nothing itself.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from keelson_mcp.contract.json import Json

HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
HANDSHAKE = HANDSHAKE_VERSIONS[0]
STATELESS = "2026-07-28"
WITH_BATCHES = "2025-03-26"
"""The only version that has JSON-RPC batches."""
MAX_BATCH = 1000

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
HOP_KEYS = frozenset({VERSION_KEY, CAPABILITIES_KEY, CLIENT_KEY, LOG_LEVEL_KEY, "progressToken"})
"""The `_meta` keys that describe one hop, and so are not passed on."""

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
QUESTIONS = {"elicitation/create": "elicitation", "sampling/createMessage": "sampling", "roots/list": "roots"}
"""What a server may ask of a client, and the capability that each needs."""
LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}
"""Each list method, and the member of its result that holds the items."""

_CACHEABLE = frozenset({"server/discover", *LISTS, "resources/read"})
_STATELESS_FIELDS = ("resultType", "ttlMs", "cacheScope")
_CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}


def negotiate(requested: object) -> str:
    """The version to answer an `initialize` with."""
    return requested if isinstance(requested, str) and requested in HANDSHAKE_VERSIONS else HANDSHAKE


def server_info(result: "Json") -> "Json | None":
    """The server's name and version, from a result of any protocol version."""
    meta = result.get("_meta")
    info = result.get("serverInfo") or (meta.get(SERVER_KEY) if isinstance(meta, dict) else None)
    return info if isinstance(info, dict) else None


def kind_of_list(method: str) -> str:
    """The kind whose `list_changed` invalidates this list. Templates count as resources."""
    return method.partition("/")[0]


def missing_capability(method: str, params: "Json", capabilities: "Json") -> "Json | None":
    """What a client would have to declare before it could be asked this, if anything."""
    name = QUESTIONS[method]
    declared = capabilities.get(name)
    if not isinstance(declared, dict):
        return {name: {}}
    if name == "elicitation":
        mode = "url" if params.get("mode") == "url" else "form"
        return None if mode in (declared or {"form": {}}) else {name: {mode: {}}}
    if name == "sampling" and params.get("tools") and "tools" not in declared:
        return {name: {"tools": {}}}
    return None


def definition_for(version: str, definition: "Json") -> "Json":
    """Translate a tool's definition for this version. Before 2026, an output must be an object."""
    schema = definition.get("outputSchema")
    if version == STATELESS or schema is None or schema.get("type") == "object":
        return definition
    return {key: value for key, value in definition.items() if key != "outputSchema"}


def result_for(version: str, method: str, result: "Json") -> "Json":
    """Translate a result of any version for a client of this version."""
    if isinstance(meta := result.get("_meta"), dict) and SERVER_KEY in meta and method != "server/discover":
        rest = {key: value for key, value in meta.items() if key != SERVER_KEY}
        result = {key: value for key, value in result.items() if key != "_meta"} | (
            {"_meta": rest} if rest else {}
        )
    if version == STATELESS:
        if method in _CACHEABLE and result.get("resultType") != "input_required":
            # What the host serves depends on who asks, so no shared cache may hold it.
            result = {"ttlMs": 0, **result, "cacheScope": "private"}
        return result if "resultType" in result else {**result, "resultType": "complete"}
    if "resultType" in result:
        result = {key: value for key, value in result.items() if key not in _STATELESS_FIELDS}
    if method != "tools/call" or not isinstance(result.get("content"), list):
        return result
    if not isinstance(result.get("structuredContent", {}), dict):
        result = _structure_as_text(result)
    if version < "2025-06-18":
        result = {**result, "content": [_content_for(version, part) for part in result["content"]]}
    return result


def _structure_as_text(result: "Json") -> "Json":
    """Move a structured value that is not an object into the text, unless the text has it already."""
    from keelson_mcp.contract.json import decode, to_text

    rest = dict(result)
    value = rest.pop("structuredContent")

    def says_the_same(part: "Json") -> bool:
        try:
            return bool(part["text"] == value or decode(part["text"]) == value)
        except (KeyError, TypeError, AttributeError, ValueError, RecursionError):
            return False

    if value is None or any(map(says_the_same, rest["content"])):
        return rest
    return {**rest, "content": [*rest["content"], {"type": "text", "text": to_text(value)}]}


def _content_for(version: str, part: "Json") -> "Json":
    kind = str(part.get("type")) if isinstance(part, dict) else ""
    if _CONTENT_SINCE.get(kind, "") <= version:
        return part
    if kind == "audio":
        blob = {"uri": "audio:result", "mimeType": part.get("mimeType"), "blob": part.get("data")}
        return {"type": "resource", "resource": blob}
    return {"type": "text", "text": f"Resource {part.get('name')}: {part.get('uri')}"}

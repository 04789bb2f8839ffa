"""Turns a server's catalog into a listing for the registry, with namespaced names and runnable tools."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, OPERATIONS, Bounds, Call, Capability, Listing, Spec
from keelson_mcp.features.servers.catalog.store import ServerCatalog
from keelson_mcp.protocol import apps, tasks
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.names import namespace, renamed

Forward = Callable[[str, Json, Call], Awaitable[Json]]


@dataclass(frozen=True, eq=False)
class ServerTool:
    spec: Spec
    forward: Forward

    async def run(self, call: Call) -> Json:
        params = {"name": self.spec.definition["name"], "arguments": call.arguments}
        support = tasks.support(self.spec.definition)
        if support == "required" or (support == "optional" and call.on_task):
            params["task"] = {}
        result = await self.forward("tools/call", params, call)
        content = result.get("content", [])
        if not isinstance(content, list) or not {*map(type, content)} <= {dict}:
            raise Refusal("bad_reply", f"{self.spec.name} ran, but its `content` is not a list of objects.")
        return result


class ServerOperation(ServerTool):
    """An MCP method other than `tools/call`. Its arguments are the request's parameters."""

    async def run(self, call: Call) -> Json:
        return await self.forward(self.spec.definition["name"], call.arguments, call)


def make_listing(id: str, entry: ServerEntry, catalog: ServerCatalog, forward: Forward) -> Listing:
    # Framing already limits a reply to the message limit. Escaping its text as ASCII can at most triple it.
    bounds = Bounds(entry.timeout, 3 * MAX_MESSAGE_BYTES)
    reads: frozenset[Capability] = frozenset(["read"])
    if entry.sandbox is None or entry.sandbox.network:
        reads |= {"network"}

    own_names = [definition["name"] for definition in catalog.tools]
    usual, names = namespace(id, own_names), renamed(id, own_names, entry.renames)

    def tool(name: str, definition: Json) -> ServerTool:
        """A tool writes unless its server says otherwise."""
        hints = definition.get("annotations")
        read_only = isinstance(hints, dict) and hints.get("readOnlyHint") is True
        capabilities: frozenset[Capability] = reads if read_only else reads | {"write", "execute"}
        app_only = not apps.is_visible(definition, "model")
        spec = Spec(name, definition, capabilities, bounds, checks_arguments=True, app_only=app_only)
        return ServerTool(_overridden(spec, entry, usual[definition["name"]]), forward)

    return Listing(
        tools={
            names[definition["name"]]: tool(names[definition["name"]], definition)
            for definition in catalog.tools
            if _is_enabled(entry, definition["name"])
        },
        prompts=_namespaced(id, catalog.prompts),
        resources=catalog.resources,
        templates=catalog.templates,
        operations={
            method: ServerOperation(Spec(f"mcp__{id}__{method}", {"name": method}, reads, bounds), forward)
            for method in OPERATIONS
        },
        about=catalog.about,
    )


def _overridden(spec: Spec, entry: ServerEntry, usual_name: str) -> Spec:
    override = entry.overrides.get(spec.definition["name"])
    overrides = override.model_dump(exclude_none=True) if override else {}
    if entry.always_load:
        own = meta if isinstance(meta := spec.definition.get("_meta"), dict) else {}
        overrides["_meta"] = {"anthropic/alwaysLoad": True} | own
    if spec.name == usual_name:
        return replace(spec, overrides=overrides) if overrides else spec
    return replace(spec, overrides={"name": spec.name.split("__", 2)[2]} | overrides, former_name=usual_name)


def _is_enabled(entry: ServerEntry, name: str) -> bool:
    def among(patterns: list[str]) -> bool:
        return name in patterns or any(fnmatchcase(name, pattern) for pattern in patterns)

    return (entry.tools is None or among(entry.tools)) and not among(entry.disabled_tools)


def _namespaced(id: str, definitions: list[Json]) -> dict[str, Json]:
    names = namespace(id, (definition["name"] for definition in definitions))
    return {names[definition["name"]]: definition for definition in definitions}

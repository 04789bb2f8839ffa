"""What a client sees of the registry, and which source each of its requests goes to.

The combined view lists every source under namespaced names and qualified URIs. With `only`, the view shows
one server under its own names, so that rules written for that server keep working.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import DENIED, Json, text_result, to_text
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Listing, Spec, Tool
from keelson_mcp.core import Core
from keelson_mcp.protocol import apps, tasks, uris, versions
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.large_results import without_output_schema
from keelson_mcp.tools.names import namespace, owner
from keelson_mcp.transports.session import instructions
from keelson_mcp.transports.session.app_calls import AppCalls
from keelson_mcp.version import VERSION

_RESTRICTING_KEYWORDS = frozenset(
    {"additionalProperties", "unevaluatedProperties", "propertyNames", "$ref", "allOf", "anyOf", "oneOf"}
)
"""The keywords with which a schema can forbid an extra property."""
_WRAPPER_KEYS = {"name", "arguments"}
_REACH_OTHER_SERVERS = frozenset({"calls_tools", "runs_scripts"})
"""The traits of the tools that a single server's endpoint does not have."""
_INFO = {"name": "keelson-mcp", "version": VERSION}
_BASE_CAPABILITIES: Json = {"tools": {"listChanged": True}, "logging": {}}
_ALL_CAPABILITIES = _BASE_CAPABILITIES | {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True, "subscribe": True},
    "completions": {},
}


@dataclass(frozen=True)
class Route:
    """Where a request goes: a source's operation, with the parameters as that source knows them."""

    source: str
    operation: Tool
    params: Json
    qualified: bool
    """Whether the URIs in the result must be qualified."""


class ClientView:
    def __init__(self, core: Core, caller: Caller, only: str | None = None) -> None:
        self._registry = core.registry
        self._features = core.features
        self._caller = caller
        self._only = only
        self.apps = AppCalls(core.registry, caller, only)

    async def prefetch(self, timeout: float | None = None) -> None:
        if self._only is None:
            await self._registry.prefetch(self._caller, timeout)
        elif timeout == 0:
            with contextlib.suppress(Refusal):
                self._registry.source(self._only, self._caller).prefetch(self._caller)
        else:
            await self._registry.settings.refresh()
            listing = self._registry.source(self._only, self._caller).listing(self._caller)
            if not listing.about or listing.provisional:
                await self._load(self._only)

    async def _load(self, id: str) -> Listing:
        await self._registry.settings.refresh()
        return await self._registry.source(id, self._caller).load(self._caller)

    def _listings(self) -> dict[str, Listing]:
        return self._registry.listings(self._caller, self._only)

    @property
    def provisional(self) -> bool:
        """Whether a server has yet to be listed in this client's protocol version."""
        return any(listing.provisional for listing in self._listings().values())

    def _serving(self, method: str) -> Iterator[tuple[str, Listing]]:
        for id, listing in self._listings().items():
            if method in listing.operations and self._registry.lists(
                listing.operations[method].spec, self._caller
            ):
                yield id, listing

    def handshake(self, version: str) -> Json:
        """The answer to `server/discover`, or to `initialize`."""
        shared: Json
        if self._only is None:
            info, shared = _INFO, {"capabilities": _ALL_CAPABILITIES, "instructions": self._instructions()}
        else:
            about = self._listings().get(self._only, Listing()).about
            declared = about.get("capabilities", {})
            relayed = {name: value for name, value in _ALL_CAPABILITIES.items() if name in declared}
            if "resources" in relayed and not (declared["resources"] or {}).get("subscribe"):
                relayed["resources"] = {"listChanged": True}
            info, shared = about.get("serverInfo") or _INFO, {"capabilities": _BASE_CAPABILITIES | relayed}
            shared |= {"instructions": about["instructions"]} if about.get("instructions") else {}
        if self._only is None or tasks.has_extension(declared) or tasks.takes_task_requests(declared):
            shared["capabilities"] = tasks.advertised(version, shared["capabilities"])
        if version == versions.STATELESS:
            return {"supportedVersions": [versions.STATELESS], **shared, "_meta": {versions.SERVER_KEY: info}}
        return {"protocolVersion": version, **shared, "serverInfo": info}

    def _instructions(self) -> str:
        ribs = self._registry.ribs()
        servers = {
            id: str(listing.about.get("instructions") or "")
            for id, listing in self._listings().items()
            if listing.about.get("instructions") or (listing.about and id not in ribs)
            if not listing.tools or self._lists_any(listing)
        }
        own = [feature.instructions(self._caller) for feature in self._features]
        if self._registry.searches(self._caller):
            servers = dict.fromkeys(servers, "")  # The model reads their instructions on demand.
        return instructions.joined(own, servers)

    def _lists_any(self, listing: Listing) -> bool:
        return any(self._registry.lists(tool.spec, self._caller) for tool in listing.tools.values())

    def _specs(self) -> list[Spec]:
        registry, caller = self._registry, self._caller
        if self._only is not None:
            tools = registry.tools(caller, self._only)
            return [tool.spec for tool in tools if not tool.spec.traits & _REACH_OTHER_SERVERS]
        return [tool.spec for tool in registry.listed(caller)]

    @property
    def result_limit(self) -> int | None:
        """Results are cut only for a client that can read the rest."""
        limit = None if self._only else self._registry.result_limit(self._caller)
        return limit if limit and self._registry.has_builtin("reads_results", self._caller) else None

    def list_result(self, method: str, version: str, *, with_apps: bool = False) -> Json:
        """A whole list on one page, since some clients read no second one."""
        member = versions.LISTS[method]
        if member != "tools":
            return {member: self._items(member)}
        specs = self._specs()
        shown = list(map(self._definition, specs))
        for spec, alias in self.apps.listed() if with_apps else ():
            definition = self._definition(spec)
            specs.append(spec)
            shown.append(apps.for_apps_only(definition) | {"name": alias} if alias else definition)
        if version == versions.HANDSHAKE:
            self._offer_tasks(specs, shown)
        if self.result_limit:
            shown = list(map(without_output_schema, shown))
        return {"tools": [versions.definition_for(version, definition) for definition in shown]}

    def _offer_tasks(self, specs: list[Spec], shown: list[Json]) -> None:
        """Mark the tools that may run as tasks. With the extension, that is any of a server's tools."""
        listings = self._listings().items()
        extended = {id for id, listing in listings if tasks.has_extension(listing.about.get("capabilities"))}
        for spec, definition in zip(specs, shown, strict=True):
            if tasks.support(spec.definition) in ("optional", "required") or owner(spec.name) in extended:
                definition["execution"] = {"taskSupport": "optional"}

    def _definition(self, spec: Spec) -> Json:
        if self._only is not None:
            return normalize_definition(spec.shown, flatten=False)
        qualify = partial(uris.qualify, owner(spec.name) or "")
        return apps.with_page_renamed(normalize_definition(spec.shown), qualify) | {"name": spec.name}

    def _items(self, member: str) -> list[Json]:
        if member == "prompts":
            prompts = (
                item for _, listing in self._serving("prompts/get") for item in listing.prompts.items()
            )
            return [prompt if self._only else prompt | {"name": name} for name, prompt in prompts]
        key = "uri" if member == "resources" else "uriTemplate"
        return [
            {"name": item[key]} | item | {key: item[key] if self._only else uris.qualify(id, item[key])}
            for id, listing in self._serving("resources/read")
            for item in (listing.resources if member == "resources" else listing.templates)
        ]

    def state(self, kind: str) -> object:
        """A value that changes whenever that kind of list changes."""
        if kind == "tools":
            specs = (*self._specs(), *(spec for spec, _ in self.apps.listed()))
            return [(spec.name, spec.shown) for spec in specs]
        if kind == "prompts":
            return [listing.prompts for _, listing in self._serving("prompts/get") if listing.prompts]
        readable = self._serving("resources/read")
        return [(id, o.resources, o.templates) for id, o in readable if o.resources or o.templates]

    async def tool_name(self, name: str) -> str:
        """Translate the client's name for a tool into the registry's."""
        if self._only is None:
            return name
        listing = await self._load(self._only)
        specs = (tool.spec for tool in listing.tools.values() if tool.spec.shown["name"] == name)
        for spec in specs:
            if not spec.traits & _REACH_OTHER_SERVERS and self._registry.lists(spec, self._caller):
                return spec.name
        namespaced = namespace(self._only, [name])[name]
        if namespaced in listing.tools and namespaced not in list(listing.tools):
            return namespaced  # The tool is withheld, and calling it explains why.
        names = (spec.shown["name"] for spec in self._specs())
        raise Refusal("unknown_tool", f"Unknown tool {name[:200]!r}.", nearest(name, names))

    async def unwrapped(self, name: str, arguments: Json) -> tuple[str, Json]:
        """The real call inside a call of the wrapper tool. Validation refuses a malformed one later."""
        if "calls_tools" not in self._registry.traits(name):
            return name, arguments
        await self._registry.settings.refresh()
        real, given = arguments.get("name"), arguments.get("arguments")
        is_valid = (
            isinstance(real, str) and isinstance(given, dict | None) and arguments.keys() <= _WRAPPER_KEYS
        )
        if is_valid and self._registry.has_builtin("calls_tools", self._caller):
            return str(real), given or {}
        return name, arguments

    async def route(self, method: str, params: Json) -> Route:
        """Find the source of a prompt, a resource or a completion."""
        reference = params.get("ref") if method == "completion/complete" else params
        by_name = method == "prompts/get" or (
            isinstance(reference, dict) and reference.get("type") == "ref/prompt"
        )
        key = "name" if by_name else "uri"
        if not isinstance(reference, dict) or not isinstance(shown := reference.get(key), str):
            raise Refusal("bad_arguments", f"{method} needs a string `{key}`.")
        id, own = (
            (self._only, shown) if self._only else await (self._prompt if by_name else self._resource)(shown)
        )
        operation = (await self._load(id)).operations.get(method)
        if operation is None or not self._registry.lists(operation.spec, self._caller):
            raise _unknown("prompt" if by_name else "resource", shown)
        if own.startswith(uris.UI):
            self.apps.opened(id)
        own_params = params | ({"ref": reference | {key: own}} if reference is not params else {key: own})
        return Route(id, operation, own_params, qualified=own != shown)

    async def _prompt(self, name: str) -> tuple[str, str]:
        id = owner(name) or ""
        if id not in self._listings() or name not in (prompts := (await self._load(id)).prompts):
            raise _unknown(
                "prompt", name, nearest(name, (prompt["name"] for prompt in self._items("prompts")))
            )
        return id, prompts[name]["name"]

    async def _resource(self, uri: str) -> tuple[str, str]:
        """A model may read a server's own URI in some text. It resolves if only one server has it."""
        await self.prefetch(timeout=0 if uris.unqualify(uri) else None)
        if (found := uris.unqualify(uri)) and found[0] in self._listings():
            return found
        owners = [id for id, listing in self._serving("resources/read") if _has_resource(listing, uri)]
        if uri.startswith(uris.UI):  # An app asks by its server's own URI, which need not be listed.
            owners = self.apps.narrow(owners or self.apps.servers())
        if len(owners) > 1:
            choices = " or ".join(uris.qualify(id, uri) for id in owners)
            raise Refusal("bad_arguments", f"Several servers have the resource {uri}.", f"Use {choices}.")
        if not owners:
            raise _unknown("resource", uri, "`resources/list` has the URIs.")
        return owners[0], uri

    def with_denials(self, name: str, result: Json) -> Json:
        """Make sure that the model sees the note about what the sandbox denied.

        Claude Code and Codex show a model only the structured value, if there is one, so the note is added to
        it. If the tool's schema forbids that, the result becomes an error, because only an error may omit the
        value.
        """
        meta, value = result.get("_meta"), result.get("structuredContent")
        if value is None or not (isinstance(meta, dict) and DENIED in meta and result.get("content")):
            return result
        *own, note = result["content"]
        tool = self._registry.listings(self._caller).get(owner(name) or "", Listing()).tools.get(name)
        schema = tool.spec.definition.get("outputSchema") if tool and not self.result_limit else None
        is_open = not isinstance(schema, dict) or _RESTRICTING_KEYWORDS.isdisjoint(
            k for k in schema if schema[k] is not True
        )
        if isinstance(value, dict) and is_open:
            return result | {"structuredContent": value | {DENIED: note.get("text")}}
        if not result.get("isError"):
            note = note | {"text": f"The call ran, and the server reported success. {note.get('text')}"}
        rest = {key: each for key, each in result.items() if key != "structuredContent"}
        return rest | {"content": [*(own or text_result(to_text(value))["content"]), note], "isError": True}

    def qualified(self, id: str, result: Json) -> Json:
        """A source's result, with its resources named as this client can read them."""
        if self._only:
            return result

        def qualify(uri: str) -> str:
            listing = self._registry.listings(self._caller, id).get(id, Listing())
            # A link to the web, or from a server with no resources, is for the client to follow itself.
            served = _has_resource(listing, uri) or (
                "resources" in listing.about.get("capabilities", {})
                and not uri.startswith(("http:", "https:"))
            )
            return uris.qualify(id, uri) if served or "contents" in result else uri

        return uris.renamed(result, qualify)


def _has_resource(listing: Listing, uri: str) -> bool:
    return any(resource["uri"] == uri for resource in listing.resources) or any(
        uris.could_expand_to(template["uriTemplate"], uri) for template in listing.templates
    )


def _unknown(kind: str, shown: str, remedy: str = "") -> Refusal:
    return Refusal(f"unknown_{kind}", f"Unknown {kind} {shown[:500]!r}.", remedy)

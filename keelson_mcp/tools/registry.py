"""The registry of sources. It resolves tool names, and decides which tools a caller sees."""

import asyncio
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Protocol

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Listing, Source, Spec, Tool, Trait
from keelson_mcp.settings.base import CLIENTS, RESERVED_IDS
from keelson_mcp.settings.loader import Settings
from keelson_mcp.system.signal import Signal
from keelson_mcp.tools.names import fold, matches, owner
from keelson_mcp.tools.profiles import Profiles
from keelson_mcp.tools.rib_source import RibSource

TURN_RESULT_BYTES = 20_000
"""Above this, Copilot would move a result to a file of its own."""
_BUILT_IN = RESERVED_IDS - {"flow"}
"""`flow` is left out, because it holds the user's workflows, and there may be many."""
_OPTIONAL = _BUILT_IN - {"host"}
"""The groups that an MCP client is listed whole only if the user asks."""


class Scope(Protocol):
    """Sources that not every caller has."""

    def of(self, caller: Caller) -> Mapping[str, Source]: ...

    def problem(self, caller: Caller) -> Refusal | None:
        """Why the sources of the caller's project are unavailable, if an edit turned them off."""

    def denies(self, spec: Spec, caller: Caller) -> bool:
        """Whether a tool of one of these sources is kept from the caller."""

    def __iter__(self) -> Iterator[Source]: ...


class Registry:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.profiles = Profiles(settings)
        self.changed = Signal()
        """Fires when any caller's listings may have changed."""
        self._sources: dict[str, Source] = {}
        self._scopes: list[Scope] = []
        settings.changed.subscribe(self.changed.fire)

    def has(self, id: str) -> bool:
        """Whether an id is taken for every caller."""
        return fold(id) in map(fold, self._sources)

    def add(self, source: Source) -> None:
        if self.has(source.id):
            raise Refusal("duplicate_id", f"The id {source.id!r} is taken.", "Choose another.")
        self._sources = dict(sorted((self._sources | {source.id: source}).items()))
        self.changed.fire()

    def add_scope(self, scope: Scope) -> None:
        self._scopes.append(scope)

    def ribs(self) -> dict[str, RibSource]:
        """The built-in, embedded and installed ribs."""
        return {id: source for id, source in self._sources.items() if isinstance(source, RibSource)}

    def remove(self, id: str) -> None:
        del self._sources[id]
        self.changed.fire()

    async def prefetch(self, caller: Caller, timeout: float | None = None) -> None:
        """Load all unknown listings concurrently. Each source also has its own time limit."""
        await self.settings.refresh()
        if pending := [work for source in self._of(caller).values() if (work := source.prefetch(caller))]:
            await asyncio.wait(pending, timeout=timeout)

    def check_selection(self, caller: Caller) -> None:
        """Raise `Refusal` if the caller names an agent or a profile that does not exist."""
        if caller.agent is not None and caller.agent not in CLIENTS:
            remedy = f"Use one of: {', '.join(CLIENTS)}."
            raise Refusal("unknown_agent", f"There is no agent {caller.agent[:100]!r}.", remedy)
        self.profiles.require(caller.profile)

    def _of(self, caller: Caller) -> dict[str, Source]:
        common = {id: source for id, source in self._sources.items() if self._includes(id, caller)}
        return self.scoped(caller) | common

    def _includes(self, id: str, caller: Caller) -> bool:
        # A model's long results are cut, so it needs the host's reader whatever its profile has.
        return self.profiles.includes(caller.profile, id) or (id == "host" and caller.kind == "model")

    def scoped(self, caller: Caller) -> dict[str, Source]:
        """The sources that this caller has and others may not: its servers."""
        return {id: source for scope in self._scopes for id, source in scope.of(caller).items()}

    def _find(self, id: str, caller: Caller) -> Source | None:
        if not self._includes(id, caller):
            return None
        return self._sources.get(id) or self.scoped(caller).get(id)

    def source(self, id: str, caller: Caller) -> Source:
        if (source := self._find(id, caller)) is None:
            remedy = nearest(id, self._of(caller)) or "`keelson-mcp status` lists the servers."
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", remedy)
        return source

    def listings(self, caller: Caller, only: str | None = None) -> dict[str, Listing]:
        return {id: source.listing(caller) for id, source in self._of(caller).items() if only in (None, id)}

    def tools(self, caller: Caller, only: str | None = None) -> list[Tool]:
        """The tools that a caller has, without operator commands."""
        tools = (tool for listing in self.listings(caller, only).values() for tool in listing.tools.values())
        return [tool for tool in tools if self.lists(tool.spec, caller)]

    def lists(self, spec: Spec, caller: Caller, *, to_app: bool = False) -> bool:
        """Whether a tool exists for this caller. `[expose]` narrows what MCP clients have."""
        if not self._permits(spec, caller) or (spec.app_only and not to_app):
            return False
        if "calls_tools" in spec.traits:  # It bypasses a client's own permissions, so the user must opt in.
            return self.searches(caller) and not self._hides(spec)
        if "runs_scripts" in spec.traits and not self._runs_scripts(caller):
            return False
        if "needs_workplace" in spec.traits and (caller.place is None or caller.kind == "client"):
            return False
        if "reads_results" in spec.traits and not self.result_limit(caller):
            return False
        if spec.operator_only or caller.kind != "client":
            return not spec.operator_only
        return self.exposes(spec)

    def _runs_scripts(self, caller: Caller) -> bool:
        """Not the host's own turns and runs: a script would escape their tool lists and call guards."""
        return self.settings.config.expose.scripts and caller.kind in ("client", "operator", "embedder")

    def _permits(self, spec: Spec, caller: Caller) -> bool:
        """The limits of the caller's profile and agent. They also hold for its workflows, ribs and models."""
        if caller.kind == "model" and "reads_results" in spec.traits:
            return True
        if caller.searchable is not None and "finds_tools" in spec.traits:
            return True  # It finds only the turn's own tools.
        denied = any(scope.denies(spec, caller) for scope in self._scopes)
        return not denied and self.profiles.allows(caller.profile, spec)

    def exposes(self, spec: Spec) -> bool:
        expose = self.settings.config.expose
        return (not expose.read_only or spec.read_only) and not self._hides(spec)

    def _hides(self, spec: Spec) -> bool:
        return any(matches(pattern, spec) for pattern in self.settings.config.expose.hide)

    def searches(self, caller: Caller) -> bool:
        """Whether the caller is listed only built-in tools and favourites, and searches for the rest."""
        if caller.kind != "client" or self.settings.config.expose.catalog != "search":
            return False
        # Without the tool that calls what a search finds, a profile needs the full list.
        wrapper = self.builtin("calls_tools") if caller.profile else None
        return wrapper is None or self.profiles.allows(caller.profile, wrapper)

    def listed(self, caller: Caller) -> list[Tool]:
        """The answer to `tools/list`. An MCP client can also call the rest of its `tools`, by name."""
        tools = self.tools(caller)
        if caller.kind != "client":
            return tools
        if self.searches(caller):
            tools = [t for t in tools if owner(t.spec.name) in _BUILT_IN or self.is_favourite(t.spec)]
        return [tool for tool in tools if self.is_turned_on(tool.spec, caller)]

    def is_turned_on(self, spec: Spec, caller: Caller) -> bool:
        """False for a built-in tool that is outside the default set, and that the user has not asked for."""
        group = owner(spec.name)
        return (
            group not in _OPTIONAL
            or "listed_by_default" in spec.traits
            or group in self.settings.config.expose.builtins
            or self.is_favourite(spec)
            or self.profiles.asks_for(caller.profile, spec)
        )

    def is_favourite(self, spec: Spec) -> bool:
        return any(matches(pattern, spec) for pattern in self.settings.config.expose.favourites)

    def traits(self, name: str) -> frozenset[Trait]:
        """The traits of the tool with this name. An unknown tool has none."""
        rib = self._sources.get(owner(name) or "")
        tool = rib.tools.get(name) if isinstance(rib, RibSource) else None
        return tool.spec.traits if tool else frozenset()

    def builtin(self, trait: Trait) -> Spec | None:
        """The host's own tool that has this trait, unless its feature was left out."""
        specs = (tool.spec for tool in self.ribs()["host"].tools.values())
        return next((spec for spec in specs if trait in spec.traits), None)

    def has_builtin(self, trait: Trait, caller: Caller) -> bool:
        spec = self.builtin(trait)
        return spec is not None and self.lists(spec, caller)

    def result_limit(self, caller: Caller) -> int | None:
        """The most bytes of text that a result may give this caller. Programs have no limit."""
        limit = self.settings.config.results.max_bytes
        if caller.kind == "model" and limit is None:
            return TURN_RESULT_BYTES
        return limit if caller.kind in ("client", "model") else None

    async def resolve(self, name: str, caller: Caller, *, to_app: bool = False) -> Tool:
        await self.settings.refresh()
        source = self._find(owner(name) or "", caller)
        tool = (await source.load(caller)).tools.get(name) if source else None
        if tool is None and source and (relisting := source.prefetch(caller)):
            await asyncio.wait([relisting])  # It may have announced this very tool a moment ago.
            tool = source.listing(caller).tools.get(name)
        # The user's own programs may call an app-only tool, unless an agent or a model started them.
        to_app = to_app or not any(actor.startswith(("client:", "model:")) for actor in caller.chain)
        if tool is not None and (caller.is_operator or self.lists(tool.spec, caller, to_app=to_app)):
            return tool
        known = self.tools(caller, only=caller.name if caller.kind == "rib" else None)
        remedy = nearest(name, (tool.spec.name for tool in known)) or "List the tools again."
        if caller.profile:
            remedy += f" Only the tools of the profile {caller.profile!r} are available here."
        for scope in self._scopes if source is None else ():
            if problem := scope.problem(caller):
                remedy += f" This project's own servers are off: {problem}"
        raise Refusal("unknown_tool", f"Unknown tool {name[:200]!r}.", remedy)

    def roots_changed(self, caller: Caller) -> None:
        for source in chain(*self._scopes, self._sources.values()):
            source.roots_changed(caller)

    def release(self, caller: Caller) -> None:
        for source in chain(*self._scopes, self._sources.values()):
            source.release(caller)

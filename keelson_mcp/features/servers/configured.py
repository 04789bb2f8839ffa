"""The servers of the user's config and of trusted projects, and which of them each caller has."""

import asyncio
import hashlib
import os
from collections.abc import Iterator, Mapping

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Spec
from keelson_mcp.core import Core
from keelson_mcp.features.servers import audience
from keelson_mcp.features.servers.catalog.pins import Pins
from keelson_mcp.features.servers.local.packages.installs import Installs
from keelson_mcp.features.servers.recent_use import RecentUse
from keelson_mcp.features.servers.server import Server, SharedState
from keelson_mcp.projects.trust import TrustState
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.names import fold, owner

MAX_VIEWS = 1024


class Servers:
    def __init__(self, core: Core, installs: Installs) -> None:
        self.shared = SharedState(installs, Pins(core.db), RecentUse(core.db))
        self._core = core
        self._servers: dict[str, Server] = {}
        self._of_projects: list[Server] = []
        """The servers that trusted projects define in their own configs."""
        self._views: dict[Project | None, tuple[TrustState, dict[str, Server]]] = {}
        core.settings.changed.subscribe(self._reconcile)
        core.trust.changed.subscribe(self._update_views)
        core.trust.changed.subscribe(self._mark_for_recheck)
        core.vault.changed.subscribe(self._mark_for_recheck)
        self._reconcile()

    def __iter__(self) -> Iterator[Server]:
        return iter([*self._servers.values(), *self._of_projects])

    def get(self, id: str, caller: Caller | None = None) -> Server:
        """For the operator: a server that the caller has, or any by its key."""
        known = {server.key: server for server in self} | dict(self.of(caller) if caller else {})
        if id not in known:
            remedy = nearest(id, known) or "`keelson-mcp status` lists the servers."
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", remedy)
        return known[id]

    def current(self, id: str, caller: Caller) -> Server:
        """Reload the config, then return the server."""
        self._core.settings.reload_or_refuse()
        return self.get(id, caller)

    def of(self, caller: Caller) -> Mapping[str, Server]:
        """The servers that a caller has, by id."""
        servers, profiles = self._in_project(caller), self._core.registry.profiles
        if caller.agent is None and caller.profile is None:
            return servers
        return {
            id: server
            for id, server in servers.items()
            if server.entry.serves(caller.agent) and profiles.includes(caller.profile, id)
        }

    def denies(self, spec: Spec, caller: Caller) -> bool:
        # This runs for every tool of a list, so it uses the view that the list came from.
        view = self._views.get(caller.project)
        server = (view[1] if view else self._in_project(caller)).get(owner(spec.name) or "")
        return server is not None and audience.denies(server.entry, spec, caller)

    def _in_project(self, caller: Caller) -> Mapping[str, Server]:
        trust, view = self._core.trust.state(caller.project), self._views.get(caller.project)
        if view is None or view[0] is not trust:
            if len(self._views) >= MAX_VIEWS:  # Only those that keep a project's own servers are needed.
                self._views = {project: v for project, v in self._views.items() if v[0].config.servers}
            view = self._views[caller.project] = trust, self._view(caller.project, trust)
        return view[1]

    def problem(self, caller: Caller) -> Refusal | None:
        return self._core.trust.state(caller.project).problem

    def describe(self, caller: Caller) -> list[Json]:
        """For `status`: the caller's own servers, or every server for the operator."""
        from keelson_mcp.features.servers.proposals import containers

        home, own = self._core.home, self.of(caller).values()

        def for_operator(server: Server) -> Json:
            return {"here": server in own, "known_tools": server.known_tools(caller)}

        return [
            self._within_profile(server, caller)
            | {"container": containers.describe(server.entry, server.key, caller, home)}
            | (for_operator(server) if caller.is_operator else {})
            for server in self
            if caller.is_operator or server in own
        ]

    def _within_profile(self, server: Server, caller: Caller) -> Json:
        """The server's state, which under a profile counts and names only the tools that the caller has."""
        state = server.describe(caller)
        if caller.profile is None:
            return state
        names = {tool.spec.definition["name"] for tool in self._core.registry.tools(caller, server.id)}
        named = {key: [name for name in state[key] if name in names] for key in ("withheld", "changed")}
        return state | named | {"tools": len(names)}

    def _view(self, project: Project | None, trust: TrustState) -> dict[str, Server]:
        view = {
            id: server
            for id, server in self._servers.items()
            if audience.serves_project(server.entry, project)
        }
        for id, entry in trust.config.servers.items():
            is_free = fold(id) not in map(fold, view) and not self._core.registry.has(id)
            if project and is_free and audience.serves_project(entry, project):
                view[id] = self._project_server(project, id, entry)
        return dict(sorted(view.items()))

    def _project_server(self, project: Project, id: str, entry: ServerEntry) -> Server:
        # Two projects may both have a `db`, and must not get each other's data or login.
        key = f"{id}.{hashlib.sha256(os.fsencode(project.id)).hexdigest()[:12]}"
        for server in self._of_projects:
            if (server.key, server.entry) == (key, entry):
                return server
        self._of_projects.append(Server(id, entry, key, self._core, self.shared))
        return self._of_projects[-1]

    def _reconcile(self) -> None:
        """A server whose entry is as it was keeps its processes."""
        entries = self._core.settings.config.servers
        for id in [id for id, server in self._servers.items() if not server.accepts(entries.get(id))]:
            (server := self._servers.pop(id)).retire()
            if id not in entries:
                server.removed()
        for id in sorted(entries.keys() - self._servers.keys()):
            if self._core.registry.has(id):
                self._core.settings.error = Refusal(
                    "duplicate_id", f"[servers.{id}]: a rib has that id.", "Rename it."
                )
            else:
                self._servers[id] = Server(id, entries[id], id, self._core, self.shared)
        self._update_views()

    def _update_views(self) -> None:
        """Work out again who has which server, and retire the project servers that nobody has."""
        states = {project: self._core.trust.state(project) for project in list(self._views)}
        self._views = {project: (now, self._view(project, now)) for project, now in states.items()}
        kept = {server for _, view in self._views.values() for server in view.values()}
        for server in [server for server in self._of_projects if server not in kept]:
            self._of_projects.remove(server)
            server.retire()
        self._core.registry.changed.fire()

    def _mark_for_recheck(self) -> None:
        for server in self:
            server.mark_for_recheck()
        self._core.registry.changed.fire()

    async def close(self) -> None:
        await asyncio.gather(*(server.stop() for server in self))
        for server in self:
            server.retire()
        await self.shared.tasks.close()

"""The servers of the config and of trusted projects, kept in step with them, and who has which."""

import asyncio
import hashlib
import os
from collections.abc import Iterator, Mapping

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.servers.catalog.store import CatalogStore
from keelson_mcp.features.servers.resolve import TargetResolver
from keelson_mcp.features.servers.server import Server, ServerDeps
from keelson_mcp.projects.detect import is_among
from keelson_mcp.projects.trust import Trust, TrustState
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.names import fold
from keelson_mcp.tools.registry import Registry

MAX_VIEWS = 1024


class Servers:
    def __init__(
        self, registry: Registry, targets: TargetResolver, catalogs: CatalogStore, trust: Trust
    ) -> None:
        self.registry = registry
        self._settings = targets.settings
        self._trust = trust
        self._around = ServerDeps(targets, catalogs, registry.changed, Tasks())
        self._servers: dict[str, Server] = {}
        self._borrowed: list[Server] = []
        """Those of trusted projects' own configs."""
        self._views: dict[Project | None, tuple[TrustState, dict[str, Server]]] = {}
        self._settings.changed.subscribe(self._reconcile)
        trust.changed.subscribe(self._review)
        trust.changed.subscribe(self._doubt_seats)
        targets.vault.changed.subscribe(self._doubt_seats)
        self._reconcile()

    def __iter__(self) -> Iterator[Server]:
        return iter([*self._servers.values(), *self._borrowed])

    def get(self, id: str, caller: Caller | None = None) -> Server:
        """For the operator: a server that the caller has, or any by its key."""
        known = {server.key: server for server in self} | dict(self.of(caller) if caller else {})
        if id not in known:
            remedy = nearest(id, known) or "`keelson-mcp status` lists the servers."
            raise Refusal("unknown_server", f"There is no server {id[:100]!r}.", remedy)
        return known[id]

    def current(self, id: str, caller: Caller) -> Server:
        """The server as the file has it now."""
        self._settings.reload_or_refuse()
        return self.get(id, caller)

    def of(self, caller: Caller) -> Mapping[str, Server]:
        """The servers that a caller has, by id."""
        standing, view = self._trust.state(caller.project), self._views.get(caller.project)
        if view is None or view[0] is not standing:
            if len(self._views) >= MAX_VIEWS:  # Only those that keep a project's own servers are needed.
                self._views = {project: v for project, v in self._views.items() if v[0].config.servers}
            view = self._views[caller.project] = standing, self._view(caller.project, standing)
        return view[1]

    def problem(self, caller: Caller) -> Refusal | None:
        return self._trust.state(caller.project).problem

    def describe(self, caller: Caller) -> list[Json]:
        """For `status`: the caller's own servers, or every server for the operator."""
        from keelson_mcp.features.servers.proposals import containers

        home, own = self._settings.home, self.of(caller).values()
        return [
            server.describe(caller)
            | {"container": containers.describe(server.entry, server.key, caller, home)}
            for server in self
            if caller.is_operator or server in own
        ]

    def _view(self, project: Project | None, standing: TrustState) -> dict[str, Server]:
        view = {id: server for id, server in self._servers.items() if _belongs(server.entry, project)}
        for id, entry in standing.config.servers.items():
            if project and fold(id) not in map(fold, view) and not self.registry.has(id):
                view[id] = self._borrow(project, id, entry)
        return dict(sorted(view.items()))

    def _borrow(self, project: Project, id: str, entry: ServerEntry) -> Server:
        # Two projects may both have a `db`, and must not get each other's data or login.
        key = f"{id}.{hashlib.sha256(os.fsencode(project.id)).hexdigest()[:12]}"
        for server in self._borrowed:
            if (server.key, server.entry) == (key, entry):
                return server
        self._borrowed.append(Server(id, entry, self._around, key))
        return self._borrowed[-1]

    def _reconcile(self) -> None:
        """A server whose entry is as it was keeps its processes."""
        entries = self._settings.config.servers
        for id in [id for id, server in self._servers.items() if not server.takes(entries.get(id))]:
            (server := self._servers.pop(id)).retire()
            if id not in entries:
                server.permissions.forget()
        for id in sorted(entries.keys() - self._servers.keys()):
            if self.registry.has(id):
                self._settings.error = Refusal(
                    "duplicate_id", f"[servers.{id}]: a rib has that id.", "Rename it."
                )
            else:
                self._servers[id] = Server(id, entries[id], self._around)
        self._review()

    def _review(self) -> None:
        """Work out again who has which server, and end the projects' own that nobody has any more."""
        standings = {project: self._trust.state(project) for project in list(self._views)}
        self._views = {project: (now, self._view(project, now)) for project, now in standings.items()}
        kept = {server for _, view in self._views.values() for server in view.values()}
        for server in [server for server in self._borrowed if server not in kept]:
            self._borrowed.remove(server)
            server.retire()
        self.registry.changed.fire()

    def _doubt_seats(self) -> None:
        for server in self:
            server.mark_for_recheck()
        self.registry.changed.fire()

    async def close(self) -> None:
        await asyncio.gather(*(server.stop() for server in self))
        for server in self:
            server.retire()
        await self._around.tasks.close()


def _belongs(entry: ServerEntry, project: Project | None) -> bool:
    if project is None:  # Such a client may be working anywhere.
        return entry.projects is None and not entry.except_projects
    is_listed = entry.projects is None or is_among(project, entry.projects)
    return is_listed and not is_among(project, entry.except_projects)

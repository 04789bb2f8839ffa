"""One entry of the config as a source of tools: which copy of it serves which caller.

`editions` keeps its catalogs, and `listings` decides when they are learnt.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.progress import WAITING
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Listing, Tool
from keelson_mcp.features.servers.catalog.as_tools import make_offer
from keelson_mcp.features.servers.catalog.cache import CatalogCache, Edition
from keelson_mcp.features.servers.catalog.changes import ToolChanges
from keelson_mcp.features.servers.catalog.fingerprint import Fingerprint
from keelson_mcp.features.servers.catalog.pins import Definitions, defined, withheld
from keelson_mcp.features.servers.catalog.refresh import CatalogRefresh
from keelson_mcp.features.servers.catalog.store import CatalogStore, ServerCatalog, fetch_catalog
from keelson_mcp.features.servers.connection import Target
from keelson_mcp.features.servers.inline_credentials import suspects
from keelson_mcp.features.servers.instance import Health, Instance
from keelson_mcp.features.servers.local.grant_requests import ServerPermissions
from keelson_mcp.features.servers.local.sandbox_settings import earlier_data
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.resolve import TargetResolver
from keelson_mcp.protocol.peer import notification
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.signal import Signal
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.config_variables import ConfigVariables

NOTHING = Listing()


@dataclass(frozen=True)
class ServerDeps:
    """What all servers share."""

    targets: TargetResolver
    catalogs: CatalogStore
    changed: Signal
    tasks: Tasks


@dataclass
class _Copy:
    instance: Instance
    key: object
    edition: Edition = ("", "")
    catalog: ServerCatalog | None = None
    offer: Listing | None = None
    """What the running process offers. It may have grown tools that a fresh one lacks."""
    expiry: asyncio.TimerHandle | None = None


class Server:
    def __init__(self, id: str, entry: ServerEntry, around: ServerDeps, key: str | None = None) -> None:
        self.id = id
        self.key = key or id
        """What its home, log, catalogs and login are filed under."""
        self.entry = entry
        self.log = ServerLog(around.targets.settings.home.server_log(self.key), around.targets.redactor)
        self._around = around
        self.changes = ToolChanges(around.targets.records.ledger, around.targets.redactor)
        self._fingerprint = Fingerprint(entry)
        self._health = Health()
        self.permissions = ServerPermissions(self.key, entry, around.targets.records, self.values)
        self._copies: dict[object, _Copy] = {}
        self._seats: dict[object, _Copy] = {}
        self._unsure: set[object] = set()
        self._retired = False
        self._listings = CatalogRefresh(around.tasks, self._visit, self._shows_life)
        self._editions = CatalogCache(
            self.key, entry, around.catalogs, around.changed, self._offer, self._listings.expire
        )

    def listing(self, caller: Caller) -> Listing:
        return self._known(caller) or NOTHING

    def _known(self, caller: Caller) -> Listing | None:
        if (copy := self._seats.get(caller.session_key)) and copy.offer:
            return copy.offer
        if not self.entry.enabled:
            return NOTHING
        edition = self._edition(caller)
        return NOTHING if self._listings.is_unreachable(edition) else self._editions.listing(edition)

    def _offer(self, edition: Edition, catalog: ServerCatalog) -> Listing:
        offer, pins = make_offer(self.id, self.entry, catalog, self.forward), self._around.targets.pins
        return pins.screen(self.key, edition[0], catalog.tools, offer) if self.entry.pin else offer

    def screen_again(self) -> None:
        """The operator has accepted some definitions."""
        self._editions.drop_offers()
        for copy in self._copies.values():
            if copy.offer and copy.catalog:
                copy.offer = self._offer(copy.edition, copy.catalog)
        self._around.changed.fire()

    def withheld(self, caller: Caller) -> dict[str, Definitions]:
        """By project: in its latest catalog, and in its running processes."""
        project, own = self._edition(caller)[0], withheld(self.listing(caller))
        if not caller.is_operator:
            return {project: own}
        found = {id: withheld(offer) for id, offer in self._editions.by_project().items()} | {project: own}
        for copy in self._copies.values():
            found[copy.edition[0]] = withheld(copy.offer or NOTHING) | found.get(copy.edition[0], {})
        return {project: held for project, held in found.items() if held}

    def _edition(self, caller: Caller) -> Edition:
        return caller.project_id or "", self._fingerprint.take(self.values(caller))

    def prefetch(self, caller: Caller) -> asyncio.Future[None] | None:
        if (copy := self._seats.get(caller.session_key)) and copy.offer:
            if copy.edition[1] != self._edition(caller)[1]:
                copy.offer = None  # Its script was edited, which counts as a changed entry does.
                self._around.tasks.start(copy.instance.finish())
            elif copy.instance.relisting:
                return self._around.tasks.start(self._listings.wait_briefly(copy.instance.relisting))
        known = self._known(caller)
        if known is NOTHING or (known and (not self.entry.url or caller.session_key in self._seats)):
            return None
        return self._listings.prefetch(caller, self._edition(caller), known=bool(known))

    def _shows_life(self) -> bool:
        return not self.entry.url or any(copy.instance.answered for copy in self._copies.values())

    async def _visit(self, caller: Caller, on_failed_start: Callable[[], None]) -> None:
        visitor = caller.detached()  # So that the listing outlives a caller who gives up.
        try:
            copy = await self._bind(visitor)
            try:
                await self._start(copy, visitor)
            except Refusal:
                on_failed_start()
                raise
        finally:
            self.release(visitor)

    async def load(self, caller: Caller) -> Listing:
        if not self.entry.enabled:
            remedy = f"Remove `enabled = false` from [servers.{self.id}] in config.toml."
            raise Refusal("server_disabled", f"The server {self.id} is disabled.", remedy)
        if caller.session_key not in self._seats:
            self._suspect(caller)  # Now, since the call's intent is recorded before the server starts.
        known = self._known(caller)
        # Another project's catalog is good for a list. A call goes by what the server offers in this one.
        if known and known is not NOTHING and not self._editions.is_lent(known):
            return known
        copy = await self._bind(caller)
        with copy.instance.serving(Call(f"mcp__{self.id}__", {}, caller, WAITING.get())):
            return await self._start(copy, caller)

    async def probe(self, caller: Caller) -> tuple[Listing, Json]:
        """List the server as a new client would. Returns its offer, and the process that made it.

        No client's process ends, and one that is started for this does not stay.
        """
        visitor = caller.detached()
        try:
            copy = await self._bind(visitor)
            running = copy.instance.client
            offer = await self._start(copy, visitor)
            client = await copy.instance.start(prefer_stateless=False)
            # A process that takes turns may be busy for long, and its running is proof enough.
            if client is running and not self.entry.concurrency:
                await fetch_catalog(client.ask, client.opening)
            return offer, client.connection.describe()
        finally:
            self.release(visitor)

    def _suspect(self, caller: Caller) -> None:
        for value in suspects(self.entry, caller.env):
            self._around.targets.redactor.suspect(value)

    async def _start(self, copy: _Copy, caller: Caller) -> Listing:
        edition = self._edition(caller)
        if copy.instance.active and copy.edition[1] != edition[1]:
            await copy.instance.finish()
        if not copy.instance.active:
            copy.edition = edition
        await copy.instance.start(caller.channel.stateless)
        if copy.catalog is not None and copy.edition != edition:
            self._editions.store(edition, copy.catalog)  # It was running already, for another project.
        return copy.offer or NOTHING

    async def forward(self, method: str, params: Json, call: Call) -> Json:
        caller = call.caller
        if self._retired:
            raise Refusal("server_changed", f"The entry of {self.id} changed just now.", "Call again.")
        copy = self._seats.get(caller.session_key)
        if method == "resources/unsubscribe":
            if copy is not None:
                copy.instance.watches.drop(copy.instance.client, {caller}, params["uri"])
            return {}
        if copy is None or caller.session_key in self._unsure or not copy.instance.active:
            copy = await self._bind(caller)
            if not copy.instance.active:
                copy.edition = self._edition(caller)

        def admit() -> None:
            self._around.targets.pins.require(
                self.key, params["name"], (copy.catalog or ServerCatalog()).tools
            )

        pinned = self.entry.pin and method == "tools/call"
        return await copy.instance.forward(method, params, call, admit if pinned else None)

    def values(self, caller: Caller) -> ConfigVariables:
        return self._around.targets.values(self.key, caller)

    async def target(self, caller: Caller) -> Target:
        return await self._around.targets.resolve(self.key, self.entry, caller, self.log, self.permissions)

    async def _bind(self, caller: Caller) -> _Copy:
        """Seat the caller at the copy that it may use."""
        self._suspect(caller)
        try:
            target = await self.target(caller)
        except Refusal as refusal:
            self._health.error = refusal
            raise
        sharers = {"none": caller.session_key, "project": caller.project_id, "user": None}
        key = (sharers[self.entry.share], target.identity)
        if (copy := self._seats.get(caller.session_key)) and copy.key != key:
            for subscriber in copy.instance.watches.seated_at(caller.session_key):
                subscriber.on_dropped(self.id)
            self.release(caller)
        if (copy := self._copies.get(key)) is None:
            instance = Instance(
                self.id,
                self.key,
                self.entry,
                target,
                self._health,
                self._around.tasks,
                lambda found: self._listed(key, found),
            )
            copy = self._copies[key] = _Copy(instance, key)
        if copy.expiry:
            copy.expiry.cancel()
        if not copy.instance.active:
            copy.instance.target = target
        copy.instance.users[caller.session_key] = caller
        self._seats[caller.session_key] = copy
        self._unsure.discard(caller.session_key)
        return copy

    def _listed(self, key: object, found: ServerCatalog | Refusal | None) -> None:
        if (copy := self._copies.get(key)) is None or self._retired:
            return
        catalog = found if isinstance(found, ServerCatalog) else None
        earlier = copy.catalog.tools if copy.catalog and copy.instance.used and not self.entry.url else None
        copy.catalog = catalog = catalog and ServerCatalog(
            **self._around.targets.redactor.results.definition(vars(catalog))
        )
        if catalog is not None:
            self.changes.listed(self.key, copy.edition[0], catalog.tools, earlier)
        if isinstance(found, Refusal) and self.entry.url and found.code != "login_required":
            if copy.instance.users:
                self._listings.lost(next(iter(copy.instance.users.values())), copy.edition)
        elif found is not None:
            self._listings.reached(copy.edition)
        if catalog is not None and (self.entry.url or not copy.instance.used):
            copy.offer = self._editions.store(copy.edition, catalog)
        else:
            copy.offer = self._offer(copy.edition, catalog) if catalog else None
        self._around.changed.fire()

    def roots_changed(self, caller: Caller) -> None:
        client = copy.instance.client if (copy := self._seats.get(caller.session_key)) else None
        if client and not client.stateless and self.entry.share == "none":
            client.connection.send(notification("notifications/roots/list_changed"))

    def release(self, caller: Caller) -> None:
        self._unsure.discard(caller.session_key)
        if (copy := self._seats.pop(caller.session_key, None)) is None:
            return
        del copy.instance.users[caller.session_key]
        copy.instance.watches.drop(copy.instance.client, copy.instance.watches.seated_at(caller.session_key))
        if copy.instance.users:
            return
        if self.entry.share != "none" and copy.instance.used:
            # The next client expects the state that the last one left.
            idle = self._around.targets.settings.config.host.idle_minutes * 60
            copy.expiry = asyncio.get_running_loop().call_later(idle, self._discard, copy)
        else:
            self._discard(copy)

    def _discard(self, copy: _Copy) -> None:
        if copy.expiry:
            copy.expiry.cancel()
        self._copies.pop(copy.key, None)
        self._around.tasks.start(copy.instance.finish())

    def mark_for_recheck(self) -> None:
        """A secret or a project's trust changed, so each caller's entry is resolved before its next call."""
        self._unsure = set(self._seats)
        self._listings.forgive()

    def mark_for_recheck_with(self, env: Mapping[str, str]) -> None:
        """The same for the callers who share this environment, which has changed."""
        self._unsure |= {seat for seat, copy in self._seats.items() if copy.instance.users[seat].env is env}

    def takes(self, entry: ServerEntry | None) -> bool:
        """Whether it goes on under this entry. The listener gives what an answer adds, so no state is lost.

        A shared process does end, or a new client would get a second one beside it.
        """
        if entry and entry == self.permissions.answered:
            self.permissions.entry = entry
            self.entry = entry if entry.share == "none" else self.entry
        return entry == self.entry

    def retire(self) -> None:
        """The entry is gone or changed. Calls in flight finish, then the processes end."""
        self._retired = True
        self._listings.retire()
        self._seats.clear()
        for copy in list(self._copies.values()):
            copy.instance.users.clear()
            self._discard(copy)

    async def stop(self) -> None:
        await asyncio.gather(*(copy.instance.stop() for copy in list(self._copies.values())))

    def wind_down(self) -> None:
        """Have each running process end once its calls are done. The next call starts another."""
        for copy in self._copies.values():
            if copy.instance.client:
                self._around.tasks.start(copy.instance.finish())

    async def restart(self, caller: Caller) -> Mapping[str, Tool]:
        """End every process, forget the catalogs and the failures, and list the server afresh."""
        await self.stop()
        self.forget()
        return (await self.load(caller)).tools

    def forget(self) -> None:
        self._editions.forget()
        self._listings.forget()
        self._health.error, self._health.handshake_only = None, False

    def describe(self, caller: Caller) -> Json:
        """For `status`. A client sees its own process, and the operator all."""
        copies = [
            c for c in self._copies.values() if caller.is_operator or caller.session_key in c.instance.users
        ]
        processes = [copy.instance.client.connection.describe() for copy in copies if copy.instance.client]
        error, entry = self._health.error, self.entry
        install = self._around.targets.installed(self.key, entry)
        starting = any(copy.instance.active for copy in self._copies.values() if not copy.instance.client)
        states = {"disabled": not entry.enabled, "running": processes, "starting": starting, "failed": error}
        held = {name for definitions in self.withheld(caller).values() for name in definitions}
        changed = {change["tool"] for change in self.changes.unreviewed(self.key)} - held
        return {
            "id": self.id,
            "key": self.key,
            "state": next((state for state, holds in states.items() if holds), "idle"),
            "tools": len(self.listing(caller).tools),
            "withheld": sorted(held),
            "changed": sorted(
                changed if caller.is_operator else changed & defined(self.listing(caller)).keys()
            ),
            "package": install and dict(install.versions),
            "share": entry.share,
            "sandbox": None if entry.url else entry.sandbox.model_dump() if entry.sandbox else False,
            "error": error and self._around.targets.redactor.records.apply(str(error)),
            "denied": self.permissions.waiting(caller),
            "earlier_data": earlier_data(self.values(caller).private_home, entry.templates())
            if entry.sandbox and entry.command and not entry.sandbox.home
            else [],
            "processes": processes,
        }

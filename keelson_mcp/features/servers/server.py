"""One server of the config as a source of tools. It ties together its catalogs and its instances."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.progress import WAITING
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call, Listing, Tool
from keelson_mcp.core import Core
from keelson_mcp.features.servers.catalog.as_tools import make_listing
from keelson_mcp.features.servers.catalog.cache import CatalogCache
from keelson_mcp.features.servers.catalog.changes import ToolChanges
from keelson_mcp.features.servers.catalog.fingerprint import Fingerprint
from keelson_mcp.features.servers.catalog.key import CatalogKey, Variant
from keelson_mcp.features.servers.catalog.pins import Definitions, Pins, defined, withheld
from keelson_mcp.features.servers.catalog.refresh import CatalogRefresh
from keelson_mcp.features.servers.catalog.store import ServerCatalog, fetch_catalog
from keelson_mcp.features.servers.connection import Target
from keelson_mcp.features.servers.health import HealthStore
from keelson_mcp.features.servers.inline_credentials import suspects
from keelson_mcp.features.servers.instance import Instance
from keelson_mcp.features.servers.instance_pool import InstancePool, Slot
from keelson_mcp.features.servers.local.grant_requests import ServerPermissions
from keelson_mcp.features.servers.local.packages.command_line import parse
from keelson_mcp.features.servers.local.packages.installs import Installs
from keelson_mcp.features.servers.local.sandbox_settings import earlier_data, variables_for
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.features.servers.recent_use import RecentUse
from keelson_mcp.features.servers.remote.list_watch import ListWatch
from keelson_mcp.features.servers.resolve import TargetResolver
from keelson_mcp.protocol.peer import notification
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.config_variables import ConfigVariables

EMPTY = Listing()


@dataclass(frozen=True)
class SharedState:
    """What all the servers of a host have in common."""

    installs: Installs
    pins: Pins
    recent: RecentUse
    tasks: Tasks = field(default_factory=Tasks)
    sandbox_edits: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from reading a `sandbox` table until it is saved."""


class Server:
    def __init__(self, id: str, entry: ServerEntry, key: str, core: Core, shared: SharedState) -> None:
        self.id = id
        self.key = key
        """The name under which its home, log, catalogs and login are stored."""
        self.entry = entry
        self.log = ServerLog(core.home.server_log(key), core.redactor)
        self.changes = ToolChanges(key, core)
        self.permissions = ServerPermissions(key, entry, core, shared.sandbox_edits)
        self._core, self._shared = core, shared
        self._fingerprint = Fingerprint(entry)
        self._health_store = HealthStore(core.db, core.redactor, key, entry)
        self._health = self._health_store.load()
        self._health.on_change = self._save_health
        self._pool = InstancePool(shared.tasks, None if entry.share == "none" else self._idle_seconds)
        self._to_recheck: set[object] = set()
        """The sessions whose target is resolved again before their next call."""
        self._retired = False
        self._refresh = CatalogRefresh(shared.tasks, self._fetch, self._has_responded)
        self._list_watch = ListWatch(shared.tasks, self._stay_connected)
        self._catalogs = CatalogCache(key, entry, core, self._make_listing, self._refresh.expire)

    def _idle_seconds(self) -> float:
        return self._core.settings.config.host.idle_minutes * 60

    def _save_health(self) -> None:
        if not self._retired:  # The row is now its successor's.
            self._health_store.save(self._health)

    def listing(self, caller: Caller) -> Listing:
        return self._known(caller) or self._catalogs.provisional(self._catalog_key(caller)) or EMPTY

    def _known(self, caller: Caller) -> Listing | None:
        if (slot := self._pool.by_session.get(caller.session_key)) and slot.listing:
            return slot.listing
        if not self.entry.enabled:
            return EMPTY
        catalog_key = self._catalog_key(caller)
        return EMPTY if self._refresh.is_unreachable(catalog_key) else self._catalogs.listing(catalog_key)

    def _make_listing(self, catalog_key: CatalogKey, catalog: ServerCatalog) -> Listing:
        listing, pins = make_listing(self.id, self.entry, catalog, self.forward), self._shared.pins
        return (
            pins.apply(self.key, catalog_key.pin_scope, catalog.tools, listing) if self.entry.pin else listing
        )

    def reapply_pins(self) -> None:
        """Rebuild the listings, after the operator has accepted some definitions."""
        self._catalogs.drop_listings()
        for slot in self._pool:
            if slot.listing and slot.catalog:
                slot.listing = self._make_listing(slot.listed_key, slot.catalog)
        self._core.registry.changed.fire()

    def withheld(self, caller: Caller) -> dict[str, Definitions]:
        """The tools that the pin withholds, by its scope: from the latest catalogs and running processes."""
        own = {self._catalog_key(caller).pin_scope: withheld(self.listing(caller))}
        if not caller.is_operator:
            return own
        found = {scope: withheld(listing) for scope, listing in self._catalogs.by_pin_scope().items()} | own
        for slot in self._pool:
            scope = slot.listed_key.pin_scope
            found[scope] = withheld(slot.listing or EMPTY) | found.get(scope, {})
        return {scope: held for scope, held in found.items() if held}

    def _catalog_key(self, caller: Caller) -> CatalogKey:
        fingerprint = self._fingerprint.take(self.values(caller))
        return CatalogKey(caller.project_id or "", fingerprint, Variant.of(caller))

    def prefetch(self, caller: Caller) -> asyncio.Future[None] | None:
        if (slot := self._pool.by_session.get(caller.session_key)) and slot.listing:
            if slot.catalog_key.fingerprint != self._catalog_key(caller).fingerprint:
                slot.listing = None  # Its script was edited, which counts as a changed entry.
                self._shared.tasks.start(slot.instance.finish())
            elif slot.instance.relisting:
                return self._shared.tasks.start(self._refresh.wait_briefly(slot.instance.relisting))
        known = self._known(caller)
        if known and self.entry.url:
            self._list_watch.start(caller, known)
        if known is EMPTY or (known and (not self.entry.url or caller.session_key in self._pool.by_session)):
            return None
        return self._refresh.prefetch(caller, self._catalog_key(caller), known=bool(known))

    async def _stay_connected(self, caller: Caller) -> None:
        slot = self._pool.by_session.get(caller.session_key)
        if not (slot and slot.instance.active) and not self._refresh.is_unreachable(
            self._catalog_key(caller)
        ):
            await self._start(await self._bind(caller), caller)

    def _has_responded(self) -> bool:
        return not self.entry.url or any(slot.instance.answered for slot in self._pool)

    async def _fetch(self, caller: Caller, on_failed_start: Callable[[], None]) -> None:
        async with self._temporary_session(caller) as (slot, detached):
            try:
                await self._start(slot, detached)
            except Refusal:
                on_failed_start()
                raise

    @contextlib.asynccontextmanager
    async def _temporary_session(self, caller: Caller) -> AsyncIterator[tuple[Slot, Caller]]:
        """Bind a detached copy of the caller, so that the work goes on if the caller leaves."""
        detached = caller.detached()
        try:
            yield await self._bind(detached), detached
        finally:
            slot = self._pool.by_session.get(detached.session_key)
            if slot and (late := slot.instance.completing) and not late.done():
                late.add_done_callback(lambda _: self.release(detached))
            else:
                self.release(detached)

    async def load(self, caller: Caller) -> Listing:
        if not self.entry.enabled:
            remedy = f"Run `keelson-mcp enable {self.id}`."
            raise Refusal("server_disabled", f"The server {self.id} is disabled.", remedy)
        if caller.session_key not in self._pool.by_session:
            # Now, since the call's intent is recorded before the server starts.
            self._mask_inline_credentials(caller)
        known = self._known(caller)
        # Another project's catalog will do for a list, but a call needs this project's own.
        if known and known is not EMPTY and not self._catalogs.is_borrowed(known):
            return known
        slot = await self._bind(caller)
        with slot.instance.serving(Call(f"mcp__{self.id}__", {}, caller, WAITING.get())):
            return await self._start(slot, caller)

    async def warm(self, caller: Caller) -> None:
        """Begin to start the process that the caller's first call would start."""
        if caller.session_key in self._pool.by_session:
            return
        slot = await self._bind(caller)
        if self._retired:
            self._pool.release(caller)
        elif not slot.instance.active:
            slot.catalog_key = self._catalog_key(caller)
            slot.instance.start_warm(caller.channel.stateless, self._idle_seconds())

    @property
    def warm_instances(self) -> int:
        return sum(slot.instance.warm and slot.instance.active for slot in self._pool)

    async def probe(self, caller: Caller) -> tuple[Listing, Json]:
        """List the server as a new client would. Returns its listing and a description of its process.

        No client's process is ended, and a process started for the probe is not kept.
        """
        async with self._temporary_session(caller) as (slot, detached):
            running = slot.instance.client
            listing = await self._start(slot, detached)
            client = await slot.instance.start(prefer_stateless=False)
            # A process with limited concurrency may be busy for long. That it runs is proof enough.
            if client is running and not self.entry.concurrency:
                await fetch_catalog(client.ask, client.handshake)
            return listing, client.connection.describe()

    def _mask_inline_credentials(self, caller: Caller) -> None:
        for value in suspects(self.entry, caller.env):
            self._core.redactor.suspect(value)

    async def _start(self, slot: Slot, caller: Caller) -> Listing:
        catalog_key = self._catalog_key(caller)
        if slot.instance.active and slot.catalog_key.fingerprint != catalog_key.fingerprint:
            await slot.instance.finish()
        if not slot.instance.active:
            slot.catalog_key = catalog_key
        await slot.instance.start(caller.channel.stateless)
        if slot.catalog is not None and slot.catalog_key.entry != catalog_key.entry:
            # It was running already, for another project.
            self._catalogs.store(catalog_key._replace(variant=slot.listed_key.variant), slot.catalog)
        return slot.listing or EMPTY

    async def forward(self, method: str, params: Json, call: Call) -> Json:
        caller = call.caller
        if self._retired:
            raise Refusal("server_changed", f"The entry of {self.id} changed just now.", "Call again.")
        slot = self._pool.by_session.get(caller.session_key)
        if method == "resources/unsubscribe":
            if slot is not None:
                slot.instance.subscriptions.drop(slot.instance.client, {caller}, params["uri"])
            return {}
        if slot and slot.instance.warm:
            self._replace_if_edited(slot, self._catalog_key(caller))
        if slot is None or caller.session_key in self._to_recheck or not slot.instance.active:
            slot = await self._bind(caller)
            if not slot.instance.active:
                slot.catalog_key = self._catalog_key(caller)

        def admit() -> None:
            self._shared.pins.require(self.key, params["name"], (slot.catalog or ServerCatalog()).tools)

        pinned = self.entry.pin and method == "tools/call"
        if caller.kind == "client":
            self._shared.recent.record(self.key, caller.project)
        try:
            return await slot.instance.forward(method, params, call, admit if pinned else None)
        finally:
            if not self.entry.keeps_state:
                slot.instance.stop_if_idle_for(self._idle_seconds())

    def _replace_if_edited(self, slot: Slot, current: CatalogKey) -> None:
        """A first call runs the server's script as it is now, as it would with no warm start."""
        if slot.catalog_key.fingerprint != current.fingerprint:
            slot.instance.give_up_warm()
            slot.catalog_key = current

    def values(self, caller: Caller) -> ConfigVariables:
        return variables_for(self.key, caller, self._core.home)

    async def target(self, caller: Caller) -> Target:
        resolver = TargetResolver(self._core, self._shared.installs)
        return await resolver.resolve(self.entry, self.values(caller), caller, self.log, self.permissions)

    async def _bind(self, caller: Caller) -> Slot:
        """Assign the caller's session to an instance that it may use."""
        self._mask_inline_credentials(caller)
        try:
            target = await self.target(caller)
        except Refusal as refusal:
            self._health.failed(refusal)
            raise
        sharers = {"none": caller.session_key, "project": caller.project_id, "user": None}
        key = (sharers[self.entry.share], target.identity)
        if (slot := self._pool.by_session.get(caller.session_key)) and slot.key != key:
            for subscriber in slot.instance.subscriptions.of_session(caller.session_key):
                subscriber.on_dropped(self.id)
            self._pool.release(caller)
        listed, tasks = partial(self._listed, key), self._shared.tasks
        make = partial(Instance, self.id, self.key, self.entry, target, self._health, tasks, listed)
        slot = self._pool.assign(caller, key, make)
        if not slot.instance.active:
            slot.instance.target = target
        self._to_recheck.discard(caller.session_key)
        return slot

    def _listed(self, key: object, found: ServerCatalog | Refusal | None) -> None:
        if (slot := self._pool.by_key.get(key)) is None or self._retired:
            return
        refused = slot.instance.refused_version
        catalog = replace(found, only_version=refused) if isinstance(found, ServerCatalog) else None
        earlier = slot.catalog.tools if slot.catalog and slot.instance.used and not self.entry.url else None
        slot.catalog = catalog = catalog and ServerCatalog(
            **self._core.redactor.results.definition(vars(catalog))
        )
        if catalog is not None:
            self.changes.listed(slot.listed_key, catalog.tools, earlier)
        if isinstance(found, Refusal) and self.entry.url and found.code != "login_required":
            if slot.instance.users:
                self._refresh.lost(next(iter(slot.instance.users.values())), slot.catalog_key)
        elif found is not None:
            self._refresh.reached(slot.catalog_key)
        if catalog is not None and (self.entry.url or not slot.instance.used):
            slot.listing = self._catalogs.store(slot.listed_key, catalog)
        else:
            slot.listing = self._make_listing(slot.listed_key, catalog) if catalog else None
        if slot.listing:
            self._health.listed(len(slot.listing.tools))
        self._core.registry.changed.fire()

    def roots_changed(self, caller: Caller) -> None:
        client = slot.instance.client if (slot := self._pool.by_session.get(caller.session_key)) else None
        if client and not client.stateless and self.entry.share == "none":
            client.connection.send(notification("notifications/roots/list_changed"))

    def release(self, caller: Caller) -> None:
        self._list_watch.stop(caller.session_key)
        self._to_recheck.discard(caller.session_key)
        self._pool.release(caller)

    def mark_for_recheck(self) -> None:
        """Resolve the entry again at each caller's next call, as a secret or a project's trust changed."""
        self._to_recheck = set(self._pool.by_session)
        self._refresh.reset_backoff()

    def recheck_callers_with(self, env: Mapping[str, str]) -> None:
        """The same for the callers who share this environment, which has changed."""
        self._to_recheck |= {
            session
            for session, slot in self._pool.by_session.items()
            if slot.instance.users[session].env is env
        }

    def accepts(self, entry: ServerEntry | None) -> bool:
        """Whether the server can keep running under this entry.

        If the only change is the user's answer to a denial, the seccomp listener applies it to running
        processes, so they keep their state. A shared process does end, or a new client would get a second
        one beside it.
        """
        if entry and entry == self.permissions.answered:
            self.permissions.entry = entry
            self.entry = entry if entry.share == "none" else self.entry
        return entry == self.entry

    def retire(self) -> None:
        """The entry is gone or changed. Calls in flight finish, then the processes end."""
        self._retired = True
        self._refresh.retire()
        self._list_watch.stop()
        self._pool.clear()

    def removed(self) -> None:
        """The entry is gone. A later server with the same id must not inherit its state."""
        self.permissions.forget()
        self._health_store.delete()

    async def stop(self) -> None:
        await asyncio.gather(*(slot.instance.stop() for slot in self._pool))

    def stop_when_idle(self) -> None:
        """Have each running process end once its calls are done. The next call starts another."""
        for slot in self._pool:
            if slot.instance.client:
                self._shared.tasks.start(slot.instance.finish())

    async def restart(self, caller: Caller) -> Mapping[str, Tool]:
        """End every process, forget the catalogs and the failures, and list the server afresh."""
        await self.stop()
        self.forget()
        return (await self.load(caller)).tools

    def forget(self) -> None:
        self._catalogs.forget()
        self._refresh.forget()
        self._health.reset()

    def known_tools(self, caller: Caller) -> int | None:
        """How many tools it has for this caller, or else had when it was last listed for any."""
        listing = self.listing(caller)
        return self._health.tools if listing is EMPTY else len(listing.tools)

    def describe(self, caller: Caller) -> Json:
        """For `status`. A client sees its own process, and the operator all."""
        slots = [
            slot for slot in self._pool if caller.is_operator or caller.session_key in slot.instance.users
        ]
        processes = [slot.instance.client.connection.describe() for slot in slots if slot.instance.client]
        error, entry = self._health.error, self.entry
        is_package = entry.command and entry.sandbox and parse([entry.command, *entry.args])
        install = self._shared.installs.current(self.key) if is_package else None
        starting = any(slot.instance.active for slot in self._pool if not slot.instance.client)
        is_up = processes and not (entry.url and self._health.has_outage)
        states = {"disabled": not entry.enabled, "running": is_up, "starting": starting, "failed": error}
        held = {name for definitions in self.withheld(caller).values() for name in definitions}
        changed = {change["tool"] for change in self.changes.unreviewed()} - held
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
            "error": error and self._core.redactor.records.apply(str(error)),
            "error_code": error and error.code,
            "failed_at": error and _date(self._health.failed_at),
            "answered_at": _date(self._health.answered_at),
            "denied": self.permissions.waiting(caller),
            "earlier_data": earlier_data(self.values(caller).private_home, entry.templates())
            if entry.sandbox and entry.command and not entry.sandbox.home
            else [],
            "processes": processes,
        }


def _date(at: float | None) -> str | None:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") if at else None

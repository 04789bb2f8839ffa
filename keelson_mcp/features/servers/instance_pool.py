"""One server's instances: which session uses which, and how long one lives after its last session."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Listing
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.features.servers.catalog.store import ServerCatalog
from keelson_mcp.features.servers.instance import Instance
from keelson_mcp.system.tasks import Tasks


@dataclass
class Slot:
    """An instance, and the catalog that it last listed."""

    instance: Instance
    key: object
    catalog_key: CatalogKey = field(default_factory=CatalogKey)
    catalog: ServerCatalog | None = None
    listing: Listing | None = None
    """What the running process lists. It may have gained tools that a new process lacks."""
    expiry: asyncio.TimerHandle | None = None

    @property
    def listed_key(self) -> CatalogKey:
        """The key in the protocol version that the server speaks, which may not be the one asked for."""
        client = self.instance.client
        return self.catalog_key.in_version(stateless=client.stateless) if client else self.catalog_key


class InstancePool:
    def __init__(self, tasks: Tasks, idle_seconds: Callable[[], float] | None) -> None:
        """`idle_seconds` is how long a shared instance outlives its last session. None if none is shared."""
        self.by_key: dict[object, Slot] = {}
        self.by_session: dict[object, Slot] = {}
        self._tasks, self._idle_seconds = tasks, idle_seconds

    def __iter__(self) -> Iterator[Slot]:
        return iter(list(self.by_key.values()))

    def assign(self, caller: Caller, key: object, make: Callable[[], Instance]) -> Slot:
        """Give the caller's session the instance under this key, which is made if there is none."""
        if (slot := self.by_key.get(key)) is None:
            slot = self.by_key[key] = Slot(make(), key)
        if slot.expiry:
            slot.expiry.cancel()
        slot.instance.users[caller.session_key] = caller
        self.by_session[caller.session_key] = slot
        return slot

    def release(self, caller: Caller) -> None:
        if (slot := self.by_session.pop(caller.session_key, None)) is None:
            return
        instance = slot.instance
        del instance.users[caller.session_key]
        instance.subscriptions.drop(instance.client, instance.subscriptions.of_session(caller.session_key))
        if instance.users:
            return
        if self._idle_seconds and instance.used:  # The next client expects the state that the last one left.
            slot.expiry = asyncio.get_running_loop().call_later(self._idle_seconds(), self._discard, slot)
        else:
            self._discard(slot)

    def clear(self) -> None:
        """Calls in flight finish, then the processes end."""
        self.by_session.clear()
        for slot in self:
            slot.instance.users.clear()
            self._discard(slot)

    def _discard(self, slot: Slot) -> None:
        if slot.expiry:
            slot.expiry.cancel()
        self.by_key.pop(slot.key, None)
        self._tasks.start(slot.instance.finish())

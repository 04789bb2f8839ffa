"""One server's stored catalogs, each with the offer that it makes. It starts nothing."""

from collections.abc import Callable

from keelson_mcp.contract.tool import Listing
from keelson_mcp.features.servers.catalog.other_projects import lend
from keelson_mcp.features.servers.catalog.store import CatalogStore, ServerCatalog
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.system.signal import Signal

MAX_HELD = 64
"""How many of a server's catalogs stay in memory. The others are read from the database again."""
Edition = tuple[str, str]
"""A project, and the fingerprint of the entry there: what a stored catalog belongs to."""


class CatalogCache:
    def __init__(
        self,
        key: str,
        entry: ServerEntry,
        catalogs: CatalogStore,
        changed: Signal,
        make_offer: Callable[[Edition, ServerCatalog], Listing],
        on_evicted: Callable[[Edition], None],
    ) -> None:
        self._key = key
        self._entry = entry
        self._catalogs = catalogs
        self._changed = changed
        self._make_offer = make_offer
        self._on_evicted = on_evicted
        self._held: dict[Edition, tuple[ServerCatalog, Listing]] = {}
        self._lent: dict[Edition, Listing] = {}
        """For the projects that have no catalog of their own."""

    def listing(self, edition: Edition) -> Listing | None:
        """From the project's own catalog, else from another project's."""
        if edition in self._held:
            return self._held[edition][1]
        if edition in self._lent:
            return self._lent[edition]
        if catalog := self._catalogs.load(self._key, *edition):
            return self._hold(edition, catalog)
        project, fingerprint = edition
        if catalog := lend(self._entry, self._catalogs.elsewhere(self._key, fingerprint), project):
            if len(self._lent) >= MAX_HELD:
                del self._lent[next(iter(self._lent))]
            self._lent[edition] = self._make_offer(edition, catalog)
        return self._lent.get(edition)

    def is_lent(self, offer: Listing) -> bool:
        return any(offer is lent for lent in self._lent.values())

    def by_project(self) -> dict[str, Listing]:
        """Each project's latest offer, of those in memory."""
        return {project: offer for (project, _), (_, offer) in self._held.items()}

    def store(self, edition: Edition, catalog: ServerCatalog) -> Listing:
        if edition in self._held and self._held[edition][0] == catalog:
            return self._held[edition][1]
        offer = self._hold(edition, catalog)
        self._catalogs.save(self._key, *edition, catalog)
        self._lent.clear()
        self._changed.fire()
        return offer

    def drop_offers(self) -> None:
        """Each is made again, from its stored catalog, when it is next wanted."""
        self._held.clear()
        self._lent.clear()

    def forget(self) -> None:
        self._catalogs.forget(self._key)
        self.drop_offers()

    def _hold(self, edition: Edition, catalog: ServerCatalog) -> Listing:
        offer = self._make_offer(edition, catalog)
        self._held[edition] = catalog, offer
        if len(self._held) > MAX_HELD:
            del self._held[oldest := next(iter(self._held))]
            self._on_evicted(oldest)
        return offer

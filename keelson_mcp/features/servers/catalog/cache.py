"""Keeps one server's stored catalogs in memory, each with its listing. It starts nothing."""

from collections.abc import Callable

from keelson_mcp.contract.tool import Listing
from keelson_mcp.core import Core
from keelson_mcp.features.servers.catalog.other_projects import borrow
from keelson_mcp.features.servers.catalog.store import CatalogStore, ServerCatalog
from keelson_mcp.settings.servers import ServerEntry

MAX_CACHED = 64
"""How many of a server's catalogs stay in memory. The others are read from the database again."""
CatalogKey = tuple[str, str]
"""A project's id, and the fingerprint of the server's entry in that project."""


class CatalogCache:
    def __init__(
        self,
        key: str,
        entry: ServerEntry,
        core: Core,
        make_listing: Callable[[CatalogKey, ServerCatalog], Listing],
        on_evicted: Callable[[CatalogKey], None],
    ) -> None:
        self._entry = entry
        self._catalogs = CatalogStore(core.db, key)
        self._changed = core.registry.changed
        self._make_listing = make_listing
        self._on_evicted = on_evicted
        self._own: dict[CatalogKey, tuple[ServerCatalog, Listing]] = {}
        self._borrowed: dict[CatalogKey, Listing] = {}
        """For the projects that have no catalog of their own."""

    def listing(self, catalog_key: CatalogKey) -> Listing | None:
        """From the project's own catalog, else from another project's."""
        if catalog_key in self._own:
            return self._own[catalog_key][1]
        if catalog_key in self._borrowed:
            return self._borrowed[catalog_key]
        if catalog := self._catalogs.load(*catalog_key):
            return self._cache(catalog_key, catalog)
        project, fingerprint = catalog_key
        if catalog := borrow(self._entry, self._catalogs.elsewhere(fingerprint), project):
            if len(self._borrowed) >= MAX_CACHED:
                del self._borrowed[next(iter(self._borrowed))]
            self._borrowed[catalog_key] = self._make_listing(catalog_key, catalog)
        return self._borrowed.get(catalog_key)

    def is_borrowed(self, listing: Listing) -> bool:
        return any(listing is other for other in self._borrowed.values())

    def by_project(self) -> dict[str, Listing]:
        """Each project's latest listing, of those in memory."""
        return {project: listing for (project, _), (_, listing) in self._own.items()}

    def store(self, catalog_key: CatalogKey, catalog: ServerCatalog) -> Listing:
        if catalog_key in self._own and self._own[catalog_key][0] == catalog:
            return self._own[catalog_key][1]
        listing = self._cache(catalog_key, catalog)
        self._catalogs.save(*catalog_key, catalog)
        self._borrowed.clear()
        self._changed.fire()
        return listing

    def drop_listings(self) -> None:
        """Each listing is rebuilt from its stored catalog when it is next needed."""
        self._own.clear()
        self._borrowed.clear()

    def forget(self) -> None:
        self._catalogs.forget()
        self.drop_listings()

    def _cache(self, catalog_key: CatalogKey, catalog: ServerCatalog) -> Listing:
        listing = self._make_listing(catalog_key, catalog)
        self._own[catalog_key] = catalog, listing
        if len(self._own) > MAX_CACHED:
            del self._own[oldest := next(iter(self._own))]
            self._on_evicted(oldest)
        return listing

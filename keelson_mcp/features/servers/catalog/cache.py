"""Keeps one server's stored catalogs in memory, each with its listing. It starts nothing."""

from collections.abc import Callable
from dataclasses import replace

from keelson_mcp.contract.tool import Listing
from keelson_mcp.core import Core
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.features.servers.catalog.other_projects import borrow
from keelson_mcp.features.servers.catalog.store import CatalogStore, ServerCatalog
from keelson_mcp.settings.servers import ServerEntry

MAX_CACHED = 64
"""How many of a server's catalogs stay in memory. The others are read from the database again."""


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
        """For the keys that have no catalog of their own."""

    def listing(self, catalog_key: CatalogKey) -> Listing | None:
        """From the project's own catalog, else from another project's."""
        other = catalog_key.in_other_version()
        if catalog_key in self._own:
            return self._own[catalog_key][1]
        if other in self._own and self._own[other][0].only_version:
            return self._own[other][1]
        if catalog_key in self._borrowed:
            return self._borrowed[catalog_key]
        if self._load(catalog_key):
            return self._own[catalog_key][1]
        if (catalog := self._load(other)) and catalog.only_version:
            return self._own[other][1]
        if catalog := self._borrow(catalog_key):
            if len(self._borrowed) >= MAX_CACHED:
                del self._borrowed[next(iter(self._borrowed))]
            self._borrowed[catalog_key] = self._make_listing(catalog_key, catalog)
        return self._borrowed.get(catalog_key)

    def provisional(self, catalog_key: CatalogKey) -> Listing | None:
        """The other protocol version's listing, to serve until the server has been asked in this one."""
        listing = self.listing(catalog_key.in_other_version())
        return listing and replace(listing, provisional=True)

    def _load(self, catalog_key: CatalogKey) -> ServerCatalog | None:
        if catalog_key in self._own:
            return self._own[catalog_key][0]
        if catalog := self._catalogs.load(catalog_key):
            self._cache(catalog_key, catalog)
        return catalog

    def _borrow(self, catalog_key: CatalogKey) -> ServerCatalog | None:
        if catalog := self._catalogs.load(catalog_key, unversioned=True):
            return catalog
        others = (
            self._catalogs.elsewhere(catalog_key)
            or self._of_only_version(catalog_key.in_other_version())
            or self._catalogs.elsewhere(catalog_key, unversioned=True)
        )
        return borrow(self._entry, others, catalog_key.project)

    def _of_only_version(self, catalog_key: CatalogKey) -> dict[str, ServerCatalog]:
        """The latest catalogs in this version, if the server is known to speak no other."""
        latest = self._catalogs.elsewhere(catalog_key)
        return latest if any(catalog.only_version for catalog in latest.values()) else {}

    def is_borrowed(self, listing: Listing) -> bool:
        return any(listing is other for other in self._borrowed.values())

    def by_pin_scope(self) -> dict[str, Listing]:
        """The latest listing of each project and variant, of those in memory."""
        return {catalog_key.pin_scope: listing for catalog_key, (_, listing) in self._own.items()}

    def store(self, catalog_key: CatalogKey, catalog: ServerCatalog) -> Listing:
        """`catalog_key` has the version that the server spoke."""
        other_key = catalog_key.in_other_version()
        other, known = self._load(other_key), self._load(catalog_key)
        if other is None and ((known and known.only_version) or self._of_only_version(catalog_key)):
            catalog = replace(catalog, only_version=True)  # A start in its own version does not show that.
        if other and (other.only_version or catalog.only_version):  # The server has gained or lost a version.
            self._own.pop(other_key, None)
            self._catalogs.delete(other_key)
        elif known == catalog:
            return self._own[catalog_key][1]
        listing = self._cache(catalog_key, catalog)
        self._catalogs.save(catalog_key, catalog)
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

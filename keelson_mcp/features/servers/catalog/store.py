"""Fetches a server's catalog, and stores it so that listing its tools starts no process."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, cast

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.features.servers.trim_rows import keep_newest
from keelson_mcp.protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, RpcError
from keelson_mcp.protocol.versions import server_info

MAX_PAGES = 1000
MAX_PER_PROJECT = 16
MAX_CATALOGS = 2000
"""In all, so that those of servers and projects that are gone do not pile up."""
_INFO = {"name": "unnamed", "version": "0"}
Ask = Callable[[str, Json], Awaitable[Json]]


@dataclass(frozen=True)
class ServerCatalog:
    """A server's own definitions, under its own names."""

    tools: list[Json] = field(default_factory=list)
    prompts: list[Json] = field(default_factory=list)
    resources: list[Json] = field(default_factory=list)
    templates: list[Json] = field(default_factory=list)
    about: Json = field(default_factory=dict)
    only_version: bool = False
    """The server refused the other protocol version, so clients of both get this catalog."""


async def fetch_catalog(ask: Ask, handshake: Json) -> ServerCatalog:
    """Ask a server for its tools. `handshake` is its answer to `initialize` or `server/discover`."""
    declared = handshake["capabilities"]
    try:
        tools = await fetch_list(ask, "tools/list", "tools", "name")  # Some forget to declare their tools.
    except RpcError as error:
        if "tools" in declared and error.code != METHOD_NOT_FOUND:
            raise
        tools = []
    info = server_info(handshake)
    instructions = handshake.get("instructions")
    return ServerCatalog(
        tools,
        about={
            "capabilities": {name: value for name, value in declared.items() if isinstance(value, dict)},
            "instructions": instructions if isinstance(instructions, str) else None,
            "serverInfo": None if info is None else _INFO | info,
        },
    )


async def fetch_list(ask: Ask, method: str, member: str, key: str) -> list[Json]:
    """Every page. An item with no usable key is left out, and a cursor that repeats ends the list."""
    items: dict[str, Json] = {}
    cursors: list[str] = []
    while len(cursors) < MAX_PAGES:
        try:
            page = await ask(method, {"cursor": cursors[-1]} if cursors else {})
        except RpcError:
            if cursors[-1:] != [""]:
                raise
            return list(items.values())  # An empty cursor is valid, but some servers mean "no more" by it.
        known = len(items)
        for item in page[member] if isinstance(page.get(member), list) else ():
            if isinstance(item, dict) and isinstance(item.get(key), str):
                items.setdefault(item[key], item)
        cursor: Any = page.get("nextCursor")
        repeats = cursor in cursors or (page.get(member) and len(items) == known)
        if repeats or not (cursor or cursor == ""):
            return list(items.values())
        cursors.append(cursor)
    raise RpcError(INTERNAL_ERROR, f"its {method} goes on for more than {MAX_PAGES} pages.")


class CatalogStore:
    """One server's catalogs. A project may have several, as its callers' scripts or variables may differ.

    A catalog that an earlier release stored is `unversioned`: it does not say which version it is for.
    """

    def __init__(self, db: apsw.Connection, server: str) -> None:
        self._db, self._server = db, server

    def load(self, key: CatalogKey, *, unversioned: bool = False) -> ServerCatalog | None:
        query = "SELECT body FROM catalogs WHERE server = ? AND project = ? AND fingerprint = ?"
        try:
            body = self._db.execute(query, self._row(key, unversioned)).get
        except apsw.CorruptError:
            return None  # The server is asked instead, and `doctor` reports the damage.
        return None if body is None else ServerCatalog(**decode(body))

    def elsewhere(self, key: CatalogKey, *, unversioned: bool = False) -> dict[str, ServerCatalog]:
        """The last two that were saved with this key in any project, by project and the latest first."""
        query = "SELECT project, body FROM catalogs WHERE server = ? AND fingerprint = ? ORDER BY rowid DESC"
        server, _, fingerprint = self._row(key, unversioned)
        try:
            rows = self._db.execute(f"{query} LIMIT 2", (server, fingerprint)).fetchall()
        except apsw.CorruptError:
            return {}
        return {str(project): ServerCatalog(**decode(cast(bytes, body))) for project, body in rows}

    def save(self, key: CatalogKey, catalog: ServerCatalog) -> None:
        row = (*self._row(key), encode(vars(catalog)))
        self.delete(key, unversioned=True)
        # A catalog is only a copy. Where it cannot be kept, the server is listed again next time.
        with contextlib.suppress(apsw.FullError, apsw.IOError, apsw.CorruptError):
            self._db.execute("INSERT OR REPLACE INTO catalogs VALUES (?, ?, ?, ?)", row)
            keep_newest(self._db, "catalogs", MAX_PER_PROJECT, server=self._server, project=row[1])
            keep_newest(self._db, "catalogs", MAX_CATALOGS)

    def delete(self, key: CatalogKey, *, unversioned: bool = False) -> None:
        query = "DELETE FROM catalogs WHERE server = ? AND project = ? AND fingerprint = ?"
        with contextlib.suppress(apsw.FullError, apsw.IOError, apsw.CorruptError):
            self._db.execute(query, self._row(key, unversioned))

    def _row(self, key: CatalogKey, unversioned: bool = False) -> tuple[str, str, str]:
        fingerprint = key.fingerprint if unversioned else f"{key.fingerprint}/{key.variant.name}"
        return self._server, storable(key.project), fingerprint

    def forget(self) -> None:
        self._db.execute("DELETE FROM catalogs WHERE server = ?", (self._server,))


def storable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()

"""What a server offers, and the stored copy that lets a listing start nothing."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import cast

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.protocol.errors import INTERNAL_ERROR, METHOD_NOT_FOUND, RpcError
from keelson_mcp.protocol.versions import server_info

MAX_PAGES = 1000
MAX_EDITIONS = 8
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


async def fetch_catalog(ask: Ask, opening: Json) -> ServerCatalog:
    """Ask a server for its lists. `opening` is its answer to `initialize` or `server/discover`."""
    declared = opening["capabilities"]

    async def fetch(method: str, member: str, key: str) -> list[Json]:
        kind = method.partition("/")[0]
        if kind not in declared and kind != "tools":  # Some servers forget to declare their tools.
            return []
        try:
            return await _fetch_list(ask, method, member, key)
        except RpcError as error:
            if kind == "tools" and kind in declared and error.code != METHOD_NOT_FOUND:
                raise
            return []

    info = server_info(opening)
    told = opening.get("instructions")
    return ServerCatalog(
        await fetch("tools/list", "tools", "name"),
        await fetch("prompts/list", "prompts", "name"),
        await fetch("resources/list", "resources", "uri"),
        await fetch("resources/templates/list", "resourceTemplates", "uriTemplate"),
        {
            "capabilities": {name: value for name, value in declared.items() if isinstance(value, dict)},
            "instructions": told if isinstance(told, str) else None,
            "serverInfo": None if info is None else _INFO | info,
        },
    )


async def _fetch_list(ask: Ask, method: str, member: str, key: str) -> list[Json]:
    """Every page. An item with no usable key is left out, and a cursor that repeats ends the list."""
    items: dict[str, Json] = {}
    cursors: list[str] = []
    while len(cursors) < MAX_PAGES:
        page = await ask(method, {"cursor": cursors[-1]} if cursors else {})
        known = len(items)
        for item in page[member] if isinstance(page.get(member), list) else ():
            if isinstance(item, dict) and isinstance(item.get(key), str):
                items.setdefault(item[key], item)
        cursor = page.get("nextCursor")
        repeats = cursor in cursors or (page.get(member) and len(items) == known)
        if not cursor or repeats:
            return list(items.values())
        cursors.append(cursor)
    raise RpcError(INTERNAL_ERROR, f"its {method} goes on for more than {MAX_PAGES} pages.")


class CatalogStore:
    """By server, project and fingerprint, since a project's callers may differ in a script or a variable."""

    def __init__(self, database: apsw.Connection) -> None:
        self._database = database

    def load(self, server: str, project: str, fingerprint: str) -> ServerCatalog | None:
        query = "SELECT body FROM catalogs WHERE server = ? AND project = ? AND fingerprint = ?"
        try:
            body = self._database.execute(query, (server, storable(project), fingerprint)).get
        except apsw.CorruptError:
            return None  # The server is asked instead, and `doctor` reports the damage.
        return None if body is None else ServerCatalog(**decode(body))

    def elsewhere(self, server: str, fingerprint: str) -> dict[str, ServerCatalog]:
        """The last two that were saved with a fingerprint, by project and the latest first."""
        query = "SELECT project, body FROM catalogs WHERE server = ? AND fingerprint = ? ORDER BY rowid DESC"
        try:
            rows = self._database.execute(f"{query} LIMIT 2", (server, fingerprint)).fetchall()
        except apsw.CorruptError:
            return {}
        return {str(project): ServerCatalog(**decode(cast(bytes, body))) for project, body in rows}

    def save(self, server: str, project: str, fingerprint: str, catalog: ServerCatalog) -> None:
        row = (server, storable(project), fingerprint, encode(vars(catalog)))
        # A catalog is only a copy. Where it cannot be kept, the server is listed again next time.
        with contextlib.suppress(apsw.FullError, apsw.IOError, apsw.CorruptError):
            self._database.execute("INSERT OR REPLACE INTO catalogs VALUES (?, ?, ?, ?)", row)
            self._database.execute(
                "DELETE FROM catalogs WHERE rowid IN (SELECT rowid FROM catalogs"
                " WHERE server = ? AND project = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (*row[:2], MAX_EDITIONS),
            )
            self._database.execute(
                "DELETE FROM catalogs WHERE rowid IN"
                " (SELECT rowid FROM catalogs ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (MAX_CATALOGS,),
            )

    def forget(self, server: str) -> None:
        self._database.execute("DELETE FROM catalogs WHERE server = ?", (server,))


def storable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()

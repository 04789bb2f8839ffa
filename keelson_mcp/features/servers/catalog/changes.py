"""Records each change of a server's tool definitions in the ledger, and keeps its diff until reviewed."""

import difflib
import logging
from collections.abc import Iterable
from typing import cast

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.features.servers.catalog.other_projects import moved
from keelson_mcp.features.servers.catalog.pins import Definitions, canonical
from keelson_mcp.features.servers.catalog.store import MAX_CATALOGS, ServerCatalog, storable
from keelson_mcp.features.servers.trim_rows import keep_newest
from keelson_mcp.tools.executor import new_trace

MAX_UNREVIEWED = 1000
"""For each server."""
logger = logging.getLogger(__name__)


def changes(old: Definitions, new: Definitions) -> list[Json]:
    """Each tool that was added, removed or changed, with a unified diff of its definition."""
    found = []
    for name in sorted(old.keys() | new.keys()):
        before, after = (canonical(side[name]).split("\n") if name in side else [] for side in (old, new))
        if before != after:
            kind = "changed" if before and after else "added" if after else "removed"
            diff = list(difflib.unified_diff(before, after, lineterm=""))[2:]
            found.append({"tool": name, "kind": kind, "diff": "\n".join(diff)})
    return found


class ToolChanges:
    """Stores its own copy of the last definitions, since a restart or an edit drops the catalogs."""

    def __init__(self, server: str, core: Core) -> None:
        self._server, self._core = server, core

    def listed(self, key: CatalogKey, tools: list[Json], earlier: list[Json] | None = None) -> None:
        """Record what changed. If a running process changed its list, `earlier` is its previous one."""
        try:
            own, last = (True, earlier) if earlier is not None else self._last(key, tools)
            if own and encode(last) == encode(tools):
                return
            if last is not None and (found := changes(_by_name(last), _by_name(tools))):
                self._record(key.project, found)
            if earlier is None:
                self._keep(key, tools)
        except (Refusal, apsw.Error) as error:  # The last definitions stay, so the next listing tries again.
            logger.error("A change in the tools of %s is not on record: %s", self._server, error)

    def unreviewed(self) -> list[Json]:
        """Oldest first."""
        query = "SELECT body FROM tool_changes WHERE server = ? ORDER BY rowid"
        try:
            return [decode(body) for (body,) in self._core.db.execute(query, (self._server,))]
        except apsw.CorruptError:
            return []  # `status` must still answer, and `doctor` reports the damage.

    def mark_reviewed(self, found: Iterable[Json]) -> None:
        rows = [(self._server, encode(change)) for change in found]
        self._core.db.executemany("DELETE FROM tool_changes WHERE server = ? AND body = ?", rows)

    def _last(self, key: CatalogKey, tools: list[Json]) -> tuple[bool, list[Json] | None]:
        """Whether the last definitions are this key's, and what they are. Else the nearest are used."""
        query = (
            "SELECT project, variant, body FROM tool_definitions WHERE server = ?"
            " ORDER BY variant = ? DESC, project = ? DESC, rowid DESC LIMIT 1"
        )
        wanted = (self._server, key.variant.name, storable(key.project))
        for project, variant, body in self._core.db.execute(query, wanted).fetchall():
            catalog, own = ServerCatalog(decode(cast(bytes, body))["tools"]), project == storable(key.project)
            last = (catalog if own else moved(catalog, str(project), key.project)).tools
            if variant == key.variant.name:
                return own, last
            # A tool that only one variant has was neither added nor removed.
            known = _by_name(last)
            return False, [known.get(tool["name"], tool) for tool in tools]
        return False, None

    def _keep(self, key: CatalogKey, tools: list[Json]) -> None:
        row = (self._server, storable(key.project), key.variant.name, encode({"tools": tools}))
        self._core.db.execute("INSERT OR REPLACE INTO tool_definitions VALUES (?, ?, ?, ?)", row)
        keep_newest(self._core.db, "tool_definitions", MAX_CATALOGS)

    def _record(self, project: str, found: list[Json]) -> None:
        kinds = {change["tool"]: change["kind"] for change in found}  # First, as a preview is short.
        self._core.ledger.event(
            "tools.changed",
            actor="host:catalog",
            project=project or None,
            trace=new_trace(),
            payload=self._core.redactor.record({"server": self._server, "tools": kinds, "changes": found}),
        )
        with self._core.db as db:
            rows = [(self._server, encode(change)) for change in found]
            db.executemany("INSERT OR REPLACE INTO tool_changes VALUES (?, ?)", rows)
            keep_newest(db, "tool_changes", MAX_UNREVIEWED, server=self._server)


def _by_name(tools: list[Json]) -> Definitions:
    return {tool["name"]: tool for tool in tools}

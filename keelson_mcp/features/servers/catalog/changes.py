"""Every change of a server's tool definitions: in the ledger, and kept with its diff until it is reviewed."""

import difflib
import logging
from collections.abc import Iterable
from typing import cast

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.catalog.other_projects import moved
from keelson_mcp.features.servers.catalog.pins import Definitions, canonical
from keelson_mcp.features.servers.catalog.store import MAX_CATALOGS, ServerCatalog, storable
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.tools.executor import new_trace
from keelson_mcp.tools.redaction.redactor import Redactor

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
    """It keeps the last definitions by itself, since catalogs are dropped at a restart or an edit."""

    def __init__(self, ledger: Ledger, redactor: Redactor) -> None:
        self._ledger, self._redactor = ledger, redactor

    def listed(self, server: str, project: str, tools: list[Json], earlier: list[Json] | None = None) -> None:
        """`earlier` is given by a process that changes its list while it serves, and is that list."""
        try:
            own, last = (True, earlier) if earlier is not None else self._last(server, project)
            if own and encode(last) == encode(tools):
                return
            if last is not None and (found := changes(_by_name(last), _by_name(tools))):
                self._record(server, project, found)
            if earlier is None:
                self._keep(server, project, tools)
        except (Refusal, apsw.Error) as error:  # The last definitions stay, so the next listing tries again.
            logger.error("A change in the tools of %s is not on record: %s", server, error)

    def unreviewed(self, server: str) -> list[Json]:
        """Oldest first."""
        query = "SELECT body FROM tool_changes WHERE server = ? ORDER BY rowid"
        try:
            return [decode(body) for (body,) in self._ledger.db.execute(query, (server,))]
        except apsw.CorruptError:
            return []  # `status` must still answer, and `doctor` reports the damage.

    def mark_reviewed(self, server: str, found: Iterable[Json]) -> None:
        rows = [(server, encode(change)) for change in found]
        self._ledger.db.executemany("DELETE FROM tool_changes WHERE server = ? AND body = ?", rows)

    def _last(self, server: str, project: str) -> tuple[bool, list[Json] | None]:
        """Whether they are the project's own, and the definitions. A new project goes by the latest other."""
        query = (
            "SELECT project, body FROM tool_definitions WHERE server = ?"
            " ORDER BY project = ? DESC, rowid DESC LIMIT 1"
        )
        for other, body in self._ledger.db.execute(query, (server, storable(project))).fetchall():
            catalog, own = ServerCatalog(decode(cast(bytes, body))["tools"]), other == storable(project)
            return own, (catalog if own else moved(catalog, str(other), project)).tools
        return False, None

    def _keep(self, server: str, project: str, tools: list[Json]) -> None:
        self._ledger.db.execute(
            "INSERT OR REPLACE INTO tool_definitions VALUES (?, ?, ?);"
            "DELETE FROM tool_definitions WHERE rowid IN"
            " (SELECT rowid FROM tool_definitions ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
            (server, storable(project), encode({"tools": tools}), MAX_CATALOGS),
        )

    def _record(self, server: str, project: str, found: list[Json]) -> None:
        kinds = {change["tool"]: change["kind"] for change in found}  # First, as a preview is short.
        self._ledger.event(
            "tools.changed",
            actor="host:catalog",
            project=project or None,
            trace=new_trace(),
            payload=self._redactor.record({"server": server, "tools": kinds, "changes": found}),
        )
        with self._ledger.db as database:
            rows = [(server, encode(change)) for change in found]
            database.executemany("INSERT OR REPLACE INTO tool_changes VALUES (?, ?)", rows)
            database.execute(
                "DELETE FROM tool_changes WHERE rowid IN"
                " (SELECT rowid FROM tool_changes WHERE server = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                (server, MAX_UNREVIEWED),
            )


def _by_name(tools: list[Json]) -> Definitions:
    return {tool["name"]: tool for tool in tools}

"""Remembers which servers each project's agents have called lately."""

import contextlib
import time

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.features.servers.trim_rows import keep_newest

RECENT_SECONDS = 7 * 24 * 3600
REWRITE_SECONDS = 600
"""A use is written at most this often, so that calls do not pay for it."""
MAX_ROWS = 2000


class RecentUse:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self._written: dict[tuple[str, Project | None], float] = {}

    def record(self, key: str, project: Project | None) -> None:
        now = time.time()
        if now - self._written.get((key, project), 0) < REWRITE_SECONDS:
            return
        self._written = {use: at for use, at in self._written.items() if now - at < REWRITE_SECONDS}
        self._written[key, project] = now
        with contextlib.suppress(apsw.Error), self._db:  # A full disk must not fail the call.
            row = key, project.key if project else b"", now
            self._db.execute("INSERT OR REPLACE INTO server_uses VALUES (?, ?, ?)", row)
            keep_newest(self._db, "server_uses", MAX_ROWS)

    def keys(self, project: Project | None) -> list[str]:
        """The servers' keys, the latest first."""
        query = "SELECT server FROM server_uses WHERE project = ? AND at > ? ORDER BY at DESC"
        rows = self._db.execute(query, (project.key if project else b"", time.time() - RECENT_SECONDS))
        return [str(key) for (key,) in rows]

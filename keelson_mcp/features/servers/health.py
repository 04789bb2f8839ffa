"""What is known of whether a server works, and its copy in the database, which outlasts the host."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import apsw

from keelson_mcp.contract.json import decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.trim_rows import keep_newest
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.redaction.redactor import Redactor

OUTAGES = frozenset(
    {"server_unreachable", "server_exited", "server_refused", "login_required", "bad_redirect", "bad_reply"}
)
"""The refusals that mean that a remote server is not answering, even if a connection to it is open."""
REWRITE_SECONDS = 60
"""If only the times have changed, they are written at most this often, so that calls do not pay for it."""
MAX_ROWS = 2000


@dataclass
class Health:
    """The state that all instances of a server share. Times are seconds since the epoch."""

    error: Refusal | None = None
    failed_at: float | None = None
    answered_at: float | None = None
    tools: int | None = None
    """How many it last listed, in any project."""
    handshake_only: bool = False
    """The server did not accept `server/discover`, so it is not sent that again."""
    tools_only: bool = False
    """The server broke off when it was asked for its prompts or resources, so it is not asked again."""
    on_change: Callable[[], None] = lambda: None

    @property
    def has_outage(self) -> bool:
        return self.error is not None and self.error.code in OUTAGES

    def failed(self, why: Refusal) -> None:
        self.error, self.failed_at = why, time.time()
        self.on_change()

    def answered(self, *, recovered: bool) -> None:
        """An answer to one caller need not disprove the error, which may be another's missing variable."""
        self.answered_at = time.time()
        if recovered:
            self.error = None
        self.on_change()

    def listed(self, tools: int) -> None:
        self.tools = tools
        self.on_change()

    def reset(self) -> None:
        self.error, self.handshake_only, self.tools_only = None, False, False
        self.on_change()


class HealthStore:
    """One server's row. An error is restored only for the entry that had it."""

    def __init__(self, db: apsw.Connection, redactor: Redactor, key: str, entry: ServerEntry) -> None:
        self._db, self._redactor, self._key = db, redactor, key
        self._entry = hashlib.sha256(entry.model_dump_json(exclude_defaults=True).encode()).digest()
        self._saved: object = None
        self._rewrite_at = 0.0

    def load(self) -> Health:
        query = "SELECT entry, body FROM server_health WHERE server = ?"
        with contextlib.suppress(apsw.CorruptError):  # `doctor` reports the damage.
            for entry, body in list(self._db.execute(query, (self._key,))):
                row = decode(body)
                error = Refusal(*row["error"]) if row["error"] and entry == self._entry else None
                return Health(error, row["failed_at"], row["answered_at"], row["tools"])
        return Health()

    def save(self, health: Health) -> None:
        error = health.error and list(health.error.args)
        if (error, health.tools) == self._saved and time.monotonic() < self._rewrite_at:
            return
        self._saved, self._rewrite_at = (error, health.tools), time.monotonic() + REWRITE_SECONDS
        times = {"failed_at": health.failed_at, "answered_at": health.answered_at}
        body = encode({"error": self._redactor.records.apply(error), "tools": health.tools} | times)
        with contextlib.suppress(apsw.Error), self._db:  # A full disk must not fail the call.
            self._db.execute("REPLACE INTO server_health VALUES (?, ?, ?)", (self._key, self._entry, body))
            keep_newest(self._db, "server_health", MAX_ROWS)

    def delete(self) -> None:
        with contextlib.suppress(apsw.Error):
            self._db.execute("DELETE FROM server_health WHERE server = ?", (self._key,))

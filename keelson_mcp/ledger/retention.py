"""Keeps the ledger within its size limit by pruning its oldest rows, except each project's newest."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import closing
from itertools import accumulate, islice

import apsw

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import read, refusal_for
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.prune import prune

MB = 1024 * 1024
WATCH_SECONDS = 1.0
KEPT_SHARE = 0.9
"""The share of the limit that pruning leaves. It is below 1, so that pruning is rare."""
FLOOR_ROWS = 2000
"""The floor: how many of each project's newest rows are kept, whatever other projects do."""
FLOORS_SHARE = 0.25
"""The share of the limit for all floors together. Scattered rows may fill only a third of their pages."""
STRIDE = 5000

_SIZE = "SELECT pgsize FROM dbstat WHERE name = 'ledger' AND aggregate = true"
_PAGES = "SELECT pgsize, iif(pagetype = 'leaf', ncell, 0) FROM dbstat WHERE name = 'ledger'"
# 130 bytes are a row's numbers and hashes.
_NEWEST = """
    SELECT id, project, 130 + octet_length(name) + octet_length(actor) + octet_length(project)
        + octet_length(trace) + coalesce(octet_length(preview), 0)
    FROM ledger WHERE id <= ?1 AND id > ?1 - ?2 AND project NOT NULL
        AND project NOT IN (SELECT value FROM json_each(?3))
    ORDER BY id DESC
"""
logger = logging.getLogger(__name__)


class Retention:
    """`max_mb` returns the configured limit, or 0 for no limit."""

    def __init__(self, ledger: Ledger, max_mb: Callable[[], int]) -> None:
        self.error: Refusal | None = None
        """Why the ledger is over its bound."""
        self.ledger, self._max_mb = ledger, max_mb
        self._others = 0
        """What the other tables took when the ledger's own pages were last counted."""
        self._held_by: int | None = None
        self._failed_in: object = None

    def describe(self) -> Json:
        fault = self.ledger.fault or self.error
        return {"max_mb": self._max_mb(), "error": fault and str(fault)}

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self.enforce()

    async def enforce(self) -> None:
        """Prune if the ledger is over its limit. The usual check costs only three pragmas."""
        try:
            bound = self._max_mb() * MB
            if not bound or _used(self.ledger.db) - self._others <= bound:
                self.error = None
            elif self._situation(bound) != self._failed_in:
                try:
                    await self._prune(bound)
                except Refusal as refusal:
                    # Damage stays until someone acts, and finding it again would take seconds each time.
                    lasts = refusal.code in ("ledger_broken", "ledger_held")
                    self._failed_in = self._situation(bound) if lasts else None
                    self._report(refusal)
        except apsw.Error as error:
            self._report(refusal_for(self.ledger.path, error))

    async def _prune(self, bound: int) -> None:
        self._others, through, spare = await read(self.ledger.path, lambda db: _survey(db, bound))
        if through:
            reason = f"[ledger] max_mb = {bound // MB}"
            reached = (await prune(self.ledger, through, reason=reason, spare=spare))["through"]
            if reached < through:
                self._held_by = reached + 1
                message = f"The call at row {self._held_by} is still running."
                raise Refusal("ledger_held", message, "Pruning goes on when it ends.")
        self.error = None

    def _situation(self, bound: int) -> object:
        oldest = self.ledger.db.execute("SELECT min(id) FROM ledger").get
        return bound, oldest, self._held_by in self.ledger.running

    def _report(self, cause: Refusal) -> None:
        message = f"The ledger cannot be held to its bound of {self._max_mb()} MB. {cause.message}"
        if not self.error or self.error.message != message:
            logger.error("%s %s", message, cause.remedy)
        self.error = Refusal(cause.code, message, cause.remedy)


def _used(db: apsw.Connection) -> int:
    return int((db.pragma("page_count") - db.pragma("freelist_count")) * db.pragma("page_size"))


def _survey(db: apsw.Connection, bound: int) -> tuple[int, int | None, list[int]]:
    """Return the size of the other tables, the last row to prune if any, and the rows to keep."""
    size = db.execute(_SIZE).get
    others = _used(db) - size
    if size <= bound:
        return others, None, []
    floors, through = _floors(db, int(bound * FLOORS_SHARE)), None
    with closing(db.cursor()) as pages, closing(db.cursor()) as rows:
        rows.execute("SELECT id FROM ledger ORDER BY id")
        going = 1.0
        """The share of the last leaf that goes. Its overflow pages follow it."""
        for page_bytes, page_rows in pages.execute(_PAGES):  # They come in the order of their rows.
            if ids := [id for (id,) in islice(rows, page_rows)]:
                going, through = sum(id not in floors for id in ids) / len(ids), ids[-1]
            if (size := size - page_bytes * going) <= bound * KEPT_SHARE:
                break
    return others, through, sorted(floors)


def _floors(db: apsw.Connection, room: int) -> set[int]:
    """Each project's newest rows. If they exceed `room` bytes, the projects that hold the most keep fewer."""
    newest: dict[str, dict[int, int]] = {}
    top = db.execute("SELECT max(id) FROM ledger").get
    while top is not None:
        full = [project for project, sizes in newest.items() if len(sizes) == FLOOR_ROWS]
        for id, project, size in db.execute(_NEWEST, (top, STRIDE, json.dumps(full))):
            if len(sizes := newest.setdefault(project, {})) < FLOOR_ROWS:
                sizes[id] = size
        top = db.execute("SELECT max(id) FROM ledger WHERE id <= ?", (top - STRIDE,)).get
    by_depth = sorted(
        (depth, id, size)
        for sizes in newest.values()
        for depth, (id, size) in zip(accumulate(sizes.values()), sizes.items(), strict=True)
    )
    totals = accumulate(size for _, _, size in by_depth)
    return {id for (_, id, _), total in zip(by_depth, totals, strict=True) if total <= room}

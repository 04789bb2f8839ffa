"""Records the tokens that turns spend, and enforces the budgets."""

import logging
import os
import time
from collections.abc import Iterator

import apsw

from keelson_mcp.contract.provider import Request, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.providers import Budgets

DAY_SECONDS = 24 * 3600
KEPT_REQUESTS = 1_000_000
FLOOR_REQUESTS = 1000
"""The number of rows that each project keeps, however busy the others are."""
LABELS = ("source", "workflow", "run", "node", "conversation", "rib")
_TOKENS = "total(input + output + cache_write)"
_PRUNE = """
    DELETE FROM usage WHERE project IS ?1 AND rowid <= min(
        ?2, (SELECT rowid FROM usage WHERE project IS ?1 ORDER BY rowid DESC LIMIT 1 OFFSET ?3)
    )
"""
logger = logging.getLogger(__name__)


class TokenAccount:
    """One turn's spending.

    Cache reads are recorded but not budgeted, since every request reads the whole history again.
    """

    def __init__(self, db: apsw.Connection, budgets: Budgets, request: Request, provider: str) -> None:
        self._db, self._budgets, self._request, self._provider = db, budgets, request, provider
        self._turn = os.urandom(8).hex()
        self._tokens = self._requests = 0

    def record(self, usage: Usage) -> None:
        self._tokens += usage.input + usage.output + usage.cache_write
        self._requests += 1
        call, labels = self._request.call, self._request.labels
        project = call.caller.project and call.caller.project.id.encode(errors="backslashreplace").decode()
        where = (time.time(), self._turn, call.trace, project, self._provider, usage.model)
        spent = (usage.input, usage.output, usage.cache_read, usage.cache_write)
        row = (*where, *spent, *map(labels.get, LABELS))
        try:
            self._db.execute(f"INSERT INTO usage VALUES ({', '.join('?' * len(row))})", row)
            self._prune(self._db.last_insert_rowid() - KEPT_REQUESTS)
        except (apsw.Error, OverflowError) as error:
            # The tokens are spent, and losing the answer too would not help.
            logger.error("Usage was not recorded: %s", error)

    def _prune(self, last: int) -> None:
        execute = self._db.execute
        old = "SELECT DISTINCT project FROM usage NOT INDEXED WHERE rowid <= ?"
        for (project,) in execute(old, (last,)).fetchall():
            execute(_PRUNE, (project, last, FLOOR_REQUESTS))

    def check(self, *, starting: bool = False) -> None:
        """Raise `Refusal` if a budget leaves nothing for one more request."""
        for key, spent in self._spent(starting):
            if spent >= (limit := getattr(self._budgets, key)):
                message = f"The budget {key} = {limit} is used up ({spent:.0f})."
                raise Refusal("over_budget", message, "Raise it under [budgets] in config.toml.")

    def _spent(self, starting: bool) -> Iterator[tuple[str, float]]:
        budgets, query = self._budgets, self._db.execute
        conversation = self._request.labels.get("conversation")
        run = "conversation = ?" if conversation else "trace = ?"
        key = conversation or self._request.call.trace
        yield "requests_per_turn", self._requests
        if budgets.tokens_per_turn:
            yield "tokens_per_turn", self._tokens
        if budgets.turns_per_run and starting:
            yield "turns_per_run", query(f"SELECT count(DISTINCT turn) FROM usage WHERE {run}", (key,)).get
        if budgets.tokens_per_run:
            yield "tokens_per_run", query(f"SELECT {_TOKENS} FROM usage WHERE {run}", (key,)).get
        if budgets.tokens_per_day:
            since = time.time() - DAY_SECONDS
            yield "tokens_per_day", query(f"SELECT {_TOKENS} FROM usage WHERE at > ?", (since,)).get

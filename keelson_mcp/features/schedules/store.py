"""What a schedule is, and its table in `host.db`."""

from dataclasses import dataclass, field
from pathlib import Path

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.database.connection import refusal_for, transaction


@dataclass(frozen=True)
class Schedule:
    """What the operator asked for. It has either `cron` and `timezone`, or `on_change`."""

    id: str
    workflow: str
    scope: str
    """Where the workflow was found. One of the same name from elsewhere is never run in its place."""
    checkout: str
    folder: str
    """Where in the checkout it was added. `on_change` is relative to this."""
    cron: str | None
    timezone: str | None
    on_change: str | None
    arguments: str
    inputs: Json
    provider: str | None
    env: dict[str, str] = field(repr=False)
    """The few variables that are kept from the operator's shell. None of them holds a secret."""


@dataclass
class Progress:
    """What has become of a schedule. Times are seconds since the epoch."""

    due: float | None = None
    """The next time of a cron schedule."""
    pending: bool = False
    """Whether a time has come whose run has not started yet."""
    stamp: str | None = None
    """The state of the watched files that needs no further run."""
    run: str | None = None
    """The latest run, unless a later one was refused."""
    failure: str | None = None
    """Why the latest run failed or was refused. A run that succeeds clears it."""
    missed: int = 0
    missed_at: float = 0
    missed_why: str = ""


class ScheduleStore:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def load(self) -> list[tuple[Schedule, Progress]]:
        rows = self._db.execute("SELECT schedule, progress FROM schedules ORDER BY rowid")
        return [(Schedule(**decode(schedule)), Progress(**decode(progress))) for schedule, progress in rows]

    def add(self, schedule: Schedule, progress: Progress) -> None:
        values = schedule.id, encode(vars(schedule)), encode(vars(progress))
        self._commit("INSERT OR REPLACE INTO schedules VALUES (?, ?, ?)", *values)

    def save(self, id: str, progress: Progress) -> None:
        self._commit("UPDATE schedules SET progress = ? WHERE id = ?", encode(vars(progress)), id)

    def remove(self, id: str) -> None:
        self._commit("DELETE FROM schedules WHERE id = ?", id)

    def _commit(self, statement: str, *values: str | bytes) -> None:
        try:
            with transaction(self._db):
                self._db.execute(statement, values)
        except apsw.Error as error:
            raise refusal_for(Path(self._db.filename), error) from error

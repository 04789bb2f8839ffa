"""The times that a cron expression names in a time zone, as seconds since the epoch. No I/O."""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice, takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from keelson_mcp.contract.refusal import Refusal

GRACE_SECONDS = 60.0
"""A run that starts within this long of its time is not late."""
MAX_COUNTED = 10_000
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_EXAMPLE = "Give a minute, hour, day, month and weekday, such as '30 9 * * mon-fri'."


class Cron:
    def __init__(self, expression: str, timezone: str) -> None:
        self._expression = _NICKNAMES.get(expression, expression)
        try:
            self._zone = ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            remedy = "Give --timezone a name such as Europe/Paris or UTC."
            raise Refusal("bad_arguments", f"There is no time zone {timezone!r}.", remedy) from None

    def next_after(self, moment: float) -> float:
        """Raises `Refusal` if the expression is invalid, or names no later time."""
        try:
            return next(self._times_after(moment))
        except CronSimError as error:
            message = f"{self._expression!r} is not a cron expression: {str(error).lower()}."
        except StopIteration:
            message = f"The cron expression {self._expression!r} names no time to come."
        raise Refusal("bad_arguments", message, _EXAMPLE)

    def missed(self, due: float, now: float) -> int:
        """How many times from `due` until `now` have passed, less one that a run can still be on time for."""
        later = takewhile(lambda moment: moment <= now, self._times_after(due))
        passed = 1 + sum(1 for _ in islice(later, MAX_COUNTED))
        return passed - (self.next_after(now - GRACE_SECONDS) <= now)

    def _times_after(self, moment: float) -> Iterator[float]:
        times = CronSim(self._expression, datetime.fromtimestamp(moment, self._zone))
        # In an hour that the clocks repeat, cronsim gives a fixed time's first instance, even if it is past.
        return (time.timestamp() for time in times if time.timestamp() > moment)

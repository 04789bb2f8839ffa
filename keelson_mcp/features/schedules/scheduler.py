"""The schedules of a host: adding, finding and removing them."""

import hashlib
import time
from dataclasses import replace

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.schedules.store import Progress, Schedule, ScheduleStore
from keelson_mcp.features.schedules.trigger import Trigger
from keelson_mcp.features.schedules.unattended import BOOT_SECONDS, UnattendedRuns
from keelson_mcp.guardian.inherited_limits import InheritedLimits

KEPT_VARIABLES = ("PATH", "LANG", "TZ")
"""A run finds the programs that it found by hand, whichever client or service started the host."""


class Scheduler:
    def __init__(self, runs: UnattendedRuns) -> None:
        self.triggers: dict[str, Trigger] = {}
        self._runs, self._store = runs, ScheduleStore(runs.core.db)
        for schedule, progress in self._store.load():
            self._start(schedule, progress, BOOT_SECONDS)

    async def close(self) -> None:
        for trigger in list(self.triggers.values()):
            await trigger.close()

    async def add(
        self,
        caller: Caller,
        name: str,
        *,
        cron: str | None,
        timezone: str | None,
        on_change: str | None,
        arguments: str,
        inputs: Json,
        provider: str | None,
    ) -> tuple[Trigger, int | None]:
        """Add a schedule, or renew an equal one. Also returns how many files `on_change` matches."""
        if bool(cron) == bool(on_change):
            raise Refusal("bad_arguments", "Give --cron or --on-change.", "For both, add two schedules.")
        if bool(cron) != bool(timezone):
            raise Refusal("bad_arguments", "--timezone and --cron go together.")
        if (project := caller.project) is None:
            raise Refusal("no_project", "A schedule needs a folder to run in.", "Add it from inside one.")
        workflow, scope = self._check_workflow(caller, name, arguments, inputs)
        checkout, folder = project.checkout, caller.folder or project.checkout
        progress, matched = Progress(), None
        if cron and timezone:
            from keelson_mcp.features.schedules.cron import Cron

            progress.due = Cron(cron, timezone).next_after(time.time())
        elif on_change:
            from keelson_mcp.features.schedules.watched_files import WatchedFiles

            scan = await WatchedFiles(checkout, folder, on_change).scan()
            progress.stamp, matched = scan.stamp, len(scan.files)
        asked = Schedule(
            "",
            workflow,
            "",
            str(checkout),
            str(folder),
            cron,
            timezone,
            on_change,
            arguments,
            inputs,
            provider,
            {},
        )
        env = {name: caller.env[name] for name in KEPT_VARIABLES if name in caller.env}
        id = hashlib.sha256(encode(vars(asked))).hexdigest()[:8]
        schedule = replace(asked, id=id, scope=scope, env=env | InheritedLimits.of(caller.env).as_env())
        self._store.add(schedule, progress)
        while earlier := self.triggers.pop(id, None):
            await earlier.close()
        return self._start(schedule, progress), matched

    async def remove(self, name: str, caller: Caller) -> Schedule:
        """`name` is a schedule's id, or a workflow that has one schedule in the caller's checkout."""
        here = name, caller.project and str(caller.project.checkout)
        schedules = (trigger.schedule for trigger in self.triggers.values())
        match [each for each in schedules if each.id == name or (each.workflow, each.checkout) == here]:
            case [schedule]:
                self._store.remove(schedule.id)
                await self.triggers.pop(schedule.id).close()
                return schedule
            case []:
                remedy = "`keelson-mcp workflow schedule list` shows their ids."
                raise Refusal("unknown_schedule", f"There is no schedule {name!r} here.", remedy)
            case several:
                ids = ", ".join(each.id for each in several)
                raise Refusal("bad_arguments", f"{name} has several schedules: {ids}.", "Give one id.")

    def _check_workflow(self, caller: Caller, name: str, arguments: str, inputs: Json) -> tuple[str, str]:
        """Refuse now what would be refused with nobody there. Returns the workflow's name and scope."""
        catalog = self._runs.workflows.catalog
        entry = catalog.find(name, caller.project)
        if entry.scope == "agent":
            message = f"An agent saved {entry.name}, and could change what the schedule runs."
            raise Refusal("denied", message, f"Read {entry.path}, and move it to a `workflows/` folder.")
        given = inputs | ({"ARGUMENTS": arguments} if arguments else {})
        catalog.with_files(entry, caller.project)[0].bind(given)
        if self._runs.core.redactor.records.apply(given) != given:
            remedy = "Run `keelson-mcp secret set`, and name it in the workflow's `env` in config.toml."
            raise Refusal(
                "bad_arguments", "An input holds a secret, and a schedule's inputs are stored.", remedy
            )
        return entry.name, entry.scope

    def _start(self, schedule: Schedule, progress: Progress, delay: float = 0) -> Trigger:
        trigger = Trigger(schedule, progress, self._store, self._runs, self.triggers.values())
        self.triggers[schedule.id] = trigger
        trigger.start(delay)
        return trigger

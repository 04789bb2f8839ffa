"""One schedule at work: it waits for a time or a change, starts a run, and notes what came of it."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.schedules.store import Progress, Schedule, ScheduleStore
from keelson_mcp.features.schedules.unattended import RECHECK_SECONDS, UnattendedRuns
from keelson_mcp.features.workflows.api.reports import failure_message
from keelson_mcp.features.workflows.catalog import WorkflowEntry
from keelson_mcp.projects.detect import find_project
from keelson_mcp.projects.trust import untrusted
from keelson_mcp.system.tasks import Tasks

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import RunView

CLOCK_SECONDS = 10.0
"""The longest wait between looks at the clock, because timers stand still while the machine sleeps."""
MISSED_SECONDS = 24 * 3600
"""How long a missed run is reported at least. After that, the next run ends the report."""
MAX_CHAIN = 3
"""How often a schedule may run in one chain of runs that each changed watched files."""
ATTRIBUTION_SECONDS = 5.0
"""A change that is seen this soon after another schedule's run may be that run's."""


class Trigger:
    def __init__(
        self,
        schedule: Schedule,
        progress: Progress,
        store: ScheduleStore,
        runs: UnattendedRuns,
        peers: Collection["Trigger"],
    ) -> None:
        self.schedule, self.progress = schedule, progress
        self.waiting: str | None = None
        """What keeps a run that is due from starting."""
        self.fault: str | None = None
        """Why the schedule itself is not working, such as a full disk."""
        self._store, self._runs, self._peers = store, runs, peers
        self._tasks = Tasks()
        self._cron_run: asyncio.Task[None] | None = None
        self._chain = Counter[str]()
        """The latest run and those that may have caused it, counted by schedule."""
        self._ended = -math.inf
        self._watched_runs = 0
        self._always_changed: set[str] = set()
        """The files that changed during each of those runs."""

    def start(self, delay: float = 0) -> None:
        self._tasks.start(self._keep(delay))

    async def close(self) -> None:
        """Start no more runs. One that has started continues."""
        await self._tasks.close()

    def resolve(self) -> tuple[WorkflowEntry, Project]:
        """The workflow as it is now, if it may still be run. Raises `Refusal`."""
        schedule, checkout = self.schedule, Path(self.schedule.checkout)
        if not checkout.is_dir() or (project := find_project(checkout)).checkout != checkout:
            remedy = f"Restore it, or run `keelson-mcp workflow schedule remove {schedule.id}`."
            raise Refusal("no_project", f"The project {checkout} is gone.", remedy)
        if schedule.scope == "project" and not (trust := self._runs.core.trust.state(project)).trusted:
            raise trust.problem or untrusted(project)
        entry = self._runs.workflows.catalog.find(schedule.workflow, project)
        if entry.scope != schedule.scope:
            message = f"{schedule.workflow} is now {entry.path}, not the {schedule.scope} workflow it was."
            raise Refusal("workflow_replaced", message, "To run that one, add the schedule again.")
        return entry, project

    def latest_run(self) -> "RunView | None":
        """Also notes its outcome, which a resume or a restart of the host may have changed."""
        run = self._runs.get(self.progress.run)
        if run and run.status in ("succeeded", "failed"):
            self.progress.failure = failure_message(run) if run.status == "failed" else None
        return run

    async def _keep(self, delay: float) -> None:
        await asyncio.sleep(delay)
        while True:
            try:
                self.fault = None
                await (self._follow_clock() if self.schedule.cron else self._follow_files())
            except (Refusal, OSError, RuntimeError) as error:  # watchfiles raises the last two.
                self.fault = str(error)
                await asyncio.sleep(RECHECK_SECONDS)

    async def _follow_clock(self) -> None:
        from keelson_mcp.features.schedules.cron import Cron

        schedule, progress = self.schedule, self.progress
        assert schedule.cron and schedule.timezone and progress.due
        cron = Cron(schedule.cron, schedule.timezone)
        while True:
            is_running = self._cron_run is not None and not self._cron_run.done()
            if (now := time.time()) >= progress.due:
                missed = cron.missed(progress.due, now)
                if is_running:
                    self._miss(max(missed, 1), "An earlier run had not ended.")
                else:
                    progress.pending = True
                    if missed:
                        self._miss(missed, "The host was stopped or the machine asleep, so one ran late.")
                progress.due = cron.next_after(now)
                self._save()
            if progress.pending and not is_running:
                self._cron_run = self._tasks.start(self._run(Counter()))
            await asyncio.sleep(min(progress.due - now, CLOCK_SECONDS))

    async def _follow_files(self) -> None:
        from keelson_mcp.features.schedules.watched_files import WatchedFiles

        schedule, progress = self.schedule, self.progress
        assert schedule.on_change
        files = WatchedFiles(Path(schedule.checkout), Path(schedule.folder), schedule.on_change)
        while True:
            await files.changed_from(progress.stamp)
            chain, scan = self._chain_of_peers(), await files.scan()
            contents = await files.contents(scan)
            # A change during a run may be the user's, which needs a run, or the run's own, which could loop.
            while chain[schedule.id] < MAX_CHAIN:
                progress.stamp = scan.stamp
                await self._run(chain)
                scan = await files.scan()
                before, contents = contents, await files.contents(scan)
                changed = {path for path in contents | before if contents.get(path) != before.get(path)}
                if not self._needs_another_run(changed):
                    break
                chain = self._chain | self._chain_of_peers()
            else:
                cause = f"The watched files changed during {MAX_CHAIN} runs in a row"
                self._miss(1, f"{cause}. If a workflow writes them, narrow the glob.")
            progress.stamp = scan.stamp
            self._save()

    def _needs_another_run(self, changed: set[str]) -> bool:
        """A file that has changed during every run so far is taken to be one that the workflow writes."""
        self._always_changed = self._always_changed & changed if self._watched_runs else changed
        self._watched_runs += 1
        if changed and changed == self._always_changed and self._watched_runs >= MAX_CHAIN:
            cause = f"{min(changed)} changes during every run, so that starts no other"
            self._miss(1, f"{cause}. If the workflow writes it, narrow the glob.")
            return False
        return bool(changed)

    def _chain_of_peers(self) -> Counter[str]:
        """The chains of other schedules' runs that may have made a change, as two could start each other."""
        chain, since = Counter[str](), time.monotonic() - ATTRIBUTION_SECONDS
        for peer in self._peers:
            if peer is not self and peer.schedule.checkout == self.schedule.checkout and peer._ended > since:
                chain |= peer._chain
        return chain

    async def _run(self, chain: Counter[str]) -> None:
        progress = self.progress
        self._chain = chain + Counter([self.schedule.id])
        if time.time() - progress.missed_at > MISSED_SECONDS:
            progress.missed = 0
        try:
            progress.run = await self._start_in_turn()
        except Refusal as refusal:
            progress.run, progress.failure = None, f"The last run could not start. {refusal}"
        progress.pending, self.waiting = False, None
        self._save()
        if progress.run:
            self._ended = math.inf
            try:
                await self._runs.ended(progress.run)
            finally:
                self._ended = time.monotonic()
            self.latest_run()
            self._save()

    async def _start_in_turn(self) -> str:
        """Start a run, once no other of the workflow is unfinished and the checkout is not locked."""
        schedule, runs = self.schedule, self._runs
        call: Call | None = None
        while True:
            entry, project = self.resolve()
            env = {**runs.host_env, **schedule.env}
            caller = Caller("host", "schedule", project, env, folder=Path(schedule.folder))
            if other := runs.unfinished(entry.name, caller):
                self.waiting = f"The run {other.id} is {other.status}."
                await runs.any_ended()
                continue
            self.latest_run()
            details = {"schedule": schedule.id, "workflow": entry.name}
            call = call or runs.recorded("schedule.due", caller, details)
            try:
                return runs.workflows.runs.start(
                    entry,
                    replace(call, caller=caller),
                    arguments=schedule.arguments,
                    inputs=schedule.inputs,
                    provider=schedule.provider,
                ).id
            except Refusal as refusal:
                if refusal.code != "project_locked":
                    raise
                self.waiting = refusal.message
                await runs.any_ended()

    def _miss(self, count: int, why: str) -> None:
        progress = self.progress
        progress.missed, progress.missed_at, progress.missed_why = progress.missed + count, time.time(), why

    def _save(self) -> None:
        self._store.save(self.schedule.id, self.progress)

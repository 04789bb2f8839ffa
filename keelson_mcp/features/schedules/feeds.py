"""Runs the workflows of ribs' feeds on their cadence. The workflows feature publishes the results."""

import asyncio
import time
from collections.abc import Iterator
from typing import NamedTuple

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.feature import Finding
from keelson_mcp.features.schedules.trigger import CLOCK_SECONDS
from keelson_mcp.features.schedules.unattended import BOOT_SECONDS, UnattendedRuns
from keelson_mcp.system.tasks import Tasks


class Feed(NamedTuple):
    rib: str
    workflow: str
    every: float
    keys: tuple[str, ...]
    """One run serves all the keys that its workflow feeds, at the shortest of their cadences."""


class Feeds:
    def __init__(self, runs: UnattendedRuns) -> None:
        self._runs, self._core = runs, runs.core
        self._tasks = Tasks()
        self._kept: dict[Feed, asyncio.Task[None]] = {}
        self._unsubscribe = self._core.registry.changed.subscribe(self._follow_ribs)
        self._follow_ribs()

    async def close(self) -> None:
        self._unsubscribe()
        await self._tasks.close()

    def findings(self) -> Iterator[Finding]:
        for feed in self._kept:
            if error := self._core.snapshots.latest(feed.keys[0]).error:
                fix = f"Correct the workflow {feed.workflow} of the rib {feed.rib}."
                yield Finding("problem", f"The feed {feed.keys[0]} is stale. {error}", fix)

    def _declared(self) -> Iterator[Feed]:
        for id, rib in self._core.registry.ribs().items():
            cadences: dict[str, dict[str, float]] = {}
            for key, entry in rib.manifest.snapshots.items():
                if entry.workflow and entry.every:
                    cadences.setdefault(entry.workflow, {})[key] = entry.every
            yield from (Feed(id, name, min(keys.values()), tuple(keys)) for name, keys in cadences.items())

    def _follow_ribs(self) -> None:
        declared = set(self._declared())
        for feed in self._kept.keys() - declared:
            self._kept.pop(feed).cancel()
        for feed in declared - self._kept.keys():
            self._kept[feed] = self._tasks.start(self._keep(feed))

    async def _keep(self, feed: Feed) -> None:
        await asyncio.sleep(BOOT_SECONDS)
        while True:
            try:
                await self._refresh(feed)
            except Refusal as refusal:
                for key in feed.keys:
                    self._core.snapshots.fail(key, str(refusal))
            due = time.time() + feed.every
            while 0 < (left := due - time.time()) <= feed.every:  # More is left if the clock was set back.
                await asyncio.sleep(min(left, CLOCK_SECONDS))

    async def _refresh(self, feed: Feed) -> None:
        runs, workflows = self._runs, self._runs.workflows
        if (entry := workflows.catalog.of_rib(feed.rib, feed.workflow)) is None:
            raise Refusal("unknown_workflow", f"The rib {feed.rib} has no workflow {feed.workflow!r}.")
        # As the rib, so that its `may_call` binds the nodes.
        caller = Caller("host", "schedule", None, runs.host_env).delegate("rib", feed.rib)
        details = {"keys": feed.keys, "workflow": feed.workflow}
        run = runs.unfinished(entry.name, caller)
        await runs.ended((run or workflows.runs.start(entry, runs.recorded("feed.due", caller, details))).id)

"""Sets up schedules and their operator commands. The cron and watch libraries load with a schedule."""

from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from typing import Any

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.core import Core
from keelson_mcp.feature import OPERATOR, Check, Feature, Finding
from keelson_mcp.features.schedules import reports
from keelson_mcp.features.schedules.feeds import Feeds
from keelson_mcp.features.schedules.scheduler import Scheduler
from keelson_mcp.features.schedules.unattended import UnattendedRuns


@dataclass
class SchedulesFeature(Feature):
    scheduler: Scheduler
    feeds: Feeds

    @property
    def has_future_work(self) -> bool:
        return bool(self.scheduler.triggers)

    def listing(self) -> Json:
        return {"schedules": [reports.describe(trigger) for trigger in self.scheduler.triggers.values()]}

    def status(self, caller: Caller) -> Json:
        if not caller.is_operator:
            return {}
        return self.listing() | {"stale_feeds": [asdict(finding) for finding in self.feeds.findings()]}

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        return {"schedules": self._check}

    async def _check(self, caller: Caller) -> AsyncIterator[Finding]:
        for trigger in list(self.scheduler.triggers.values()):
            fine = Finding(
                "ok", f"The schedule {trigger.schedule.id} of {trigger.schedule.workflow} is active."
            )
            for finding in list(reports.findings(trigger)) or [fine]:
                yield finding
        for finding in list(self.feeds.findings()):
            yield finding

    async def stop(self) -> None:
        await self.scheduler.close()
        await self.feeds.close()


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> SchedulesFeature:
    runs = UnattendedRuns(core)
    feature = SchedulesFeature(scheduler := Scheduler(runs), Feeds(runs))

    @admin.tool(**OPERATOR)
    async def schedule_add(
        ctx: RibContext,
        name: str,
        cron: str | None = None,
        timezone: str | None = None,
        on_change: str | None = None,
        arguments: str = "",
        inputs: Json | None = None,
        provider: str | None = None,
    ) -> Any:
        trigger, matched = await scheduler.add(
            ctx.caller,
            name,
            cron=cron,
            timezone=timezone,
            on_change=on_change,
            arguments=arguments,
            inputs=inputs or {},
            provider=provider,
        )
        return reports.describe(trigger) | {"files": matched}

    @admin.tool(read_only=True, **OPERATOR)
    async def schedule_list(ctx: RibContext) -> Any:
        return feature.listing()

    @admin.tool(**OPERATOR)
    async def schedule_remove(ctx: RibContext, name: str) -> Any:
        removed = await scheduler.remove(name, ctx.caller)
        return {"id": removed.id, "workflow": removed.workflow}

    return feature

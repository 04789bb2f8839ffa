"""Starts runs that nobody is waiting for, one of a workflow at a time, and follows them to their end."""

import asyncio
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.workflows.feature import WorkflowsFeature
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.tools.executor import new_trace

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import RunView

BOOT_SECONDS = 1.0
"""Nothing starts sooner after a boot, so that the client that started the host is answered first."""
RECHECK_SECONDS = 30.0
_LISTED_RUNS = 500
_EVERY_PROJECT = Caller("operator", "schedules", None, {})


class UnattendedRuns:
    def __init__(self, core: Core) -> None:
        self.core = core

    @property
    def workflows(self) -> WorkflowService:
        return self.core.features[WorkflowsFeature].workflows

    @property
    def host_env(self) -> Mapping[str, str]:
        return {**os.environ, **self.core.env}

    def recorded(self, event: str, caller: Caller, details: Json) -> Call:
        """Record why a run starts. Returns the call under which the ledger shows its nodes."""
        trace, payload = new_trace(), self.core.redactor.record(details)
        row = self.core.ledger.event(
            event, actor=caller.actor, project=caller.project_id, trace=trace, payload=payload
        )
        return Call(event, {}, caller, trace=trace, parent=row)

    def get(self, id: str | None) -> "RunView | None":
        """None if there is no such run, or it is no longer kept."""
        try:
            return self.workflows.runs.get(id, _EVERY_PROJECT) if id else None
        except Refusal as refusal:
            if refusal.code != "unknown_run":
                raise
            return None

    def unfinished(self, workflow: str, caller: Caller) -> "RunView | None":
        """A run of this workflow in the caller's checkout that has not ended, whoever started it."""
        wanted = workflow, str(caller.project.checkout) if caller.project else None
        runs = self.workflows.runs.list(caller, limit=_LISTED_RUNS)
        return next((run for run in runs if not run.over and (run.workflow, run.checkout) == wanted), None)

    async def ended(self, id: str) -> None:
        """Wait until a run has ended, through any approvals."""
        while (run := self.get(id)) and not run.over:
            await self.any_ended()
        if run:
            await self.workflows.runs.wait(id, None)

    async def any_ended(self) -> None:
        """Wait until some run ends. One whose last commit fails sends no event, so this may return sooner."""
        done = asyncio.Event()
        subscribed = self.workflows.runs.subscribed
        with (
            subscribed(lambda event: done.set() if event.type == "run_done" else None),
            suppress(TimeoutError),
        ):
            await asyncio.wait_for(done.wait(), RECHECK_SECONDS)

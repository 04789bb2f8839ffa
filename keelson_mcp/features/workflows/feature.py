"""Sets up workflows. The engine is loaded by the first run."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.rib import Rib
from keelson_mcp.core import Core
from keelson_mcp.feature import Check, Feature
from keelson_mcp.features.workflows import commands, doctor_checks, page, tools
from keelson_mcp.features.workflows.api.exposed_workflows import ExposedWorkflows
from keelson_mcp.features.workflows.api.ribs import RibRuns
from keelson_mcp.features.workflows.service import WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.contract.views import Card
    from keelson_mcp.features.memory.text_copies import Passage


@dataclass
class WorkflowsFeature(Feature):
    workflows: WorkflowService
    rib_runs: RibRuns

    @property
    def busy(self) -> bool:
        runs = self.workflows.engine.loaded
        return runs is not None and runs.busy

    def checks(self, caller: Caller) -> Mapping[str, Check]:
        return {"workflows": partial(doctor_checks.check_workflows, self.workflows)}

    def waiting(self, caller: Caller) -> Mapping[str, Sequence["Card"]]:
        from keelson_mcp.features.workflows.questions import question_cards

        unfinished = self.workflows.runs.list(caller, limit=0, everywhere=True)
        return {"Runs": [card for run in reversed(unfinished) for card in question_cards(run)]}

    async def erase(self, passage: "Passage", traces: Collection[str]) -> dict[str, int]:
        return {"runs": await self.workflows.runs.erase(passage, traces)}

    async def stop(self) -> None:
        if runs := self.workflows.engine.loaded:
            await runs.close()
        await self.rib_runs.close()


async def setup(core: Core, admin: Rib, stack: AsyncExitStack) -> WorkflowsFeature:
    workflows = WorkflowService(core)
    core.registry.add(tools.source(workflows))
    core.registry.add(stack.enter_context(closing(ExposedWorkflows(workflows))))
    page.declare(admin, workflows)
    commands.declare(admin, workflows)
    rib_runs = RibRuns(workflows)
    workflows.listeners.append(rib_runs.on_event)
    core.services.provide(rib_runs.run_workflow)
    return WorkflowsFeature(workflows, rib_runs)

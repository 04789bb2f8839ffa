"""Lets ribs run workflows, receive their runs' events, and publish their results as snapshots."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json, decode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.workflows.api import reports
from keelson_mcp.features.workflows.api.exposed_workflows import ExposedWorkflow, ExposedWorkflows
from keelson_mcp.features.workflows.format.problems import invalid
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.block_provenance import value_of
from keelson_mcp.tools.names import namespace
from keelson_mcp.tools.rib_services import Serving

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event, RunView

MAX_BACKLOG = 1000
"""How many events may queue for one rib. Output lines are dropped first, then the oldest events."""
_EVERY_PROJECT = Caller("operator", "ribs", None, {})


@dataclass(frozen=True)
class _Interest:
    """Which ribs a run concerns."""

    workflow: str
    project: Project | None
    trace: str
    owner: str | None
    starter: str | None


class RibRuns:
    def __init__(self, service: WorkflowService) -> None:
        self._service, self._core = service, service.core
        self._interests: dict[str, _Interest] = {}
        self._backlogs: dict[str, deque[tuple[Event, _Interest]]] = {}
        self._tasks = Tasks()

    async def run_workflow(self, call: Serving, /, name: str, inputs: Json) -> Any:
        id = call.caller.name
        if (entry := self._service.catalog.of_rib(id, name)) is None:
            tool = namespace(ExposedWorkflows.id, [name])[name]
            return value_of(await self._core.executor.call(call.nested(tool, inputs)))
        if entry.errors:
            raise invalid(entry.errors)
        flow = ExposedWorkflow.of(f"mcp__{id}__workflow/{name}", entry, self._service)
        return value_of(await self._core.executor.call(call.nested(flow.spec.name, inputs), flow))

    async def close(self) -> None:
        await self._tasks.close()

    def _interest(self, id: str) -> _Interest:
        if id not in self._interests:
            run = self._service.runs.get(id, _EVERY_PROJECT)
            project = Project(run.project, Path(run.checkout)) if run.project and run.checkout else None
            starter = run.actor.removeprefix("rib:") if run.actor.startswith("rib:") else None
            own = starter and self._service.catalog.of_rib(starter, run.workflow)
            owner = starter if own else self._owner(run.workflow, project)
            self._interests[id] = _Interest(run.workflow, project, run.trace, owner, starter)
        return self._interests[id]

    def _owner(self, name: str, project: Project | None) -> str | None:
        """The rib that owns a workflow. It owns none that the project or the home overrides."""
        if any(rib.manifest.workflows for rib in self._core.registry.ribs().values()):
            with suppress(Refusal):
                if (entry := self._service.catalog.find(name, project)).scope == "rib":
                    return entry.path.removeprefix("rib:").partition("/")[0]
        return None

    def on_event(self, event: "Event") -> None:
        interest = self._interest(event.run)
        if event.type == "run_done":
            del self._interests[event.run]
        for id in {interest.owner, interest.starter}:
            if id is None or (rib := self._core.registry.ribs().get(id)) is None:
                continue
            if event.type == "run_done" and id == interest.owner:
                for key, entry in rib.manifest.snapshots.items():
                    if entry.workflow == interest.workflow:
                        self._publish_result(key, self._service.runs.get(event.run, _EVERY_PROJECT))
            if "run" in rib.manifest.hooks:
                self._queue(id, event, interest)

    def _publish_result(self, key: str, run: "RunView") -> None:
        if run.status != "succeeded":
            self._core.snapshots.fail(key, reports.failure_message(run))
            return
        result = reports.result_of(run)
        if isinstance(result, str) and result.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                result = decode(result)
        try:
            self._core.snapshots.publish(key, result)
        except Refusal as refusal:
            self._core.snapshots.fail(key, str(refusal))

    def _queue(self, id: str, event: "Event", interest: _Interest) -> None:
        if id not in self._backlogs:
            self._backlogs[id] = deque(maxlen=MAX_BACKLOG)
            self._tasks.start(self._deliver(id))
        backlog = self._backlogs[id]
        if len(backlog) < MAX_BACKLOG // 2 or event.type not in ("node_chunk", "node_log"):
            backlog.append((event, interest))

    async def _deliver(self, id: str) -> None:
        """Deliver events in order. If the hook fails, only that event is lost; the rib's log says why."""
        backlog = self._backlogs[id]
        try:
            while backlog and (rib := self._core.registry.ribs().get(id)) and "run" in rib.manifest.hooks:
                event, interest = backlog.popleft()
                hook, caller = rib.hook("run"), Caller("host", "runs", interest.project, {})
                arguments = {"event": vars(event) | {"workflow": interest.workflow}}
                with suppress(Refusal, RpcError):
                    call = Call(hook.spec.name, arguments, caller, trace=interest.trace)
                    await self._core.executor.call(call, hook)
        finally:
            del self._backlogs[id]

"""Serves each workflow that has `expose: true` as the tool `mcp__flow__<name>`."""

import asyncio
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json, structured_result, text_result
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import ALL_CAPABILITIES, MAX_MESSAGE_BYTES, Bounds, Call, Listing, Spec
from keelson_mcp.features.workflows.api import reports
from keelson_mcp.features.workflows.api.follow import PROGRAMS, follow_run
from keelson_mcp.features.workflows.catalog import WorkflowEntry
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.tools.names import namespace

POLL_SECONDS = 1.0
BOUNDS = Bounds(MAX_SECONDS, MAX_MESSAGE_BYTES)


@dataclass(frozen=True, eq=False)
class ExposedWorkflow:
    spec: Spec
    entry: WorkflowEntry
    service: WorkflowService

    @classmethod
    def of(cls, name: str, entry: WorkflowEntry, service: WorkflowService) -> "ExposedWorkflow":
        workflow = entry.workflow
        assert workflow
        definition = {"name": entry.name, "description": workflow.description}
        schemas = {"inputSchema": workflow.input_schema(), "outputSchema": workflow.output_schema()}
        spec = Spec(name, definition | {k: v for k, v in schemas.items() if v}, ALL_CAPABILITIES, BOUNDS)
        return cls(spec, entry, service)

    async def run(self, call: Call) -> Json:
        runs = self.service.runs
        run = await follow_run(runs, runs.start(self.entry, call, inputs=call.arguments), call, own=True)
        if run.status == "succeeded":
            result = reports.result_of(runs.result_for(run, call.caller))
            if run.despite and call.caller.kind not in PROGRAMS:
                return reports.with_failures(run, result)
            return text_result(result) if isinstance(result, str) else structured_result(result)
        if run.over and call.caller.kind in PROGRAMS:
            raise Refusal(f"run_{run.status}", reports.failure_message(run))
        if run.over:
            return reports.for_model(run, failure=True)
        # Nest it under one key, because clients validate the result against `returns`.
        return reports.for_model(run, under="unfinished_run")


class ExposedWorkflows:
    id = "flow"

    def __init__(self, service: WorkflowService) -> None:
        self._service = service
        self._listings: dict[Project | None, tuple[list[tuple[str, str]], Listing]] = {}
        self._sessions: dict[object, Project | None] = {}
        """The project of each client session. These projects are polled for changes."""
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._sessions.clear()
        if self._timer:
            self._timer.cancel()

    def listing(self, caller: Caller) -> Listing:
        if caller.kind == "client":
            self._sessions[caller.session_key] = caller.project
        self._timer = self._timer or asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll)
        listing = self._refresh(caller.project)
        if caller.profile is None:
            return listing
        flows = ((name, tool) for name, tool in listing.tools.items() if isinstance(tool, ExposedWorkflow))
        return Listing({name: flow for name, flow in flows if self._service.shows(flow.entry, caller)})

    def _refresh(self, project: Project | None) -> Listing:
        entries = self._service.catalog.exposed(project)
        texts, known = [(entry.path, entry.text) for entry in entries], self._listings.get(project)
        if known and known[0] == texts:
            return known[1]
        names = namespace(self.id, (entry.name for entry in entries))
        listing = Listing(
            {names[e.name]: ExposedWorkflow.of(names[e.name], e, self._service) for e in entries}
        )
        self._listings[project] = texts, listing
        if known:
            asyncio.get_running_loop().call_soon(self._service.core.registry.changed.fire)
        return listing

    def _poll(self) -> None:
        watched = set(self._sessions.values())
        self._listings = {project: known for project, known in self._listings.items() if project in watched}
        self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll) if watched else None
        for project in watched:
            self._refresh(project)

    def prefetch(self, caller: Caller) -> None:
        return None

    async def load(self, caller: Caller) -> Listing:
        return self.listing(caller)

    def roots_changed(self, caller: Caller) -> None:
        pass

    def release(self, caller: Caller) -> None:
        self._sessions.pop(caller.session_key, None)

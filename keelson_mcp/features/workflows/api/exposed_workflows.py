"""Workflows as tools: each that says `expose: true` is `mcp__flow__<name>`, for the callers who have it."""

import asyncio
from dataclasses import dataclass

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json, structured_result, text_result
from keelson_mcp.contract.manifest import MAX_SECONDS
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import ALL_CAPABILITIES, MAX_MESSAGE_BYTES, Bounds, Call, Listing, Spec
from keelson_mcp.features.workflows.api import reports
from keelson_mcp.features.workflows.api.follow import PROGRAMS, attend
from keelson_mcp.features.workflows.catalog import WorkflowEntry
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.tools.names import namespace

POLL_SECONDS = 1.0
BOUNDS = Bounds(MAX_SECONDS, MAX_MESSAGE_BYTES)


@dataclass(frozen=True, eq=False)
class ExposedWorkflow:
    spec: Spec
    entry: WorkflowEntry
    desk: WorkflowService

    @classmethod
    def of(cls, name: str, entry: WorkflowEntry, desk: WorkflowService) -> "ExposedWorkflow":
        workflow = entry.workflow
        assert workflow
        definition = {"name": entry.name, "description": workflow.description}
        schemas = {"inputSchema": workflow.input_schema(), "outputSchema": workflow.output_schema()}
        spec = Spec(name, definition | {k: v for k, v in schemas.items() if v}, ALL_CAPABILITIES, BOUNDS)
        return cls(spec, entry, desk)

    async def run(self, call: Call) -> Json:
        runs = self.desk.runs
        run = await attend(runs, runs.start(self.entry, call, inputs=call.arguments), call, own=True)
        if run.status == "succeeded":
            result = reports.result_of(runs.result_for(run, call.caller))
            return text_result(result) if isinstance(result, str) else structured_result(result)
        if run.over and call.caller.kind in PROGRAMS:
            raise Refusal(f"run_{run.status}", reports.why_not(run))
        if run.over:
            return reports.for_model(run, failure=True)
        # Under one key, since clients check a result against `returns`.
        return reports.for_model(run, under="unfinished_run")


class ExposedWorkflows:
    id = "flow"

    def __init__(self, desk: WorkflowService) -> None:
        self._desk = desk
        self._offers: dict[Project | None, tuple[list[tuple[str, str]], Listing]] = {}
        self._seats: dict[object, Project | None] = {}
        """Who may want to hear of a change."""
        self._timer: asyncio.TimerHandle | None = None

    def close(self) -> None:
        self._seats.clear()
        if self._timer:
            self._timer.cancel()

    def listing(self, caller: Caller) -> Listing:
        if caller.kind == "client":
            self._seats[caller.session_key] = caller.project
        self._timer = self._timer or asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll)
        return self._look(caller.project)

    def _look(self, project: Project | None) -> Listing:
        entries = self._desk.catalog.exposed(project)
        texts, known = [(entry.path, entry.text) for entry in entries], self._offers.get(project)
        if known and known[0] == texts:
            return known[1]
        names = namespace(self.id, (entry.name for entry in entries))
        offer = Listing({names[e.name]: ExposedWorkflow.of(names[e.name], e, self._desk) for e in entries})
        self._offers[project] = texts, offer
        if known:
            asyncio.get_running_loop().call_soon(self._desk.core.registry.changed.fire)
        return offer

    def _poll(self) -> None:
        watched = set(self._seats.values())
        self._offers = {project: known for project, known in self._offers.items() if project in watched}
        self._timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll) if watched else None
        for project in watched:
            self._look(project)

    def prefetch(self, caller: Caller) -> None:
        return None

    async def load(self, caller: Caller) -> Listing:
        return self.listing(caller)

    def roots_changed(self, caller: Caller) -> None:
        pass

    def release(self, caller: Caller) -> None:
        self._seats.pop(caller.session_key, None)

"""Declares the Runs page and its actions. `page_views` and `run_page` build what it shows."""

import time
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.parameters import Cursor
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.workflows.service import COMMAND, WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event

KEY = "rib:host:runs"


def declare(rib: Rib, service: WorkflowService) -> None:
    all_runs = rib.block("runs", title="Runs", follows=KEY)
    catalog = rib.block("workflows", title="Workflows")
    one_run = rib.block("run", title="Run", follows=KEY)
    launcher = rib.block("launch", title="Start a workflow")
    # This block is on no surface, so an action appears only where a view names it.
    controls = rib.block("controls", title="Run controls")
    rib.surface("runs", all_runs, catalog, title="Runs")
    rib.surface("runs-one", one_run, title="Run")
    rib.surface("runs-new", launcher, title="Start a workflow")
    action = partial(controls.action, **COMMAND)
    count = 0

    def on_event(event: "Event") -> None:
        nonlocal count
        count += 1

    service.listeners.append(on_event)

    @rib.snapshot(KEY, every=0.25)
    async def changes(ctx: RibContext) -> list[int]:
        """Changes on each event, and each second while a run lasts, as its time and logs grow with none."""
        engine = service.engine.loaded
        return [count, int(time.time()) if engine and engine.any_unfinished else 0]

    @all_runs.read(**COMMAND)
    async def runs(
        ctx: RibContext,
        workflow: Annotated[str, Field(description="Part of its name.")] = "",
        status: Literal["running", "paused", "succeeded", "failed", "cancelled"] | None = None,
        project: Annotated[str, Field(description="Part of its folder's path.")] = "",
        started_by: Annotated[str, Field(description="Part of a caller's name.")] = "",
        offset: Cursor = 0,
    ) -> Any:
        from keelson_mcp.features.workflows import page_views
        from keelson_mcp.features.workflows.engine.views import RunFilter

        wanted = RunFilter(workflow.strip(), status, project.strip(), started_by.strip())
        found, total = service.runs.search(wanted, offset, page_views.RUNS_PER_PAGE)
        unfinished = service.runs.list(ctx.caller, limit=0, everywhere=True)
        return page_views.listing(found, offset, total, unfinished)

    @catalog.read(**COMMAND)
    async def workflows(ctx: RibContext) -> Any:
        from keelson_mcp.features.workflows import page_views

        entries, ignored = service.catalog.entries(ctx.project), service.catalog.ignored(ctx.project)
        return page_views.workflows(entries, ignored)

    @one_run.read(**COMMAND)
    async def run(ctx: RibContext, id: str, node: str = "", part: Cursor = 0, offset: Cursor = 0) -> Any:
        from keelson_mcp.features.workflows import run_page

        return await run_page.detail(service, service.runs.get(id, ctx.caller, node), node, part, offset)

    @launcher.read(**COMMAND)
    async def launch(ctx: RibContext, name: str) -> Any:
        from keelson_mcp.features.workflows import page_views

        checkout = str(ctx.project.checkout) if ctx.project else None
        return page_views.start_form(service.catalog.find(name, ctx.project), checkout)

    @launcher.action(title="Start", consequence="Runs the workflow's nodes, for real.", **COMMAND)
    async def start(ctx: RibContext, name: str, inputs: Json) -> Any:
        from keelson_mcp.features.workflows import page_views

        entry = service.catalog.find(name, ctx.project)
        return page_views.link(service.runs.start(entry, ctx.call, inputs=inputs).id)

    @action(title="Approve", consequence="The run goes on, with the text as this node's output.")
    async def approve(ctx: RibContext, id: str, pause_id: str, text: str = "") -> None:
        service.runs.respond(id, ctx.call, "approve", text, pause_id=pause_id)

    @action(title="Reject", consequence="The node fails, or runs its on_reject with the text.")
    async def reject(ctx: RibContext, id: str, pause_id: str, text: str = "") -> None:
        service.runs.respond(id, ctx.call, "reject", text, pause_id=pause_id)

    @action(title="Cancel run", consequence="Stops its processes. Uncommitted work is kept.")
    async def cancel(ctx: RibContext, id: str) -> None:
        await service.runs.cancel(id, ctx.call)

    @action(title="Resume", consequence="Runs what has not succeeded or was edited, and all after it.")
    async def resume(ctx: RibContext, id: str) -> None:
        service.runs.resume(id, ctx.call)

    @action(title="Run again", consequence="Starts a new run of the workflow's file, with the same inputs.")
    async def rerun(ctx: RibContext, id: str) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.link(service.runs.rerun(id, ctx.call, {}).id)

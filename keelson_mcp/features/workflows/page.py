"""Declares the Runs page and its actions. `page_views` builds what it shows."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.workflows.api import artifacts
from keelson_mcp.features.workflows.service import COMMAND, WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event, RunView

KEY = "rib:host:runs"
MAX_EVENTS = 10_000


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
    count, last = 0, 0.0

    def on_event(event: "Event") -> None:
        nonlocal count, last
        count, last = count + 1, time.monotonic()

    service.listeners.append(on_event)

    @rib.snapshot(KEY, every=0.25)
    async def changes(ctx: RibContext) -> list[int]:
        """Changes on each event, and twice after the last, since a run becomes `paused` only after that."""
        quiet = time.monotonic() - last
        return [count, (quiet > 0.5) + (quiet > 5)]

    @all_runs.read(**COMMAND)
    async def runs(ctx: RibContext) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.listing(service.runs.list(ctx.caller, everywhere=True))

    @catalog.read(**COMMAND)
    async def workflows(ctx: RibContext) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.workflows(service.catalog.entries(ctx.project))

    @one_run.read(**COMMAND)
    async def run(ctx: RibContext, id: str, node: str = "") -> Any:
        from keelson_mcp.features.workflows import page_views

        found = service.runs.get(id, ctx.caller, node)
        shown = page_views.selected_node(found, node)
        printed = page_views.log_text(found, shown, service.runs.logs(found, shown.id))
        limit = MAX_EVENTS if shown.status == "running" else 0
        events = [e for e in service.runs.events(found.id, ctx.caller, limit=limit) if e.node == shown.id]
        if events and events[-1].type == "node_held":
            printed += events[-1].data["text"]
        return page_views.detail(found, shown, printed, await asyncio.to_thread(_named_files, found))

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


def _named_files(run: "RunView") -> dict[str, str]:
    files = {}
    for path in (path for pause in run.pauses for path in artifacts.mentioned_in(run, pause.message)):
        with suppress(Refusal, UnicodeDecodeError):  # The message still shows the path.
            files[path] = artifacts.read(run, path).decode()
    return files

"""The Runs page, declared as the viewer's others are. What it looks like is `boards`' business."""

import asyncio
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.features.workflows.api import artifacts
from keelson_mcp.features.workflows.service import ACT, WorkflowService

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.views import Event, RunView

KEY = "rib:host:runs"
MAX_EVENTS = 10_000


def declare(rib: Rib, desk: WorkflowService) -> None:
    every = rib.block("runs", title="Runs", follows=KEY)
    catalog = rib.block("workflows", title="Workflows")
    one = rib.block("run", title="Run", follows=KEY)
    new = rib.block("launch", title="Start a workflow")
    # On no surface, so that each is offered only where a view names it.
    controls = rib.block("controls", title="Run controls")
    rib.surface("runs", every, catalog, title="Runs")
    rib.surface("runs-one", one, title="Run")
    rib.surface("runs-new", new, title="Start a workflow")
    heard, last = 0, 0.0

    def hear(event: "Event") -> None:
        nonlocal heard, last
        heard, last = heard + 1, time.monotonic()

    desk.listeners.append(hear)

    @rib.snapshot(KEY, every=0.25)
    async def changes(ctx: RibContext) -> list[int]:
        """It changes twice more as things go quiet, since a run is `paused` only after its last event."""
        quiet = time.monotonic() - last
        return [heard, (quiet > 0.5) + (quiet > 5)]

    @every.read(**ACT)
    async def runs(ctx: RibContext) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.listing(desk.runs.list(ctx.caller, everywhere=True))

    @catalog.read(**ACT)
    async def workflows(ctx: RibContext) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.workflows(desk.catalog.entries(ctx.project))

    @one.read(**ACT)
    async def run(ctx: RibContext, id: str, node: str = "") -> Any:
        from keelson_mcp.features.workflows import page_views

        found = desk.runs.get(id, ctx.caller)
        shown = page_views.chosen(found, node)
        events = desk.runs.events(found.id, ctx.caller, limit=MAX_EVENTS) if shown.status == "running" else ()
        said = (e.data["text"] for e in events if e.node == shown.id and e.spoken)
        streamed = "\n".join(text.removesuffix("\n") for text in said)
        return page_views.detail(found, shown, streamed, await asyncio.to_thread(_named_files, found))

    @new.read(**ACT)
    async def launch(ctx: RibContext, name: str) -> Any:
        from keelson_mcp.features.workflows import page_views

        checkout = str(ctx.project.checkout) if ctx.project else None
        return page_views.starter(desk.catalog.find(name, ctx.project), checkout)

    @new.action(title="Start", consequence="Runs the workflow's nodes, for real.", **ACT)
    async def start(ctx: RibContext, name: str, inputs: Json) -> Any:
        from keelson_mcp.features.workflows import page_views

        return page_views.link(
            desk.runs.start(desk.catalog.find(name, ctx.project), ctx.call, inputs=inputs).id
        )

    @controls.action(
        title="Approve", consequence="The run goes on, with the text as this node's output.", **ACT
    )
    async def approve(ctx: RibContext, id: str, pause_id: str, text: str = "") -> None:
        desk.runs.respond(id, ctx.call, "approve", text, pause_id=pause_id)

    @controls.action(
        title="Reject", consequence="The node fails, or runs its on_reject with the text.", **ACT
    )
    async def reject(ctx: RibContext, id: str, pause_id: str, text: str = "") -> None:
        desk.runs.respond(id, ctx.call, "reject", text, pause_id=pause_id)

    @controls.action(title="Cancel run", consequence="Stops its processes. Uncommitted work is kept.", **ACT)
    async def cancel(ctx: RibContext, id: str) -> None:
        await desk.runs.cancel(id, ctx.call)

    @controls.action(title="Resume", consequence="Runs the nodes that have not succeeded.", **ACT)
    async def resume(ctx: RibContext, id: str) -> None:
        desk.runs.resume(id, ctx.call)


def _named_files(run: "RunView") -> dict[str, str]:
    files = {}
    for path in (path for pause in run.pauses for path in artifacts.named(run, pause.message)):
        with suppress(Refusal, UnicodeDecodeError):  # The message gives its path.
            files[path] = artifacts.read(run, path).decode()
    return files

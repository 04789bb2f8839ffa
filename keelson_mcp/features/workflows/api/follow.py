"""Follows a run for a caller: reports progress, asks the user for approvals, and decides when to return."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.progress import remind
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.protocol.errors import RpcError

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.runs import Runs
    from keelson_mcp.features.workflows.engine.views import Event, PauseView, RunView
    from keelson_mcp.features.workflows.node_context import Decision

PROGRAMS = ("workflow", "rib")
"""The kinds of caller that wait for a run to end, however long it takes."""
PATIENCE_SECONDS = 50.0
"""The shortest limit that clients commonly put on a call is a minute."""
AFTER_ANSWER_SECONDS = 5.0
HUMAN_SECONDS = 600.0
# `decision` has no default, so a client that accepts forms automatically approves nothing.
_FORM: Json = {
    "type": "object",
    "properties": {
        "decision": {"type": "string", "title": "Decision", "enum": ["approve", "reject"]},
        "text": {"type": "string", "title": "Text", "description": "A comment, or the reason."},
    },
    "required": ["decision"],
}


def progress_reporter(call: Call, run: "RunView") -> Callable[["Event"], None]:
    """Report the running nodes to the caller, and return a listener that reports later changes."""
    counter = count(1)

    def notify(node: str | None, state: str) -> None:
        call.channel.notify(
            "notifications/progress", {"progress": next(counter), "message": f"{node} {state}"}
        )

    def on_event(event: "Event") -> None:
        if event.type in ("node_started", "node_done"):
            notify(event.node, event.data.get("status", "running"))
        elif event.type == "node_held":
            remind(call.channel, event.data["text"])

    for node in run.nodes:
        if node.status == "running":
            notify(node.id, node.status)
    return on_event


async def follow_run(
    runs: "Runs", run: "RunView", call: Call, *, ask: bool = True, own: bool = False
) -> "RunView":
    """Wait for a run. A program waits for its end; other callers return at a pause, or before they time out.

    `own` means that this call started the run. A program has no id to come back with, so its own run is
    cancelled when it stops waiting.
    """
    on_event = progress_reporter(call, run)
    if call.caller.kind in PROGRAMS:
        try:
            while not (run := await runs.wait(run.id, None, on_event)).over:
                await _until(runs, run.id, call, lambda now: now.status != "paused")
        except asyncio.CancelledError:
            if own:
                await runs.abandon(run.id, call.caller)
            raise
        return run
    clock = asyncio.get_running_loop().time
    deadline = clock() + PATIENCE_SECONDS
    while True:
        run = await runs.wait(run.id, max(deadline - clock(), 0), on_event)
        if not (ask and run.pauses and _can_elicit(call)):
            return run
        if not await _elicit(runs, run, run.pauses[0], call):
            return runs.get(run.id, call.caller)
        deadline = max(deadline, clock() + AFTER_ANSWER_SECONDS)


async def answer(
    service: WorkflowService, id: str, call: Call, decision: "Decision", text: str, pause_id: str | None
) -> "RunView":
    """Submit the caller's answer. If a person must answer, ask the user or say where they can."""
    from keelson_mcp.features.workflows.engine.approvers import NEEDS_PERSON

    runs = service.runs
    try:
        return runs.respond(id, call, decision, text, None, pause_id)
    except Refusal as refusal:
        if refusal.code != NEEDS_PERSON:
            raise
        run = runs.get(id, call.caller)
        pause = next(pause for pause in run.pauses if pause_id in (None, pause.pause_id))
        if _can_elicit(call) and await _elicit(runs, run, pause, call):
            return runs.get(id, call.caller)
        # The link has no sign-in ticket, because the agent could use one.
        page = f"{url}/#/host.runs-one?id={run.id}" if (url := service.core.http.url) else None
        link = f" Or they can answer at {page}, once `keelson-mcp ui` has signed them in." if page else ""
        raise Refusal(refusal.code, refusal.message, refusal.remedy + link) from None


def _can_elicit(call: Call) -> bool:
    """Only a client has a person behind it."""
    return call.caller.kind == "client" and "elicitation" in call.channel.capabilities


async def _until(runs: "Runs", id: str, call: Call, holds: Callable[["RunView"], bool]) -> None:
    changed = asyncio.Event()

    def on_event(event: "Event") -> None:
        if event.run == id and event.type in ("approval_resolved", "run_done"):
            changed.set()

    with runs.subscribed(on_event):
        while not holds(runs.get(id, call.caller)):
            await changed.wait()
            changed.clear()


async def _elicit(runs: "Runs", run: "RunView", pause: "PauseView", call: Call) -> bool:
    """Ask the user. Return whether the pause was answered, by them or from elsewhere."""
    message = f"The workflow {run.workflow} asks, at {pause.node}:\n\n{pause.message}"
    params = {"message": message, "requestedSchema": _FORM}
    asking = asyncio.ensure_future(call.channel.ask("elicitation/create", params))
    settled = asyncio.ensure_future(_until(runs, run.id, call, lambda now: pause not in now.pauses))
    try:
        await asyncio.wait([asking, settled], timeout=HUMAN_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        if not asking.done():
            return settled.done()
        match asking.result():
            case {"action": "accept", "content": {"decision": "approve" | "reject" as decision} as form}:
                text, by = str(form.get("text") or ""), f"human:{call.caller.name}"
                runs.respond(run.id, call, decision, text, pause_id=pause.pause_id, answered_by=by)
                return True
    except (Refusal, RpcError):
        pass  # The caller reads the run again to see whether it still waits.
    finally:
        asking.cancel()
        settled.cancel()
    return False

"""Staying with a run for the caller who wants it: progress, questions to the human, and when to let go."""

import asyncio
from collections.abc import Callable
from itertools import count
from typing import TYPE_CHECKING

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.workflows.service import WorkflowService
from keelson_mcp.protocol.errors import RpcError

if TYPE_CHECKING:
    from keelson_mcp.features.workflows.engine.runs import Runs
    from keelson_mcp.features.workflows.engine.views import Event, PauseView, RunView
    from keelson_mcp.features.workflows.node_context import Decision

PROGRAMS = ("workflow", "rib")
"""The callers that want only a run's end, however long it takes."""
PATIENCE_SECONDS = 50.0
"""The shortest limit that clients commonly put on a call is a minute."""
AFTER_ANSWER_SECONDS = 5.0
HUMAN_SECONDS = 600.0
# With no default, so that a client which accepts forms unseen has approved nothing.
_FORM: Json = {
    "type": "object",
    "properties": {
        "decision": {"type": "string", "title": "Decision", "enum": ["approve", "reject"]},
        "text": {"type": "string", "title": "Text", "description": "A comment, or the reason."},
    },
    "required": ["decision"],
}


def narrator(call: Call, run: "RunView") -> Callable[["Event"], None]:
    """Tells the caller of each node that starts, is held or ends, beginning with those that are running."""
    steps = count(1)

    def tell(node: str | None, state: str) -> None:
        call.channel.notify("notifications/progress", {"progress": next(steps), "message": f"{node} {state}"})

    def hear(event: "Event") -> None:
        if event.type in ("node_started", "node_done"):
            tell(event.node, event.data.get("status", "running"))
        elif event.type == "node_held":
            call.channel.notify("notifications/progress", {"message": event.data["text"]})

    for node in run.nodes:
        if node.status == "running":
            tell(node.id, node.status)
    return hear


async def attend(
    runs: "Runs", run: "RunView", call: Call, *, ask: bool = True, own: bool = False
) -> "RunView":
    """A program gets the run at its end. Anyone else gets it at a pause too, or before they time out.

    A run is the call's `own` if the call set it going. A program has no handle on that, so takes it along
    when it stops waiting.
    """
    hear = narrator(call, run)
    if call.caller.kind in PROGRAMS:
        try:
            while not (run := await runs.wait(run.id, None, hear)).over:
                await _until(runs, run.id, call, lambda now: now.status != "paused")
        except asyncio.CancelledError:
            if own:
                await runs.abandon(run.id, call.caller)
            raise
        return run
    clock = asyncio.get_running_loop().time
    deadline = clock() + PATIENCE_SECONDS
    while True:
        run = await runs.wait(run.id, max(deadline - clock(), 0), hear)
        if not (ask and run.pauses and _shows_forms(call)):
            return run
        if not await _elicit(runs, run, run.pauses[0], call):
            return runs.get(run.id, call.caller)
        deadline = max(deadline, clock() + AFTER_ANSWER_SECONDS)


async def answer(
    desk: WorkflowService, id: str, call: Call, decision: "Decision", text: str, pause_id: str | None
) -> "RunView":
    """Give the caller's answer. Where only a person's counts, ask for that, or say where it can be given."""
    from keelson_mcp.features.workflows.engine.approvers import NEEDS_PERSON

    runs = desk.runs
    try:
        return runs.respond(id, call, decision, text, None, pause_id)
    except Refusal as refusal:
        if refusal.code != NEEDS_PERSON:
            raise
        run = runs.get(id, call.caller)
        pause = next(pause for pause in run.pauses if pause_id in (None, pause.pause_id))
        if _shows_forms(call) and await _elicit(runs, run, pause, call):
            return runs.get(id, call.caller)
        # With no ticket, as that would let the agent in.
        page = f"{url}/#/host.runs-one?id={run.id}" if (url := desk.core.http.url) else None
        link = f" Or they can answer at {page}, once `keelson-mcp ui` has signed them in." if page else ""
        raise Refusal(refusal.code, refusal.message, refusal.remedy + link) from None


def _shows_forms(call: Call) -> bool:
    """Only a client has a person behind it."""
    return call.caller.kind == "client" and "elicitation" in call.channel.capabilities


async def _until(runs: "Runs", id: str, call: Call, holds: Callable[["RunView"], bool]) -> None:
    stirred = asyncio.Event()

    def hear(event: "Event") -> None:
        if event.run == id and event.type in ("approval_resolved", "run_done"):
            stirred.set()

    stop = runs.subscribe(hear)
    try:
        while not holds(runs.get(id, call.caller)):
            await stirred.wait()
            stirred.clear()
    finally:
        stop()


async def _elicit(runs: "Runs", run: "RunView", pause: "PauseView", call: Call) -> bool:
    """Returns whether the pause has had its answer, from this human or from elsewhere."""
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
        pass  # The run shows for itself whether it still waits.
    finally:
        asking.cancel()
        settled.cancel()
    return False

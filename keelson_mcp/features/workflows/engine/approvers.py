"""Rules for approvals. Only a person may answer one, unless the workflow or the config lets agents."""

from collections.abc import Iterable

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.reuse import Reuse
from keelson_mcp.features.workflows.engine.views import Event, PauseView, RunView
from keelson_mcp.features.workflows.format.definition import EXHAUST
from keelson_mcp.features.workflows.format.item_lists import node_of

NEEDS_PERSON = "needs_person"


def choose_pause(run: RunView, node: str | None, pause_id: str | None) -> PauseView:
    """Return the one pause that an answer is meant for."""
    if not run.pauses:
        raise Refusal("not_paused", f"The run {run.id} is {run.status}, and waits for no answer.")
    matches = [
        pause
        for pause in run.pauses
        if node in (None, pause.node, pause.node.removesuffix(EXHAUST), node_of(pause.node))
        and pause_id in (None, pause.pause_id)
    ]
    waiting = ", ".join(f"{pause.node} (pause {pause.pause_id})" for pause in run.pauses)
    if not matches:
        message = f"The run {run.id} is not asking that, or has had its answer. It waits at {waiting}."
        raise Refusal("stale_answer", message, f"Read the question: `keelson-mcp workflow status {run.id}`.")
    if matches[1:]:
        raise Refusal("bad_arguments", f"The run {run.id} waits at {waiting}.", "Name the node to answer.")
    return matches[0]


def needs_person(run: RunView, pause: PauseView) -> Refusal:
    message = f"Only a person may answer {pause.node} in the run {run.id} of {run.workflow}. It still waits."
    return Refusal(NEEDS_PERSON, message, f"The user can run {pause.command(run)}.")


def check_resume(run: RunView, reuse: Reuse, events: Iterable[Event]) -> None:
    """Refuse an agent's resume if it would keep an approval that was not given for what comes next."""
    answers = (event for event in events if event.type == "approval_resolved")
    approved = {(e.node or "").removesuffix(EXHAUST) for e in answers if e.data["decision"] == "approve"}
    with_items = reuse.kept | reuse.unfinished
    items = {id for id in approved if node_of(id) != id and node_of(id) in with_items}
    if not (kept := (approved & reuse.kept) | items):
        return
    if run.status == "cancelled":
        why = f"was cancelled after {min(kept)} was approved"
    elif reuse.edited:
        why = f"would run {min(reuse.edited)}, which was edited after {min(kept)} was approved"
    else:
        return
    remedy = f"The user can run `keelson-mcp workflow resume {run.id}`. A new run asks again."
    raise Refusal(NEEDS_PERSON, f"Only a person may resume the run {run.id}: it {why}.", remedy)

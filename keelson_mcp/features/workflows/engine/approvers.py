"""Who may take a run past an approval: a person, unless the workflow or the config lets agents."""

from collections.abc import Collection, Mapping

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.scheduler import reusable
from keelson_mcp.features.workflows.engine.views import NodeStatus, PauseView, RunView
from keelson_mcp.features.workflows.format.definition import Workflow

NEEDS_PERSON = "needs_person"


def unanswerable(run: RunView, pause: PauseView) -> Refusal:
    message = f"Only a person may answer {pause.node} in the run {run.id} of {run.workflow}. It still waits."
    return Refusal(NEEDS_PERSON, message, f"The user can run {pause.command(run)}.")


def check_resume(
    run: RunView, workflow: Workflow, statuses: Mapping[str, NodeStatus], approved: Collection[str]
) -> None:
    """Refuse an agent's resume that would go on under an approval which no longer holds."""
    kept = reusable(workflow, statuses)
    again = {id for id, status in statuses.items() if id not in kept and status != "skipped"}
    passed = _with_ancestors(workflow, kept)
    for gate in sorted(passed.intersection(approved)):
        if run.status == "cancelled":
            why = f"was cancelled after {gate} was approved"
        elif changing := again & _with_ancestors(workflow, [gate]):
            why = f"would run {min(changing)} again, and go on as {gate} was approved before"
        else:
            continue
        remedy = f"The user can run `keelson-mcp workflow resume {run.id}`. A new run asks again."
        raise Refusal(NEEDS_PERSON, f"Only a person may resume the run {run.id}: it {why}.", remedy)


def _with_ancestors(workflow: Workflow, ids: Collection[str]) -> set[str]:
    found, pending = set[str](), list(ids)
    while pending:
        if (id := pending.pop()) not in found:
            found.add(id)
            pending += workflow.waits_for[id]
    return found

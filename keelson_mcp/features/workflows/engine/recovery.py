"""Taking up a run that stopped: one that was cut off with its host, and one that is resumed."""

from collections.abc import Callable

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.scheduler import reusable
from keelson_mcp.features.workflows.format.definition import Workflow


def recover(journal: RunJournal, load: Callable[[], Workflow]) -> None:
    """Settle a run that was cut off. Nothing starts here, since no environment was kept to run it in.

    A run with an open question stays paused. Its answer also sets off the cut-off nodes that have a retry.
    """
    view = journal.record.view
    remedy = f"Run `keelson-mcp workflow resume {view.id}` to go on."
    cut_off = [node for node in journal.nodes.values() if node.status == "running"]
    workflow = load() if view.pauses and cut_off else None
    with journal.step():
        for node in cut_off:
            retry = workflow.by_id[node.id].retry if workflow else None
            if retry and node.attempts <= retry.max_attempts:
                journal.reset(node.id, node.attempts)
            else:
                message = "The host stopped while it ran, so it may have taken effect in part."
                journal.end(node.id, "failed", error=Refusal("interrupted", message))
        if view.pauses:
            journal.change(status="paused")
        elif journal.record.keeping.succeeded:
            journal.finish(None)
        else:
            during = f" during {', '.join(node.id for node in cut_off)}" if cut_off else ""
            journal.finish(Refusal("interrupted", f"The run was interrupted{during}.", remedy))


def prepare_resume(journal: RunJournal, workflow: Workflow, actor: str) -> None:
    kept = reusable(workflow, journal.statuses)
    passed = workflow.converge and workflow.converge.gate in kept
    with journal.step():
        for id in journal.nodes.keys() - kept:
            journal.reset(id)
        round = journal.record.view.round if passed else 1
        journal.change(status="running", error=None, code=None, ended=None, notes=(), round=round)
        journal.begin(actor, resumed=True)

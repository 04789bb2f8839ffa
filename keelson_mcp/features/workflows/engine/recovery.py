"""Updates the stored state of a run that was interrupted with its host."""

from collections.abc import Callable

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.views import ItemView
from keelson_mcp.features.workflows.format.definition import Workflow


def recover(journal: RunJournal, load: Callable[[], Workflow]) -> None:
    """End or pause an interrupted run. No node starts here, because the run's environment was not stored.

    A run with an open question stays paused. The answer also restarts interrupted nodes that have a retry.
    """
    view = journal.record.view
    remedy = f"Run `keelson-mcp workflow resume {view.id}` to go on."
    interrupted = [node for node in journal.nodes.values() if node.status == "running"]
    items = [item for item in journal.items.values() if item.status == "running"]
    asking = {item.node for item in journal.items.values() if item.status == "paused"}
    workflow = load() if view.pauses and interrupted else None
    with journal.transaction():
        for node in (*items, *interrupted):
            owner = node.node if isinstance(node, ItemView) else node.id
            retry = workflow.by_id[owner].retry if workflow else None
            if node.id in asking:
                journal.wait_for_items(node.id)
            elif retry and node.attempts <= retry.max_attempts:
                journal.reset(node.id, node.attempts)
            else:
                message = "The host stopped while it ran, so it may have taken effect in part."
                journal.end(node.id, "failed", error=Refusal("interrupted", message))
        if view.pauses:
            journal.change(status="paused")
        elif journal.record.state.succeeded:
            journal.finish(None)
        else:
            during = f" during {', '.join(node.id for node in interrupted)}" if interrupted else ""
            journal.finish(Refusal("interrupted", f"The run was interrupted{during}.", remedy))

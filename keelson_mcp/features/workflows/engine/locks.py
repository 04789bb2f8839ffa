"""Keeps two runs from changing the same checkout at once."""

from collections.abc import Iterable
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.store import EngineState, RunRecord
from keelson_mcp.features.workflows.engine.views import RunView
from keelson_mcp.features.workflows.format.definition import Workflow


def lock_mode(workflow: Workflow) -> Literal["exclusive", "shared"] | None:
    if workflow.worktree.enabled:
        return None
    return workflow.locking or ("exclusive" if workflow.mutates_checkout else None)


def check_lock(run: RunView, state: EngineState, unfinished: Iterable[RunRecord]) -> None:
    """Refuse `run` if an unrelated run holds a conflicting lock on its checkout."""
    if state.lock is None or run.checkout is None:
        return
    for holder, held in ((record.view, record.state) for record in unfinished):
        competes = holder.checkout == run.checkout and held.root != state.root
        if competes and held.lock and "exclusive" in (state.lock, held.lock):
            raise Refusal(
                "project_locked",
                f"{run.checkout} is locked by the run {holder.id} of {holder.workflow}, "
                f"which is {holder.status}.",
                f"Let it end, run `keelson-mcp workflow cancel {holder.id}`, "
                f"or give {run.workflow} `worktree: {{enabled: true}}`.",
            )

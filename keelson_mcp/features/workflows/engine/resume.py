"""Resumes a run with its files as they are now. `plan_resume` changes nothing, so a refusal costs nothing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.workflows.catalog import WorkflowCatalog
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.locks import lock_mode
from keelson_mcp.features.workflows.engine.reuse import Reuse, plan_reuse
from keelson_mcp.features.workflows.engine.store import Origin, RunRecord
from keelson_mcp.features.workflows.engine.views import Event
from keelson_mcp.features.workflows.format.definition import Workflow
from keelson_mcp.features.workflows.format.problems import invalid
from keelson_mcp.features.workflows.nodes.models import preflight
from keelson_mcp.features.workflows.workspace.grants import grants_for

MAX_NAMED = 10


@dataclass(frozen=True)
class Resume:
    workflow: Workflow
    origin: Origin
    reuse: Reuse
    inputs: Json | None
    """The run's inputs, if they had to be bound again."""
    edited: bool
    warnings: Sequence[str]


def plan_resume(
    core: Core, catalog: WorkflowCatalog, journal: RunJournal, origin: Origin, env: Mapping[str, str]
) -> Resume:
    record, before = journal.record, origin.load_workflow()
    project = record.project(origin)
    entry = catalog.current(before.name, origin.path, origin.text, project)
    if entry is None:
        gone = f"The file of {before.name} is gone, so the run keeps the text that it had."
        return Resume(before, origin, plan_reuse(before, before, journal.statuses), None, False, [gone])
    # A text that the run already has is not held to rules that were added since.
    loaded = catalog.check(entry.text, entry.path, project, stored=entry.text == origin.text)
    if (after := loaded.workflow) is None:
        raise invalid(entry.errors or loaded.errors)
    edited = (entry.text, after.files) != (origin.text, origin.files)
    inputs, inputs_changed = None, False
    if edited:
        _check_same_run(record, before, after)
        grants_for(core.settings.config.workflows, after, project)
        preflight(core, after, origin.provider)
    if after.inputs != before.inputs:
        bound = journal.original_inputs(env.values())
        inputs = after.bind(_given(bound, before, origin))
        inputs["ARGUMENTS"] = inputs.pop("ARGUMENTS")
        inputs_changed = any(bound.get(name, value) != value for name, value in inputs.items())
    reuse = plan_reuse(before, after, journal.statuses, inputs_changed=inputs_changed)
    warnings = [_describe_edit(entry.path, before, after, reuse, inputs_changed)] if edited else []
    origin = replace(origin, text=entry.text, files=dict(after.files), path=entry.path)
    return Resume(after, origin, reuse, inputs, edited, [*warnings, *map(str, loaded.warnings)])


def apply_resume(journal: RunJournal, resume: Resume, events: Iterable[Event], actor: str) -> None:
    """Make the stored run ready to continue. `events` are its events so far."""
    view, workflow = journal.record.view, resume.workflow
    kept, unfinished = resume.reuse.kept, resume.reuse.unfinished
    raised = [event for event in events if event.type == "run_warning"]
    valid = {e.data["text"] for e in raised if e.node in kept or not (e.node or resume.edited)}
    outdated = {event.data["text"] for event in raised} - valid
    warnings = tuple(text for text in view.warnings if text not in outdated)
    round = view.round if workflow.converge and workflow.converge.gate in kept else 1
    journal.record.state.lock = lock_mode(workflow)
    with journal.transaction():
        journal.drop_items(journal.nodes.keys() - kept - unfinished)
        for item in list(journal.items.values()):
            if item.node in unfinished and item.status in ("failed", "cancelled"):
                journal.reset(item.id)
        for id in journal.nodes.keys() - kept:
            journal.reset(id)
        if not (kept or any(item.status != "pending" for item in journal.items.values())):
            journal.drop_items(unfinished)
            journal.record.state.variables.clear()  # Nothing that could have read them is left.
        journal.redefine(workflow, resume.origin)
        if resume.inputs is not None:
            journal.bind(resume.inputs)
        journal.change(
            status="running", error=None, code=None, ended=None, notes=(), warnings=warnings, round=round
        )
        journal.begin(actor, resumed=True)
        for text in resume.warnings:
            journal.report(None, "warning", text)


def _check_same_run(record: RunRecord, before: Workflow, after: Workflow) -> None:
    """A run keeps its name, by which grants and policies know it, and the folder that it has worked in."""
    if after.name != before.name:
        key = "name"
    elif after.worktree != before.worktree and record.state.location:
        key = "worktree"
    else:
        return
    raise Refusal(
        "not_resumable",
        f"The run {record.view.id} cannot be resumed, because `{key}` was edited in {before.name}.",
        f"Undo that edit, or start a new run with `keelson-mcp workflow run {after.name}`.",
    )


def _given(bound: Json, workflow: Workflow, origin: Origin) -> Json:
    """The inputs that the caller gave, without those that were filled in from defaults."""
    given = origin.given
    if given is None:
        defaults = {name: spec.default for name, spec in workflow.inputs.items()}
        given = [name for name, value in bound.items() if value != defaults.get(name)]
    return {name: value for name, value in bound.items() if name == "ARGUMENTS" or name in given}


def _describe_edit(path: str, before: Workflow, after: Workflow, reuse: Reuse, inputs_changed: bool) -> str:
    groups = {
        "Changed": ["the inputs"] * inputs_changed + [id for id in after.by_id if id in reuse.edited],
        "Removed": [id for id in before.by_id if id not in after.by_id],
        "Not reused": [id for id in after.by_id if id not in reuse.kept],
    }
    lists = (f" {label}: {_some(ids)}." for label, ids in groups.items() if ids)
    return f"The workflow was edited, so the run resumed with {path} as it is now.{''.join(lists)}"


def _some(ids: Sequence[str]) -> str:
    return ", ".join(ids[:MAX_NAMED]) + (f" and {len(ids) - MAX_NAMED} more" if ids[MAX_NAMED:] else "")

"""How schedules appear in `workflow schedule list`, `status` and `doctor`."""

from collections.abc import Iterator
from dataclasses import asdict

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.feature import Finding
from keelson_mcp.features.schedules.trigger import Trigger
from keelson_mcp.system.plural import count


def describe(trigger: Trigger) -> Json:
    run, progress = trigger.latest_run(), trigger.progress
    return {key: value for key, value in vars(trigger.schedule).items() if key != "env"} | {
        "next": progress.due,
        "last_run": run and {"id": run.id, "status": run.status, "started": run.started},
        "error": progress.failure,
        "missed": progress.missed,
        "findings": [asdict(finding) for finding in findings(trigger)],
    }


def findings(trigger: Trigger) -> Iterator[Finding]:
    schedule, progress, run = trigger.schedule, trigger.progress, trigger.latest_run()
    name, failure = f"The schedule {schedule.id} of {schedule.workflow}", progress.failure
    try:
        trigger.resolve()
    except Refusal as refusal:
        fix = refusal.remedy or f"Correct that, or run `keelson-mcp workflow schedule remove {schedule.id}`."
        yield Finding("problem", f"{name} cannot run. {refusal.message}", fix)
        failure = None if failure and refusal.message in failure else failure
    if trigger.fault:
        yield Finding(
            "problem", f"{name} has stopped. {trigger.fault}", "It continues once that is corrected."
        )
    if failure:
        shown = f"`keelson-mcp workflow status {run.id}` shows it. " if run and run.status == "failed" else ""
        yield Finding("problem", f"{name} failed. {failure}", f"{shown}A run that succeeds clears this.")
    if run and run.despite:
        from keelson_mcp.features.workflows.engine.views import describe_failures

        failures = describe_failures([node for node in run.nodes if node.failure])
        yield Finding("note", f"{name}: {failures}", f"`keelson-mcp workflow status {run.id}` shows it.")
    if run and run.pauses:
        fix = f"Answer with {run.pauses[0].command(run)}."
        yield Finding("note", f"{name} starts no run until its run {run.id} is answered.", fix)
    elif trigger.waiting:
        yield Finding("note", f"{name} is due, and waits. {trigger.waiting}")
    if progress.missed:
        yield Finding("note", f"{name} missed {count(progress.missed, 'run')}. {progress.missed_why}")

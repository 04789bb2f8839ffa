"""`workflow schedule`: run workflows at set times, or when files change."""

import time
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, local_time, note, say, table
from keelson_mcp.cli.workflow_inputs import parse_inputs
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

app = typer.Typer(name="schedule", help="Run workflows at set times, or when files change.")


@app.command()
def add(
    name: Annotated[str, typer.Argument(help="A name from `workflow list`.")],
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help="Such as '30 9 * * mon-fri'.")] = None,
    timezone: Annotated[
        str | None, typer.Option(metavar="ZONE", help="For --cron. By default, yours.")
    ] = None,
    on_change: Annotated[str | None, typer.Option(metavar="GLOB", help="Such as 'src/**/*.py'.")] = None,
    arguments: Annotated[str, typer.Option(metavar="TEXT", help="Free text, for $ARGUMENTS.")] = "",
    input: Annotated[list[str] | None, typer.Option(metavar="K=V", help="Set an input. Repeatable.")] = None,
    provider: Annotated[str | None, typer.Option(metavar="ID", help="Use it in every model node.")] = None,
) -> None:
    """Schedule a workflow in this project."""
    inputs, timezone = parse_inputs(input or []), timezone or (_local_zone() if cron else None)
    with HostClient() as host:
        added = host.request(
            "schedule_add",
            name=name,
            cron=cron,
            timezone=timezone,
            on_change=on_change,
            arguments=arguments,
            inputs=inputs,
            provider=provider,
        )

    def render() -> None:
        say(f"Added the schedule {added['id']}: {added['workflow']} runs on {_when(added)}.")
        if cron:
            say(f"Its first run is at {local_time(added['next'], '%Y-%m-%d %H:%M %Z')}.")
        else:
            say(f"The glob matches {count(added['files'], 'file')} now.")
        if not host.is_persistent:
            note("It needs a running host. `keelson-mcp service install` starts one at each login.")

    emit(added, render)


@app.command("list")
def list_schedules() -> None:
    """List the schedules of every project, with their missed and failed runs."""
    found = request("schedule_list")
    emit(found, lambda: render_schedules(found["schedules"]))


@app.command()
def remove(name: Annotated[str, typer.Argument(help="A schedule's id, or its workflow's name.")]) -> None:
    """Remove a schedule. A run that it has started continues."""
    removed = request("schedule_remove", name=name)
    emit(removed, f"Removed the schedule {removed['id']} of {removed['workflow']}.")


def render_schedules(schedules: list[Json]) -> None:
    rows = [
        (s["id"], s["workflow"], _when(s), s["next"] and local_time(s["next"]), _last(s), s["checkout"])
        for s in schedules
    ]
    empty = "No schedules yet. Add one with `keelson-mcp workflow schedule add NAME --cron EXPR`."
    table(["schedule", "workflow", "on", "next", "last run", "in"], rows, empty)
    render_findings([finding for schedule in schedules for finding in schedule["findings"]])


def render_findings(findings: list[Json]) -> None:
    for finding in findings:
        color = "red" if finding["status"] == "problem" else "yellow"
        say(f"\n{finding['message']}\n{finding['fix']}".rstrip(), color=color)


def _when(schedule: Json) -> str:
    if schedule["cron"]:
        return f"{schedule['cron']} ({schedule['timezone']})"
    return f"changes to {schedule['on_change']}"


def _last(schedule: Json) -> str | None:
    if run := schedule["last_run"]:
        return f"{local_time(run['started'])} {run['status']}"
    return "failed" if schedule["error"] else None


def _local_zone() -> str:
    from tzlocal import get_localzone_name

    try:
        name = get_localzone_name()
    except LookupError:  # The system's settings disagree.
        name = ""
    if not name and (time.timezone or time.daylight):
        remedy = "Give --timezone a name such as Europe/Paris."
        raise Refusal("bad_arguments", "The name of this machine's time zone cannot be found.", remedy)
    return name or "UTC"

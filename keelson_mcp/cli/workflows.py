"""Workflows and their runs. A run belongs to the host: these commands only start, watch and answer it."""

import os
import time
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import as_json, emit, emit_error, note, say, table
from keelson_mcp.cli.runs import conclude, follow, report_on, show
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="List, check, run and answer workflows.")

Id = Annotated[str, typer.Argument(help="The run's id, or its start.")]


@app.command("list")
def list_workflows() -> None:
    """List the workflows that can be run in this folder, and the files that cannot."""
    found = request("workflow_list")

    def render() -> None:
        rows = [(w["name"], w["scope"], w["description"].partition("\n")[0]) for w in found["workflows"]]
        table(["workflow", "from", "description"], rows)
        for problem in found["problems"]:
            note(f"\n{problem}")

    emit(found, render)


@app.command()
def validate(path: Annotated[Path, typer.Argument(help="A workflow file.")]) -> None:
    """Check a file, and show all of its errors."""
    report = request("workflow_validate", path=os.path.abspath(path))
    if not as_json.get():
        for warning in report["warnings"]:
            note(f"warning: {warning}")
    if report["errors"]:
        emit_error("invalid_workflow", "\n".join(report["errors"]), report)
        raise typer.Exit(1)
    emit(report, lambda: say(f"{report['name']} is valid, with {count(report['nodes'], 'node')}."))


@app.command()
def run(
    name: Annotated[str, typer.Argument(help="As `workflow list` shows it.")],
    arguments: Annotated[str, typer.Option(metavar="TEXT", help="Free text, for $ARGUMENTS.")] = "",
    input: Annotated[list[str] | None, typer.Option(metavar="K=V", help="An input. Repeat it.")] = None,
    provider: Annotated[str | None, typer.Option(metavar="ID", help="For every model node.")] = None,
) -> None:
    """Run a workflow in this folder, until it ends or needs an answer."""
    inputs = _inputs(input or [])
    with HostClient() as link:
        started = link.request(
            "workflow_run", name=name, arguments=arguments, inputs=inputs, provider=provider
        )
        conclude(follow(link, started["id"]))


@app.command()
def status(id: Annotated[str | None, typer.Argument(help="A run's id, or its start.")] = None) -> None:
    """Show one run, or list the latest."""
    if id is not None:
        found = request("workflow_status", id=id)
        emit(found, lambda: report_on(found))
    else:
        list_runs()


@app.command("runs")
def list_runs() -> None:
    """List the latest runs, of every project."""
    found = request("workflow_runs")
    rows = [(r["id"], r["workflow"], r["status"], _when(r["started"]), r["checkout"]) for r in found["runs"]]
    headers = ["run", "workflow", "status", "started", "in"]
    emit(found, lambda: table(headers, rows) if rows else say("Nothing has been run yet."))


@app.command()
def respond(
    id: Id,
    approve: Annotated[bool, typer.Option("--approve", help="Let the run go on.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Fail the node, or run its on_reject.")] = False,
    text: Annotated[str, typer.Option(help="Becomes the node's output, or the reason.")] = "",
    node: Annotated[str | None, typer.Option(metavar="ID", help="Which, if several nodes wait.")] = None,
) -> None:
    """Answer an approval, and wait until the run ends or needs another answer."""
    if approve == reject:
        raise Refusal("bad_arguments", "An answer is one decision.", "Give --approve or --reject.")
    with HostClient() as link:
        decision = "approve" if approve else "reject"
        answered = link.request("workflow_respond", id=id, decision=decision, text=text, node=node)
        conclude(follow(link, answered["id"]))


@app.command()
def resume(id: Id) -> None:
    """Go on with a failed or cancelled run. Nodes that succeeded are not run again."""
    with HostClient() as link:
        conclude(follow(link, link.request("workflow_resume", id=id)["id"]))


@app.command()
def cancel(id: Id) -> None:
    """Stop a run and its processes. Uncommitted work is kept."""
    found = request("workflow_cancel", id=id)
    emit(found, lambda: show(found))


@app.command()
def lease(
    purpose: Annotated[str, typer.Argument(help="What the workspace is for.")],
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="By default, a new one.")] = None,
) -> None:
    """Make a git worktree of this project with its dependencies installed, and print its path."""
    made = request("workflow_lease", purpose=purpose, branch=branch)
    for remark in made["notes"]:
        note(remark)
    emit(made, lambda: say(made["path"]))


@app.command()
def leases() -> None:
    """List the leased workspaces."""
    found = request("workflow_leases")
    rows = [(each["id"], each["branch"], each["path"], each["purpose"]) for each in found["leases"]]
    headers = ["lease", "branch", "path", "purpose"]
    emit(found, lambda: table(headers, rows) if rows else say("No workspace is leased."))


@app.command()
def release(id: Annotated[str, typer.Argument(help="The lease's id.")]) -> None:
    """Give a workspace back. Uncommitted work is kept."""
    released = request("workflow_release", id=id)
    emit(released, lambda: say("\n".join(released["notes"]) or "Released."))


def _inputs(pairs: list[str]) -> dict[str, str]:
    inputs: dict[str, str] = {}
    for key, equals, value in (pair.partition("=") for pair in pairs):
        if not (key and equals):
            raise Refusal("bad_arguments", f"--input {key + equals + value!r} is not K=V.")
        if key in inputs:
            raise Refusal("bad_arguments", f"--input {key} is given twice.", "Write a list as JSON.")
        inputs[key] = value
    return inputs


def _when(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))

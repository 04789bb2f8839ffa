"""`workflow`: list, validate and run workflows. Runs belong to the host, and outlive these commands."""

import os
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli import schedule, workflow_logs
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import as_json, emit, emit_error, local_time, note, table
from keelson_mcp.cli.workflow_inputs import parse_inputs
from keelson_mcp.cli.workflow_runs import finish, follow, outcome, show_run, show_with_reason
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

app = typer.Typer(name="workflow", help="List, validate and run workflows.")
app.add_typer(schedule.app, no_args_is_help=True)

Id = Annotated[str, typer.Argument(help="The run's id, or a prefix of it.")]


@app.command("list")
def list_workflows() -> None:
    """List this folder's workflows, and any invalid files."""
    found = request("workflow_list")

    def render() -> None:
        rows = [(w["name"], w["scope"], w["description"].partition("\n")[0]) for w in found["workflows"]]
        table(["workflow", "from", "description"], rows)
        for problem in found["problems"]:
            note(f"\n{problem}")

    emit(found, render)


@app.command()
def validate(
    path: Annotated[Path, typer.Argument(help="A workflow file.")],
    provider: Annotated[str | None, typer.Option(metavar="ID", help="Check for a run with it.")] = None,
) -> None:
    """Check a file. Shows its errors, and the providers, tools and programs that a run here would lack."""
    report = request("workflow_validate", path=os.path.abspath(path), provider=provider)
    if not as_json.get():
        for warning in report["warnings"]:
            note(f"warning: {warning}")
    if report["errors"]:
        emit_error("invalid_workflow", "\n".join(report["errors"]), report)
        raise typer.Exit(1)
    emit(report, f"{report['name']} is valid, with {count(report['nodes'], 'node')}.")


@app.command()
def run(
    name: Annotated[str, typer.Argument(help="A name from `workflow list`.")],
    arguments: Annotated[str, typer.Option(metavar="TEXT", help="Free text, for $ARGUMENTS.")] = "",
    input: Annotated[list[str] | None, typer.Option(metavar="K=V", help="Set an input. Repeatable.")] = None,
    provider: Annotated[str | None, typer.Option(metavar="ID", help="Use it in every model node.")] = None,
) -> None:
    """Run a workflow in this folder. The command waits until the run ends or needs an answer."""
    inputs = parse_inputs(input or [])
    with HostClient() as host:
        started = host.request(
            "workflow_run", name=name, arguments=arguments, inputs=inputs, provider=provider
        )
        finish(follow(host, started["id"]))


@app.command()
def rerun(
    id: Id,
    input: Annotated[list[str] | None, typer.Option(metavar="K=V", help="Change an input.")] = None,
) -> None:
    """Start a new run with an earlier run's inputs, in its project. The workflow's file is read again."""
    inputs = parse_inputs(input or [])
    with HostClient() as host:
        finish(follow(host, host.request("workflow_rerun", id=id, inputs=inputs)["id"]))


app.command()(workflow_logs.logs)


@app.command()
def status(id: Annotated[str | None, typer.Argument(help="A run's id, or a prefix of it.")] = None) -> None:
    """Show one run, or list the latest."""
    if id is not None:
        found = request("workflow_status", id=id)
        emit(found, lambda: show_with_reason(found))
    else:
        list_runs()


@app.command("runs")
def list_runs() -> None:
    """List every project's latest and unfinished runs."""
    found = request("workflow_runs")
    rows = [
        (r["id"], r["workflow"], outcome(r), local_time(r["started"]), r["checkout"]) for r in found["runs"]
    ]
    headers = ["run", "workflow", "status", "started", "in"]
    emit(found, lambda: table(headers, rows, "Nothing has been run yet."))


@app.command()
def respond(
    id: Id,
    approve: Annotated[bool, typer.Option("--approve", help="Let the run continue.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Fail the node, or run its on_reject.")] = False,
    text: Annotated[str, typer.Option(help="Becomes the node's output, or the reason.")] = "",
    node: Annotated[str | None, typer.Option(metavar="ID", help="The node, if several are waiting.")] = None,
) -> None:
    """Answer a run's approval. The command waits until the run ends or needs another answer."""
    if approve == reject:
        raise Refusal("bad_arguments", "Give --approve or --reject, but not both.")
    with HostClient() as host:
        decision = "approve" if approve else "reject"
        answered = host.request("workflow_respond", id=id, decision=decision, text=text, node=node)
        finish(follow(host, answered["id"]))


@app.command()
def resume(id: Id) -> None:
    """Resume a failed or cancelled run. It reruns what failed or was edited, and all after that."""
    with HostClient() as host:
        finish(follow(host, host.request("workflow_resume", id=id)["id"]))


@app.command()
def cancel(id: Id) -> None:
    """Stop a run and its processes. Uncommitted work is kept."""
    found = request("workflow_cancel", id=id)
    emit(found, lambda: show_run(found))


@app.command()
def lease(
    purpose: Annotated[str, typer.Argument(help="What the workspace is for.")],
    branch: Annotated[str | None, typer.Option(metavar="NAME", help="By default, a new one.")] = None,
) -> None:
    """Create a git worktree of this project and print its path. Its dependencies are installed."""
    leased = request("workflow_lease", purpose=purpose, branch=branch)
    for text in leased["notes"]:
        note(text)
    emit(leased, leased["path"])


@app.command()
def leases() -> None:
    """List the leased workspaces."""
    found = request("workflow_leases")
    rows = [(each["id"], each["branch"], each["path"], each["purpose"]) for each in found["leases"]]
    headers = ["lease", "branch", "path", "purpose"]
    emit(found, lambda: table(headers, rows, "No workspace is leased."))


@app.command()
def release(id: Annotated[str, typer.Argument(help="The lease's id.")]) -> None:
    """Release a leased workspace. Uncommitted work is kept."""
    released = request("workflow_release", id=id)
    emit(released, "\n".join(released["notes"]) or "Released.")

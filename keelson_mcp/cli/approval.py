"""`approval`: list and answer the calls that wait for the operator."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, local_time, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(name="approval", help="Approve or reject the calls that are waiting for you.")


@app.command("list")
def list_() -> None:
    """List the waiting calls and their arguments."""
    waiting = request("approval_list")["approvals"]
    emit(waiting, lambda: _show(waiting))


@app.command()
def resolve(
    id: Annotated[str, typer.Argument(help="An id from `approval list`.")],
    approve: Annotated[bool, typer.Option("--approve", help="Let the call run, once.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Deny the call.")] = False,
    reason: Annotated[str, typer.Option(help="Saved in the ledger, and shown to a rejected caller.")] = "",
) -> None:
    """Approve or reject a waiting call."""
    if approve == reject:
        raise Refusal("bad_arguments", "Give --approve or --reject, but not both.")
    resolved = request("approval_resolve", id=id, decision="approve" if approve else "reject", reason=reason)
    emit(resolved, f"{'Approved' if approve else 'Rejected'} {resolved['tool']}.")


def _show(waiting: list[Json]) -> None:
    for question in waiting:
        say(f"{question['id']}  {question['tool']}", bold=True)
        facts = {
            "caller": " → ".join(question["callers"]),
            "project": question["project"],
            "asked by": "; ".join(question["reasons"]),
            "findings": ", ".join(question["findings"]),
            "expires": local_time(question["expires"], "%X"),
        }
        for name, value in facts.items():
            if value:
                say(f"  {name:<10}{' '.join(value.split())}")
        for line in question["text"].splitlines():
            say(f"    {line}")
        say()
    how = "Answer with `keelson-mcp approval resolve ID --approve`, or `--reject`."
    say(how if waiting else "No call waits for an approval.")

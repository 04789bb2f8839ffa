"""`approval`: answering the calls that a policy holds back."""

from datetime import datetime
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer(help="Answer the calls that a policy asks about.")


@app.command("list")
def list_() -> None:
    """Show the calls that wait, with their arguments."""
    waiting = request("approval_list")["approvals"]
    emit(waiting, lambda: _show(waiting))


@app.command()
def resolve(
    id: Annotated[str, typer.Argument(help="From `approval list`.")],
    approve: Annotated[bool, typer.Option("--approve", help="Let the call run, once.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Deny it.")] = False,
    reason: Annotated[str, typer.Option(help="For the ledger, and for a rejected caller.")] = "",
) -> None:
    """Approve or reject a waiting call."""
    if approve == reject:
        raise Refusal("bad_arguments", "An answer is one decision.", "Give --approve or --reject.")
    settled = request("approval_resolve", id=id, decision="approve" if approve else "reject", reason=reason)
    emit(settled, lambda: say(f"{'Approved' if approve else 'Rejected'} {settled['tool']}."))


def _show(waiting: list[Json]) -> None:
    for question in waiting:
        say(f"{question['id']}  {question['tool']}", bold=True)
        facts = {
            "caller": " → ".join(question["callers"]),
            "project": question["project"],
            "asked by": "; ".join(question["reasons"]),
            "findings": ", ".join(question["findings"]),
            "expires": f"{datetime.fromisoformat(question['expires']).astimezone():%X}",
        }
        for name, value in facts.items():
            if value:
                say(f"  {name:<10}{' '.join(value.split())}")
        for line in question["text"].splitlines():
            say(f"    {line}")
        say()
    how = "Answer with `keelson-mcp approval resolve ID --approve`, or `--reject`."
    say(how if waiting else "No call waits for an approval.")

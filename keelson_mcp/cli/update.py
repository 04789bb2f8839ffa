"""`update`: fetch a server's newest version, and review the changes to its tools."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.cli.servers import Id
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

_COLORS = {"+": "green", "-": "red"}


def update(
    id: Id,
    diff: Annotated[bool, typer.Option("--diff", help="Show the changed tools. Fetch nothing.")] = False,
    accept: Annotated[
        bool, typer.Option("--accept", help="Accept the changed tools. Fetch nothing.")
    ] = False,
) -> None:
    """Update a server and show how its tools changed.

    A server that is not an npx or uvx package is only restarted and compared.
    """
    if diff and accept:
        raise Refusal("bad_arguments", "--accept shows the diff too.", "Give one or the other.")
    if diff or accept:
        review = request("accept_tools" if accept else "review_tools", id=id)
        emit(review, lambda: _render_review(id, review["changes"], accept))
    else:
        report = request("update_server", id=id)
        emit(report, lambda: _render_update(id, report))


def _render_update(id: str, report: Json) -> None:
    if package := report["package"]:
        for name, new in package["new"].items():
            old = (package["old"] or {}).get(name)
            say(f"{id}: {name} {_versions(old, new)}", bold=True)
        if carried := package["carried"]:
            more = ", …" if len(carried) > 5 else ""
            say(f"Kept {count(len(carried), 'file')} that it wrote: {', '.join(carried[:5])}{more}")
    else:
        say(f"{id} has no package that keelson-mcp fetches, so it was only restarted.")
    _render_changes(report["changes"])
    if not report["changes"]:
        say("Its tools are unchanged.")
    if withheld := report["withheld"]:
        say(f"\nWithheld until `keelson-mcp update {id} --accept`: {', '.join(withheld)}", color="yellow")


def _versions(old: str | None, new: str) -> str:
    if old is None:
        return new
    return f"{new} is the newest allowed" if old == new else f"{old} -> {new}"


def _render_review(id: str, changes: list[Json], accepted: bool) -> None:
    _render_changes(changes)
    tools = count(len({change["tool"] for change in changes}), "tool")
    if not changes:
        say(f"No tool of {id} has changed or is withheld.")
    elif accepted:
        say(f"\nAccepted {tools} of {id}.")
    else:
        say(f"\nTo accept {tools}, run `keelson-mcp update {id} --accept`.")


def _render_changes(changes: list[Json]) -> None:
    for change in changes:
        say(f"\n{change['kind']}: {change['tool']}", bold=True)
        for line in change["diff"].split("\n") if change["kind"] != "removed" else ():
            say(f"  {line}", color=_COLORS.get(line[0]))

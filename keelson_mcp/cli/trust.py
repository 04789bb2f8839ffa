"""`trust`: letting a project's `.keelson` folder count."""

import os
import sys
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import emit, note, say

app = typer.Typer()


@app.command()
def trust(
    folder: Annotated[str, typer.Argument(help="Any folder of the project.")] = ".",
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop trusting it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
) -> None:
    """Let a project's .keelson/config.toml and workflows count, and your servers run its code."""
    path = os.path.realpath(folder)
    with HostClient() as link:
        if revoke:
            link.request("distrust_project", path=path)
            emit({"path": path, "trusted": False}, lambda: say(f"{path} is no longer trusted."))
            return
        review = link.request("trust_review", path=path)
        if review["config"]:
            note(f"Its .keelson/config.toml says:\n\n{review['config'].rstrip()}\n")
        if sys.stdin.isatty() and not yes:
            typer.confirm("Trust this project?", abort=True, err=True)
        link.request("trust_project", path=path, sha256=review["sha256"])
    data = {"path": review["path"], "trusted": True, "servers": review["servers"]}
    emit(data, lambda: say(f"{review['path']} is trusted, until its config changes."))

"""`trust`: allow a project's `.keelson` folder to take effect."""

import os
import sys
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient
from keelson_mcp.cli.output import emit, note


def trust(
    folder: Annotated[str, typer.Argument(help="Any folder of the project.")] = ".",
    revoke: Annotated[bool, typer.Option("--revoke", help="Stop trusting it.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask, even on a terminal.")] = False,
) -> None:
    """Trust a project's config, workflows and code.

    Its .keelson/config.toml and workflows take effect, and your servers may run its code.
    """
    path = os.path.realpath(folder)
    with HostClient() as host:
        if revoke:
            host.request("distrust_project", path=path)
            emit({"path": path, "trusted": False}, f"{path} is no longer trusted.")
            return
        review = host.request("trust_review", path=path)
        if review["config"]:
            note(f"Its .keelson/config.toml says:\n\n{review['config'].rstrip()}\n")
        if sys.stdin.isatty() and not yes:
            typer.confirm("Trust this project?", abort=True, err=True)
        host.request("trust_project", path=path, sha256=review["sha256"])
    data = {"path": review["path"], "trusted": True, "servers": review["servers"]}
    emit(data, f"{review['path']} is trusted, until its config changes.")

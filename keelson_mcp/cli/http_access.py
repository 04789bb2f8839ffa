"""What a client needs to connect over HTTP or WebSocket: `token`, and `project add|list|remove`."""

import os
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, say, table

app = typer.Typer()
project = typer.Typer(help="Register the projects that ?project= may name.", no_args_is_help=True)
app.add_typer(project, name="project")


@app.command()
def token(
    rotate: Annotated[bool, typer.Option("--rotate", help="Replace it, and disconnect its clients.")] = False,
) -> None:
    """Print the bearer token for HTTP and WebSocket clients."""
    with HostClient() as link:
        if rotate:
            link.request("token_rotate")
        value = link.request("token_show")
    emit({"token": value}, lambda: say(value))


@project.command("add")
def add_project(
    folder: Annotated[str, typer.Argument(help="Any folder of the project.")] = ".",
    name: Annotated[str | None, typer.Option(help="By default, the name of its top folder.")] = None,
) -> None:
    """Let HTTP and WebSocket clients work in a project."""
    added = request("project_add", path=os.path.realpath(os.path.expanduser(folder)), name=name)
    emit(added, lambda: say(f"Registered {added['path']}. Add ?project={added['name']} to a client's URL."))


@project.command("list")
def list_projects() -> None:
    """List the registered projects."""
    listing = request("project_list")
    rows = [(found["name"], found["path"]) for found in listing["projects"]]
    empty = "No projects yet. Register one with `keelson-mcp project add FOLDER`."
    emit(listing, lambda: table(["name", "path"], rows) if rows else say(empty))


@project.command("remove")
def remove_project(name: str) -> None:
    """Forget a project, and disconnect the clients in it. Its files stay."""
    removed = request("project_remove", name=name)
    emit(removed, lambda: say(f"Forgot {name} ({removed['path']})."))

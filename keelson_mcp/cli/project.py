"""`project`: register the projects that HTTP and WebSocket clients may name with `?project=`."""

import os
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, table

app = typer.Typer(name="project", help="Register projects for HTTP and WebSocket clients.")


@app.command("add")
def add_project(
    folder: Annotated[str, typer.Argument(help="Any folder of the project.")] = ".",
    name: Annotated[str | None, typer.Option(help="By default, the name of its top folder.")] = None,
) -> None:
    """Let HTTP and WebSocket clients work in a project."""
    added = request("project_add", path=os.path.realpath(os.path.expanduser(folder)), name=name)
    emit(added, f"Registered {added['path']}. Add ?project={added['name']} to a client's URL.")


@app.command("list")
def list_projects() -> None:
    """List the registered projects."""
    listing = request("project_list")
    rows = [(found["name"], found["path"]) for found in listing["projects"]]
    empty = "No projects yet. Register one with `keelson-mcp project add FOLDER`."
    emit(listing, lambda: table(["name", "path"], rows, empty))


@app.command("remove")
def remove_project(name: Annotated[str, typer.Argument(help="A name from `project list`.")]) -> None:
    """Unregister a project and disconnect its clients. Its files are kept."""
    removed = request("project_remove", name=name)
    emit(removed, f"Forgot {name} ({removed['path']}).")

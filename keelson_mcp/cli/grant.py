"""`grant`: show or change what a server's sandbox allows."""

import os
from typing import Annotated

import typer

from keelson_mcp.cli.add import absolute_path
from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal


def grant(
    id: Annotated[str, typer.Argument(metavar="ID", help="The server's id.")],
    read: Annotated[list[str] | None, typer.Option(metavar="PATH", help="Let it read this.")] = None,
    write: Annotated[
        list[str] | None, typer.Option(metavar="PATH", help="Let it write this, such as '${project}'.")
    ] = None,
    network: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST", help="Let it reach a domain, '*.domain', host:port, or all."),
    ] = None,
    unix_sockets: Annotated[
        bool, typer.Option("--unix-sockets", help="Let it use unix sockets, which browsers need.")
    ] = False,
    create: Annotated[
        bool,
        typer.Option(
            "--create", help="Create a missing --write path: a folder if it ends in /, else a file."
        ),
    ] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Revoke the named access instead.")] = False,
    this_project: Annotated[
        bool, typer.Option("--this-project", help="Grant the paths only to callers in this project.")
    ] = False,
    decline: Annotated[
        bool, typer.Option("--decline", help="Keep the named access denied, and stop reporting it.")
    ] = False,
) -> None:
    """Show or change what a server's sandbox allows.

    A change applies from the server's next call. --read, --write and --network are repeatable. A path may
    name one credential file or folder.
    """
    names_any = read or write or network or unix_sockets
    errors = {
        "--revoke and --decline need a path, a host or --unix-sockets.": (revoke or decline)
        and not names_any,
        "--create needs a --write path to grant.": create and (revoke or not write),
        "--this-project is for granting paths only.": this_project and (network or unix_sockets or decline),
    }
    if message := next((message for message, applies in errors.items() if applies), None):
        raise Refusal("bad_arguments", message, "See `keelson-mcp grant --help`.")
    result = request(
        "grant",
        id=id,
        read=[_grant_path(path) for path in read or ()],
        write=[_grant_path(path) for path in write or ()],
        network=network or [],
        unix_sockets=unix_sockets,
        revoke=revoke,
        create=create,
        decline=decline,
        project=os.getcwd() if this_project else None,
    )
    emit(result, lambda: _render(result))


def _grant_path(path: str) -> str:
    """Make a path absolute, and keep a trailing slash for --create."""
    absolute = absolute_path(path)
    return os.path.join(absolute, "") if path.endswith("/") else absolute


def _paths(sandbox: Json, access: str) -> list[str]:
    credentials = [f"{path} (credentials)" for path in sandbox[f"{access}_credentials"]]
    scoped = [f"{path} (for {folder})" for folder, own in sandbox["projects"].items() for path in own[access]]
    return [*sandbox[access], *credentials, *scoped]


def _render(result: Json) -> None:
    sandbox, network = result["sandbox"], result["sandbox"]["network"]
    say(f"The sandbox of {result['id']} {'now' if result['changed'] else 'is unchanged, and'} allows:")
    rows = {
        "read": _paths(sandbox, "read"),
        "write": ["its private home", *_paths(sandbox, "write")],
        "network": ["all"] if network is True else network or ["none"],
        "sockets": ["unix sockets"] if sandbox["unix_sockets"] else [],
        "declined": sandbox["declined"],
    }
    for label, values in rows.items():
        if values:
            say(f"  {label:9}{', '.join(values)}")
    for denial in result["denied"]:
        fix = f" To allow it, or with --decline to refuse it:\n  {denial['grant']}" if denial["grant"] else ""
        say(f"It was denied {denial['what']}.{fix}", color="yellow")

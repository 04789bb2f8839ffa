"""`grant`: what a server's sandbox allows."""

import os
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.cli.servers import anchored
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal

app = typer.Typer()


@app.command()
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
        bool, typer.Option("--unix-sockets", help="Let it have unix sockets, as a browser must.")
    ] = False,
    create: Annotated[
        bool,
        typer.Option("--create", help="Make a missing --write path: a folder if it ends in /, else a file."),
    ] = False,
    revoke: Annotated[bool, typer.Option("--revoke", help="Take these away instead.")] = False,
    this_project: Annotated[
        bool, typer.Option("--this-project", help="Grant the paths only to callers in this project.")
    ] = False,
    decline: Annotated[
        bool, typer.Option("--decline", help="Say no instead: they stay denied, and are not mentioned again.")
    ] = False,
) -> None:
    """Widen or narrow a server's sandbox, from its next call on. With no option, show it.

    --read, --write and --network may be repeated. A path may be one credential file or folder.
    """
    names_any = read or write or network or unix_sockets
    faults = {
        "--revoke and --decline need something to name.": (revoke or decline) and not names_any,
        "--create needs a --write path to grant.": create and (revoke or not write),
        "--this-project is for granting paths only.": this_project and (network or unix_sockets or decline),
    }
    if message := next((message for message, applies in faults.items() if applies), None):
        raise Refusal("bad_arguments", message, "See `keelson-mcp grant --help`.")
    result = request(
        "grant",
        id=id,
        read=[_anchored(path) for path in read or ()],
        write=[_anchored(path) for path in write or ()],
        network=network or [],
        unix_sockets=unix_sockets,
        revoke=revoke,
        create=create,
        decline=decline,
        project=os.getcwd() if this_project else None,
    )
    emit(result, lambda: _render(result))


def _anchored(path: str) -> str:
    """The same place from any folder. A final slash stays, for --create."""
    whole = anchored(path)
    return os.path.join(whole, "") if path.endswith("/") else whole


def _render(result: Json) -> None:
    sandbox, network = result["sandbox"], result["sandbox"]["network"]
    say(f"The sandbox of {result['id']} {'now' if result['changed'] else 'is unchanged, and'} allows:")
    rows = {
        "read": sandbox["read"],
        "write": ["its private home", *sandbox["write"]],
        "network": ["all"] if network is True else network or ["none"],
        "sockets": ["unix sockets"] if sandbox["unix_sockets"] else [],
        "declined": sandbox["declined"],
    }
    for access in ("read", "write"):
        rows[access] = [
            *rows[access],
            *(f"{path} (credentials)" for path in sandbox[f"{access}_credentials"]),
            *(
                f"{path} (for {folder})"
                for folder, own in sandbox["projects"].items()
                for path in own[access]
            ),
        ]
    for label, values in rows.items():
        if values:
            say(f"  {label:9}{', '.join(values)}")
    for denial in result["denied"]:
        cure = (
            f" To allow it, or with --decline to refuse it:\n  {denial['grant']}" if denial["grant"] else ""
        )
        say(f"It was denied {denial['what']}.{cure}", color="yellow")

"""`remove`, `restart` and `logs`: the small commands that act on one server."""

from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import emit, note, say
from keelson_mcp.system.plural import count

Id = Annotated[str, typer.Argument(metavar="ID", help="The server's id. Its tools are mcp__<id>__<tool>.")]


def remove(id: Id) -> None:
    """Remove a server from the config. Its data is kept."""
    removed = request("remove_server", id=id)
    kept = f" Its data is still in {removed['kept']}." if removed["kept"] else ""
    emit(removed, f"Removed {id}.{kept}")


def restart(id: Id) -> None:
    """Restart a server and list its tools again."""
    restarted = request("restart_server", id=id)
    emit(restarted, f"Restarted {id}. {describe_tools(restarted['tools'])}")


def logs(
    id: Id, lines: Annotated[int, typer.Option("--lines", "-n", min=1, help="How many lines to show.")] = 100
) -> None:
    """Show the last lines that a server wrote to stderr."""
    log = request("server_logs", id=id, lines=lines)
    emit(log, lambda: say("\n".join(log["lines"])) if log["lines"] else note(f"{id} has logged nothing."))


def describe_tools(names: list[str]) -> str:
    return "\n  ".join([f"It has {count(len(names), 'tool')}{':' if names else '.'}", *names])

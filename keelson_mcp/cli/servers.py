"""`list`, and the small commands that act on one server, such as `disable` and `logs`."""

from typing import Annotated

import typer

from keelson_mcp.cli.connect import warn_of_codex
from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.system.plural import count

Id = Annotated[str, typer.Argument(metavar="ID", help="The server's id. Its tools are mcp__<id>__<tool>.")]


def list_() -> None:
    """List the servers, and whether this project has each. No server is started."""
    listing = request("list_servers")
    rows = [
        (row["id"], row["state"], row["tools"], "yes" if row["here"] else "no", row["runs"])
        for row in listing["servers"]
    ]
    empty = "No servers yet. Run `keelson-mcp import`, `keelson-mcp search TEXT` or `keelson-mcp add`."
    emit(listing, lambda: table(["server", "state", "tools", "here", "runs"], rows, empty))


def enable(id: Id) -> None:
    """Turn a disabled server on."""
    from keelson_mcp.features.agents.connect.hand_back import duplicate_warning

    done = request("enable_server", id=id, enabled=True)
    warning = duplicate_warning(keelson_home(), id)
    emit(done | {"warning": warning}, f"Enabled {id}." if done["changed"] else f"{id} is enabled already.")
    if warning:
        note(f"warning: {warning}")
    warn_of_codex()


def disable(id: Id) -> None:
    """Stop a server and take its tools from every agent. Its entry, data and secrets stay."""
    done = request("enable_server", id=id, enabled=False)
    emit(done, f"Disabled {id}." if done["changed"] else f"{id} is disabled already.")


def remove(id: Id) -> None:
    """Remove a server from the config. Its data is kept."""
    from keelson_mcp.features.agents.connect.hand_back import removal_warning

    removed = request("remove_server", id=id)
    warning = removal_warning(keelson_home(), id)
    kept = f" Its data is still in {removed['kept']}." if removed["kept"] else ""
    emit(removed | {"warning": warning}, f"Removed {id}.{kept}")
    if warning:
        note(f"warning: {warning}")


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

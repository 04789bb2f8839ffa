"""`serve`, `start` and `stdio`: the three ways to run the host."""

from contextlib import suppress
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import HostClient, home_path, start_host
from keelson_mcp.cli.output import emit, note
from keelson_mcp.cli.status import status
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal


def stdio(
    only: Annotated[
        str | None, typer.Option(metavar="ID", help="Serve one server, under its own tool names.")
    ] = None,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Serve only this profile.")] = None,
    agent: Annotated[str | None, typer.Option(metavar="NAME", help="Serve this agent's servers.")] = None,
) -> None:
    """Serve MCP on stdin and stdout. This is the command that agents run."""
    # `__main__` runs the shim before this module is imported, so only invalid arguments get here.
    message = "`stdio` accepts only `--only ID`, `--profile NAME` and `--agent NAME`, each at most once."
    raise Refusal("bad_arguments", message, "Leave the others out.")


def serve() -> None:
    """Run the host in the foreground until it is stopped."""
    from keelson_mcp import daemon

    def ready(info: Json) -> None:
        emit(info, f"Serving {info['home']} (pid {info['pid']}). Ctrl-C stops it.")

    with suppress(Refusal), HostClient(start=False) as host:
        servers = host.request("overview").get("servers", ())
        running = ", ".join(server["key"] for server in servers if server["state"] == "running")
        if running and not host.is_persistent:
            note(f"Taking over from the running host restarts {running}. `start` restarts nothing.")
    daemon.run(home_path(), persistent=True, ready=ready)


def start() -> None:
    """Run the host in the background until it is stopped. A host that is already running is kept."""
    start_host()
    status()

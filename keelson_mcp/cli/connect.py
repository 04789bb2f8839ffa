"""`connect` and `disconnect`: add the host to coding agents' configs, and remove it again."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from keelson_mcp.cli.host_client import HostClient, home_path, keelson_home, request, start_host
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.stdio import host_launcher, startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection

Choice = Literal["claude", "codex", "copilot", "all"]
_CACHE_WAIT_SECONDS = 10


def connect(
    client: Annotated[Choice | None, typer.Argument(help="The agent, or all installed ones.")] = None,
    local: Annotated[bool, typer.Option("--local", help="Connect only in this project.")] = False,
    http: Annotated[bool, typer.Option("--http", help="Use HTTP, and keep the host running.")] = False,
    replace: Annotated[
        bool,
        typer.Option("--replace", help="Remove the agent's own entry for each imported server that works."),
    ] = False,
    profile: Annotated[str | None, typer.Option(metavar="NAME", help="Give it only this profile.")] = None,
    no_profile: Annotated[bool, typer.Option("--no-profile", help="Remove the profile that it has.")] = False,
    builtins: Annotated[
        str, typer.Option(metavar="GROUPS", help="Also list these to all agents: any of mem,code,workflow.")
    ] = "",
    catalog: Annotated[
        Literal["full", "search"] | None, typer.Option(help="List every tool, or have all agents search.")
    ] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show which agents are connected.")] = False,
) -> None:
    """Register the host in a coding agent. The agent's permission rules are carried over."""
    from keelson_mcp.features.agents.connect.supported_agents import is_installed
    from keelson_mcp.settings.base import AGENTS, BUILTIN_GROUPS

    groups = builtins.replace(",", " ").split()
    if unknown := [group for group in groups if group not in BUILTIN_GROUPS]:
        remedy = "Write any of `--builtins mem,code,workflow`."
        raise Refusal("bad_arguments", f"There is no group of built-in tools {unknown[0]!r}.", remedy)
    if profile == "" or (profile and no_profile):
        raise Refusal("bad_arguments", "Give --profile with a name, or --no-profile.")
    if listing and not (local or http or replace or profile or no_profile or groups or catalog):
        _list(client)
        return
    if listing or client is None:
        remedy = "Write `keelson-mcp connect claude|codex|copilot|all`, or `keelson-mcp connect --list`."
        raise Refusal("bad_arguments", "Name a client, or give --list alone.", remedy)
    clients = [each for each in AGENTS if is_installed(each, os.environ)] if client == "all" else [client]
    if not clients:
        remedy = "Name one to connect it anyway, as in `keelson-mcp connect claude`."
        raise Refusal("unknown_client", "Neither Claude Code, Codex nor Copilot is installed.", remedy)
    folder, url = os.getcwd(), _serve_http(local) if http else ""
    report = request(
        "connect",
        clients=clients,
        program=_program(),
        folder=folder,
        local=local,
        url=url,
        replacing=replace,
        profile="" if no_profile else profile,
        builtins=groups,
        catalog=catalog,
    )
    if not http:
        _wait_for_startup_cache(
            folder, [Selection(None, c["client"], c["profile"]) for c in report["clients"]]
        )
    emit(report, lambda: _render_connected(report))


def disconnect(
    client: Annotated[Choice, typer.Argument(help="The agent to disconnect.")] = "all",
    server: Annotated[
        str | None, typer.Option(metavar="ID", help="Only hand this server back, and disable it here.")
    ] = None,
) -> None:
    """Undo `connect` in every project. The server entries that --replace removed are restored."""
    import asyncio

    from keelson_mcp.features.agents.connect import leftovers
    from keelson_mcp.settings.base import AGENTS

    if server is not None:
        _hand_back(server, client)
        return
    home, clients = keelson_home(), list(AGENTS) if client == "all" else [client]
    try:
        report = request("disconnect", clients=clients)
    except Refusal as refusal:
        if refusal.code != "bad_config":
            raise
        from keelson_mcp.features.agents.connect import offline_disconnect

        note(f"Continuing without a host. {refusal.message}")
        report = asyncio.run(offline_disconnect.disconnect(home, clients, os.environ))
    folder = Path(host_launcher.working_folder() or "/")
    report |= asdict(leftovers.find(home, os.environ, folder, clients, report["clients"]))
    emit(report, lambda: _render_disconnected(report))
    if report["registered"]:
        raise typer.Exit(1)


def _hand_back(id: str, client: Choice) -> None:
    if client != "all":
        remedy = f"Write `keelson-mcp disconnect --server {id}`."
        raise Refusal("bad_arguments", "A server goes back to all the clients that it came from.", remedy)
    report = request("hand_back_server", id=id)
    lines = [f"Put the server {row['name']!r} back in {row['file']}" for row in report["restored"]]
    lines += report["data"] + report["notes"]
    if report["disabled"]:
        lines.append(f"{id} is now disabled in the host, for every agent, so that it does not run twice.")
    emit(report, "\n".join([*lines, "Restart any agent that is open."]))


def _list(client: Choice | None) -> None:
    """Show each agent's state, without starting a host."""
    from keelson_mcp.features.agents.connect.health import check_connections

    url = None
    with suppress(Refusal), HostClient(start=False) as host:
        url = host.request("overview")["url"]
    connections = check_connections(keelson_home(), os.environ, Path.cwd(), url)
    rows = [asdict(each) for each in connections if client in (None, "all", each.client)]
    emit({"clients": rows}, lambda: _render_list(rows))


def warn_of_codex() -> None:
    """Warn if new servers need variables that Codex, as it was connected, does not pass on."""
    from keelson_mcp.features.agents.connect.health import codex_warnings

    try:
        for line in codex_warnings(keelson_home(), os.environ):
            note(line)
    except Refusal as refusal:  # The servers were added regardless.
        note(str(refusal))


def _program() -> list[str]:
    """This program, by the path used to run it. A symlink such as pipx's survives an upgrade."""
    path = os.path.abspath(sys.argv[0])
    return [path] if os.path.basename(path) == "keelson-mcp" else [sys.executable, "-P", "-m", "keelson_mcp"]


def _wait_for_startup_cache(folder: str, selections: list[Selection]) -> None:
    """Wait for the host to save its startup cache, which it does after this command disconnects.

    Without the cache, an agent's first turn may start before it has the tools.
    """
    home, deadline = home_path(), time.monotonic() + _CACHE_WAIT_SECONDS
    for selection in selections:
        while not startup_cache_file.load(home, folder, selection) and time.monotonic() < deadline:
            time.sleep(0.02)


def _serve_http(local: bool) -> str:
    start_host()
    with HostClient() as host:
        overview = host.request("overview")
        if not overview["url"]:
            message = f"The host does not serve HTTP. {overview['url_error'] or '`[http]` turns it off.'}"
            raise Refusal("no_http", message, "Or connect without --http.")
        query = f"?project={host.request('project_add', path=os.getcwd())['name']}" if local else ""
    return f"{overview['url']}/api/mcp{query}"


def _render_connected(report: Json) -> None:
    for client in report["clients"]:
        name = client["client"] + (f" in {client['project']}" if client["project"] else "")
        say(f"Connected {name}." if client["files"] else f"{name} is connected already.", bold=True)
        if client["profile"]:
            say(f"  It has the profile {client['profile']!r}.")
        for file in client["files"]:
            say(f"  Wrote {file}")
        for row in client["replaced"]:
            say(f"  Took out the server {row['name']!r}; the host serves it as {row['id']!r}.")
        for row in client["kept"]:
            say(f"  Kept the server {row['name']!r} in {row['file']}. {row['reason']}", color="yellow")
        for line in client["notes"]:
            say(f"  {line}", color="yellow")
        say(f"  {client['context']['summary']}")
    for offer in {client["context"]["offer"] for client in report["clients"]} - {""}:
        say(offer, color="yellow")
    for line in report.get("data", []):  # A host of an older version sends none.
        say(line)
    if failing := ", ".join(map(repr, report["failing"])):
        say(f"Not working yet: {failing}. `keelson-mcp doctor` says why.", color="yellow")
    for id, reason in report.get("not_tried", {}).items():
        say(f"Not tried: {id!r}. {reason}", color="yellow")
    if report["clients"][0]["http"]:
        say("The host runs until it is stopped. After that, or a reboot, run `keelson-mcp start`.")
    say("Restart any agent that is open. `keelson-mcp disconnect` undoes this.")


def _render_disconnected(report: Json) -> None:
    left = {row["client"] for row in report["registered"]}
    if gone := ", ".join(client for client in report["clients"] if client not in left):
        say(f"Disconnected {gone}.")
    elif not left:
        say("`keelson-mcp connect` has left nothing to undo.")
    for row in report["restored"]:
        say(f"  Put the server {row['name']!r} back in {row['file']}")
    for line in report.get("data", []):
        say(f"  {line}")
    for line in report["notes"] + report["unchecked"]:
        say(f"  {line}", color="yellow")
    for row in report["registered"]:
        say(f"{row['client']} still has the host, as {row['key']} in {row['file']}", color="red")
    for row in report["missing"]:
        say(f"The server {row['name']!r} is not in {row['file']}, where it came from.", color="yellow")
    if left or report["missing"]:
        say(
            "This home has no record of that change. If another home made the change, such as the one "
            "that a backup replaced, run `KEELSON_HOME=THAT-HOME keelson-mcp disconnect`. Otherwise edit "
            f"those files by hand; the imported servers are in {keelson_home().config}."
        )


def _render_list(rows: list[Json]) -> None:
    cells = [(r["client"], r["state"], r["transport"], r["project"], r["file"]) for r in rows]
    table(["client", "state", "transport", "only in", "file"], cells)
    for row in rows:
        if row["problem"]:
            say(f"\n{row['client']}: {row['problem']} {row['fix']}", color="red")

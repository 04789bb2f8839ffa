"""The host's life: stdio, serve, start, stop, status."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from keelson_mcp.cli import ribs
from keelson_mcp.cli.host_client import HostClient, keelson_home, launching
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.cli.stopping import stop_host
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.transports.stdio import host_launcher

app = typer.Typer()


@app.command()
def stdio(
    only: Annotated[
        str | None, typer.Option(metavar="ID", help="Serve one server, under its own tool names.")
    ] = None,
) -> None:
    """Speak MCP on stdin and stdout. Register this in your agents."""
    # `__main__` runs the shim before this module is imported, so only a misplaced word leads here.
    raise Refusal("bad_arguments", "`stdio` takes no option but one `--only ID`.", "Leave the others out.")


@app.command()
def serve() -> None:
    """Run the host in the foreground, until it is stopped."""
    from keelson_mcp import daemon

    def ready(host: Json) -> None:
        emit(host, lambda: say(f"Serving {host['home']} (pid {host['pid']}). Ctrl-C stops it."))

    with suppress(Refusal), HostClient(start=False) as link:
        report = link.request("overview")
        running = [server["key"] for server in report.get("servers", ()) if server["state"] == "running"]
        if running and not link.host_is_persistent:
            note(
                f"Taking over from the running host restarts {', '.join(running)}. `start` restarts nothing."
            )
    daemon.run(host_launcher.home_path(os.environ), persistent=True, ready=ready)


@app.command()
def start() -> None:
    """Start the host in the background, or keep the running one, until it is stopped."""
    with launching():
        host_launcher.start_host(host_launcher.home_path(os.environ), persistent=True)
    status()


@app.command()
def stop() -> None:
    """Stop the host and its servers, and wait until they are gone."""
    pid = stop_host()
    text = "No host is running." if pid is None else f"Stopped the host (pid {pid})."
    emit({"stopped": pid is not None, "pid": pid}, lambda: say(text))


@app.command()
def status() -> None:
    """Show the host, its servers and their confinement. Starts nothing."""
    try:
        with HostClient(start=False) as link:
            report = link.request("overview")
    except Refusal as refusal:
        if refusal.code == "no_host" and (fault := _config_fault()):
            raise Refusal("no_host", f"No host is running, and none can start. {fault}") from None
        raise
    emit(report, lambda: _render(report))


def _config_fault() -> Refusal | None:
    from keelson_mcp.settings.loader import read_config

    try:
        read_config(keelson_home().config)
    except Refusal as fault:
        return fault
    return None


def _render(report: Json) -> None:
    say(f"keelson-mcp {report['version']} is running (pid {report['pid']}).", bold=True)
    kernel = report["kernel"]
    sandbox = f"none: {kernel['lacks']}" if kernel["lacks"] else f"Landlock ABI {kernel['abi']} and seccomp"
    endpoint = report["url"] and f"{report['url']}/api/mcp"
    for label, value in {"home": report["home"], "url": endpoint, "sandbox": sandbox}.items():
        if value:
            say(f"{label:9}{value}")
    if ledger := report.get("ledger"):
        bound = ledger["max_mb"]
        say(f"{'ledger':9}{f'the oldest rows are pruned past {bound} MB' if bound else 'every row is kept'}")
        if ledger["error"]:
            say(f"\n{ledger['error']}", color="red")
    if error := report.get("url_error"):
        say(f"\nHTTP and WebSocket are off. {error}", color="yellow")
    if error := report["config"]["error"]:
        say(f"\nThe last good config is in use. {error}", color="red")
    if error := (report["project"] or {}).get("error"):
        say(f"\n{error}", color="yellow")
    if error := (report["telemetry"] or {}).get("error"):
        say(f"\n{error}", color="red")
    say()
    if installed := report.get("ribs"):
        ribs.render(installed)
        for rib in installed:
            for process in rib["processes"]:
                _render_process(f"{rib['id']} (pid {process['pid']})", process["enforcement"])
        say()
    if not (servers := report.get("servers")):
        say("No servers yet. Add one with `keelson-mcp add ID -- COMMAND`.")
        return
    rows = [(s["key"], s["state"], s["tools"], _confinement(s)) for s in servers]
    table(["server", "state", "tools", "sandbox"], rows)
    for server in servers:
        container = server.get("container")
        if container:
            _render_container(server["id"], container)
        for process in (link for link in server["processes"] if "pid" in link and not container):
            _render_process(f"{server['id']} (pid {process['pid']})", process["enforcement"])
        for name, version in (server["package"] or {}).items():
            say(f"\n{server['id']} runs {name} {version}.")
        if withheld := server["withheld"]:
            advice = f"See `keelson-mcp update {server['key']} --diff`."
            say(f"\n{server['id']}: changed, and withheld: {', '.join(withheld)}. {advice}", color="yellow")
        if changed := server.get("changed"):
            advice = f"See `keelson-mcp update {server['key']} --diff`."
            say(f"\n{server['id']}: these tools changed: {', '.join(changed)}. {advice}", color="yellow")
        for denial in server["denied"]:
            cure = f" To allow it:\n  {denial['grant']}" if denial["grant"] else ""
            say(f"\nThe sandbox of {server['id']} denied {denial['what']}.{cure}", color="yellow")
        if server["error"]:
            say(f"\n{server['id']}: {server['error']}", color="red")


def _confinement(server: Json) -> str:
    if (server.get("container") or {}).get("confined"):
        return "container"
    return "remote" if server["sandbox"] is None else "on" if server["sandbox"] else "off"


def _render_container(id: str, container: Json) -> None:
    if container["confined"]:
        reads = "".join(f" It can read the credentials in {path}." for path in container["credentials"])
        say(f"\n{id} is confined by its container.{reads}")
    else:
        say(f"\n{id} is not confined: {'; '.join(container['openings'])}.", color="yellow")


def _render_process(name: str, enforcement: Json) -> None:
    if not enforcement["confined"]:
        say(f"\n{name} is not confined.", color="yellow")
        return
    say(f"\n{name} is confined.")
    kinds = ("files", "unix_sockets", "signals", "network")
    facts = {
        "limited": [kind.replace("_", " ") for kind in kinds if enforcement[kind]],
        "open": [kind.replace("_", " ") for kind in kinds if not enforcement[kind]],
        "reads": enforcement["read"],
        "writes": enforcement["write"],
        "hosts": enforcement["hosts"],
    }
    for label, values in facts.items():
        if values:
            say(f"  {label:9}{', '.join(values)}")

"""`status`: report on the host, its ribs and its servers."""

from keelson_mcp.cli.host_client import HostClient, keelson_home
from keelson_mcp.cli.output import emit, local_time, say, table
from keelson_mcp.cli.rib import render_ribs
from keelson_mcp.cli.schedule import render_findings, render_schedules
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal


def status() -> None:
    """Show the host, its servers and their sandboxes. This starts nothing."""
    try:
        with HostClient(start=False) as host:
            report = host.request("overview")
    except Refusal as refusal:
        if refusal.code == "no_host" and (error := _config_error()):
            raise Refusal("no_host", f"No host is running, and none can start. {error}") from None
        raise
    emit(report, lambda: _render(report))


def _config_error() -> Refusal | None:
    from keelson_mcp.settings.loader import read_config

    try:
        read_config(keelson_home().config)
    except Refusal as error:
        return error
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
        max_mb = ledger["max_mb"]
        policy = f"the oldest rows are pruned past {max_mb} MB" if max_mb else "every row is kept"
        say(f"{'ledger':9}{policy}")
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
    render_findings(report.get("stale_feeds", []))
    say()
    if schedules := report.get("schedules"):
        render_schedules(schedules)
        say()
    if installed := report.get("ribs"):
        render_ribs(installed)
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
        _render_server(server)


def _render_server(server: Json) -> None:
    id = server["id"]
    if container := server.get("container"):
        _render_container(id, container)
    for process in server["processes"]:
        if "pid" in process and not container:
            _render_process(f"{id} (pid {process['pid']})", process["enforcement"])
    for name, version in (server["package"] or {}).items():
        say(f"\n{id} runs {name} {version}.")
    for key, label in (("withheld", "changed, and withheld"), ("changed", "these tools changed")):
        if tools := ", ".join(server.get(key) or ()):
            say(f"\n{id}: {label}: {tools}. See `keelson-mcp update {server['key']} --diff`.", color="yellow")
    for denial in server["denied"]:
        fix = f" To allow it:\n  {denial['grant']}" if denial["grant"] else ""
        say(f"\nThe sandbox of {id} denied {denial['what']}.{fix}", color="yellow")
    if server["error"]:
        say(f"\n{id}: {server['error']}", color="red")
        say(f"  That was at {local_time(server['failed_at'], '%x %X')}.")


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

"""`doctor`: run the host's checks and the agents' checks, and print the findings."""

import os
from pathlib import Path

import typer

from keelson_mcp.cli.host_client import HostClient, keelson_home, time_limit
from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count
from keelson_mcp.transports.stdio import host_launcher

_CONNECT_SECONDS = 20
_DISK_REMEDY = "Check that it is mounted and healthy."
_COLORS = {"ok": None, "note": "yellow", "problem": "red"}


def doctor() -> None:
    """Find problems in your setup, and say how to fix each one.

    It checks the kernel, the config, the servers, the vault, the ledger and the connected agents.
    """
    from keelson_mcp.features.admin.doctor import CHECK_SECONDS
    from keelson_mcp.features.admin.doctor_checks import without_host
    from keelson_mcp.features.agents.doctor_checks import check_agents

    home = keelson_home()
    remedy = f"See {home.root / host_launcher.LOG}. If it is stuck, run `keelson-mcp stop`."
    try:
        with time_limit(_CONNECT_SECONDS, "The host", remedy):
            host = HostClient()
        with host, time_limit(CHECK_SECONDS + 10, "The host", remedy):
            checks, url = host.request("doctor")["checks"], host.request("overview")["url"]
    except Refusal as refusal:  # Report why there is no host, and run the checks that need none.
        with time_limit(CHECK_SECONDS, f"The disk of {home.root}", _DISK_REMEDY):
            checks, url = without_host(home, refusal), None

    # Agents are checked in this process, so that it works without a host.
    with time_limit(CHECK_SECONDS, "The disk with the agents' configs", _DISK_REMEDY):
        checks += check_agents(home, os.environ, Path(host_launcher.working_folder() or "/"), url)
    problems = sum(check["status"] == "problem" for check in checks)
    emit({"ok": not problems, "problems": problems, "checks": checks}, lambda: _render(checks, problems))
    if problems:
        raise typer.Exit(1)


def _render(checks: list[Json], problems: int) -> None:
    width = max(len(check["check"]) for check in checks) + 2
    for check in checks:
        text = check["message"] + (f"\nFix: {check['fix']}" if check["fix"] else "")
        indented = text.replace("\n", "\n" + " " * (9 + width))
        say(f"{check['status']:9}{check['check']:{width}}{indented}", color=_COLORS[check["status"]])
    say(f"\n{count(problems, 'problem')}." if problems else "\nNo problems.", bold=True)

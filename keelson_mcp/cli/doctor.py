"""`doctor`: the host's checks, or those that need no host if it fails; then the agents' wiring."""

import os
from pathlib import Path

import typer

from keelson_mcp.cli.host_client import HostClient, keelson_home, within
from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count
from keelson_mcp.transports.stdio import host_launcher

app = typer.Typer()

WELCOME_SECONDS = 20
_DISK = "Check that it is mounted and healthy."
_COLORS = {"ok": None, "note": "yellow", "problem": "red"}


@app.command()
def doctor() -> None:
    """Check the kernel, config, servers, vault, ledger and agents, with a fix for each problem."""
    from keelson_mcp.features.admin.checks import without_host
    from keelson_mcp.features.admin.doctor import CHECK_SECONDS
    from keelson_mcp.features.agents import checks as agents

    home = keelson_home()
    log, url = f"See {home.root / host_launcher.LOG}.", None
    try:
        with within(WELCOME_SECONDS, "The host", f"{log} If it is stuck, run `keelson-mcp stop`."):
            link = HostClient()
        with link, within(CHECK_SECONDS + 10, "The host", f"{log} End it with `keelson-mcp stop`."):
            checks, url = link.request("doctor")["checks"], link.request("overview")["url"]
    except Refusal as refusal:
        with within(CHECK_SECONDS, f"The disk of {home.root}", _DISK):
            checks = without_host(home, refusal)
    with within(CHECK_SECONDS, "The disk with the agents' configs", _DISK):
        checks += agents.examine(home, os.environ, Path(host_launcher.working_folder() or "/"), url)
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

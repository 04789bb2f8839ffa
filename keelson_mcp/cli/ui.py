"""`ui`: the one-time link that opens the viewer with the operator's authority."""

import html
import os
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import request
from keelson_mcp.cli.output import as_json, emit, note, say
from keelson_mcp.cli.terminal import has_display
from keelson_mcp.transports.stdio import host_launcher

app = typer.Typer()

_SPENT_SECONDS = 600


@app.command()
def ui(no_open: Annotated[bool, typer.Option("--no-open", help="Only print the link.")] = False) -> None:
    """Open the viewer: servers, tools, the ledger and each rib's pages."""
    ticket = secrets.token_urlsafe(32)
    url = f"{request('viewer_open', ticket=ticket)}/#ticket={ticket}"
    emit({"url": url}, lambda: say(url))
    if not as_json.get():
        note("The link works once, for two minutes, and lets its holder act as you.")
    if not no_open and has_display():
        import webbrowser

        webbrowser.open(_forwarder(url).as_uri())


def _forwarder(url: str) -> Path:
    """A private page that leads to the link. Any process can read a browser's arguments."""
    home = Path(host_launcher.home_path(os.environ))
    for old in home.glob("ui-*.html"):
        if time.time() - old.stat().st_mtime > _SPENT_SECONDS:
            old.unlink(missing_ok=True)
    page = home / f"ui-{secrets.token_hex(4)}.html"
    with open(page, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    return page

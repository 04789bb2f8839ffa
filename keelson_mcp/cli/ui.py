"""`ui`: print and open a one-time link that logs in to the viewer as the operator."""

import html
import os
import secrets
import time
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import home_path, request
from keelson_mcp.cli.output import as_json, emit, note
from keelson_mcp.cli.terminal import has_display

_PAGE_EXPIRY_SECONDS = 600


def ui(no_open: Annotated[bool, typer.Option("--no-open", help="Only print the link.")] = False) -> None:
    """Open the web viewer. It shows the servers, the tools, the ledger and each rib's pages."""
    ticket = secrets.token_urlsafe(32)
    url = f"{request('viewer_open', ticket=ticket)}/#ticket={ticket}"
    emit({"url": url}, url)
    if not as_json.get():
        note("The link works once, for two minutes, and lets its holder act as you.")
    if not no_open and has_display():
        import webbrowser

        webbrowser.open(_redirect_page(url).as_uri())


def _redirect_page(url: str) -> Path:
    """Write a private page that redirects to the link, since any process can read a browser's arguments."""
    home = Path(home_path())
    for old in home.glob("ui-*.html"):
        if time.time() - old.stat().st_mtime > _PAGE_EXPIRY_SECONDS:
            old.unlink(missing_ok=True)
    page = home / f"ui-{secrets.token_hex(4)}.html"
    with open(page, "x", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(f'<!doctype html><meta http-equiv="refresh" content="0;url={html.escape(url)}">')
    return page

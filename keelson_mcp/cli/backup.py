"""`backup`: archive the home, or restore it from an archive."""

import os
from pathlib import Path
from typing import Annotated

import typer

from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import emit, say
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count


def backup(
    path: Annotated[
        str | None,
        typer.Argument(metavar="[PATH]", help="A new file, or a folder. By default, `backups` in the home."),
    ] = None,
    restore: Annotated[
        bool, typer.Option("--restore", help="Unpack the backup at PATH into an empty or absent home.")
    ] = False,
    with_secrets: Annotated[
        bool, typer.Option("--with-secrets", help="Include the file vault, with its secrets in plain text.")
    ] = False,
) -> None:
    """Back up or restore the config, ledger and server data.

    A backup is one archive. The host keeps serving calls while it is written.
    """
    absolute = path and os.path.join(os.getcwd(), os.path.expanduser(path))
    if restore:
        _restore(absolute)
        return
    report = request("backup", path=absolute, secrets=with_secrets)
    emit(report, lambda: _render(report))
    if report["incomplete"]:
        raise typer.Exit(1)


def _restore(path: str | None) -> None:
    from keelson_mcp.features.admin.restore import restore

    if not path:
        raise Refusal("bad_arguments", "Name the backup.", "Run `keelson-mcp backup --restore PATH`.")
    home = keelson_home()
    files = restore(Path(path), home)
    text = f"Restored {count(files, 'file')} to {home.root}. Check it with `keelson-mcp doctor`."
    emit({"home": str(home.root), "files": files}, text)


def _render(report: Json) -> None:
    size = f"{count(report['files'], 'file')}, {report['bytes'] / 1e6:.2f} MB"
    say(f"Wrote {report['path']} ({size}, mode 0600).")
    if report["secrets"]:
        say("It holds the file vault, so your secrets are in it as plain text.", color="yellow")
    elif report["secrets_left_out"]:
        say("It holds the ledger's key and the servers' data. The file vault needs --with-secrets.")
    else:
        say("It holds the ledger's key and the servers' data. Secrets stay in the OS keyring.")
    for path, reason in report["incomplete"].items():
        say(f"{path}: {reason}.", color="red")
    if report["incomplete"]:
        say("Everything else was saved. Fix those errors, or run `keelson-mcp stop` and back up again.")

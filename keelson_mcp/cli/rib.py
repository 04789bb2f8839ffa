"""`rib`: install, list, update and remove ribs."""

from contextlib import suppress
from typing import Annotated

import typer

from keelson_mcp.cli import rib_new, rib_test
from keelson_mcp.cli.host_client import HostClient, request
from keelson_mcp.cli.output import emit, note, say, table
from keelson_mcp.cli.terminal import confirm
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.ribs import sources
from keelson_mcp.system.plural import count

app = typer.Typer(name="rib", help="Create, test, install and remove ribs (Python extensions).")
app.command()(rib_new.new)
app.command(context_settings={"ignore_unknown_options": True})(rib_test.test)

Id = Annotated[str, typer.Argument(metavar="ID", help="The rib's id.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Accept the rib's permissions without asking.")]
_VERBS = {
    "read": "read",
    "write": "write",
    "network": "connect to",
    "judge": "see and deny calls of",
    "check": "see the text of every file that is",
    "repeat": "run, unasked, its workflow",
    "run": "run workflows of its own, whose shell steps",
}


@app.command()
def add(
    source: Annotated[str, typer.Argument(help="A folder, a wheel, a git URL or a package's name.")],
    yes: Yes = False,
) -> None:
    """Build a rib, show its permissions, and install it. It stays at that version until `rib update`."""
    rib = _install(source, None, yes)
    emit(rib, lambda: _render_installed(f"Added {rib['id']} {_version(rib)}", rib))


@app.command()
def update(
    id: Id,
    source: Annotated[str | None, typer.Argument(help="By default, its original source.")] = None,
    yes: Yes = False,
) -> None:
    """Rebuild a rib from its source.

    You are asked only if it needs more permissions. If the update fails, the old version stays.
    """
    rib = _install(source, id, yes)
    emit(rib, lambda: _render_installed(f"Updated {id} to {_version(rib)}", rib))


@app.command("list")
def list_() -> None:
    """List the installed ribs."""
    found = request("list_ribs")
    empty = "No ribs yet. Write one with `keelson-mcp rib new ID`, or run `keelson-mcp rib add SOURCE`."
    emit(found, lambda: render_ribs(found["ribs"]) if found["ribs"] else say(empty))


@app.command()
def remove(id: Id) -> None:
    """Stop a rib and delete its code. Its data and secrets stay."""
    removed = request("remove_rib", id=id)
    emit(removed, f"Removed {id}." + (f" Its data stays in {removed['kept']}." if removed["kept"] else ""))


def render_ribs(ribs: list[Json]) -> None:
    rows = [(r["id"], _version(r), r["state"], r["tools"], r["source"]) for r in ribs]
    table(["rib", "version", "state", "tools", "source"], rows)
    for rib in ribs:
        if rib["error"]:
            say(f"\n{rib['id']}: {rib['error']}", color="red")


def _install(given: str | None, updates: str | None, yes: bool) -> Json:
    # Parsed here too, so that a URL with a login is refused before it reaches the ledger.
    source = None if given is None else sources.parse(sources.anchor(given)).text
    with HostClient() as host:
        staged = host.request("stage_rib", source=source, updates=updates)
        try:
            if staged["widens"] != []:
                _show_permissions(staged)
                if not yes:
                    confirm(
                        f"Install {staged['id']}?",
                        undone="Nothing was installed",
                        remedy="To accept what it asks for, run the command with --yes.",
                    )
        except BaseException:
            with suppress(Refusal):
                host.request("discard_rib", ticket=staged["ticket"])
            raise
        return dict(host.request("accept_rib", ticket=staged["ticket"]))


def _show_permissions(staged: Json) -> None:
    note(f"{staged['id']} {_version(staged)} ({staged['title']}), from {staged['source']}")
    note("It may:\n  read and write its own data folder")
    for kind, what in staged["privileges"]:
        note(f"  {_VERBS[kind]} {what}" + ("  (new)" if [kind, what] in (staged["widens"] or ()) else ""))
    if not staged["needs"]["network"]:
        has_workflows = any(kind == "run" for kind, _ in staged["privileges"])
        note("Outside its workflows, it has no network." if has_workflows else "It has no network.")
    if judged := staged["judged"]:
        more = f", and {len(judged) - 20} more" if len(judged) > 20 else ""
        note(f"Its policies would now judge: {', '.join(judged[:20])}{more}.")
    if staged["secrets"]:
        note(f"It can read these secrets: {', '.join(staged['secrets'])}.")
    if staged["data"] and not staged["replaces"]:
        note(f"It takes over the data that an earlier rib of this id left in {staged['data']}.")


def _render_installed(summary: str, rib: Json) -> None:
    say(f"{summary}, with {count(rib['tools'], 'tool')}.")
    if rib["state"] == "disabled":
        say("It is disabled, because the host's KEELSON_RIBS does not name it.", color="yellow")


def _version(rib: Json) -> str | None:
    return f"{rib['version']} ({rib['commit'][:10]})" if rib["commit"] else rib["version"]

"""`import`: show what would become of other clients' servers, and do it once the user agrees."""

import os
import shlex
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from keelson_mcp.cli.connect import warn_of_codex
from keelson_mcp.cli.host_client import keelson_home, request
from keelson_mcp.cli.output import as_json, emit, note, say
from keelson_mcp.cli.terminal import confirm
from keelson_mcp.cli.trial_start import settle, still_denied
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.system.plural import count

if TYPE_CHECKING:
    from keelson_mcp.features.agents.importing.plan import ImportItem
    from keelson_mcp.vault.vault import Vault

app = typer.Typer()

_FILE = "A client's config, or - for standard input. By default, every client's own."
_LIMITS = {"only in": "projects", "not in": "except_projects", "tools": "tools", "without": "disabled_tools"}


@app.command("import")
def import_(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help=_FILE)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and do nothing.")] = False,
    yes: Annotated[
        bool,
        typer.Option(
            "--yes", "-y", help="Accept the plan, and the paths that servers reach for as they start."
        ),
    ] = False,
) -> None:
    """Take over other clients' MCP servers: confined, with their tokens in the vault.

    It reads Claude Code, Claude Desktop, Codex, Copilot, VS Code, Cursor, Gemini and opencode, and
    changes none of their files.
    """
    from keelson_mcp.features.agents.formats import parsing
    from keelson_mcp.features.agents.importing.discover import STDIN, Discovery
    from keelson_mcp.features.agents.importing.plan import Planner

    home, folder = keelson_home(), Path.cwd()
    survey = Discovery(os.environ, folder)
    if file is None:
        survey.everywhere()
    elif file == "-":
        survey.text(parsing.stream_text(sys.stdin.buffer, STDIN))
    else:
        survey.file(Path(file).expanduser())
    if survey.unread and not survey.found:
        raise Refusal("bad_import", "\n".join(survey.unread))
    planner = Planner(home, os.environ, folder)
    steps = planner.plan(survey.found)
    obstacle = _obstacle(planner.vault) if any(step.secrets for step in steps) else None
    servers = [step.describe() for step in steps]
    report = {"servers": servers, "files": survey.files, "unread": survey.unread, "written": False}
    report["vault_problem"] = str(obstacle) if obstacle else None
    has_work = any(step.records for step in steps)
    asks = has_work and not (dry_run or yes)
    show: Callable[[str], None] = note if asks and as_json.get() else say
    for line in _plan(servers, survey.unread):
        show(line)
    if obstacle and not dry_run:
        raise Refusal(obstacle.code, f"Nothing was imported. {obstacle.message}", obstacle.remedy)
    if obstacle:
        say(str(obstacle), color="yellow")
    if dry_run or not has_work:
        emit(report, lambda: say("Nothing was written." if has_work else _nothing_new(bool(steps))))
        return
    if asks:
        confirm(
            f"Write this to {home.config}, and start the servers once?",
            undone="Nothing was written",
            remedy="To accept the plan, run the command again with --yes.",
        )
    listed = settle(_carry_out(steps), yes=yes)
    for server in servers:
        server |= listed.get(server["id"], {}) if server["action"] == "add" else {}
    emit(report | {"written": True}, lambda: say("\n".join(_outcome(servers, home))))
    warn_of_codex()


def _obstacle(vault: "Vault") -> Refusal | None:
    import asyncio

    try:
        asyncio.run(vault.check(os.environ))
    except Refusal as fault:
        message = f"This plan has tokens for the vault. {fault.message}"
        return Refusal(fault.code, message, f"{fault.remedy} Then import again.")
    return None


def _nothing_new(found_any: bool) -> str:
    if found_any:
        return "There is nothing new to import."
    return "No client's MCP servers were found. Name a file: `keelson-mcp import FILE`."


def _carry_out(steps: "list[ImportItem]") -> Json:
    done = request(
        "import_servers",
        entries={step.id: step.entry for step in steps if step.action == "add"},
        secrets={name: value for step in steps for name, value in step.secrets.items()},
        copies=[[str(copy.source), str(copy.target)] for step in steps for copy in step.copies],
        origins=[asdict(record) for step in steps for record in step.records],
        start=[step.id for step in steps if step.starts],
    )
    return dict(done["listed"])


def _plan(servers: list[Json], unread: list[str]) -> Iterator[str]:
    for server in servers:
        entry = server["entry"] or {}
        verdict = {"add": "new", "keep": "already here", "skip": "skipped"}[server["action"]]
        yield f"{server['id']}: {verdict}{'' if entry.get('enabled', True) else ', disabled'}"
        # A line break in a value must not pass for a line of the plan.
        yield from (f"  {label:<9}{text}".replace("\n", "\\n") for label, text in _details(server, entry))
        yield ""
    yield from (f"Passed over: {cause}\n" for cause in unread)


def _details(server: Json, entry: Json) -> Iterator[tuple[str, str]]:
    for origin in server["from"]:
        alias = "" if origin["name"] == server["id"] else f", as {origin['name']}"
        yield "from", f"{'standard input' if origin['file'] == '-' else origin['file']}{alias}"
    if "command" in entry:
        yield "runs", shlex.join([entry["command"], *entry.get("args", [])])
    yield from ((key, entry[key]) for key in ("url", "cwd") if key in entry)
    yield from (("env", f"{name}={value}") for name, value in entry.get("env", {}).items())
    yield from (("header", f"{name}: {value}") for name, value in entry.get("headers", {}).items())
    for label, key in _LIMITS.items():
        if key in entry:
            yield label, ", ".join(entry[key]) or "none"
    for label, key in (("vault", "secrets"), ("note", "notes"), ("problem", "problems"), ("to do", "needs")):
        yield from ((label, text) for text in server[key])


def _outcome(servers: list[Json], home: Home) -> Iterator[str]:
    added = [server for server in servers if server["action"] == "add"]
    yield f"Imported {count(len(added), 'server')} into {home.config}."
    for server in added:
        if "tools" in server:
            state = count(len(server["tools"]), "tool")
        elif "error" in server:
            state = f"failed. {server['error']}".replace("\n", "\n    ")
        elif server["problems"]:
            state = "disabled. Mend its problem, then take `enabled = false` out of its entry."
        elif not server["entry"].get("enabled", True):
            state = "disabled, as it was."
        elif server["needs"]:
            state = f"waits for {' and '.join(f'`{command}`' for command in server['needs'])}."
        else:
            state = "starts when an agent calls it from a project."
        yield f"  {server['id']}: {state}"
        yield from (f"    {line}" for line in still_denied(server) if "error" not in server)
    yield "The clients' own files are unchanged. Next: `keelson-mcp connect all --replace`."

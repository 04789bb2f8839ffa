"""`import`: show the plan for importing other clients' servers, and apply it once the user agrees."""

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
from keelson_mcp.cli.terminal import agrees, confirm
from keelson_mcp.cli.trial_start import grant_and_retry, still_denied
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system.plural import count

if TYPE_CHECKING:
    from keelson_mcp.features.agents.importing.plan import ImportItem
    from keelson_mcp.vault.vault import Vault


_FILE = "A client's config file, or - for stdin. By default, the configs of all known clients."
_LIMITS = {"only in": "projects", "not in": "except_projects", "tools": "tools", "without": "disabled_tools"}


def import_(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help=_FILE)] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and do nothing.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Accept the plan, and grant the paths needed at startup.")
    ] = False,
    share: Annotated[
        bool, typer.Option("--share", help="Give the servers to all agents, not only to those that had them.")
    ] = False,
) -> None:
    """Import the MCP servers that your agents and editors use.

    Each server gets a sandbox, and its tokens go to the vault. This reads the configs of Claude Code, Claude
    Desktop, Codex, Copilot, VS Code, Cursor, Gemini and opencode, and changes none of them.
    """
    from keelson_mcp.features.agents.connect import journal
    from keelson_mcp.features.agents.importing.plan import Planner
    from keelson_mcp.features.agents.importing.read_servers import Discovery

    home, folder = keelson_home(), Path.cwd()
    discovery = Discovery(os.environ, folder)
    if file is None:
        discovery.everywhere()
    elif file == "-":
        discovery.stream(sys.stdin.buffer)
    else:
        discovery.file(Path(file).expanduser())
    if discovery.unread and not discovery.found:
        raise Refusal("bad_import", "\n".join(discovery.unread))
    planner = Planner(home, os.environ, folder, journal.load(home).carried)
    items = planner.plan(discovery.found)
    if share and file is None:
        items += planner.unshared(items)
    for item in items if share else ():
        item.share()
    vault_error = _check_vault(planner.vault) if any(item.secrets for item in items) else None
    servers = [item.describe() for item in items]
    report = {"servers": servers, "files": discovery.files, "unread": discovery.unread, "written": False}
    report["vault_problem"] = str(vault_error) if vault_error else None
    has_work = any(item.records or item.changes for item in items)
    asks = has_work and not (dry_run or yes)
    show: Callable[[str], None] = note if asks and as_json.get() else say
    for line in _plan_lines(servers, discovery.unread):
        show(line)
    if offer := _sharing_offer(items):
        show(f"{offer} `keelson-mcp import --share` gives every agent all of them, with their denies.\n")
    if vault_error and not dry_run:
        raise Refusal(vault_error.code, f"Nothing was imported. {vault_error.message}", vault_error.remedy)
    if vault_error:
        say(str(vault_error), color="yellow")
    if not items:
        emit(report, "No client's MCP servers were found. Name a file: `keelson-mcp import FILE`.")
        return
    if dry_run or not has_work:
        emit(report, "Nothing was written." if has_work else "There is nothing new to import.")
        return
    if asks:
        confirm(
            f"Write this to {home.config}, and start the servers once?",
            undone="Nothing was written",
            remedy="To accept the plan, run the command again with --yes.",
        )
        if offer and agrees(f"{offer} Share them with every agent?"):
            for item, server in zip(items, servers, strict=True):
                item.share()
                server |= item.describe()
    done = _apply(items)
    listed = grant_and_retry(dict(done["listed"]), yes=yes)
    for server in servers:
        server |= listed.get(server["id"], {}) if server["action"] == "add" else {}
    outcome = "\n".join(_outcome_lines(servers, home.config, done["context"]))
    emit(report | {"written": True, "context": done["context"]}, outcome)
    warn_of_codex()


def _sharing_offer(items: "list[ImportItem]") -> str:
    """Say which servers each installed agent will not have. Empty if each has them all."""
    from keelson_mcp.features.agents.connect.supported_agents import is_installed
    from keelson_mcp.settings.base import AGENTS

    lacking = {
        agent: [item.id for item in items if item.agents is not None and agent not in item.agents]
        for agent in AGENTS
        if is_installed(agent, os.environ)
    }
    return " ".join(f"{agent} does not get {', '.join(ids)}." for agent, ids in lacking.items() if ids)


def _check_vault(vault: "Vault") -> Refusal | None:
    import asyncio

    try:
        asyncio.run(vault.check(os.environ))
    except Refusal as error:
        message = f"This plan has tokens for the vault. {error.message}"
        return Refusal(error.code, message, f"{error.remedy} Then import again.")
    return None


def _apply(items: "list[ImportItem]") -> Json:
    done = request(
        "import_servers",
        entries={item.id: item.entry for item in items if item.action == "add"},
        updates={item.id: item.changes for item in items if item.changes},
        secrets={name: value for item in items for name, value in item.secrets.items()},
        copies=[[str(copy.source), str(copy.target)] for item in items for copy in item.copies],
        origins=[asdict(record) for item in items for record in item.records],
        start=[item.id for item in items if item.starts],
    )
    return dict(done)


def _plan_lines(servers: list[Json], unread: list[str]) -> Iterator[str]:
    for server in servers:
        entry = server["entry"] or {}
        action = {"add": "new", "keep": "already here", "skip": "skipped"}[server["action"]]
        yield f"{server['id']}: {action}{'' if entry.get('enabled', True) else ', disabled'}"
        # A line break in a value must not look like a line of the plan.
        yield from (f"  {label:<9}{text}".replace("\n", "\\n") for label, text in _details(server, entry))
        yield ""
    yield from (f"Could not read: {cause}\n" for cause in unread)


def _details(server: Json, entry: Json) -> Iterator[tuple[str, str]]:
    for origin in server["from"]:
        alias = "" if origin["name"] == server["id"] else f", as {origin['name']}"
        yield "from", f"{'standard input' if origin['file'] == '-' else origin['file']}{alias}"
    if "command" in entry:
        yield "runs", shlex.join([entry["command"], *entry.get("args", [])])
    yield from ((key, entry[key]) for key in ("url", "cwd") if key in entry)
    if "headers_helper" in entry:
        yield "helper", entry["headers_helper"]
    yield from (("env", f"{name}={value}") for name, value in entry.get("env", {}).items())
    yield from (("header", f"{name}: {value}") for name, value in entry.get("headers", {}).items())
    for label, key in _LIMITS.items():
        if key in entry:
            yield label, ", ".join(entry[key]) or "none"
    if server["agents"] is not None or "agents" in server["changes"]:
        yield "for", "all agents" if server["agents"] is None else ", ".join(server["agents"]) or "no agent"
    for deny in (entry | server["changes"]).get("deny", ()):
        where = f" in {', '.join(deny['projects'])}" if "projects" in deny else ""
        yield "denies", f"{', '.join(deny['tools'])}{where} to agents that gain it, as its own agent does"
    for label, key in (("vault", "secrets"), ("note", "notes"), ("problem", "problems"), ("to do", "needs")):
        yield from ((label, text) for text in server[key])


def _outcome_lines(servers: list[Json], config: Path, cost: Json) -> Iterator[str]:
    added = [server for server in servers if server["action"] == "add"]
    yield f"Imported {count(len(added), 'server')} into {config}."
    if updated := [server["id"] for server in servers if server["changes"]]:
        yield f"Updated the agents or denies of {', '.join(updated)}."
    for server in added:
        if "tools" in server:
            state = count(len(server["tools"]), "tool")
        elif "error" in server:
            state = f"failed. {server['error']}".replace("\n", "\n    ")
        elif "not_tried" in server:
            state = f"not tried. {server['not_tried']}"
        elif server["problems"]:
            state = f"disabled. Fix the problem, then run `keelson-mcp enable {server['id']}`."
        elif not server["entry"].get("enabled", True):
            state = "disabled, as it was."
        elif server["needs"]:
            state = f"waits for {' and '.join(f'`{command}`' for command in server['needs'])}."
        else:
            state = "starts when an agent calls it from a project."
        yield f"  {server['id']}: {state}"
        yield from (f"    {line}" for line in still_denied(server) if "error" not in server)
    yield from filter(None, [cost["summary"], cost["offer"]])
    yield "The clients' own files are unchanged. Next: `keelson-mcp connect all --replace`."

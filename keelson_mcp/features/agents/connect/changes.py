"""Runs `connect` and `disconnect`. `connect` plans its edits in memory, journals them, then writes them."""

import asyncio
import contextlib
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import data_files, journal, replacement, supported_agents
from keelson_mcp.features.agents.connect.file_edits import FileEdit, FileEdits, ReplacedValue
from keelson_mcp.features.agents.connect.hooks import Hooks
from keelson_mcp.features.agents.connect.journal import AgentConnection, ConnectJournal
from keelson_mcp.features.agents.connect.permission_rules import PermissionRules
from keelson_mcp.features.agents.formats.known_agents import NAME, Env
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.servers.proposals import credential_paths
from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder
from keelson_mcp.settings.base import Agent
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.profiles import Profile
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables
from keelson_mcp.vault.vault import NoSuchSecret, Vault

# Finds tokens that `import` never saw, as in a comment. It skips the host's own, which is in the home anyway.
_TOKEN_LIKE = re.compile(r"(?i)(token|secret|passw|key|bearer)\w{0,40}[\"' :=]{1,6}(?!keelson_)[\w+/.-]{12,}")


@dataclass(frozen=True, slots=True)
class ConnectRequest:
    connections: Sequence[AgentConnection]
    address: supported_agents.Address
    env: Env
    folder: Path
    replace: bool
    servers: Mapping[str, ServerEntry]
    tools: dict[str, list[str]]
    failures: Mapping[str, str]
    """For each server that was not seen to work, a sentence that says why."""
    profiles: Mapping[str, Profile]


async def connect(home: Home, vault: Vault, request: ConnectRequest) -> Json:
    before, edits = journal.load(home), FileEdits()
    reports = [
        await asyncio.to_thread(_plan, edits, each, home, before, request) for each in request.connections
    ]
    # Merge now, while the clients' entries still say where their data files are.
    merged = await asyncio.to_thread(data_files.merge_in, home, request.env, request.servers)
    with_secrets = {
        (row["file"], row["name"])
        for report in reports
        for row in report["replaced"]
        if _names_a_secret(request.servers[row["id"]])
    }
    async with contextlib.AsyncExitStack() as rollback:
        steps = []
        for step in edits.steps:
            if (step.file, *step.keys[-1:]) in with_secrets or _holds_a_token(step.former, vault):
                name = f"undo.{step.client}.{uuid.uuid4().hex[:8]}"
                await vault.set(name, json.dumps(asdict(step.former), default=str), request.env)
                rollback.push_async_callback(vault.remove, name, request.env)
                step = replace(step, former=ReplacedValue(), secret=name)
            steps.append(step)
        connections = {(c.client, c.project): c for c in [*before.connections, *request.connections]}
        after = ConnectJournal(
            [*connections.values()],
            before.steps + steps,
            list(dict.fromkeys(before.created + edits.missing())),
            before.tools | request.tools,
        )
        # Journal first: undoing an edit that was never written is harmless.
        if after != before:
            await journal.save(home, after)
            rollback.push_async_callback(journal.save, home, before)
        await asyncio.to_thread(edits.save)
        rollback.pop_all()
    return {"clients": reports, "data": merged}


def _holds_a_token(former: ReplacedValue, vault: Vault) -> bool:
    """Check the replaced text too: an entry that is spread over a file includes its neighbours'."""
    text = former.text + former.written
    return bool(_TOKEN_LIKE.search(text)) or any(value in text for value in vault.held)


def _names_a_secret(entry: ServerEntry) -> bool:
    templates = [*entry.templates(), *entry.oauth.templates()]
    return any(found.kind == "secret" for template in templates for found in variables(template))


def _plan(
    edits: FileEdits, connection: AgentConnection, home: Home, before: ConnectJournal, request: ConnectRequest
) -> Json:
    client, env, first = connection.client, request.env, len(edits.steps)
    others = [other for other in before.connections if other.client == client]
    for other in others if client == "codex" else ():
        if bool(other.project) != bool(connection.project) and other.http != connection.http:
            message = "Codex merges a project's entry with the user's, so both need the same transport."
            raise Refusal("mixed_transports", message, "Run `keelson-mcp disconnect codex` first.")
    known = any(other.project == connection.project for other in others)
    entries = list(request.servers.values())
    notes = supported_agents.register(
        edits, connection, request.address, home, env, entries, known=known, earlier=before.steps
    )
    tools = before.tools | request.tools
    rules = PermissionRules(
        edits, connection, env, request.folder, request.servers, history.load(home), tools
    )
    rules.carry()
    Hooks(rules).carry()
    profile = request.profiles[connection.profile] if connection.profile else Profile()
    if lacking := [
        id
        for id, entry in request.servers.items()
        if entry.enabled and profile.includes(id) and not entry.serves(client)
    ]:
        notes.append(
            f"{client} does not have {', '.join(lacking)}. To share them, run `keelson-mcp import --share`, "
            "or edit a server's `agents` in config.toml."
        )
    removed = {(step.file, step.keys) for step in before.steps if step.client == client}
    notes += [
        f"{client} now has {origin.id} nowhere: the profile leaves it out, and `--replace` took its entry. "
        f"Add it to the profile, or run `keelson-mcp disconnect --server {origin.id}`."
        for origin in rules.imported
        if not profile.includes(origin.id) and (origin.file, replacement.keys_of(origin)) in removed
    ]
    outcome = (
        replacement.remove_entries(rules, profile, request.failures)
        if request.replace
        else {"replaced": [], "kept": []}
    )
    for id in dict.fromkeys(row["id"] for row in outcome["replaced"]):
        entry = request.servers[id]
        folder = Path(entry.projects[0]).expanduser() if entry.projects else request.folder
        pointers = credential_paths.ungranted(EntryBuilder.of(entry, id, folder, env, home))
        notes += [f"{id}: {pointer.warning} {pointer.remedy(id)}" for pointer in pointers]
    if client == "copilot" and any(origin.client == client for origin in rules.imported):
        notes.append("Rename tools in Copilot's flags: `--deny-tool 'ID(TOOL)'` is 'keelson(mcp__ID__TOOL)'.")
    if any(Path(row["file"]).name == ".mcp.json" for row in outcome["replaced"]) and not any(
        each.client == "copilot" for each in [*before.connections, *request.connections]
    ):
        notes.append("Copilot reads .mcp.json too. If you use it, run `keelson-mcp connect copilot`.")
    files = list(dict.fromkeys(step.file for step in edits.steps[first:]))
    return asdict(connection) | outcome | {"files": files, "notes": list(dict.fromkeys(notes + rules.notes))}


def _save_and_clean_up(edits: FileEdits, created: Sequence[str]) -> None:
    """Write the edits, and remove the files and folders that `connect` created if they are now empty."""
    deepest_first = sorted(map(Path, created), reverse=True)
    for path in deepest_first:
        if path.is_file() and edits.is_empty(path):
            edits.delete(path)
    edits.save()
    for path in deepest_first:
        with contextlib.suppress(OSError):  # It is a file, or a folder that is not empty.
            path.rmdir()


async def undo(
    steps: Sequence[FileEdit], edits: FileEdits, vault: Vault, env: Env
) -> tuple[list[Json], list[str], list[str]]:
    """Undo steps in memory. Return the restored entries, notes, and the secrets that are no longer needed."""
    restored: list[Json] = []
    notes, secrets = [], []
    for step in reversed(steps):
        where = f"{step.keys[-1]!r} in {step.file}" if step.keys else step.file
        if step.secret:
            try:
                step = replace(step, former=ReplacedValue(**json.loads(await vault.get(step.secret, env))))
            except NoSuchSecret:
                # Only this refusal: a locked keyring or another backend may still have the entry.
                notes.append(f"{where} is not restored, since the secret {step.secret} was removed.")
                continue
            secrets.append(step.secret)
        was_removed = step.former.written and NAME not in step.keys
        if was_removed and not Path(step.file).parent.is_dir():
            notes.append(f"{where} is not restored, since its folder is gone.")
        elif await asyncio.to_thread(edits.undo, step):
            restored += [{"name": step.keys[-1], "file": step.file}] if was_removed else []
        elif step.kind != "frame" and NAME not in step.keys:
            notes.append(f"{where} has been changed since, and stays as it is now.")
    return restored[::-1], notes, secrets


async def disconnect(home: Home, vault: Vault, clients: Sequence[Agent], env: Env) -> Json:
    before, edits = journal.load(home), FileEdits()
    kept = [connection for connection in before.connections if connection.client not in clients]
    kept_steps = [step for step in before.steps if step.client not in clients]
    steps = [step for step in before.steps if step.client in clients]
    restored, notes, secrets = await undo(steps, edits, vault, env)
    await asyncio.to_thread(_save_and_clean_up, edits, before.created)
    remaining = [path for path in before.created if Path(path).exists()]
    after = ConnectJournal(kept, kept_steps, remaining, before.tools) if kept else ConnectJournal()
    if after != before:
        await journal.save(home, after)
    for name in secrets:
        await vault.remove(name, env)
    disconnected = list(dict.fromkeys(each.client for each in before.connections if each not in kept))
    return {
        "clients": disconnected,
        "files": [*map(str, edits.changed())],
        "restored": restored,
        "data": await asyncio.to_thread(data_files.copy_back, home, env, clients if kept else None),
        "notes": notes,
    }

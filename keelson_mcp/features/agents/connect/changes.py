"""Connecting and disconnecting from start to end: plan in memory, put on record, then write."""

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
from keelson_mcp.features.agents.connect import data_files, journal, registration, replacement
from keelson_mcp.features.agents.connect.file_edits import FileEdit, FileEdits, ReplacedValue
from keelson_mcp.features.agents.connect.journal import Agent, AgentConnection, ConnectJournal
from keelson_mcp.features.agents.connect.permission_rules import PermissionRules
from keelson_mcp.features.agents.formats.locations import Env
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.servers.proposals import credential_paths
from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder as EntryDraft
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables
from keelson_mcp.vault.vault import Vault

# For a token that `import` never saw, as in a comment. The host's own lies beside the journal anyway.
_TOKEN_LIKE = re.compile(r"(?i)(token|secret|passw|key|bearer)\w{0,40}[\"' :=]{1,6}(?!keelson_)[\w+/.-]{12,}")


@dataclass(frozen=True, slots=True)
class ConnectRequest:
    connections: Sequence[AgentConnection]
    address: registration.Address
    env: Env
    folder: Path
    replace: bool
    servers: Mapping[str, ServerEntry]
    tools: dict[str, list[str]]
    failures: Mapping[str, str]


async def connect(home: Home, vault: Vault, request: ConnectRequest) -> Json:
    before, draft = journal.load(home), FileEdits()
    reports = [
        await asyncio.to_thread(_plan, draft, each, home, before, request) for each in request.connections
    ]
    # While the clients' entries still say where their files are.
    merged = await asyncio.to_thread(data_files.take_in, home, request.env, request.servers)
    guarded = {
        (row["file"], row["name"])
        for report in reports
        for row in report["replaced"]
        if _names_a_secret(request.servers[row["id"]])
    }
    async with contextlib.AsyncExitStack() as back:
        steps = []
        for step in draft.steps:
            if (step.file, *step.keys[-1:]) in guarded or _holds_a_token(step.former, vault):
                name = f"undo.{step.client}.{uuid.uuid4().hex[:8]}"
                await vault.set(name, json.dumps(asdict(step.former), default=str), request.env)
                back.push_async_callback(vault.remove, name, request.env)
                step = replace(step, former=ReplacedValue(), secret=name)
            steps.append(step)
        connections = {(c.client, c.project): c for c in [*before.connections, *request.connections]}
        after = ConnectJournal(
            [*connections.values()],
            before.steps + steps,
            list(dict.fromkeys(before.created + draft.missing())),
            before.tools | request.tools,
        )
        # The record comes first: undoing a step that was never written does nothing.
        if after != before:
            await journal.save(home, after)
            back.push_async_callback(journal.save, home, before)
        await asyncio.to_thread(draft.save)
        back.pop_all()
    return {"clients": reports, "data": merged}


def _holds_a_token(former: ReplacedValue, vault: Vault) -> bool:
    """An entry that is written in pieces takes its neighbours' text along."""
    text = former.text + former.written
    return bool(_TOKEN_LIKE.search(text)) or any(value in text for value in vault.held)


def _names_a_secret(entry: ServerEntry) -> bool:
    templates = [*entry.templates(), entry.oauth.client_secret or ""]
    return any(found.kind == "secret" for template in templates for found in variables(template))


def _plan(
    draft: FileEdits, connection: AgentConnection, home: Home, before: ConnectJournal, request: ConnectRequest
) -> Json:
    client, env, first = connection.client, request.env, len(draft.steps)
    others = [other for other in before.connections if other.client == client]
    for other in others if client == "codex" else ():
        if bool(other.project) != bool(connection.project) and other.http != connection.http:
            message = "Codex merges a project's entry with the user's, so both need the same transport."
            raise Refusal("mixed_transports", message, "Run `keelson-mcp disconnect codex` first.")
    known = any(other.project == connection.project for other in others)
    entries = list(request.servers.values())
    notes = registration.register(draft, connection, request.address, home, env, entries, known=known)
    tools = before.tools | request.tools
    rules = PermissionRules(
        draft, connection, env, request.folder, request.servers, history.load(home), tools
    )
    rules.carry()
    outcome = (
        replacement.take_out(rules, request.failures) if request.replace else {"replaced": [], "kept": []}
    )
    for id in dict.fromkeys(row["id"] for row in outcome["replaced"]):
        entry = request.servers[id]
        folder = Path(entry.projects[0]).expanduser() if entry.projects else request.folder
        pointers = credential_paths.ungranted(EntryDraft.of(entry, id, folder, env, home))
        notes += [f"{id}: {pointer.warning} {pointer.remedy(id)}" for pointer in pointers]
    if client == "copilot" and any(origin.client == client for origin in rules.imported):
        notes.append("Rename tools in Copilot's flags: `--deny-tool 'ID(TOOL)'` is 'keelson(mcp__ID__TOOL)'.")
    if any(Path(row["file"]).name == ".mcp.json" for row in outcome["replaced"]) and not any(
        each.client == "copilot" for each in [*before.connections, *request.connections]
    ):
        notes.append("Copilot reads .mcp.json too. If you use it, run `keelson-mcp connect copilot`.")
    files = list(dict.fromkeys(step.file for step in draft.steps[first:]))
    return asdict(connection) | outcome | {"files": files, "notes": list(dict.fromkeys(notes + rules.notes))}


async def disconnect(home: Home, vault: Vault, clients: Sequence[Agent], env: Env) -> Json:
    before, draft = journal.load(home), FileEdits()
    staying = [connection for connection in before.connections if connection.client not in clients]
    left: list[FileEdit] = []
    restored, notes, secrets = [], [], []
    for step in reversed(before.steps):
        if step.client not in clients:
            left.append(step)
            continue
        where = f"{step.keys[-1]!r} in {step.file}" if step.keys else step.file
        if step.secret:
            try:
                step = replace(step, former=ReplacedValue(**json.loads(await vault.get(step.secret, env))))
            except Refusal as fault:
                # A locked keyring, or another backend, still has the entry. Going on would lose it.
                if not fault.message.startswith("There is no secret"):
                    raise
                notes.append(f"{where} is not restored, since the secret {step.secret} was removed.")
                continue
            secrets.append(step.secret)
        taken_out = step.former.written and registration.NAME not in step.keys
        if taken_out and not Path(step.file).parent.is_dir():
            notes.append(f"{where} is not restored, since its folder is gone.")
        elif await asyncio.to_thread(draft.undo, step):
            restored += [{"name": step.keys[-1], "file": step.file}] if taken_out else []
        elif step.kind != "frame" and registration.NAME not in step.keys:
            notes.append(f"{where} has been changed since, and stays as it is now.")

    created = sorted(map(Path, before.created), reverse=True)
    for path in created:
        if path.is_file() and draft.is_empty(path):
            draft.delete(path)
    await asyncio.to_thread(draft.save)
    for path in created:
        with contextlib.suppress(OSError):  # It is a file, or has gained one.
            path.rmdir()
    remaining = [path for path in before.created if Path(path).exists()]
    after = ConnectJournal(staying, left[::-1], remaining, before.tools) if staying else ConnectJournal()
    if after != before:
        await journal.save(home, after)
    for name in secrets:
        await vault.remove(name, env)
    gone = list(dict.fromkeys(each.client for each in before.connections if each not in staying))
    return {
        "clients": gone,
        "files": [*map(str, draft.changed())],
        "restored": restored[::-1],
        "data": await asyncio.to_thread(data_files.give_back, home, env, clients if staying else None),
        "notes": notes,
    }

"""Hands one server back to the clients that it came from. They stay connected for the other servers."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import changes, data_files, journal
from keelson_mcp.features.agents.connect.file_edits import FileEdit, FileEdits
from keelson_mcp.features.agents.connect.replacement import keys_of
from keelson_mcp.features.agents.formats.known_agents import Env
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.agents.importing.history import Imported
from keelson_mcp.settings import editing
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config
from keelson_mcp.vault.vault import Vault


async def hand_back(home: Home, vault: Vault, id: str, env: Env) -> Json:
    """Restore the entries that `--replace` removed, and disable the host's, so that it does not run twice."""
    before, edits = journal.load(home), FileEdits()
    origins = _origins(home, id)
    if not (steps := _removals(before.steps, origins)):
        message = f"`connect --replace` has not taken a server {id[:100]!r} from any client."
        raise Refusal("unknown_server", message, "To turn one off here, run `keelson-mcp disable ID`.")
    restored, notes, secrets = await changes.undo(steps, edits, vault, env)
    if not restored:
        raise Refusal("not_restored", " ".join([f"{id} stays with the host.", *notes]))
    await asyncio.to_thread(edits.save)
    if disabled := id in read_config(home.config).servers:
        await asyncio.to_thread(editing.put, home.config, ("servers", id, "enabled"), False)
    await journal.save(home, replace(before, steps=[step for step in before.steps if step not in steps]))
    for name in secrets:
        await vault.remove(name, env)
    data = await asyncio.to_thread(data_files.copy_back_from, home, env, origins)
    return {"id": id, "restored": restored, "disabled": disabled, "data": data, "notes": notes}


def removal_warning(home: Home, id: str) -> str | None:
    """What to tell a user who removes a server that some client has only through the host."""
    try:
        steps = _removals(journal.load(home).steps, _origins(home, id))
    except Refusal as refusal:  # The server was removed regardless.
        return f"Whether a client still has {id} is unknown. {refusal}"
    if not steps:
        return None
    clients = " and ".join(dict.fromkeys(step.client for step in steps))
    return (
        f"{id} is now nowhere for {clients}, since `connect --replace` took its entry out. "
        f"To put that back, run `keelson-mcp disconnect --server {id}`."
    )


def duplicate_warning(home: Home, id: str) -> str | None:
    """What to tell a user who enables a server that a connected client also runs by itself."""
    try:
        entry, files = read_config(home.config).servers.get(id), FileEdits()
        origins = [origin for origin in _origins(home, id) if origin.file != "-" and not origin.plugin]
        doubled = [
            connection
            for connection in journal.load(home).connections
            for origin in origins
            if entry and origin.client == connection.client and entry.serves(connection.client)
            if files.get(Path(origin.file), *keys_of(origin)) is not None
        ]
    except Refusal as refusal:  # The server was enabled regardless.
        return f"Whether a client also runs {id} by itself is unknown. {refusal}"
    if not doubled:
        return None
    clients = " and ".join(dict.fromkeys(each.client for each in doubled))
    commands = " and ".join(dict.fromkeys(f"`{each.command} --replace`" for each in doubled))
    return f"{id} now runs twice for {clients}: here, and from the client's own entry. Run {commands}."


def _origins(home: Home, id: str) -> list[Imported]:
    return [origin for origin in history.load(home) if origin.id == id]


def _removals(steps: Sequence[FileEdit], origins: Sequence[Imported]) -> list[FileEdit]:
    places = {(Path(origin.file), keys_of(origin)) for origin in origins}
    return [step for step in steps if (Path(step.file), step.keys) in places]

"""Finds what `disconnect` could not undo because this home has no record of it, as after a restore."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import replacement, supported_agents
from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.connect.journal import AgentConnection
from keelson_mcp.features.agents.formats.known_agents import Env
from keelson_mcp.features.agents.formats.parsing import at
from keelson_mcp.features.agents.importing import history
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import Agent
from keelson_mcp.settings.home import Home


@dataclass
class Leftovers:
    registered: list[dict[str, str]] = field(default_factory=list)
    """The host's entries that are still in a client's file."""
    missing: list[dict[str, str]] = field(default_factory=list)
    """Imported entries that are gone from the file of a client that was connected."""
    unchecked: list[str] = field(default_factory=list)


def find(home: Home, env: Env, folder: Path, clients: Sequence[Agent], undone: Sequence[Agent]) -> Leftovers:
    """Check the user's files and this checkout's. `undone` are the clients that this home had connected."""
    found, edits, checkout = Leftovers(), FileEdits(), str(find_project(folder).checkout)
    for client in clients:
        connections = AgentConnection(client), AgentConnection(client, checkout)
        places = dict.fromkeys(supported_agents.locate(each, env) for each in connections)
        try:
            left = [(file, keys) for file, keys in places if _is_the_host(edits.get(file, *keys))]
            found.registered += [{"client": client, "file": str(f), "key": ".".join(k)} for f, k in left]
            for origin in history.load(home) if left or client in undone else ():
                file, keys = Path(origin.file), replacement.keys_of(origin)
                is_own = origin.client == client and not origin.plugin
                if is_own and file.is_file() and edits.get(file, *keys) is None:
                    found.missing.append({"name": origin.name, "id": origin.id, "file": origin.file})
        except Refusal as error:
            found.unchecked.append(f"{client} could not be checked. {error.message}")
    return found


def _is_the_host(entry: object) -> bool:
    return supported_agents.is_shim(entry) or "/api/mcp" in str(at(entry, "url"))

"""What `disconnect` could not undo because this home has no record of it, as after a restore."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.clients import imports
from keelson_mcp.clients.connect import registration, replacement
from keelson_mcp.clients.connect.draft import Draft
from keelson_mcp.clients.connect.journal import Agent, Connection
from keelson_mcp.clients.documents import at
from keelson_mcp.clients.sources import Env
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.store.projects import find_project


@dataclass
class Leftovers:
    registered: list[dict[str, str]] = field(default_factory=list)
    """The host's entries that are still in a client's file."""
    missing: list[dict[str, str]] = field(default_factory=list)
    """Imported entries that a client which had the host no longer has."""
    unchecked: list[str] = field(default_factory=list)


def find(home: Home, env: Env, folder: Path, clients: Sequence[Agent], undone: Sequence[Agent]) -> Leftovers:
    """Look at the user's files and this checkout's. `undone` are the clients that this home had connected."""
    found, draft, checkout = Leftovers(), Draft(), str(find_project(folder).checkout)
    for client in clients:
        places = dict.fromkeys(registration.place(Connection(client, each), env) for each in (None, checkout))
        try:
            left = [(file, keys) for file, keys in places if _is_the_host(draft.get(file, *keys))]
            found.registered += [{"client": client, "file": str(f), "key": ".".join(k)} for f, k in left]
            for origin in imports.load(home) if left or client in undone else ():
                file, keys = Path(origin.file), replacement.keys_of(origin)
                if origin.client == client and file.is_file() and draft.get(file, *keys) is None:
                    found.missing.append({"name": origin.name, "id": origin.id, "file": origin.file})
        except Refusal as fault:
            found.unchecked.append(f"{client} could not be checked. {fault.message}")
    return found


def _is_the_host(entry: object) -> bool:
    return registration.is_shim(entry) or "/api/mcp" in str(at(entry, "url"))

"""Syncs a server's moved data file with the original: `connect` merges it in, `disconnect` copies it back.

The files are found through the clients' own entries, so this works without a valid config.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import apsw

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import connect
from keelson_mcp.features.agents.formats.known_agents import Env, user_home
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.agents.importing.history import Imported
from keelson_mcp.features.agents.importing.read_servers import Discovery, FoundServer
from keelson_mcp.features.servers.proposals import moved_data
from keelson_mcp.features.servers.proposals.entry_builder import EntryBuilder
from keelson_mcp.features.servers.proposals.proposed_grants import original_data
from keelson_mcp.settings.home import Home

_COPIED = """
    SELECT max(at) FROM ledger
    WHERE kind = 'intent' AND name = 'mcp__host__import_servers' AND instr(preview, ?)
"""


def merge_in(home: Home, env: Env, ids: Iterable[str]) -> list[str]:
    """Merge in what clients changed in these servers' original files. Return a line per change or error."""
    wanted = set(ids)
    return [*_sync(home, env, [each for each in history.load(home) if each.id in wanted], back=False)]


def copy_back(home: Home, env: Env, clients: Iterable[str] | None) -> list[str]:
    """Copy back the data of the servers imported from `clients` (None for all). Return a line per file."""
    try:
        origins = [each for each in history.load(home) if clients is None or each.client in clients]
    except Refusal as error:
        return [f"No data was given back; a server's is in {home.server_home('ID')}. {error}"]
    return copy_back_from(home, env, origins)


def copy_back_from(home: Home, env: Env, origins: list[Imported]) -> list[str]:
    return [*_sync(home, env, origins, back=True)]


def _sync(home: Home, env: Env, origins: list[Imported], *, back: bool) -> Iterator[str]:
    for kept, (variable, originals) in _moved_files(home, env, origins).items():
        id = kept.parent.name
        try:
            copies = moved_data.exchange(home, kept, originals, partial(_is_unchanged, home, kept), back=back)
        except OSError as error:
            yield f"The data of {id} in {kept} could not be merged with its original: {error}."
            continue
        for copy in copies:
            if copy.target == kept:
                yield f"Merged the changes in {copy.source} into the data of {id}, {kept}."
            else:
                yield f"Copied the data of {id} from {kept} back to {copy.target}."
        if back and not originals and kept.is_file():
            yield (
                f"The data of {id} stays in {kept}, since no installation of its package was found. Set "
                f"{variable} to that path in the client's entry. Or, with npx, start it once and run "
                "`keelson-mcp disconnect` again."
            )


def _moved_files(home: Home, env: Env, origins: list[Imported]) -> dict[Path, tuple[str, dict[Path, None]]]:
    """Map each moved file to the variable that names it and the paths where clients' entries expect it."""
    files: dict[Path, tuple[str, dict[Path, None]]] = {}
    entries = {file: _entries(file, env) for file in {origin.file for origin in origins}}
    for origin in origins:
        for found in entries[origin.file]:
            if (found.name, found.project and str(found.project)) != (origin.name, origin.project):
                continue
            # Not the current folder: a user's memories must not land in whatever repository that is.
            builder = EntryBuilder(found.entry, origin.id, found.project or user_home(env), env, home)
            if moved := original_data(builder, partial(moved_data.known_folders, home)):
                kept, variable, originals = moved
                files.setdefault(kept, (variable, {}))[1].update(dict.fromkeys(originals))
    return files


def _entries(file: str, env: Env) -> list[FoundServer]:
    discovery = Discovery(env, user_home(env))
    with contextlib.suppress(Refusal):
        if os.path.isabs(file):
            discovery.file(Path(file))
    return [found for found in discovery.found if found.entry.get("command")]


def _is_unchanged(home: Home, kept: Path, original: Path) -> bool:
    """Whether the original is unchanged since `import` copied it, according to the ledger.

    This is the fallback for a home that has no other record of the copy.
    """
    pair = encode([str(original), str(kept)]).decode()
    with contextlib.suppress(apsw.Error), contextlib.closing(connect(home.database)) as db:
        [(microseconds,)] = db.execute(_COPIED, (pair,))
        return microseconds is not None and original.stat().st_ctime_ns < microseconds * 1000
    return False

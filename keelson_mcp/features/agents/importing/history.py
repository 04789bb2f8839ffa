"""`imports.json`: which entry of which client's file became which server."""

import contextlib
import hashlib
import json
import os
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config
from keelson_mcp.vault.files import PrivateFile


@dataclass(frozen=True, slots=True)
class Imported:
    id: str
    """The server that it became. Duplicates share one, and the user may have removed it since."""
    client: str
    """A `Client`, or "" for a file in an unknown location."""
    file: str
    """An absolute path, or "-" for standard input."""
    project: str | None
    """The project folder that it belonged to. In `.claude.json`, its key under `projects`."""
    name: str
    """Its key in that file."""
    fingerprint: str
    variables: tuple[str, ...] = ()
    """The names of the `${env:…}` that the server takes from its caller."""
    launch: str = ""
    """A fingerprint of its command or URL, which is the same for its duplicates in other clients."""
    plugin: str = ""
    """The plugin that brought it. Then `name` is the client's name for it, and `file` is never edited."""

    @property
    def place(self) -> tuple[str, str | None, str]:
        """Identifies the entry. Standard input is a different file each time. An update moves a plugin's."""
        if self.plugin:
            return f"{self.client}:{self.plugin}", self.project, self.name
        return self.fingerprint if self.file == "-" else self.file, self.project, self.name


def agents_of(origin: Imported) -> list[str]:
    """The agents that had this entry. Copilot reads a project's `.mcp.json`. A loose file is nobody's."""
    if not origin.client:
        return []
    is_shared = os.path.basename(origin.file) == ".mcp.json" and not origin.plugin
    return [origin.client, *(["copilot"] if is_shared else [])]


def fingerprint(entry: object) -> str:
    """Hash a client's parsed entry. The hash changes with the entry's values, but not with its layout."""
    return hashlib.sha256(json.dumps(entry, sort_keys=True, default=str).encode()).hexdigest()


def _file(home: Home) -> PrivateFile[dict[str, list[Imported]]]:
    return PrivateFile(home.root / "imports.json", dict[str, list[Imported]])


def load(home: Home) -> list[Imported]:
    """Load the history. An interrupted import counts only for the servers that reached the config."""
    try:
        stored = _file(home).read()
    except Refusal as refusal:
        remedy = "Repair it, or delete it to forget where the servers came from."
        raise Refusal("imports_unreadable", refusal.message, remedy) from None
    known = stored.get("imported", [])
    if pending := stored.get("pending"):
        with contextlib.suppress(Refusal):  # `disconnect` works with a config that does not load.
            servers = read_config(home.config).servers
            known = _latest([*known, *(each for each in pending if each.id in servers)])
    return known


def _latest(entries: Iterable[Imported]) -> list[Imported]:
    return list({each.place: each for each in entries}.values())


@contextlib.asynccontextmanager
async def recording(home: Home, records: list[Imported]) -> AsyncIterator[None]:
    """Record these imports if the block succeeds, replacing older records of the same entries.

    They are written as pending before the block runs, so a kill never leaves a server of unknown origin.
    """
    known, file = load(home), _file(home)
    await file.write({"imported": known, "pending": records})
    try:
        yield
    except Refusal:
        with contextlib.suppress(Refusal):
            await file.write({"imported": known})
        raise
    with contextlib.suppress(Refusal):  # `load` counts the pending records anyway.
        await file.write({"imported": _latest([*known, *records])})

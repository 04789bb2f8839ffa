"""`imports.json`: which entry of which client's file became which server."""

import contextlib
import hashlib
import json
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
    """A `sources.Client`, or "" for a file that lies where no client looks."""
    file: str
    """An absolute path, or "-" for standard input."""
    project: str | None
    """The folder whose server it was. In `.claude.json`, its key under `projects`."""
    name: str
    """Its key in that file."""
    fingerprint: str
    variables: tuple[str, ...] = ()
    """The names of the `${env:…}` that the server takes from its caller."""
    launch: str = ""
    """A fingerprint of what it runs or reaches, which its duplicates in other dialects share."""

    @property
    def place(self) -> tuple[str, str | None, str]:
        """Which entry this is. Standard input is another file each time."""
        return self.fingerprint if self.file == "-" else self.file, self.project, self.name


def fingerprint(entry: object) -> str:
    """Of a client's entry, parsed into plain values. It changes with the entry's meaning, not its layout."""
    return hashlib.sha256(json.dumps(entry, sort_keys=True, default=str).encode()).hexdigest()


def _file(home: Home) -> PrivateFile[dict[str, list[Imported]]]:
    return PrivateFile(home.root / "imports.json", dict[str, list[Imported]])


def load(home: Home) -> list[Imported]:
    """Of an import that was cut short, the entries count whose servers reached the config."""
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
async def recording(home: Home, news: list[Imported]) -> AsyncIterator[None]:
    """Remember these, in place of what was known of the same entries, if the block adds their servers.

    They are on disk before the block, so no kill leaves a server whose origin is unknown.
    """
    known, file = load(home), _file(home)
    await file.write({"imported": known, "pending": news})
    try:
        yield
    except Refusal:
        with contextlib.suppress(Refusal):
            await file.write({"imported": known})
        raise
    with contextlib.suppress(Refusal):  # They count as they are.
        await file.write({"imported": _latest([*known, *news])})

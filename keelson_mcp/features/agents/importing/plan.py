"""Plans an import: which entries are the same server, what each is called, and its entry in our config.

Planning reads files, and reads a secret if its name is wanted. It writes nothing and starts nothing.
"""

import asyncio
import os
import re
import shlex
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ValidationError

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats.known_agents import Env
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.agents.importing.denies import ClientDenies
from keelson_mcp.features.agents.importing.extract_secrets import SecretExtractor
from keelson_mcp.features.agents.importing.history import Imported, fingerprint
from keelson_mcp.features.agents.importing.read_servers import FoundServer
from keelson_mcp.features.agents.importing.restrictions import Restrictions
from keelson_mcp.features.servers.proposals.moved_data import DataCopy
from keelson_mcp.features.servers.proposals.proposed_grants import Proposal, propose
from keelson_mcp.settings.base import MAX_ID_LENGTH, RESERVED_IDS
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables
from keelson_mcp.system.proxies import is_loopback
from keelson_mcp.tools.names import fold
from keelson_mcp.vault.vault import Vault, check_value

_MERGED = ("timeout", "startup_timeout", "always_load")
"""The keys in which duplicates may differ. The largest value wins."""
_LAUNCH = ("command", "args", "env", "cwd", "url", "headers", "headers_helper")


@dataclass
class ImportItem:
    """The plan for one entry, or for several entries that are the same server."""

    id: str
    action: Literal["add", "keep", "skip"]
    origins: list[FoundServer]
    launch: str = ""
    entry: Json = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    needs: dict[str, str] = field(default_factory=dict)
    """Each secret that the user must set, with the command that does it."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    copies: list[DataCopy] = field(default_factory=list)
    records: list[Imported] = field(default_factory=list)
    agents: list[str] | None = None
    """The agents that will have it. None means all."""
    changes: Json = field(default_factory=dict)
    """The keys to change in the entry of a server that is here already. None removes a key."""
    starts: bool = False
    """Whether to start it and list its tools after the import."""

    @property
    def limits(self) -> Restrictions:
        limits = Restrictions()
        for origin in self.origins:
            limits &= origin.limits if self.projects else _for_all_projects(origin)
        return limits

    @property
    def projects(self) -> list[str] | None:
        return _scope(self.origins).get("projects")

    def share(self) -> None:
        """Give it to every agent."""
        if self.agents is not None and self.action == "keep":
            self.changes["agents"] = None
        self.entry.pop("agents", None)
        self.agents = None

    def describe(self) -> Json:
        """The parts that are safe to show, which excludes the secrets' values."""
        return {
            "id": self.id,
            "action": self.action,
            "from": [
                {"client": o.client, "file": o.file, "project": o.project and str(o.project), "name": o.name}
                for o in self.origins
            ],
            "entry": self.entry or None,
            "agents": self.agents,
            "changes": self.changes,
            "secrets": list(self.secrets),
            "needs": list(self.needs.values()),
            "notes": list(dict.fromkeys(self.notes)),
            "problems": list(dict.fromkeys(self.problems)),
        }


class Planner:
    """Plans an import for a user who works in `folder` with the environment `env`."""

    def __init__(self, home: Home, env: Env, folder: Path, carried: Collection[tuple[str, str]] = ()) -> None:
        self._home, self._env, self._folder = home, env, folder
        self._denies = ClientDenies(env, folder, carried)
        self.config = read_config(home.config)
        self.vault = Vault(home, lambda: self.config.vault.backend)
        self._secrets = set(self.vault.names())
        self._known = [known for known in history.load(home) if known.id in self.config.servers]

    def plan(self, found: list[FoundServer]) -> list[ImportItem]:
        _merge_restrictions(found)
        items: list[ImportItem] = []
        for each in sorted(found, key=lambda each: each.project is not None):
            item = self._classify(each)
            if duplicate := next((other for other in items if _is_duplicate(other, item)), None):
                duplicate.origins += item.origins
                duplicate.notes += item.notes
                duplicate.records += item.records
            else:
                items.append(item)
        new = [item for item in items if item.action == "add"]
        _assign_ids(new, self.config.servers)
        for item in new:
            self._complete(item)
        for item in items:
            if item.action != "skip":
                self._assign_agents(item)
        return items

    def unshared(self, planned: list[ImportItem]) -> list[ImportItem]:
        """The other imported servers that only some agents have. `connect --replace` took their entries."""
        ids = sorted({known.id for known in self._known} - {item.id for item in planned})
        items = [ImportItem(id, "keep", []) for id in ids if self.config.servers[id].agents is not None]
        for item in items:
            self._assign_agents(item)
        return items

    def _assign_agents(self, item: ImportItem) -> None:
        """Give a server to the agents that had it, and copy the denies that others must get with it."""
        is_new = item.action == "add"
        entry = ServerEntry.model_validate(item.entry) if is_new else self.config.servers[item.id]
        keys = item.entry if is_new else item.changes
        # Only new origins count, so that importing again does not undo the user's edit of `agents`.
        gained = [history.agents_of(record) for record in item.records]
        if (is_new or entry.agents is not None) and all(gained):
            item.agents = sorted({*(entry.agents or ()), *chain(*gained)})
        if item.agents != (entry.agents and sorted(entry.agents)):
            keys["agents"] = item.agents
        origins = [*item.records, *(known for known in self._known if known.id == item.id)]
        if deny := self._denies.updated(entry, origins):
            keys["deny"] = deny

    def _classify(self, found: FoundServer) -> ImportItem:
        item = ImportItem(valid_id(found.key), "skip", [found])
        if not found.entry:
            item.problems = found.problems
            item.notes = [] if found.problems else ["It has no command or url of its own."]
        elif self._is_the_host(found):
            item.notes = ["It is keelson-mcp itself."]
        elif known := next((k for k in self._known if k.place == _record(found, item).place), None):
            item.id, item.action = known.id, "keep"
            if (known.fingerprint, known.file) != (found.fingerprint, found.file):
                item.notes.append(
                    f"Its entry in {found.file} has changed since. To take that one instead, run "
                    f"`keelson-mcp remove {known.id}` and import again."
                )
        elif error := self._validation_error(found):
            item.problems = [f"It cannot be an entry here: {error}. Correct it there."]
        else:
            item.action, item.launch = "add", self._launch_fingerprint(found)
            if id := next((id for id in self._same_servers(found, item) if self._covers(id, found)), None):
                item.id, item.action = id, "keep"
                item.records = [_record(found, item, self.config.servers[id])]
        return item

    def _is_the_host(self, found: FoundServer) -> bool:
        if url := found.entry.get("url"):
            try:
                parts = urlsplit(url)
                ours = "keelson" in found.name.lower() or parts.port == self.config.http.port
                return ours and is_loopback(url) and parts.path.startswith("/api/mcp")
            except ValueError:
                return False
        program, *args = (os.path.basename(w) for w in [found.entry["command"], *found.entry.get("args", [])])
        is_runner = re.fullmatch(r"python[\d.]*|uvx?|pipx|env", program) and "stdio" in args
        names = [program, *(args if is_runner else [])]
        return any(re.fullmatch(r"keelson[-_]mcp([@=\[].*)?", name) for name in names)

    def _validation_error(self, found: FoundServer) -> str:
        """Why the config or the vault would reject the entry, or "". The message never quotes a value."""
        extractor = SecretExtractor("x", (), self._env)
        try:
            entry = extractor.extract(found.entry) | _scope([found])
            ServerEntry.model_validate(entry)
            to_text(
                [entry, found.name, found.limits.entry_keys()]
            ).encode()  # JSON can hold what TOML cannot.
            for name, value in extractor.values.items():
                check_value(name, value)
        except ValidationError as error:
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg'].removeprefix('Value error, ')}"
        except ValueError:
            return "a value is not valid text, or holds a malformed variable"
        except Refusal as refusal:
            return refusal.message.rstrip(".")
        return ""

    def _vault_has(self, name: str, value: str) -> bool:
        """Whether the vault has this secret already, as it may after a killed import or a removed server."""
        try:
            return asyncio.run(Vault(self._home, lambda: self.vault.backend).get(name, self._env)) == value
        except Refusal:
            return False

    def _propose(self, found: FoundServer, id: str, extractor: SecretExtractor, keys: Json) -> Proposal:
        entry = extractor.extract(found.entry) | keys
        return propose(entry, id=id, folder=found.project or self._folder, env=self._env, home=self._home)

    def _launch_fingerprint(self, found: FoundServer) -> str:
        """Fingerprint what the entry runs. Paths are made absolute first, as they depend on the folder."""
        extractor = SecretExtractor("x", (), self._env)
        proposal = self._propose(found, "x", extractor, _scope([found]))
        entry = {key: value for key, value in proposal.entry.items() if key not in (*_MERGED, "projects")}
        is_npx = os.path.basename(entry.get("command", "")) == "npx"
        if is_npx and entry.get("args", [""])[0] in ("-y", "--yes"):
            entry["args"] = entry["args"][1:]
        return fingerprint([entry, extractor.values])

    def _same_servers(self, found: FoundServer, item: ImportItem) -> Iterator[str]:
        """Yield the configured servers that run the same thing: imported ones, or one with the same name."""
        siblings = {
            known.id
            for known in self._known
            if known.place[:2] == _record(found, item).place[:2] and known.name != found.name
        }
        yield from (
            known.id for known in self._known if known.launch == item.launch and known.id not in siblings
        )
        if item.id in self.config.servers:
            present = self.config.servers[item.id].model_dump(include=set(_LAUNCH), exclude_defaults=True)
            extractor = SecretExtractor(item.id, self._secrets, self._env, holds=self._vault_has)
            for entry in (found.entry, self._propose(found, item.id, extractor, {}).entry):
                if present == {key: entry[key] for key in _LAUNCH if entry.get(key)}:
                    yield item.id

    def _covers(self, id: str, found: FoundServer) -> bool:
        """Whether the configured server is available wherever this one is, and allows no more than it."""
        entry = self.config.servers[id]
        tools = None if entry.tools is None else frozenset(entry.tools)
        limits = Restrictions(
            entry.enabled, tools, frozenset(entry.disabled_tools), frozenset(entry.except_projects)
        )
        if str(found.project) in entry.except_projects and found.limits.enabled:
            return False
        return limits & found.limits == limits and (
            entry.projects is None or str(found.project) in entry.projects
        )

    def _complete(self, item: ImportItem) -> None:
        first, limits = item.origins[0], item.limits
        keys = _scope(item.origins)
        for key in _MERGED:
            if given := [origin.entry[key] for origin in item.origins if key in origin.entry]:
                keys[key] = max(given)
        extractor = SecretExtractor(item.id, self._secrets, self._env, holds=self._vault_has)
        proposal = self._propose(first, item.id, extractor, keys)
        item.problems = [*(p for origin in item.origins for p in origin.problems), *proposal.problems]
        item.notes += [note for origin in item.origins for note in origin.notes]
        if any(origin.limits != limits for origin in item.origins):
            item.notes.append("Its sources differ in what they turn off, and the stricter one applies.")
        item.notes += [*extractor.notes, *proposal.notes]
        item.entry = proposal.entry | (limits & Restrictions(enabled=not item.problems)).entry_keys()
        item.secrets, item.copies = extractor.values, proposal.copies
        for asked, name in extractor.asked.items():
            piped = f" < {shlex.quote(str(file))}" if (file := first.asked[asked]) else ""
            item.needs[name] = f"keelson-mcp secret set {name}{piped}"
        entry = ServerEntry.model_validate(item.entry)
        item.starts = entry.enabled and proposal.starts_here and not item.needs
        item.records = [_record(origin, item, entry) for origin in item.origins]


def _for_all_projects(found: FoundServer) -> Restrictions:
    return found.limits.scoped_to(found.project) if found.project else found.limits


def _merge_restrictions(found: list[FoundServer]) -> None:
    """Apply an entry's restrictions to the entries of the same name that its client merges it with."""
    for each in found:
        for other in (o for o in found if (o.client, o.name) == (each.client, each.name)):
            if not each.entry:
                other.limits &= each.limits if other.project else _for_all_projects(each)
            elif each.client == "codex" and each.project and not other.project and not each.limits.enabled:
                # Codex merges even a project's complete entry into the user's.
                other.limits &= Restrictions(except_projects=frozenset({str(each.project)}))


def _scope(origins: list[FoundServer]) -> Json:
    folders = [origin.project for origin in origins]
    return {} if None in folders else {"projects": sorted(set(map(str, folders)))}


def _record(found: FoundServer, item: ImportItem, entry: ServerEntry | None = None) -> Imported:
    templates = entry.templates() if entry else []
    names = sorted({v.name for template in templates for v in variables(template) if v.kind == "env"})
    project = str(found.project) if found.project else None
    return Imported(
        item.id,
        found.client,
        found.file,
        project,
        found.name,
        found.fingerprint,
        (*names,),
        item.launch,
        plugin=found.plugin,
    )


def _is_duplicate(item: ImportItem, new: ImportItem) -> bool:
    """Whether two items are the same server. User-level entries always come before a project's."""
    if item.action != new.action or item.action == "skip":
        return False
    if item.action == "keep":
        return item.id == new.id
    [found] = new.origins
    # Two entries in one list are deliberate, such as two browsers or one server with two filters.
    if item.launch != new.launch or any(
        (origin.file, origin.project) == (found.file, found.project) for origin in item.origins
    ):
        return False
    if item.projects is None:
        return found.project is None or item.limits.enabled_in(found.project) or not found.limits.enabled
    return str(found.project) in item.projects or item.limits == found.limits


def valid_id(name: str) -> str:
    """Return the valid server id that is closest to `name`."""
    letters = unicodedata.normalize("NFKD", name)
    letters = "".join(letter for letter in letters if not unicodedata.combining(letter))
    joined = re.sub(r"[^A-Za-z0-9]+", lambda gap: "_" if gap[0] == "_" else "-", letters)
    id = joined.strip("-_")[:MAX_ID_LENGTH].rstrip("-_") or "server"
    return f"my-{id}" if id in RESERVED_IDS else id


def _assign_ids(items: list[ImportItem], existing: Iterable[str]) -> None:
    """Give each item a unique id. Valid, unused names are kept. Clashes get a project or client suffix."""
    taken = set(map(fold, existing))
    later = []
    for item in items:
        if item.id == item.origins[0].key and fold(item.id) not in taken:
            taken.add(fold(item.id))
        else:
            later.append(item)
    for item in later:
        first = item.origins[0]
        owner = valid_id(first.project.name)[:16].rstrip("-_") if first.project else first.client
        suffixes = chain([owner] if owner else [], map(str, count(2)))
        others = (f"{item.id[: MAX_ID_LENGTH - len(s) - 1].rstrip('-_')}-{s}" for s in suffixes)
        if fold(item.id) in taken:
            why = "another server has that id"
        else:
            why = "that id is reserved" if first.key in RESERVED_IDS else "an id is letters, digits, - and _"
        item.id = next(id for id in chain([item.id], others) if fold(id) not in taken)
        taken.add(fold(item.id))
        item.notes.append(f"Renamed from {first.key[:100]!r}: {why}.")

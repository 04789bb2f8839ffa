"""What an import would do: which entries are one server, what each is called, and its entry in the config.

Making a plan reads files, and a secret whose name it wants. It writes and starts nothing.
"""

import asyncio
import os
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from pydantic import ValidationError

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats.locations import Env
from keelson_mcp.features.agents.importing import history
from keelson_mcp.features.agents.importing.discover import FoundServer
from keelson_mcp.features.agents.importing.extract_secrets import Credentials
from keelson_mcp.features.agents.importing.history import Imported, fingerprint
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

_TIMEOUTS = ("timeout", "startup_timeout")
_LAUNCH = ("command", "args", "env", "cwd", "url", "headers")


@dataclass
class ImportItem:
    """What becomes of one entry, or of several that are the same server."""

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
    starts: bool = False
    """Whether it is worth listing once it is written."""

    @property
    def limits(self) -> Restrictions:
        limits = Restrictions()
        for origin in self.origins:
            limits &= origin.limits if self.projects else _for_all_projects(origin)
        return limits

    @property
    def projects(self) -> list[str] | None:
        return _scope(self.origins).get("projects")

    def describe(self) -> Json:
        """All of it that may be shown."""
        return {
            "id": self.id,
            "action": self.action,
            "from": [
                {"client": o.client, "file": o.file, "project": o.project and str(o.project), "name": o.name}
                for o in self.origins
            ],
            "entry": self.entry or None,
            "secrets": list(self.secrets),
            "needs": list(self.needs.values()),
            "notes": list(dict.fromkeys(self.notes)),
            "problems": list(dict.fromkeys(self.problems)),
        }


class Planner:
    """Plans for a user in `folder`, whose environment is `env`."""

    def __init__(self, home: Home, env: Env, folder: Path) -> None:
        self._home, self._env, self._folder = home, env, folder
        self.config = read_config(home.config)
        self.vault = Vault(home, lambda: self.config.vault.backend)
        self._secrets = set(self.vault.names())
        self._known = [known for known in history.load(home) if known.id in self.config.servers]

    def plan(self, found: list[FoundServer]) -> list[ImportItem]:
        _adjust(found)
        steps: list[ImportItem] = []
        for each in sorted(found, key=lambda each: each.project is not None):
            step = self._consider(each)
            if twin := next((other for other in steps if _are_one(other, step)), None):
                twin.origins += step.origins
                twin.notes += step.notes
                twin.records += step.records
            else:
                steps.append(step)
        new = [step for step in steps if step.action == "add"]
        _name(new, self.config.servers)
        for step in new:
            self._complete(step)
        return steps

    def _consider(self, found: FoundServer) -> ImportItem:
        step = ImportItem(_clean(found.name), "skip", [found])
        if not found.entry:
            step.problems = found.problems
            step.notes = [] if found.problems else ["It has no command or url of its own."]
        elif self._is_the_host(found):
            step.notes = ["It is keelson-mcp itself."]
        elif known := next((k for k in self._known if k.place == _record(found, step).place), None):
            step.id, step.action = known.id, "keep"
            if known.fingerprint != found.fingerprint:
                step.notes.append(
                    f"Its entry in {found.file} has changed since. To take that one instead, run "
                    f"`keelson-mcp remove {known.id}` and import again."
                )
        elif fault := self._fault(found):
            step.problems = [f"It cannot be an entry here: {fault}. Correct it there."]
        else:
            step.action, step.launch = "add", self._launch(found)
            if id := next((id for id in self._equals(found, step) if self._covers(id, found)), None):
                step.id, step.action = id, "keep"
                step.records = [_record(found, step, self.config.servers[id])]
        return step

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

    def _fault(self, found: FoundServer) -> str:
        """Why the config or the vault would refuse it. Neither message quotes a value."""
        credentials = Credentials("x", (), self._env)
        try:
            entry = credentials.take_from(found.entry) | _scope([found])
            ServerEntry.model_validate(entry)
            to_text([entry, found.name, found.limits.keys()]).encode()  # JSON can hold what TOML cannot.
            for name, value in credentials.values.items():
                check_value(name, value)
        except ValidationError as error:
            first = error.errors()[0]
            return f"{'.'.join(map(str, first['loc'][:2]))}: {first['msg'].removeprefix('Value error, ')}"
        except ValueError:
            return "a value is not valid text, or holds a malformed variable"
        except Refusal as refusal:
            return refusal.message.rstrip(".")
        return ""

    def _holds(self, name: str, value: str) -> bool:
        """An import that was killed, or a server that was removed, leaves its secrets in the vault."""
        try:
            return asyncio.run(Vault(self._home, lambda: self.vault.backend).get(name, self._env)) == value
        except Refusal:
            return False

    def _propose(self, found: FoundServer, id: str, credentials: Credentials, keys: Json) -> Proposal:
        entry = credentials.take_from(found.entry) | keys
        return propose(entry, id=id, folder=found.project or self._folder, env=self._env, home=self._home)

    def _launch(self, found: FoundServer) -> str:
        """Taken once paths are anchored, since the same words may mean another program in another folder."""
        credentials = Credentials("x", (), self._env)
        proposal = self._propose(found, "x", credentials, _scope([found]))
        entry = {key: value for key, value in proposal.entry.items() if key not in (*_TIMEOUTS, "projects")}
        is_npx = os.path.basename(entry.get("command", "")) == "npx"
        if is_npx and entry.get("args", [""])[0] in ("-y", "--yes"):
            entry["args"] = entry["args"][1:]
        return fingerprint([entry, credentials.values])

    def _equals(self, found: FoundServer, step: ImportItem) -> Iterator[str]:
        """The config's servers that run the same: an imported one, or one of that name written by hand."""
        siblings = {
            known.id
            for known in self._known
            if known.place[:2] == _record(found, step).place[:2] and known.name != found.name
        }
        yield from (
            known.id for known in self._known if known.launch == step.launch and known.id not in siblings
        )
        if step.id in self.config.servers:
            present = self.config.servers[step.id].model_dump(include=set(_LAUNCH), exclude_defaults=True)
            credentials = Credentials(step.id, self._secrets, self._env, holds=self._holds)
            for entry in (found.entry, self._propose(found, step.id, credentials, {}).entry):
                if present == {key: entry[key] for key in _LAUNCH if entry.get(key)}:
                    yield step.id

    def _covers(self, id: str, found: FoundServer) -> bool:
        """Whether the config's server is there wherever this one is, and allows no more."""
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

    def _complete(self, step: ImportItem) -> None:
        first, limits = step.origins[0], step.limits
        keys = _scope(step.origins)
        for key in _TIMEOUTS:
            if given := [origin.entry[key] for origin in step.origins if key in origin.entry]:
                keys[key] = max(given)
        credentials = Credentials(step.id, self._secrets, self._env, holds=self._holds)
        proposal = self._propose(first, step.id, credentials, keys)
        step.problems = [*(p for origin in step.origins for p in origin.problems), *proposal.problems]
        step.notes += [note for origin in step.origins for note in origin.notes]
        if any(origin.limits != limits for origin in step.origins):
            step.notes.append("Its sources differ in what they turn off, and the stricter one counts.")
        step.notes += [*credentials.notes, *proposal.notes]
        step.entry = proposal.entry | (limits & Restrictions(enabled=not step.problems)).keys()
        step.secrets, step.copies = credentials.values, proposal.copies
        for asked, name in credentials.asked.items():
            piped = f" < {shlex.quote(str(file))}" if (file := first.asked[asked]) else ""
            step.needs[name] = f"keelson-mcp secret set {name}{piped}"
        entry = ServerEntry.model_validate(step.entry)
        step.starts = entry.enabled and proposal.starts_here and not step.needs
        step.records = [_record(origin, step, entry) for origin in step.origins]


def _for_all_projects(found: FoundServer) -> Restrictions:
    return found.limits.seen_from_outside(found.project) if found.project else found.limits


def _adjust(found: list[FoundServer]) -> None:
    """Apply the limits of each entry that its client merges into others of the same name."""
    for each in found:
        for other in (o for o in found if (o.client, o.name) == (each.client, each.name)):
            if not each.entry:
                other.limits &= each.limits if other.project else _for_all_projects(each)
            elif each.client == "codex" and each.project and not other.project and not each.limits.enabled:
                # Codex merges even a whole entry of a project's into the user's.
                other.limits &= Restrictions(except_projects=frozenset({str(each.project)}))


def _scope(origins: list[FoundServer]) -> Json:
    folders = [origin.project for origin in origins]
    return {} if None in folders else {"projects": sorted(set(map(str, folders)))}


def _record(found: FoundServer, step: ImportItem, entry: ServerEntry | None = None) -> Imported:
    templates = entry.templates() if entry else []
    names = sorted({v.name for template in templates for v in variables(template) if v.kind == "env"})
    project = str(found.project) if found.project else None
    return Imported(
        step.id, found.client, found.file, project, found.name, found.fingerprint, (*names,), step.launch
    )


def _are_one(step: ImportItem, newcomer: ImportItem) -> bool:
    """The user's own entries are considered before any project's."""
    if step.action != newcomer.action or step.action == "skip":
        return False
    if step.action == "keep":
        return step.id == newcomer.id
    [found] = newcomer.origins
    # Two entries of one list are meant as two: two browsers, or one server under two filters.
    if step.launch != newcomer.launch or any(
        (origin.file, origin.project) == (found.file, found.project) for origin in step.origins
    ):
        return False
    if step.projects is None:
        return found.project is None or step.limits.enabled_in(found.project) or not found.limits.enabled
    return str(found.project) in step.projects or step.limits == found.limits


def _clean(name: str) -> str:
    """The nearest well-formed id."""
    letters = unicodedata.normalize("NFKD", name)
    letters = "".join(letter for letter in letters if not unicodedata.combining(letter))
    joined = re.sub(r"[^A-Za-z0-9]+", lambda gap: "_" if gap[0] == "_" else "-", letters)
    id = joined.strip("-_")[:MAX_ID_LENGTH].rstrip("-_") or "server"
    return f"my-{id}" if id in RESERVED_IDS else id


def _name(steps: list[ImportItem], existing: Iterable[str]) -> None:
    """A name that can stay as it is does. The others are told apart by their project or client."""
    taken = set(map(fold, existing))
    later = []
    for step in steps:
        if step.id == step.origins[0].name and fold(step.id) not in taken:
            taken.add(fold(step.id))
        else:
            later.append(step)
    for step in later:
        first = step.origins[0]
        whose = _clean(first.project.name)[:16].rstrip("-_") if first.project else first.client
        suffixes = chain([whose] if whose else [], map(str, count(2)))
        others = (f"{step.id[: MAX_ID_LENGTH - len(s) - 1].rstrip('-_')}-{s}" for s in suffixes)
        if fold(step.id) in taken:
            why = "another server has that id"
        else:
            why = "that id is reserved" if first.name in RESERVED_IDS else "an id is letters, digits, - and _"
        step.id = next(id for id in chain([step.id], others) if fold(id) not in taken)
        taken.add(fold(step.id))
        step.notes.append(f"Renamed from {first.name[:100]!r}: {why}.")

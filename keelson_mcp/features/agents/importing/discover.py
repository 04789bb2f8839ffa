"""Finding the servers in clients' files, each with its project and its limits."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats import parsing
from keelson_mcp.features.agents.formats.dialects import Fields, is_entry, translate
from keelson_mcp.features.agents.formats.locations import PROJECT_FILES, Env, sources
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.formats.variables import VariableTranslator
from keelson_mcp.features.agents.importing import restrictions as limits
from keelson_mcp.features.agents.importing.history import fingerprint
from keelson_mcp.features.agents.importing.restrictions import Restrictions
from keelson_mcp.projects.detect import find_project

MAX_SERVERS = 200
STDIN = "standard input"
_TABLES = (("mcpServers",), ("mcp_servers",), ("servers",), ("mcp", "servers"), ("mcp.servers",))


@dataclass
class FoundServer:
    """One entry of a client's file."""

    client: str
    file: str
    project: Path | None
    name: str
    fingerprint: str
    entry: Json = field(default_factory=dict, repr=False)
    """In the config's terms, with its tokens still in it. Empty if it cannot be translated."""
    limits: Restrictions = field(default_factory=Restrictions)
    asked: dict[str, Path | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


class Discovery:
    """What is found by a user in `folder`, whose environment is `env`."""

    def __init__(self, env: Env, folder: Path) -> None:
        self.found: list[FoundServer] = []
        self.files: list[str] = []
        self.unread: list[str] = []
        """Why each file that was passed over could not be read."""
        self._env = env
        self._folder = folder
        self._lists = limits.Lists(env, folder)

    def everywhere(self) -> None:
        """One client's broken file does not hold back the others' servers."""
        for source in sources(self._env, self._folder):
            try:
                self._take(parsing.read_file(source.file), source.client, str(source.file), source.project)
            except Refusal as refusal:
                self.unread.append(str(refusal))

    def file(self, path: Path) -> None:
        path = Path(os.path.realpath(path.absolute().parent), path.name)
        client, project = self._owner(path)
        self._named(parsing.read_file(path), client, str(path), project)

    def stream(self, stdin: BinaryIO) -> None:
        self._named(parsing.parse(parsing.stream_text(stdin, STDIN), STDIN), "", "-", None)

    def _owner(self, path: Path) -> tuple[str, Path | None]:
        for source in sources(self._env, self._folder):
            if os.path.realpath(source.file) == os.path.realpath(path):
                return source.client, source.project
        for client, names in PROJECT_FILES.items():
            for name in reversed(names):
                if path.match(name):
                    return client, path.parents[name.count("/")]
        return "", None

    def _named(self, document: Json, client: str, file: str, project: Path | None) -> None:
        """A file that the user names may be a README's snippet, without its outer key."""
        if is_entry(document):
            if not isinstance(name := document.get("name"), str):
                remedy = 'Put it under one, as in {"my-server": {"command": …}}.'
                raise Refusal("bad_import", f"The server in {_shown(file)} has no name.", remedy)
            document = {"mcpServers": {name: document}}
        elif not any(_entries(document, project)) and any(map(is_entry, document.values())):
            document = {"mcpServers": {k: v for k, v in document.items() if isinstance(v, dict)}}
        self._take(document, client, file, project)
        if not self.found:
            remedy = "They stand under mcpServers, servers, mcp or mcp_servers."
            raise Refusal("bad_import", f"There are no MCP servers in {_shown(file)}.", remedy)

    def _take(self, document: Json, client: str, file: str, project: Path | None) -> None:
        entries = list(_entries(document, project))
        if len(entries) > MAX_SERVERS:
            message = f"{_shown(file)} has {len(entries)} servers, and the limit is {MAX_SERVERS}."
            raise Refusal("bad_import", message)
        dialect = client or _dialect(document, file)
        declared = at(document, "inputs") or at(document, "mcp", "inputs")
        inputs = {str(at(each, "id")): table(each) for each in declared} if isinstance(declared, list) else {}
        taken = []
        for folder, name, raw in entries:
            references = VariableTranslator(dialect, folder, inputs, self._env)
            found = FoundServer(client, file, folder, name, fingerprint(raw))
            found.asked, found.notes, found.problems = references.asked, references.notes, references.problems
            try:
                self._translate(found, raw, references)
            except (ValueError, TypeError) as fault:
                found.entry, found.problems = {}, [f"Its entry is faulty: {fault}. Correct it there."]
            for listed, origin in self._lists.on(name, client, folder, document):
                found.limits &= listed
                if origin:
                    how = "limited" if listed.enabled and not listed.except_projects else "turned off"
                    found.notes.append(f"It is {how} in {origin}.")
            taken.append(found)
        self.files.append(file)
        self.found += taken

    def _translate(self, found: FoundServer, raw: object, references: VariableTranslator) -> None:
        if not isinstance(raw, dict):
            raise ValueError("it should be an object, with a command or a url")
        fields = Fields(raw)
        found.limits = limits.of_entry(fields)
        found.entry = translate(fields, references, found.project or self._folder)
        entry = found.entry
        places = [entry.get("command", ""), entry.get("cwd", "") + "/", *entry.get("args", [])]
        if not found.client and not found.project and any(p.startswith("${project}/") for p in places):
            # For every project, it would run whatever a cloned repository has under that name.
            found.project = find_project(self._folder).checkout
            found.notes.append("It names files of its workspace, which is taken to be this project.")
        if unread := fields.unread():
            found.notes.append(f"Not carried over: {', '.join(unread)}.")


def _shown(file: str) -> str:
    return STDIN if file == "-" else file


def _entries(document: Json, project: Path | None) -> Iterator[tuple[Path | None, str, object]]:
    tables = [(project, table(document, *keys)) for keys in _TABLES]
    # opencode's servers stand right under `mcp`, where Gemini and VS Code keep settings.
    mcp = table(document, "mcp").items()
    tables.append((project, {k: v for k, v in mcp if is_entry(v) or isinstance(at(v, "enabled"), bool)}))
    tables += [(Path(key), table(state, "mcpServers")) for key, state in table(document, "projects").items()]
    for folder, servers in tables:
        for name, raw in servers.items():
            if not (isinstance(raw, str) and re.match(r"[_$/#]|comment", name)):  # JSON's makeshift comments.
                yield folder, name, raw


def _dialect(document: Json, file: str) -> str:
    """Whose a file is that lies where no client looks, or "" if it could be anyone's."""
    keys = {key for _, _, raw in _entries(document, None) for key in table(raw)}
    signs = {
        "codex": "mcp_servers" in document,
        "claude-desktop": file.endswith("claude_desktop_config.json"),
        "opencode": any(isinstance(at(raw, "command"), list) for _, _, raw in _entries(document, None))
        or any(map(is_entry, table(document, "mcp").values())),
        "vscode": "servers" in document,
        "gemini": bool(keys & {"httpUrl", "trust", "includeTools", "excludeTools"}),
    }
    return next((dialect for dialect, holds in signs.items() if holds), "")

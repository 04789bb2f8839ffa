"""Finds the servers in clients' files, each with its project and its restrictions."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats import parsing, plugins
from keelson_mcp.features.agents.formats.known_agents import PROJECT_FILES, Env, find_configs
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.formats.plugins import Plugin
from keelson_mcp.features.agents.formats.translate_entry import Fields, is_entry, translate
from keelson_mcp.features.agents.formats.variables import VariableTranslator
from keelson_mcp.features.agents.importing import plugin_entries, restrictions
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
    """Translated for our config, with its tokens still in it. Empty if it cannot be translated."""
    limits: Restrictions = field(default_factory=Restrictions)
    asked: dict[str, Path | None] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    plugin: str = ""

    @property
    def key(self) -> str:
        """Its key in its file. `name` is what its client calls it, which for a plugin's may be longer."""
        return self.name.removeprefix(f"plugin:{self.plugin}:")


class Discovery:
    """Collects the servers of a user who works in `folder` with the environment `env`."""

    def __init__(self, env: Env, folder: Path) -> None:
        self.found: list[FoundServer] = []
        self.files: list[str] = []
        self.unread: list[str] = []
        """The error for each file that could not be read."""
        self._env = env
        self._folder = folder
        self._lists = restrictions.RestrictionLists(env, folder)

    def everywhere(self) -> None:
        """Read every known config. One client's broken file does not block the others' servers."""
        for location in find_configs(self._env, self._folder):
            try:
                self._collect(
                    parsing.read_file(location.file), location.client, str(location.file), location.project
                )
            except Refusal as refusal:
                self.unread.append(str(refusal))
        for plugin in self._installed_plugins():
            try:
                self._collect_plugin(plugin)
            except Refusal as refusal:
                self.unread.append(str(refusal))

    def file(self, path: Path) -> None:
        path = Path(os.path.realpath(path.absolute().parent), path.name)
        if plugin := self._plugin_of(path):
            self._collect_plugin(plugin)
            if not self.found:
                raise Refusal("bad_import", f"The plugin in {plugin.root} has no MCP servers.")
            return
        client, project = self._owner(path)
        self._collect_named(parsing.read_file(path), client, str(path), project)

    def stream(self, stdin: BinaryIO) -> None:
        self._collect_named(parsing.parse(parsing.stream_text(stdin, STDIN), STDIN), "", "-", None)

    def _installed_plugins(self) -> Iterator[Plugin]:
        for client in PROJECT_FILES:
            try:
                yield from plugins.installed(client, self._env)
            except Refusal as refusal:
                if str(refusal) not in self.unread:
                    self.unread.append(str(refusal))

    def _plugin_of(self, path: Path) -> Plugin | None:
        configs = {os.path.realpath(each.file) for each in find_configs(self._env, self._folder)}
        if (plugin := plugins.owner_of(path, is_config=os.path.realpath(path) in configs)) is None:
            return None
        return next(
            (each for each in self._installed_plugins() if each.root.resolve() == plugin.root), plugin
        )

    def _collect_plugin(self, plugin: Plugin) -> None:
        for file, document in plugin.documents():
            self._collect(document, plugin.client, str(file), plugin.project, plugin)

    def _owner(self, path: Path) -> tuple[str, Path | None]:
        for location in find_configs(self._env, self._folder):
            if os.path.realpath(location.file) == os.path.realpath(path):
                return location.client, location.project
        for client, names in PROJECT_FILES.items():
            for name in reversed(names):
                if path.match(name):
                    return client, path.parents[name.count("/")]
        return "", None

    def _collect_named(self, document: Json, client: str, file: str, project: Path | None) -> None:
        """Read a file that the user named. It may be a snippet from a README, without the outer key."""
        if is_entry(document):
            if not isinstance(name := document.get("name"), str):
                remedy = 'Put it under one, as in {"my-server": {"command": …}}.'
                raise Refusal("bad_import", f"The server in {_display_name(file)} has no name.", remedy)
            document = {"mcpServers": {name: document}}
        elif not any(_entries(document, project)) and any(map(is_entry, document.values())):
            document = {"mcpServers": {k: v for k, v in document.items() if isinstance(v, dict)}}
        self._collect(document, client, file, project)
        if not self.found:
            remedy = "They belong under mcpServers, servers, mcp or mcp_servers."
            raise Refusal("bad_import", f"There are no MCP servers in {_display_name(file)}.", remedy)

    def _collect(
        self, document: Json, client: str, file: str, project: Path | None, plugin: Plugin | None = None
    ) -> None:
        entries = list(_entries(document, project))
        if len(entries) > MAX_SERVERS:
            message = f"{_display_name(file)} has {len(entries)} servers, and the limit is {MAX_SERVERS}."
            raise Refusal("bad_import", message)
        dialect = client or _dialect(document, file)
        declared = at(document, "inputs") or at(document, "mcp", "inputs")
        inputs = {str(at(each, "id")): table(each) for each in declared} if isinstance(declared, list) else {}
        if plugin:  # Clients share their plugins, and a root variable in one is meant to be filled in.
            dialect, inputs = "claude" if client == "codex" else client, plugin.inputs
        servers = []
        for folder, key, raw in entries:
            name = plugin.server_name(key) if plugin else key
            translator = VariableTranslator(dialect, folder, inputs, self._env, plugin=plugin)
            found = FoundServer(
                client, file, folder, name, fingerprint(raw), plugin=plugin.name if plugin else ""
            )
            found.asked, found.notes, found.problems = translator.asked, translator.notes, translator.problems
            try:
                self._translate(found, raw, translator)
            except (ValueError, TypeError) as error:
                found.entry, found.problems = {}, [f"Its entry is faulty: {error}. Correct it there."]
            for listed, origin in self._lists.for_server(name, client, folder, document):
                found.limits &= listed
                if origin:
                    how = "limited" if listed.enabled and not listed.except_projects else "turned off"
                    found.notes.append(f"It is {how} in {origin}.")
            servers.append(found)
        self.files.append(file)
        self.found += servers

    def _translate(self, found: FoundServer, raw: object, translator: VariableTranslator) -> None:
        if not isinstance(raw, dict):
            raise ValueError("it should be an object, with a command or a url")
        fields = Fields(raw)
        found.limits = restrictions.of_entry(fields)
        found.entry = translate(fields, translator, found.project or self._folder)
        if (plugin := translator.plugin) and found.entry:
            found.entry = plugin_entries.complete(found.entry, plugin, translator)
            found.limits &= Restrictions(plugin.enabled, except_projects=plugin.except_projects)
        entry = found.entry
        places = [entry.get("command", ""), entry.get("cwd", "") + "/", *entry.get("args", [])]
        if not found.client and not found.project and any(p.startswith("${project}/") for p in places):
            # As a server of all projects, it would run any cloned repository's file of that name.
            found.project = find_project(self._folder).checkout
            found.notes.append("It names files of its workspace, which is taken to be this project.")
        if unread := fields.unread():
            found.notes.append(f"Not carried over: {', '.join(unread)}.")


def _display_name(file: str) -> str:
    return STDIN if file == "-" else file


def _entries(document: Json, project: Path | None) -> Iterator[tuple[Path | None, str, object]]:
    tables = [(project, table(document, *keys)) for keys in _TABLES]
    # opencode's servers are directly under `mcp`, where Gemini and VS Code keep settings.
    mcp = table(document, "mcp").items()
    tables.append((project, {k: v for k, v in mcp if is_entry(v) or isinstance(at(v, "enabled"), bool)}))
    if project is None:  # A project's file must not add servers to another, which the user may trust.
        tables += [
            (Path(key), table(state, "mcpServers")) for key, state in table(document, "projects").items()
        ]
    for folder, servers in tables:
        for name, raw in servers.items():
            if not (isinstance(raw, str) and re.match(r"[_$/#]|comment", name)):  # JSON's makeshift comments.
                yield folder, name, raw


def _dialect(document: Json, file: str) -> str:
    """Guess the client of a file in an unknown location. Return "" if it could be any client's."""
    entries = [raw for _, _, raw in _entries(document, None)]
    keys = {key for raw in entries for key in table(raw)}
    has_list_command = any(isinstance(at(raw, "command"), list) for raw in entries)
    signs = {
        "codex": "mcp_servers" in document,
        "claude-desktop": file.endswith("claude_desktop_config.json"),
        "opencode": has_list_command or any(map(is_entry, table(document, "mcp").values())),
        "vscode": "servers" in document,
        "gemini": bool(keys & {"httpUrl", "trust", "includeTools", "excludeTools"}),
    }
    return next((dialect for dialect, matches in signs.items() if matches), "")

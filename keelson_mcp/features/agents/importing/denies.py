"""Turns clients' deny rules and tool filters into a server's `deny`, which binds the agents that gain it."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import chain
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.formats.known_agents import (
    CLAUDE_MANAGED,
    NAME,
    Env,
    client_folder,
    servers_key,
    user_files,
)
from keelson_mcp.features.agents.formats.parsing import at, read_file, table
from keelson_mcp.features.agents.formats.translate_entry import Fields
from keelson_mcp.features.agents.importing.history import Imported, agents_of
from keelson_mcp.features.agents.importing.restrictions import Restrictions, of_entry
from keelson_mcp.projects.detect import find_project, is_among
from keelson_mcp.settings.base import Client
from keelson_mcp.settings.servers import Deny, ServerEntry

_SETTINGS = ("settings.json", "settings.local.json")
_Denied = Iterator[tuple[Path | None, set[str]]]
"""Patterns for tools, each set with the project that it is limited to."""


class ClientDenies:
    """An unreadable file raises `Refusal`, or a deny could be lost.

    `carried` has the rules that `connect` wrote, each with its client. They are not the user's denies.
    """

    def __init__(self, env: Env, folder: Path, carried: Collection[tuple[str, str]]) -> None:
        self._env, self._folder, self._carried = env, folder, carried
        self._read = cache(lambda path: read_file(path) if os.path.isfile(path) else {})

    def updated(
        self, entry: ServerEntry, origins: Sequence[Imported], tools: Sequence[str] = ()
    ) -> list[Json] | None:
        """The entry's `deny` with the rules that it lacks, or None if it lacks none.

        `tools` are the server's own names, if known. They show what a client's allow list leaves out.
        """
        # The agents that had the server keep their own rules.
        exempt = sorted({agent for origin in origins for agent in agents_of(origin)})
        denies = list(entry.deny)
        for project, denied in chain(self._of_claude(origins), self._of_entries(entry, origins, tools)):
            if project and entry.projects and not is_among(find_project(project), entry.projects):
                continue
            projects = [str(project)] if project else None
            denied -= {tool for deny in denies if deny.projects in (None, projects) for tool in deny.tools}
            if denied := denied - {*entry.disabled_tools}:
                denies.append(
                    Deny.model_validate(
                        {"tools": sorted(denied), "except_agents": exempt, "projects": projects}
                    )
                )
        return [deny.model_dump(exclude_defaults=True) for deny in denies] if denies != entry.deny else None

    def _of_claude(self, origins: Sequence[Imported]) -> _Denied:
        own = [origin for origin in origins if origin.client == "claude"]
        for project, files in self._settings(own) if own else ():
            rules = [rule for rule in self._rules(files) if ("claude", rule) not in self._carried]
            direct = {_tool_pattern(rule, origin.name) for rule in rules for origin in own}
            hosted = _behind(f"mcp__{NAME}__mcp__{own[0].id}__", (rule.partition("(")[0] for rule in rules))
            yield project, direct - {""} | hosted

    def _of_entries(self, entry: ServerEntry, origins: Sequence[Imported], tools: Sequence[str]) -> _Denied:
        """The filters of Codex and Copilot: in the server's own entry, and in the host's."""
        for origin in origins:
            if origin.client not in ("codex", "copilot") or origin.plugin:
                continue
            project = Path(origin.project) if origin.project else None
            limits = self._limits(Path(origin.file), origin.client, origin.name)
            unlisted = Restrictions(tools=limits.tools)
            served = Restrictions(tools=None if entry.tools is None else frozenset(entry.tools))
            left_out = {tool for tool in tools if served.allows(tool) and not unlisted.allows(tool)}
            yield project, left_out | limits.disabled_tools
            client: Client = "codex" if origin.client == "codex" else "copilot"
            names = self._limits(user_files(client, self._env)[0], client, NAME).disabled_tools
            yield None, _behind(f"mcp__{origin.id}__", (n for n in names if (client, n) not in self._carried))

    def _limits(self, file: Path, client: str, name: str) -> Restrictions:
        try:
            return of_entry(Fields(table(self._read(file), servers_key(client), name)))
        except ValueError as error:
            message = f"In {file}, the entry of {name!r} is faulty: {error}."
            raise Refusal("bad_client_config", message, "Nothing was changed. Correct it there.") from None

    def _settings(self, origins: Sequence[Imported]) -> Iterator[tuple[Path | None, list[Path]]]:
        """The settings files of the user (None), then those of each known project."""
        users = client_folder("claude", self._env)
        yield None, [*(users / name for name in _SETTINGS), *map(Path, CLAUDE_MANAGED)]
        known = [*table(self._read(user_files("claude", self._env)[0]), "projects")]
        known += [origin.project for origin in origins if origin.project]
        for project in dict.fromkeys([find_project(self._folder).checkout, self._folder, *map(Path, known)]):
            if project.is_absolute() and (folder := project / ".claude") != users and os.path.isdir(folder):
                yield project, [folder / name for name in _SETTINGS]

    def _rules(self, files: Sequence[Path]) -> Iterator[str]:
        for file in files:
            rules = at(self._read(file), "permissions", "deny")
            yield from map(str, rules if isinstance(rules, list) else ())


def _behind(prefix: str, names: Iterable[str]) -> set[str]:
    return {name.removeprefix(prefix) for name in names if name.startswith(prefix)}


def _tool_pattern(rule: str, server: str) -> str:
    """The pattern for this server's tools that a rule denies, or "". A rule's condition is dropped."""
    pattern, name = rule.strip().partition("(")[0], re.sub(r"[^A-Za-z0-9_-]", "_", server)
    prefix = f"mcp__{name}__"
    if pattern.startswith(prefix):
        return pattern.removeprefix(prefix) or "*"
    if pattern.endswith("*") and fnmatchcase(prefix, pattern):
        return "*"
    servers, _, tool = pattern.removeprefix("mcp__").partition("__")
    return (tool or "*") if pattern.startswith("mcp__") and fnmatchcase(name, servers) else ""

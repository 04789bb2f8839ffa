"""Turns Claude Code's deny rules into a server's `deny` key, so that they bind the agents that gain it.

Other clients keep their denies in or beside the server's entry, where `restrictions` reads them.
"""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.config_paths import CLAUDE_MANAGED, Env, client_folder, user_files
from keelson_mcp.features.agents.formats.parsing import at, read_file, table
from keelson_mcp.features.agents.importing.history import Imported, agents_of
from keelson_mcp.projects.detect import find_project, is_among
from keelson_mcp.settings.servers import ServerEntry

_SETTINGS = ("settings.json", "settings.local.json")


class ClaudeDenies:
    """An unreadable settings file raises `Refusal`, or a deny could be lost."""

    def __init__(self, env: Env, folder: Path) -> None:
        self._env, self._folder = env, folder
        self._read = cache(lambda path: read_file(path) if os.path.isfile(path) else {})

    def updated(self, entry: ServerEntry, origins: Sequence[Imported]) -> list[Json] | None:
        """The entry's `deny` with the rules that it lacks, or None if it lacks none."""
        own = [origin for origin in origins if origin.client == "claude"]
        # The agents that had the server keep their own rules.
        exempt = {"except_agents": sorted({agent for origin in origins for agent in agents_of(origin)})}
        added = []
        for project, files in self._settings(own) if own else ():
            if project and entry.projects and not is_among(find_project(project), entry.projects):
                continue
            projects = [str(project)] if project else None
            tools = {
                pattern
                for rule in self._rules(files)
                for origin in own
                if (pattern := _tool_pattern(rule, origin.name))
            }
            tools -= {tool for deny in entry.deny if deny.projects in (None, projects) for tool in deny.tools}
            if tools:
                added.append({"tools": sorted(tools)} | exempt | ({"projects": projects} if projects else {}))
        return [*(deny.model_dump(exclude_defaults=True) for deny in entry.deny), *added] if added else None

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

"""Reads what a user has turned off in a client: whole servers, or some of their tools.

Only part of that is in a server's entry. The rest is in separate lists, often in other files.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, reduce
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.features.agents.formats.known_agents import PROJECT_FILES, Env, client_folder, user_files
from keelson_mcp.features.agents.formats.parsing import at, read_file, table
from keelson_mcp.features.agents.formats.translate_entry import Fields


@dataclass(frozen=True, slots=True)
class Restrictions:
    enabled: bool = True
    tools: frozenset[str] | None = None
    disabled_tools: frozenset[str] = frozenset()
    except_projects: frozenset[str] = frozenset()

    def __and__(self, other: "Restrictions") -> "Restrictions":
        """Combine two restrictions. The result allows only what both allow."""
        if self.tools is None or other.tools is None:
            tools = other.tools if self.tools is None else self.tools
        else:
            tools = _covered_by(self.tools, other.tools) | _covered_by(other.tools, self.tools)
        return Restrictions(
            self.enabled and other.enabled,
            tools,
            self.disabled_tools | other.disabled_tools,
            self.except_projects | other.except_projects,
        )

    def allows(self, tool: str) -> bool:
        def among(patterns: frozenset[str]) -> bool:
            return any(matches(pattern, tool) for pattern in patterns)

        return self.enabled and (self.tools is None or among(self.tools)) and not among(self.disabled_tools)

    def enabled_in(self, project: Path) -> bool:
        return self.enabled and str(project) not in self.except_projects

    def scoped_to(self, project: Path) -> "Restrictions":
        """Apply one project's restrictions to a server of all projects: it is off only in that one."""
        if self.enabled:
            return self
        return replace(self, enabled=True, except_projects=self.except_projects | {str(project)})

    def entry_keys(self) -> Json:
        """The keys for a server's config entry, without the defaults."""
        keys = {
            "enabled": None if self.enabled else False,
            "tools": None if self.tools is None else sorted(self.tools),
            "disabled_tools": sorted(self.disabled_tools) or None,
            "except_projects": sorted(self.except_projects) or None,
        }
        return {key: value for key, value in keys.items() if value is not None}


def matches(pattern: str, name: str) -> bool:
    """In a client's pattern, only `*` is special."""
    return fnmatchcase(name, re.sub(r"[\[?]", r"[\g<0>]", pattern))


def _covered_by(patterns: frozenset[str], others: frozenset[str]) -> frozenset[str]:
    """The patterns that are fully covered by one of `others`."""
    names = (pattern for pattern in patterns - others if not re.search(r"[*?\[]", pattern))
    return patterns & others | {name for name in names if any(fnmatchcase(name, other) for other in others)}


def of_entry(fields: Fields) -> Restrictions:
    tools = fields.any("tools")
    lists = [fields.texts(key) for key in ("includeTools", "enabled_tools", "enabledTools", "allowedTools")]
    if isinstance(tools, str):
        lists.append(re.findall(r"[^,\s]+", tools))
    elif not isinstance(tools, dict):  # Codex's table of that name is about approvals.
        lists.append(fields.texts("tools"))
    denied = [fields.texts(key) or [] for key in ("excludeTools", "disabled_tools", "disabledTools")]
    denied.append([name for name in table(tools) if at(tools, name, "enabled") is False])
    switched_off = [fields.flag("enabled") is False, fields.flag("disabled")]
    limits = Restrictions(not any(switched_off), None, frozenset().union(*denied))
    for allowed in lists:
        if allowed is not None and "*" not in allowed:
            limits &= Restrictions(tools=frozenset(allowed))
    return limits


class RestrictionLists:
    """A client's lists of what is off. An unreadable one raises `Refusal`, or a deny could be lost."""

    def __init__(self, env: Env, folder: Path) -> None:
        self._env = env
        self._folder = folder
        self._read = cache(lambda path: read_file(path) if os.path.isfile(path) else {})

    def for_server(
        self, name: str, client: str, project: Path | None, own: Json
    ) -> Iterator[tuple[Restrictions, str]]:
        """Yield each restriction on a server of the document `own`, with its source ("" for `own` itself)."""
        documents = [(own, ""), *((self._read(path), str(path)) for path in self._files(client, project))]
        for document, origin in documents:
            if (limits := _from_lists(name, document)) != Restrictions():
                if project is None and document != own and origin in self._project_files():
                    limits = limits.scoped_to(self._folder)
                yield limits, "" if document == own else origin
            for key, state in table(document, "projects").items():
                applies = Path(key) == project if project else os.path.isabs(key) and os.path.isdir(key)
                lists = ["disabledMcpServers", *(["disabledMcpjsonServers"] if project else [])]
                if any(name in _names(state, listed) for listed in lists) and applies:
                    only_there = Restrictions(except_projects=frozenset({key}))
                    off = Restrictions(enabled=False) if project else only_there
                    yield off, f"Claude Code's settings for {key}"
        switches = client_folder("gemini", self._env) / "mcp-server-enablement.json"
        if client == "gemini" and at(self._read(switches), name.lower().strip(), "enabled") is False:
            yield Restrictions(enabled=False), str(switches)

    def _project_files(self) -> set[str]:
        """This folder's project files, except those that are also user-level, as in the home folder."""
        users = {os.path.realpath(file) for client in PROJECT_FILES for file in user_files(client, self._env)}
        files = (self._folder / name for names in PROJECT_FILES.values() for name in names)
        return {str(file) for file in files if os.path.realpath(file) not in users}

    def _files(self, client: str, project: Path | None) -> list[Path]:
        env, folder = self._env, project or self._folder
        copilot = [client_folder("copilot", env) / name for name in ("settings.json", "config.json")]
        match client:
            case "claude":
                files = [*user_files("claude", env), client_folder("claude", env) / "settings.json"]
                local = [folder / ".claude/settings.json", folder / ".claude/settings.local.json"]
                return files + local + copilot if project else files  # Copilot reads `.mcp.json` too.
            case "copilot":
                return copilot
            case "gemini" | "opencode":
                return [*user_files(client, env), *(folder / name for name in PROJECT_FILES[client])]
        return []


def _names(document: object, *keys: str) -> list[object]:
    listed = at(document, *keys)
    return [at(item, "serverName") or item for item in listed] if isinstance(listed, list) else []


def _from_lists(name: str, document: Json) -> Restrictions:
    deny_keys = ["disabledMcpServers", "disabledMcpjsonServers", "deniedMcpServers", "excludeMCPServers"]
    denied = [item for key in [*deny_keys, "mcp.excluded"] for item in _names(document, *key.split("."))]
    allowed = _names(document, "mcp", "allowed") or _names(document, "allowMCPServers")
    excluded = map(str, _names(document, "tools", "exclude") + _names(document, "excludeTools"))
    qualified = re.compile(f"{re.escape(name)}__(.+)|mcp_{re.escape(name)}_(.+)")
    tools = frozenset(match[1] or match[2] for match in map(qualified.fullmatch, excluded) if match)
    limits = Restrictions(name not in denied and (not allowed or name in allowed), None, tools)
    rules = [table(document, "tools"), table(document, "permission")]
    return reduce(Restrictions.__and__, (_from_opencode_rules(name, each) for each in rules), limits)


def _from_opencode_rules(name: str, rules: Json) -> Restrictions:
    """Read opencode's rules, whose patterns match `<server>_<tool>`. The last match wins."""
    prefix = re.sub(r"[^\w-]", "_", name) + "_"
    tools: frozenset[str] | None = None
    disabled: frozenset[str] = frozenset()
    for pattern, action in rules.items():
        if pattern.endswith("*") and fnmatchcase(prefix, pattern):
            own = "*"
        elif pattern.startswith((prefix, "*")):
            own = pattern.removeprefix(prefix)
        else:
            continue
        denies = action is False or action == "deny"
        if own == "*":
            tools, disabled = frozenset() if denies else None, frozenset()
        elif denies:
            disabled |= {own}
        else:
            tools, disabled = None if tools is None else tools | {own}, disabled - {own}
    return Restrictions(True, tools, disabled)

"""Copies a client's allow, ask and deny rules to the names that its servers' tools have behind the host.

The old rules stay. Claude Code matches patterns. Codex and Copilot match only exact names, so a rule for a
whole server becomes one rule per tool.
"""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.connect.journal import AgentConnection
from keelson_mcp.features.agents.connect.supported_agents import locate
from keelson_mcp.features.agents.formats.known_agents import (
    CLAUDE_MANAGED,
    NAME,
    PROJECT_FILES,
    Env,
    client_folder,
    servers_key,
    user_files,
)
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.formats.translate_entry import Fields
from keelson_mcp.features.agents.importing.history import Imported, agents_of
from keelson_mcp.features.agents.importing.restrictions import Restrictions, matches, of_entry
from keelson_mcp.projects.detect import find_project, is_among
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.tools.names import MAX_LENGTH, namespace, renamed


class Alias(NamedTuple):
    """A client's name for one of the host's servers."""

    name: str
    id: str
    tools: Mapping[str, str] | None
    """Maps the server's own tool names to namespaced ones. None if the server could not be listed."""
    origin: Imported | None = None
    """None if only the name matches. That is enough to copy a restriction, but not a permission."""

    @property
    def former_names(self) -> dict[str, str]:
        """For each tool that `overrides` renames, the namespaced name that it had before."""
        tools = self.tools or {}
        return {own: usual for own, usual in namespace(self.id, tools).items() if usual != tools[own]}


def _claude_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def claude_rules(rule: str, alias: Alias, *, allows: bool) -> list[str]:
    """Translate a Claude Code rule into the rules that mean the same for a server's new tool names."""
    pattern, bracket, condition = rule.strip().partition("(")
    old, new = f"mcp__{_claude_name(alias.name)}__", f"mcp__{NAME}__mcp__{alias.id}__"
    if pattern == old[:-2] or pattern.startswith(old):
        tool = pattern[len(old) :] or "*"
    elif allows:
        return []  # Claude Code ignores an allow rule whose server is a pattern.
    else:
        server, _, tool = pattern.removeprefix("mcp__").partition("__")
        if pattern.endswith("*") and matches(pattern, old):
            tool = "*"
        else:
            tool = (tool or "*") if pattern.startswith("mcp__") and matches(server, old[5:-2]) else ""

    rules = [new + tool] if "*" in tool else []
    named = [
        f"mcp__{NAME}__{namespaced}"
        for own, namespaced in (alias.tools or {}).items()
        if matches(pattern, old + _claude_name(own)) or matches(tool, _claude_name(own))
    ]
    rules += [name for name in named if not matches(new + tool, name) or "*" not in tool]
    if tool and not rules:
        rules.append(f"mcp__{NAME}__{namespace(alias.id, [tool])[tool]}")
        if alias.tools is None and not allows and "_" in tool:
            # The `_` may replace a character that makes the host add a hash to the tool's name.
            rules.append(f"mcp__{NAME}__{f'mcp__{alias.id}__{tool}'[: MAX_LENGTH - 9]}_*")
    return [each + bracket + condition for each in rules if not matches(pattern, each)]


@dataclass
class PermissionRules:
    edits: FileEdits
    connection: AgentConnection
    env: Env
    folder: Path
    servers: Mapping[str, ServerEntry]
    imported: Sequence[Imported]
    tools: Mapping[str, Sequence[str]]
    restrictions_only: bool = False
    notes: list[str] = field(default_factory=list)
    adjusted: dict[str, Path] = field(default_factory=dict)
    """Servers whose entry is extended by another file. Codex would not start if that entry were removed."""
    needed: dict[str, str] = field(default_factory=dict)
    """The ids of the servers whose own entries a hook or a tool list depends on, each with the reason."""

    def carry(self) -> None:
        client = self.connection.client
        if client == "claude":
            self._carry_claude()
            return
        for project, file in self._server_files():
            for alias in self.aliases(project):
                if entry := table(self.edits.get(file), servers_key(client), alias.name):
                    self._carry_entry(project, file, alias, entry)
        self._carry_to_renamed()
        if client == "copilot":
            self._carry_copilot()

    def _names(self, id: str, tools: Iterable[str]) -> dict[str, str]:
        return renamed(id, tools, self.servers[id].renames)

    def _renamed(self) -> Iterator[tuple[str, str]]:
        """The usual and the present namespaced name of each tool that an entry renames."""
        for id, server in self.servers.items():
            if server.renames:
                tools = {*self.tools.get(id, ()), *server.renames}
                usual, present = namespace(id, tools), self._names(id, tools)
                yield from ((usual[own], present[own]) for own in usual if usual[own] != present[own])

    def _claude_rules_for_renamed(self, rules: Sequence[object]) -> Iterator[str]:
        for usual, present in self._renamed():
            for pattern, bracket, condition in (str(rule).strip().partition("(") for rule in rules):
                new = f"mcp__{NAME}__{present}"
                if matches(pattern, f"mcp__{NAME}__{usual}") and not matches(pattern, new):
                    yield new + bracket + condition

    def _carry_to_renamed(self) -> None:
        """Copy the restrictions in the host's own entry from a tool's usual name to its new one."""
        client, (file, keys) = self.connection.client, locate(self.connection, self.env)
        disabled = (*keys, "disabled_tools" if client == "codex" else "excludeTools")
        for usual, present in self._renamed():
            if usual in as_list(self.edits.get(file, *disabled)):
                self.edits.extend(client, file, disabled, [present])
            mode = self.edits.get(file, *keys, "tools", usual, "approval_mode")
            if mode not in (None, "approve") and self.edits.get(file, *keys, "tools", present) is None:
                self.edits.put(client, file, (*keys, "tools", present), {"approval_mode": mode})

    def aliases(self, project: Path | None) -> list[Alias]:
        """The server names that a file of this project (or of the user, for None) can refer to."""
        client = self.connection.client
        pairs: list[tuple[str, str, Imported | None]] = [
            (origin.name, origin.id, origin)
            for origin in self.imported
            if client in agents_of(origin)
            if not (project and origin.project) or same_project(project, Path(origin.project or ""))
        ]
        own = {(name, id) for name, id, _ in pairs}
        others = {(origin.name, origin.id) for origin in self.imported} | {(id, id) for id in self.servers}
        pairs += [(name, id, None) for name, id in sorted(others - own) if self._serves(id, project)]
        return [
            Alias(name, id, self._names(id, self.tools[id]) if id in self.tools else None, origin)
            for name, id, origin in pairs
            if id in self.servers and name != NAME
        ]

    def _serves(self, id: str, project: Path | None) -> bool:
        """False for a server limited to other projects, which this project's rules must not affect."""
        only = self.servers[id].projects if id in self.servers else None
        return not (project and only) or is_among(find_project(project), only)

    def projects(self) -> list[Path]:
        """Every known folder where the client is used and is connected to the host."""
        client, only = self.connection.client, self.connection.project
        known = [origin.project for origin in self.imported if origin.project]
        known += table(self.edits.get(user_files(client, self.env)[0]), "projects")
        folders = dict.fromkeys([find_project(self.folder).checkout, self.folder, *map(Path, known)])
        return [f for f in folders if os.path.isdir(f) and (only is None or same_project(f, Path(only)))]

    def _server_files(self) -> list[tuple[Path | None, Path]]:
        client = self.connection.client
        names = [*PROJECT_FILES[client], *([".mcp.json"] if client == "copilot" else [])]
        files = [(project, project / name) for project in self.projects() for name in names]
        return [(None, user_files(client, self.env)[0]), *((p, f) for p, f in files if os.path.isfile(f))]

    def _carry_claude(self) -> None:
        names, own = ("settings.json", "settings.local.json"), client_folder("claude", self.env)
        files: list[tuple[Path | None, Path]] = [(None, own / name) for name in names]
        files += [(None, Path(file)) for file in CLAUDE_MANAGED]
        files += [(project, project / ".claude" / name) for project in self.projects() for name in names]
        for project, file in files:
            if not os.path.isfile(file):
                continue
            aliases, target = self.aliases(project), own / names[0] if str(file) in CLAUDE_MANAGED else file
            for verdict in ("deny", "ask", *([] if self.restrictions_only else ["allow"])):
                allows = verdict == "allow"
                denied = as_list(self.edits.get(file, "deniedMcpServers")) if verdict == "deny" else []
                server_rules = [
                    f"mcp__{_claude_name(str(name))}" for each in denied if (name := at(each, "serverName"))
                ]
                carried = [
                    new
                    for rule in as_list(self.edits.get(file, "permissions", verdict)) + server_rules
                    for alias in aliases
                    if alias.origin or not allows
                    for new in claude_rules(str(rule), alias, allows=allows)
                ]
                if not allows:
                    rules = [*as_list(self.edits.get(file, "permissions", verdict)), *carried]
                    carried += self._claude_rules_for_renamed(rules)
                self.edits.extend("claude", target, ("permissions", verdict), carried)

    def _carry_entry(self, project: Path | None, file: Path, alias: Alias, entry: dict[str, object]) -> None:
        """Copy the tool filters added to an entry since `import`, and Codex's approval modes."""
        try:
            limits = of_entry(Fields(entry))
        except ValueError as error:
            message = f"In {file}, the entry of {alias.name!r} is faulty: {error}."
            raise Refusal("bad_client_config", message, "Nothing was changed. Correct it there.") from None
        # Disabling applies to every project, so skip it if the host already excludes this one.
        if not (project and is_among(find_project(project), self.servers[alias.id].except_projects)):
            self.disable_tools(alias, limits)
        if self.connection.client != "codex":
            return
        if not entry.keys() & {"command", "url"}:
            self.adjusted[alias.name] = file
        default = entry.get("default_tools_approval_mode")
        if alias.tools is None and default not in (None, "auto", "approve"):
            self.notes.append(
                f"The server {alias.id!r} could not be listed, so its approval mode is not carried over. "
                f"Once it works, run `{self.connection.command}` again."
            )
        may_allow = not self.restrictions_only and alias.origin and alias.origin.file == str(file)
        ours, keys = locate(self.connection, self.env)
        for own, namespaced in (alias.tools or self._names(alias.id, table(entry, "tools"))).items():
            mode = at(entry, "tools", own, "approval_mode") or default
            now = self.edits.get(ours, *keys, "tools", namespaced)
            if mode in (None, "auto") or (mode == "approve" and not may_allow):
                continue
            if now is None:
                self.edits.put("codex", ours, (*keys, "tools", namespaced), {"approval_mode": mode})
            elif at(now, "approval_mode") in (None, "approve") and mode != "approve":
                self.edits.put("codex", ours, (*keys, "tools", namespaced, "approval_mode"), mode)

    def disable_tools(self, alias: Alias, limits: Restrictions) -> None:
        server = self.servers[alias.id]
        if not server.enabled:
            return
        tools = alias.tools or self._names(alias.id, limits.disabled_tools - {*server.disabled_tools})
        disabled = [namespaced for own, namespaced in tools.items() if not limits.allows(own)]
        file, keys = locate(self.connection, self.env)
        key = "disabled_tools" if self.connection.client == "codex" else "excludeTools"
        self.edits.extend(self.connection.client, file, (*keys, key), disabled)

    def _carry_copilot(self) -> None:
        own = client_folder("copilot", self.env)
        settings = [own / "settings.json", own / "config.json"]
        off = [name for file in settings for name in as_list(self.edits.get(file, "disabledMcpServers"))]
        for alias in self.aliases(None):
            if alias.name in off:
                self.disable_tools(alias, Restrictions(enabled=False))
        if self.restrictions_only:
            return
        file = own / "permissions-config.json"
        for location, state in table(self.edits.get(file), "locations").items():
            aliases = self.aliases(Path(location) if os.path.isdir(location) else None)
            approvals = list(_copilot_approvals(as_list(at(state, "tool_approvals")), aliases))
            self.edits.extend("copilot", file, ("locations", location, "tool_approvals"), approvals)


def _copilot_approvals(approvals: Sequence[object], aliases: Sequence[Alias]) -> Iterator[object]:
    for approval in approvals:
        for alias in aliases:
            if alias.origin and (at(approval, "kind"), at(approval, "serverName")) == ("mcp", alias.name):
                for own, namespaced in (alias.tools or {}).items():
                    if at(approval, "toolName") in (None, own):
                        yield {"kind": "mcp", "serverName": NAME, "toolName": namespaced}


def same_project(one: Path, other: Path) -> bool:
    return find_project(one).id == find_project(other).id


def as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else []

"""Decides what a client's own settings would say to a call, had the client seen it.

The files are read for each call, so a rule binds as soon as it is saved, whoever wrote it.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Ask, Spec
from keelson_mcp.features.agents.connect import hook_files, journal
from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.connect.hook_files import HookFile
from keelson_mcp.features.agents.connect.hook_matching import selects, tool_name
from keelson_mcp.features.agents.connect.hooks import DECIDING_EVENTS, TOOL_LISTS, Hook, hooks_in
from keelson_mcp.features.agents.connect.journal import ConnectJournal
from keelson_mcp.features.agents.connect.permission_rules import as_list
from keelson_mcp.features.agents.formats import front_matter
from keelson_mcp.features.agents.formats.known_agents import NAME, PROJECT_FILES, Env, servers_key, user_files
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.formats.translate_entry import Fields
from keelson_mcp.features.agents.importing.restrictions import matches, of_entry
from keelson_mcp.settings.base import AGENTS, Agent
from keelson_mcp.settings.home import Home

_FOLDER_VARIABLES = {"claude": "CLAUDE_CONFIG_DIR", "codex": "CODEX_HOME", "copilot": "COPILOT_HOME"}
_INSPECTS_CALL = re.compile(r"(?i)tool_?(name|input|args)|mcp__|\$ARGUMENTS")


def check(home: Home, spec: Spec, via: str, caller: Caller) -> list[Ask]:
    """Return the approvals that a call inside the tool `via` needs, or raise `Refusal`."""
    connected, folders, asks = journal.load(home), _folders(caller), list[Ask]()
    for client in _clients(caller, connected):
        env = _environment(client, caller.env, connected)
        asks += ClientRules(client, env, folders, spec, via).check()
    return asks


def _clients(caller: Caller, connected: ConnectJournal) -> list[Agent]:
    """A client that names no agent may be any of those that are connected."""
    if caller.agent is not None:
        return [agent for agent in AGENTS if agent == caller.agent]
    named = [agent for agent in AGENTS if agent in caller.name.lower()]
    return named or sorted({connection.client for connection in connected.connections})


def _folders(caller: Caller) -> list[Path]:
    """The folders whose project settings may apply, from the main worktree to where the client started."""
    if (project := caller.project) is None:
        return []
    main = [Path(project.id).parent] if Path(project.id).name == ".git" else []
    start = caller.folder or project.checkout
    below = [folder for folder in (*start.parents, start) if folder.is_relative_to(project.checkout)]
    return list(dict.fromkeys([*main, project.checkout, *below]))


def _environment(client: Agent, env: Env, connected: ConnectJournal) -> Env:
    """Add the folder where `connect` found the client. Codex and HTTP clients do not pass its variable on."""
    local = {Path(c.project, PROJECT_FILES[client][0]).resolve() for c in connected.connections if c.project}
    entries = [Path(step.file) for step in connected.steps if (step.client, step.kind) == (client, "entry")]
    files = [file for file in entries if file.resolve() not in local and file.exists()]
    if not files or user_files(client, env)[0].resolve() in map(Path.resolve, files):
        return env
    return {_FOLDER_VARIABLES[client]: str(files[-1].parent), **env}


@dataclass
class ClientRules:
    client: Agent
    env: Env
    folders: list[Path]
    spec: Spec
    via: str
    """The tool that the client did see. A question that covers it too has been asked already."""
    files: FileEdits = field(default_factory=FileEdits)

    def check(self) -> list[Ask]:
        asking = list(self._check_entries())
        for file in hook_files.find(self.client, self.env, self.folders, self.files):
            if file.path.suffix == ".md":
                self._check_front_matter(file)
                continue
            if self.client == "claude":
                asking += self._check_permissions(file.path)
            for hook in hooks_in(file, table(self.files.get(file.path))):
                self._check_hook(hook)
        return [Ask(source, f"{self.client} asks before this tool", elicit=True) for source in asking]

    def _check_entries(self) -> Iterator[str]:
        """Apply the host's entry in Codex and Copilot, and yield the places that ask."""
        if self.client == "claude":
            return
        local = [folder / name for folder in self.folders for name in PROJECT_FILES[self.client]]
        for file in filter(os.path.isfile, [*user_files(self.client, self.env), *local]):
            entry = table(self.files.get(file), servers_key(self.client), NAME)
            if any(matches(pattern, self.spec.name) for pattern in of_entry(Fields(entry)).disabled_tools):
                raise self._denied(f"{file} disables it")
            own, outer = (
                at(entry, "tools", name, "approval_mode") or entry.get("default_tools_approval_mode")
                for name in (self.spec.name, self.via)
            )
            asks = own not in (None, "auto", "approve") and not (own == "writes" and self.spec.read_only)
            if asks and (own != outer or at(entry, "tools", self.spec.name, "approval_mode")):
                yield f"the approval mode in {file}"

    def _check_permissions(self, file: Path) -> Iterator[str]:
        """Apply Claude Code's rules, and yield those that ask."""
        for rule in as_list(self.files.get(file, "permissions", "deny")):
            if self._covers(str(rule), self.spec.name):
                raise self._denied(f"{file} has the rule {rule}")
        for rule in as_list(self.files.get(file, "permissions", "ask")):
            if self._covers_only_inner(str(rule)):
                yield f"the rule {rule} in {file}"

    def _check_front_matter(self, file: HookFile) -> None:
        """The host cannot tell which subagent or skill is calling, so the limits of each bind them all."""
        text = self.files.text(file.path)
        for key, allows in TOOL_LISTS.items():
            if (
                not allows
                and key in text
                and any(map(self._covers_only_inner, front_matter.items(text, key)))
            ):
                raise self._only_directly(f"`{key}` in {file.path} lists it")
        if "hooks" in text:
            for hook in hooks_in(file, {"hooks": front_matter.get(text, "hooks")}):
                self._check_hook(hook)

    def _check_hook(self, hook: Hook) -> None:
        """Only the client can run a hook. One that saw the outer call and reads none of it loses nothing."""
        if hook.event.lower() not in DECIDING_EVENTS:
            return
        try:
            inner, outer = (
                selects(self.client, hook.matcher, tool_name(self.client, NAME, name))
                for name in (self.spec.name, self.via)
            )
        except re.error:
            raise self._only_directly(f"the matcher of a hook in {hook.file.path} cannot be read") from None
        if inner and (not outer or self._inspects_call(hook)):
            raise self._only_directly(f"a {hook.event} hook in {hook.file.path} guards it")

    def _inspects_call(self, hook: Hook) -> bool:
        if any(at(handler, "url") or at(handler, "prompt") for handler in hook.handlers):
            return True
        folder = self.folders[-1] if self.folders else hook.file.root
        return bool(_INSPECTS_CALL.search(hook.source(folder, self.env)))

    def _covers_only_inner(self, rule: str) -> bool:
        return self._covers(rule, self.spec.name) and not self._covers(rule, self.via)

    def _covers(self, rule: str, name: str) -> bool:
        """A rule with a condition covers the whole tool."""
        pattern = rule.strip().partition("(")[0]
        return pattern == f"mcp__{NAME}" or matches(pattern, f"mcp__{NAME}__{name}")

    def _denied(self, cause: str) -> Refusal:
        message = f"{self.spec.name} is denied to {self.client}: {cause}."
        return Refusal("denied", message, "Do without it, or ask the user.")

    def _only_directly(self, cause: str) -> Refusal:
        message = f"{self.spec.name} cannot be called through {self.via}: {cause}."
        remedy = "Call it directly. If it is not listed, the user can add it to `favourites` under [expose]."
        return Refusal("denied", message, remedy)

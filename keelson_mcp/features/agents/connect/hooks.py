"""Makes a client's hooks, and its agents' and skills' tool lists, cover the tools' names behind the host.

Where that is not safe, the client keeps its own entry for the server. The tools that would be unguarded
behind the host are then turned off there, for this client.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import hook_files, hook_matching, hook_sources
from keelson_mcp.features.agents.connect.hook_files import HookFile
from keelson_mcp.features.agents.connect.hook_matching import hosted_prefix, selects, tool_name
from keelson_mcp.features.agents.connect.permission_rules import Alias, PermissionRules, claude_rules
from keelson_mcp.features.agents.connect.replacement import is_committed
from keelson_mcp.features.agents.formats import front_matter
from keelson_mcp.features.agents.formats.known_agents import NAME, Env, client_folder
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.importing.restrictions import Restrictions
from keelson_mcp.settings.base import Agent
from keelson_mcp.tools.names import namespace

DECIDING_EVENTS = {"pretooluse", "permissionrequest"}
_TOOL_EVENTS = DECIDING_EVENTS | {"posttooluse", "posttoolusefailure", "permissiondenied"}
_SERVER_EVENTS = {"elicitation", "elicitationresult"}
TOOL_LISTS = {"tools": True, "allowed-tools": True, "disallowedTools": False, "disallowed-tools": False}
"""The keys of front matter that list tools, and whether each list allows them."""


@dataclass(frozen=True, slots=True)
class Hook:
    file: HookFile
    event: str
    definition: Json
    """A matcher with its handlers. Copilot also accepts one handler that has its own matcher."""

    @property
    def matcher(self) -> str:
        return str(self.definition.get("matcher") or "")

    @property
    def handlers(self) -> list[object]:
        return nested if isinstance(nested := self.definition.get("hooks"), list) else [self.definition]

    def source(self, folder: Path, env: Env) -> str:
        """The text of its handlers and of the scripts that they name, for a client started in `folder`."""
        folders = [self.file.root, self.file.path.parent, self.file.project or folder]
        folders += [self.file.root / str(cwd) for handler in self.handlers if (cwd := at(handler, "cwd"))]
        return hook_sources.read("\n".join(_strings(self.handlers)), folders, env)

    def __str__(self) -> str:
        return f"A {self.event} hook in {self.file.path}"


@dataclass
class Hooks:
    rules: PermissionRules

    @property
    def _client(self) -> Agent:
        return self.rules.connection.client

    def carry(self) -> None:
        rules, projects = self.rules, self.rules.projects()
        aliases = {project: rules.aliases(project) for project in [None, *projects]}
        if not any(aliases.values()):
            return
        for file in hook_files.find(self._client, rules.env, projects, rules.edits):
            try:
                document = self._read(file.path)
            except Refusal as error:
                rules.notes.append(f"No hooks or tool lists are carried over from one file. {error.message}")
                continue
            for hook in hooks_in(file, document):
                self._carry_hook(hook, aliases[file.project])
            for alias in aliases[file.project]:
                self._check_agent_servers(file, document, alias)
                if file.path.suffix == ".md":
                    self._carry_tool_lists(file, alias)

    def _read(self, path: Path) -> Json:
        if path.suffix != ".md":
            return table(self.rules.edits.get(path))
        return {key: front_matter.get(self.rules.edits.text(path), key) for key in ("hooks", "mcpServers")}

    def _carry_hook(self, hook: Hook, aliases: Sequence[Alias]) -> None:
        event = hook.event.lower()
        source = hook.source(self.rules.folder, self.rules.env) if event in _TOOL_EVENTS else ""
        for alias in aliases:
            if any(at(handler, "server") == alias.name for handler in hook.handlers):
                self._keep(alias, f"{hook} calls this server by its name.")
            try:
                if event in _TOOL_EVENTS:
                    self._carry_tool_hook(hook, source, alias)
                elif event in _SERVER_EVENTS:
                    before, after = (selects(self._client, hook.matcher, n) for n in (alias.name, NAME))
                    if before and not after:
                        self._keep(alias, f"{hook} selects this server by its name.")
            except re.error:
                if alias.name in hook.matcher:
                    self._keep(alias, f"{hook} has a matcher that cannot be read.", list(alias.tools or {}))

    def _carry_tool_hook(self, hook: Hook, source: str, alias: Alias) -> None:
        client, matcher = self._client, hook.matcher
        prefixes = tool_name(client, alias.name), hosted_prefix(client, alias.id)
        # The matcher may name tools that the server does not list now.
        named = [own or "tool" for own in re.findall(rf"(?<![\w-]){prefixes[0]}([\w-]*)", matcher)]
        listed = {tool_name(client, alias.name, own) for own in alias.tools or {}}
        unlisted = [own for own in named if prefixes[0] + own not in listed]
        tools = {**namespace(alias.id, unlisted), **(alias.tools or {})}
        hosted = {own: tool_name(client, NAME, namespaced) for own, namespaced in tools.items()}
        former = {own: tool_name(client, NAME, name) for own, name in alias.former_names.items()}
        before = [
            own
            for own in tools
            if selects(client, matcher, tool_name(client, alias.name, own))
            or (own in former and selects(client, matcher, former[own]))
        ]
        outdated = [
            own
            for own in before
            if own in former and hook_matching.misses_rename(source, former[own], hosted[own])
        ]
        after = [own for own in tools if selects(client, matcher, hosted[own])]
        lost, gained = [own for own in before if own not in after], [o for o in after if o not in before]
        is_opaque = hook.event.lower() in DECIDING_EVENTS and any(at(h, "url") for h in hook.handlers)

        if before and hook_matching.depends_on_name(client, source, alias.name, alias.id):
            self._keep(alias, f"{hook} tests tool names itself, and does not know {prefixes[1]}*.", before)
        elif outdated:
            reason = f"{hook} tests tool names itself, and does not know {hosted[outdated[0]]}."
            self._keep(alias, reason, list(dict.fromkeys(outdated + lost)))
        elif lost and is_opaque:
            self._keep(alias, f"{hook} sends tool names to a service, which may not know the new ones.", lost)
        elif gained and alias.origin and NAME not in matcher:
            self._keep(alias, f"{hook} would also run for {hosted[gained[0]]}.", lost + gained)
        elif lost and not self._is_covered(hook, [hosted[own] for own in lost]):
            target, obstacle = self._target(hook.file)
            if obstacle:
                reason = f"{hook} does not match {hosted[lost[0]]}, and is not edited because {obstacle}."
                self._keep(alias, reason, lost)
                return
            others = [name for own, name in hosted.items() if own not in lost]
            new = hook_matching.translated(client, matcher, prefixes, [hosted[own] for own in lost], others)
            self.rules.edits.extend(
                client, target, ("hooks", hook.event), [hook.definition | {"matcher": new}]
            )

    def _is_covered(self, hook: Hook, names: Sequence[str]) -> bool:
        """Whether the file has other matchers that run the same handlers for these names."""

        def action(each: Hook) -> tuple[str, Json]:
            return each.event, each.definition | {"matcher": ""}

        same = [
            each for each in hooks_in(hook.file, self._read(hook.file.path)) if action(each) == action(hook)
        ]
        return all(any(selects(self._client, each.matcher, name) for each in same) for name in names)

    def _target(self, file: HookFile) -> tuple[Path, str]:
        """The file that takes the copy of a hook, and the reason if it cannot."""
        if self._client == "codex":
            return file.path, "Codex skips a changed hook until you trust it"
        if file.path.suffix == ".md":
            return file.path, "it is in front matter"
        if self._client == "claude" and file.project and _obstacle(file):
            file = HookFile(file.path.with_name("settings.local.json"), file.root, file.project)
        return file.path, _obstacle(file)

    def _check_agent_servers(self, file: HookFile, document: Json, alias: Alias) -> None:
        """An agent can name a server of the client's, to be given it or to limit it."""
        if file.path.suffix == ".md":
            if isinstance(names := document["mcpServers"], list) and alias.name in names:
                self._keep(alias, f"The agent {file.path} names it in mcpServers.")
        elif file.path.name != "config.toml" and (entry := table(document, "mcp_servers", alias.name)):
            limits = entry.get("enabled") is False or entry.keys() & {"enabled_tools", "disabled_tools"}
            if limits or not entry.keys() & {"command", "url"}:
                self._keep(alias, f"{file.path} adjusts it.", list(alias.tools or {}) if limits else [])

    def _carry_tool_lists(self, file: HookFile, alias: Alias) -> None:
        for key, allows in TOOL_LISTS.items():
            if allows and (self.rules.restrictions_only or not alias.origin):
                continue
            text = self.rules.edits.text(file.path)
            items = front_matter.items(text, key)
            wanted = {new: own for item in items for own, new in self._listed(item, alias, allows=allows)}
            if not (added := [new for new in wanted if new not in items]):
                continue
            if obstacle := _obstacle(file):
                reason = f"`{key}` in {file.path} lacks {added[0]}, and is not edited because {obstacle}."
                self._keep(alias, reason, [] if allows else [wanted[new] for new in added])
            else:
                self.rules.edits.write(self._client, file.path, front_matter.extend(text, key, added))

    def _listed(self, item: str, alias: Alias, *, allows: bool) -> Iterator[tuple[str, str]]:
        """Each tool that an item of a tool list selects, with the item for it behind the host.

        These are whole names, since an agent's only pattern is for a whole server, which here is the host.
        """
        _, bracket, condition = item.partition("(")
        rules = [rule.partition("(")[0] for rule in claude_rules(item, alias, allows=allows)]
        former = alias.former_names
        for own, namespaced in (alias.tools or {}).items():
            if own in former and item in (f"{NAME}/{former[own]}", f"mcp__{NAME}__{former[own]}"):
                yield own, item.removesuffix(former[own]) + namespaced
            elif self._client == "copilot":
                spellings = alias.name, f"{alias.name}/*", f"{alias.name}/{own}"
                if item in (*spellings, tool_name("copilot", alias.name, own)):
                    yield own, f"{NAME}/{namespaced}"
            elif any(fnmatchcase(f"mcp__{NAME}__{namespaced}", rule) for rule in rules):
                yield own, f"mcp__{NAME}__{namespaced}{bracket}{condition}"

    def _keep(self, alias: Alias, reason: str, unguarded: Sequence[str] = ()) -> None:
        """Keep the client's entry, and turn off the `unguarded` tools behind the host."""
        rules = self.rules
        rules.needed.setdefault(alias.id, reason)
        if not unguarded:
            return
        if self._client == "claude":
            tools = {**namespace(alias.id, unguarded), **(alias.tools or {})}
            is_whole = alias.tools is None or tools.keys() == {*unguarded}
            names = [f"mcp__{alias.id}__*"] if is_whole else [tools[own] for own in unguarded]
            denied = [f"mcp__{NAME}__{name}" for name in names]
            project = rules.connection.project
            own = client_folder("claude", rules.env) / "settings.json"
            file = Path(project, ".claude/settings.local.json") if project else own
            rules.edits.extend("claude", file, ("permissions", "deny"), denied)
        else:
            rules.disable_tools(alias, Restrictions(disabled_tools=frozenset(unguarded)))
        rules.notes.append(
            f"{reason} So {self._client} cannot call those tools of {alias.id!r} through the host. Once it "
            f"covers the new names, run `keelson-mcp disconnect {self._client}` and connect again."
        )


def hooks_in(file: HookFile, document: Json) -> Iterator[Hook]:
    # A plugin's manifest may hold a whole hooks file under the key.
    for event, definitions in (table(document, "hooks", "hooks") or table(document, "hooks")).items():
        for definition in definitions if isinstance(definitions, list) else []:
            if isinstance(definition, dict):
                yield Hook(file, str(event), definition)


def _strings(value: object) -> Iterator[str]:
    """The text of handlers: their commands, arguments, prompts and conditions."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in ("type", "matcher")])


def _obstacle(file: HookFile) -> str:
    return file.read_only or (
        "it is committed" if file.project and is_committed(file.path, file.project) else ""
    )

"""Finds the files in which a client keeps hooks and tool lists: settings, agents, skills and plugins."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.formats.known_agents import CLAUDE_MANAGED, Env, client_folder
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.settings.base import Agent

_CLAUDE = ("settings.json", "settings.local.json", "agents/**/*.md", "commands/**/*.md", "skills/*/SKILL.md")
_CLAUDE_POLICY = ("managed-settings.json", "managed-settings.d/*.json", *(f".claude/{p}" for p in _CLAUDE))
_CODEX = ("hooks.json", "*.toml", "agents/**/*.toml")
_COPILOT = ("hooks/*.json", "agents/**/*.md")
_PLUGIN = ("hooks.json", "hooks/*.json", "plugin.json", ".*plugin/plugin.json", *_CLAUDE[2:])

_USER: Mapping[Agent, Sequence[str]] = {
    "claude": _CLAUDE,
    "codex": _CODEX,
    "copilot": ("settings.json", "config.json", *_COPILOT),
}
_PROJECT: Mapping[Agent, Mapping[str, Sequence[str]]] = {
    "claude": {".claude": _CLAUDE},
    "codex": {".codex": _CODEX},
    "copilot": {".github": ("copilot/settings*.json", *_COPILOT), ".claude": _CLAUDE[:3]},
}
_MANAGED: Mapping[Agent, Mapping[str, Sequence[str]]] = {
    "claude": dict.fromkeys(map(os.path.dirname, CLAUDE_MANAGED), _CLAUDE_POLICY),
    "codex": {"/etc/codex": _CODEX},
    "copilot": {"/etc/github-copilot": ("policy.d/*.json",)},
}


@dataclass(frozen=True, slots=True)
class HookFile:
    path: Path
    root: Path
    """The folder that its commands' paths start from: the project's, the plugin's or the client's."""
    project: Path | None = None
    read_only: str = ""
    """Why `connect` must not edit it, as the end of a sentence."""


def find(client: Agent, env: Env, projects: Sequence[Path], edits: FileEdits) -> list[HookFile]:
    own = client_folder(client, env)
    files = [HookFile(path, own) for path in _glob(own, _USER[client])]
    if client == "claude":
        cached = _glob(own, ["remote-settings.json"])
        files += [HookFile(path, own, read_only="an administrator manages it") for path in cached]
    for project in projects:
        for folder, patterns in _PROJECT[client].items():
            foreign = "it is Claude Code's file" if folder == ".claude" and client != "claude" else ""
            files += [HookFile(path, project, project, foreign) for path in _glob(project / folder, patterns)]
    for folder, patterns in _MANAGED[client].items():
        paths = _glob(Path(folder), patterns)
        files += [HookFile(path, Path(folder), read_only="an administrator manages it") for path in paths]
    settings = [file.path for file in files if file.path.match("*settings*.json")]
    for root in _plugins(client, own, settings, edits):
        paths = _glob(root, [*_PLUGIN, *_declared_by_plugin(root, edits)])
        files += [HookFile(path, root, read_only="it belongs to a plugin") for path in paths]
    # In the user's home folder, a project's file is also the user's.
    found: dict[Path, HookFile] = {}
    for file in files:
        found.setdefault(file.path, file)
    return list(found.values())


def _glob(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern)) if os.path.isfile(path)]


def _plugins(client: Agent, own: Path, settings: Sequence[Path], edits: FileEdits) -> Iterator[Path]:
    if client != "claude":
        yield from sorted(own.glob("plugins/cache/*/*/*" if client == "codex" else "installed-plugins/*/*"))
        return
    for name, installs in table(edits.get(own / "plugins/installed_plugins.json"), "plugins").items():
        switches = [edits.get(file, "enabledPlugins", name) for file in settings]
        if any(switches) or False not in switches:
            for install in installs if isinstance(installs, list) else [installs]:
                if folder := at(install, "installPath"):
                    yield Path(folder)


def _declared_by_plugin(root: Path, edits: FileEdits) -> Iterator[str]:
    """Patterns for the files that a plugin's manifest puts in other places than the usual ones."""
    for manifest in _glob(root, ["plugin.json", ".*plugin/plugin.json"]):
        for key in ("hooks", "agents", "commands", "skills"):
            try:
                declared = edits.get(manifest, key)
            except Refusal:
                break  # The manifest is also among the files found, and is reported when it is read.
            for path in declared if isinstance(declared, list) else [declared]:
                if isinstance(path, str) and not os.path.isabs(path):
                    yield str(Path(path, "**/*.md") if os.path.isdir(root / path) else Path(path))

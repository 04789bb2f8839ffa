"""Where each client keeps its MCP servers. `translate_entry` interprets the files."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import Client

Env = Mapping[str, str]

NAME = "keelson"
"""The key of the host's own entry in a client's file."""
PROJECT_FILES: Mapping[Client, tuple[str, ...]] = {
    "claude": (".mcp.json",),
    "codex": (".codex/config.toml",),
    "copilot": (".github/mcp.json", ".copilot/mcp-config.json"),
    "vscode": (".vscode/mcp.json", ".vscode/settings.json"),
    "cursor": (".cursor/mcp.json",),
    "gemini": (".gemini/settings.json",),
    "opencode": ("opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc"),
}
CLAUDE_MANAGED = (
    "/etc/claude-code/managed-settings.json",
    "/Library/Application Support/ClaudeCode/managed-settings.json",
)


@dataclass(frozen=True, slots=True)
class ConfigLocation:
    client: Client
    file: Path
    project: Path | None = None
    """The project folder that the file belongs to, or None for a user-level file."""


def servers_key(client: str) -> str:
    return "mcp_servers" if client == "codex" else "mcpServers"


def user_home(env: Env) -> Path:
    return Path(env.get("HOME") or os.path.expanduser("~"))


def client_folder(client: Client, env: Env) -> Path:
    """The folder of a client's user-level settings."""
    home = user_home(env)
    xdg = Path(env.get("XDG_CONFIG_HOME") or home / ".config")
    applications = home / "Library/Application Support" if sys.platform == "darwin" else xdg
    folders: Mapping[Client, str | Path] = {
        "claude": env.get("CLAUDE_CONFIG_DIR") or home / ".claude",
        "claude-desktop": applications / "Claude",
        "codex": env.get("CODEX_HOME") or home / ".codex",
        "copilot": env.get("COPILOT_HOME") or home / ".copilot",
        "vscode": applications / "Code/User",
        "cursor": home / ".cursor",
        "gemini": Path(env.get("GEMINI_CLI_HOME") or home, ".gemini"),
        "opencode": xdg / "opencode",
    }
    return Path(folders[client]).absolute()


def user_files(client: Client, env: Env) -> list[Path]:
    """The files that may hold a client's user-level servers, the usual one first. They need not exist."""
    if client == "claude":
        return [Path(env.get("CLAUDE_CONFIG_DIR") or user_home(env), ".claude.json").absolute()]
    names = {
        "claude-desktop": ["claude_desktop_config.json"],
        "codex": ["config.toml"],
        "copilot": ["mcp-config.json"],
        "vscode": ["mcp.json", "settings.json"],
        "cursor": ["mcp.json"],
        "gemini": ["settings.json"],
        "opencode": ["opencode.json", "opencode.jsonc"],
    }
    return [client_folder(client, env) / name for name in names[client]]


def find_configs(env: Env, folder: Path) -> list[ConfigLocation]:
    """The config files that exist: the user's, then those from the checkout's root down to `folder`."""
    clients: list[Client] = [*PROJECT_FILES, "claude-desktop"]
    places = [ConfigLocation(client, file) for client in clients for file in user_files(client, env)]
    folder, top = folder.resolve(), find_project(folder).checkout
    places += [
        ConfigLocation(client, place / name, place)
        for place in [*reversed(folder.parents), folder]
        if place.is_relative_to(top)
        for client, names in PROJECT_FILES.items()
        for name in names
    ]
    # In the user's home folder, a project file may be the same as a user-level file.
    found: dict[str, ConfigLocation] = {}
    for location in places:
        if os.path.isfile(location.file):
            found.setdefault(os.path.realpath(location.file), location)
    return list(found.values())

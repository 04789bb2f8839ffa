"""Checks whether each client is connected, and whether its entry would work now. It needs no host."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect import journal, supported_agents
from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.connect.hooks import Hooks
from keelson_mcp.features.agents.connect.journal import AgentConnection, ConnectJournal
from keelson_mcp.features.agents.connect.permission_rules import PermissionRules
from keelson_mcp.features.agents.formats.known_agents import NAME, Env, user_home
from keelson_mcp.features.agents.formats.parsing import at
from keelson_mcp.features.agents.importing import history
from keelson_mcp.settings.base import AGENTS
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import read_config


@dataclass(frozen=True, slots=True)
class ConnectionHealth:
    client: str
    state: Literal["connected", "broken", "not connected", "not installed"]
    file: str
    project: str | None = None
    transport: Literal["stdio", "http"] | None = None
    problem: str = ""
    fix: str = ""


def check_connections(home: Home, env: Env, folder: Path, url: str | None = None) -> list[ConnectionHealth]:
    """Return a row per connection, and one per client that has none. `url` is the running host's."""
    known = journal.load(home)
    return [
        _check_connection(connection, known, home, env, folder, url)
        for client in AGENTS
        for connection in [c for c in known.connections if c.client == client] or [AgentConnection(client)]
    ]


def codex_warnings(home: Home, env: Env) -> Iterator[str]:
    """Yield a warning, with its fix, for each Codex entry that lacks something the servers need."""
    for connection in journal.load(home).connections:
        if connection.client == "codex" and not connection.http:
            file, keys = supported_agents.locate(connection, env)
            try:
                if entry := FileEdits().get(file, *keys):
                    _check_codex(entry, home, env)
            except Refusal as error:
                yield f"{error.message} {error.remedy or _reconnect_hint(connection)}"


def _reconnect_hint(connection: AgentConnection) -> str:
    return f"Run `{connection.command}`{f' in {connection.project}' if connection.project else ''}."


def _check_connection(
    connection: AgentConnection, known: ConnectJournal, home: Home, env: Env, folder: Path, url: str | None
) -> ConnectionHealth:
    client, edits = connection.client, FileEdits()
    file, keys = supported_agents.locate(connection, env)
    row = ConnectionHealth(client, "connected", str(file), connection.project)
    reconnect = _reconnect_hint(connection)
    try:
        entry = edits.get(file, *keys)
        if connection not in known.connections and not supported_agents.is_shim(entry):
            if not supported_agents.is_installed(client, env):
                return replace(row, state="not installed")
            return replace(row, state="not connected", fix=reconnect)
        row = replace(row, transport="http" if connection.http else "stdio")
        if entry is None:
            raise Refusal("miswired", f"{file} no longer has the entry {NAME!r}.")
        if at(entry, "enabled") is False:
            raise Refusal("miswired", f"Its entry in {file} is disabled.", "Take `enabled = false` out.")
        if connection.http:
            _check_http(entry, home, env, url)
        else:
            _check_stdio(client, entry, home, env)
        _check_options(client, entry, home)
        servers = read_config(home.config).servers
        imported = history.load(home)
        rules = PermissionRules(edits, connection, env, folder, servers, imported, known.tools)
        rules.restrictions_only = True
        rules.carry()
        if edits.steps:
            raise Refusal("miswired", "A deny or ask rule does not cover its tool under the host's name.")
        Hooks(rules).carry()
        if edits.steps:
            raise Refusal("miswired", "A hook or a tool list does not cover its tool under the host's name.")
    except Refusal as error:
        if error.code == "bad_config":  # The host's own config is broken, which `connect` cannot fix.
            raise
        return replace(row, state="broken", problem=error.message, fix=error.remedy or reconnect)
    return row


def _check_options(client: str, entry: object, home: Home) -> None:
    config, options = read_config(home.config), supported_agents.options_of(entry)
    if (profile := options.get("profile")) and profile not in config.profiles:
        fix = f"Add [profiles.{profile}] to config.toml, or connect again with --profile or --no-profile."
        raise Refusal("miswired", f"It uses the profile {profile!r}, which the config does not have.", fix)
    if "agent" not in options and not all(server.serves(client) for server in config.servers.values()):
        raise Refusal("miswired", "Its entry does not name the agent, so it gets other agents' servers too.")


def _check_stdio(client: str, entry: object, home: Home, env: Env) -> None:
    command = str(at(entry, "command"))
    if not shutil.which(command, path=env.get("PATH")):
        raise Refusal("miswired", f"It runs {command}, which is not there.")
    used = Home.at(str(at(entry, "env", "KEELSON_HOME") or user_home(env) / ".keelson"))
    if used != home:
        raise Refusal("miswired", f"It uses the home {used.root}, not {home.root}.")
    if client == "codex":
        _check_codex(entry, home, env)


def _check_codex(entry: object, home: Home, env: Env) -> None:
    entries = list(read_config(home.config).servers.values())
    passed = [*(at(entry, "env_vars") or []), *(at(entry, "env") or {})]
    if missing := [name for name in supported_agents.needed_variables(entries) if name not in passed]:
        raise Refusal("miswired", f"Codex does not pass on {', '.join(missing)}, which servers need.")
    if path := at(entry, "env", "PATH"):
        for command in (each.command for each in entries if each.command and os.sep not in each.command):
            if shutil.which(command, path=env.get("PATH")) and not shutil.which(command, path=str(path)):
                raise Refusal("miswired", f"The PATH that Codex passes on does not lead to {command}.")


def _check_http(entry: object, home: Home, env: Env, url: str | None) -> None:
    if url is None:
        raise Refusal("miswired", "It connects over HTTP, which no host serves.", "Run `keelson-mcp start`.")
    if not str(at(entry, "url")).startswith(f"{url}/"):
        raise Refusal("miswired", f"The host has moved to {url}.")
    header, token = str(at(entry, "headers", "Authorization") or ""), home.token
    current = token.read_text(encoding="utf-8-sig").strip() if token.exists() else None
    if (variable := supported_agents.TOKEN_VARIABLE) in header:
        if env.get(variable) != current:
            fix = f"Run `export {variable}=$(keelson-mcp token)`."
            raise Refusal("miswired", f"{variable} does not hold the token.", fix)
    elif header and header != f"Bearer {current}":
        raise Refusal("miswired", "Its token has been replaced.")

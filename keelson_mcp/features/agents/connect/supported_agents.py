"""What each agent that `connect` supports needs in order to use the host: its server entry and the skill."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect.file_edits import FileEdit, FileEdits, Keys
from keelson_mcp.features.agents.connect.journal import AgentConnection
from keelson_mcp.features.agents.formats.known_agents import (
    NAME,
    PROJECT_FILES,
    Env,
    client_folder,
    servers_key,
    user_files,
    user_home,
)
from keelson_mcp.features.agents.formats.parsing import at, table
from keelson_mcp.features.agents.importing.history import fingerprint
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import Agent
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables

TOKEN_VARIABLE = "KEELSON_MCP_TOKEN"
SKILL = """\
---
name: keelson
description: Use when a task needs one of the user's MCP servers, or an MCP tool is missing or failing.
---

The user's MCP servers run confined behind one server, `keelson`. Their tools are named
`mcp__<server>__<tool>` there. Search your tools for the server's name before you reach for a shell.

- If a tool is missing or failing, call `mcp__host__status` if you have it, or else run `keelson-mcp status`.
  Both give each server's state and last error.
- A refusal says what to do next. If it names a `keelson-mcp` command, such as `grant`, `trust`, `login`
  or `secret set`, show that command to the user. Do not run it, or get the same effect another way.
- `keelson-mcp doctor` checks the whole set-up, and `keelson-mcp ledger list` shows the calls made.
"""

_KEYRING_VARIABLES = ("DBUS_SESSION_BUS_ADDRESS", "XDG_RUNTIME_DIR")
_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")
_STDIO_KEYS = ("command", "args", "env", "env_vars", "cwd")
_HTTP_KEYS = ("url", "headers", "headersHelper", "http_headers_helper")
_CALL_SECONDS = 3600
_FIRST_TURN_MS = 15_000
"""How long a first turn may wait for tools. A client's default of 1 or 2 s is too short in a new project."""
_TEXT_LIMIT = "CLAUDE_CODE_MAX_MCP_DESCRIPTION_LENGTH"
"""Claude Code cuts each server's instructions at about 4,100 characters, and the host's hold all of them."""
_CLAUDE_ENV = {"CLAUDE_CODE_MCP_STARTUP_WAIT_MS": str(_FIRST_TURN_MS), _TEXT_LIMIT: "200000"}


@dataclass(frozen=True, slots=True)
class Address:
    """How a client reaches the host."""

    program: Sequence[str]
    url: str = ""
    token: str = ""


def is_installed(client: Agent, env: Env) -> bool:
    places = [client_folder(client, env), *user_files(client, env)]
    return any(map(os.path.exists, places)) or bool(shutil.which(client, path=env.get("PATH", "")))


def locate(connection: AgentConnection, env: Env) -> tuple[Path, Keys]:
    """The file and the key path of the host's entry for this connection."""
    client, project = connection.client, connection.project
    keys = (servers_key(client), NAME)
    if project is None:
        return user_files(client, env)[0], keys
    if client != "claude":
        return Path(project, PROJECT_FILES[client][0]), keys
    # Claude Code lists all of a repository's worktrees under the main one.
    repository = Path(find_project(Path(project)).id)
    main = str(repository.parent) if repository.name == ".git" else project
    return user_files(client, env)[0], ("projects", main, *keys)


def is_shim(entry: object) -> bool:
    """Whether an entry runs `keelson-mcp stdio` without `--only`."""
    words = _words(entry)
    is_ours = any("keelson-mcp" in word.replace("_", "-") for word in words)
    return is_ours and "stdio" in words and "only" not in options_of(entry)


def options_of(entry: object) -> dict[str, str]:
    """The options in the host's entry, such as `agent` and `profile`: of `stdio`, or of its URL."""
    if url := at(entry, "url"):
        return dict(parse_qsl(str(url).partition("?")[2]))
    return dict(re.findall(r"--(\w+)[= ](\S+)", " ".join(_words(entry)).rpartition(" stdio ")[2]))


def _words(entry: object) -> list[str]:
    args = at(entry, "args")
    return [str(at(entry, "command")), *map(str, args if isinstance(args, list) else [])]


def registered_profile(connection: AgentConnection, env: Env) -> str | None:
    file, keys = locate(connection, env)
    return options_of(FileEdits().get(file, *keys)).get("profile")


def _options(connection: AgentConnection) -> dict[str, str]:
    return {"agent": connection.client} | ({"profile": connection.profile} if connection.profile else {})


def needed_variables(entries: Sequence[ServerEntry]) -> list[str]:
    templates = [template for entry in entries for template in entry.templates()]
    templates += [template for entry in entries for template in entry.oauth.templates()]
    named = {found.name for template in templates for found in variables(template) if found.kind == "env"}
    return sorted(named.union(_KEYRING_VARIABLES) - {"HOME", "PATH"})


def needed_folders(entries: Sequence[ServerEntry], env: Env) -> list[str]:
    """The folders of servers' commands that are not on the PATH of an agent started from a desktop."""
    commands = {entry.command for entry in entries if entry.command and "/" not in entry.command}
    commands |= {"node"} if commands else set()  # Many commands are scripts that look for it on PATH.
    found = (shutil.which(command, path=env.get("PATH", "")) for command in commands)
    folders = {os.path.dirname(path) for path in found if path and os.path.isabs(path)} - {*_SYSTEM_PATH}
    return [folder for folder in dict.fromkeys(env.get("PATH", "").split(":")) if folder in folders]


def register(
    edits: FileEdits,
    connection: AgentConnection,
    address: Address,
    home: Home,
    env: Env,
    entries: Sequence[ServerEntry],
    *,
    known: bool,
    earlier: Sequence[FileEdit],
) -> list[str]:
    """Create or update the entry and the skill, and return notes for the user.

    `known` means that an existing entry was made by `connect`. Keys that the user added to it are kept.
    `earlier` has the edits of earlier runs. A skill that one of them wrote is updated, unless it was edited.
    """
    client, (file, keys) = connection.client, locate(connection, env)
    old = edits.get(file, *keys)
    if old is not None and not (isinstance(old, dict) and (known or is_shim(old))):
        message = f"{file} has a server named {NAME!r} that is something else."
        raise Refusal("name_taken", message, "Rename or remove it there, and connect again.")
    if connection.http:
        wanted = dict.fromkeys(_STDIO_KEYS) | _http_entry(connection, address, home, file)
    else:
        wanted = dict.fromkeys(_HTTP_KEYS) | _stdio_entry(connection, address, home, env, entries, old or {})
    wanted |= _timeouts(client, entries, old or {})
    if old is None:
        edits.put(client, file, keys, {key: value for key, value in wanted.items() if value}, "entry")
    for key, value in wanted.items():
        if value or edits.get(file, *keys, key):
            edits.put(client, file, (*keys, key), value or None)

    folder = ".github" if client == "copilot" else f".{client}"
    base = Path(connection.project, folder) if connection.project else client_folder(client, env)
    text = edits.text(skill := base / "skills" / NAME / "SKILL.md")
    if not text or any((step.file, step.fingerprint) == (str(skill), fingerprint(text)) for step in earlier):
        edits.write(client, skill, SKILL)
    if client == "codex" and edits.get(file, grace := "mcp_optional_startup_grace_ms") is None:
        edits.put(client, file, (grace,), _FIRST_TURN_MS)
    settings = base / ("settings.local.json" if connection.project else "settings.json")
    notes = []
    if client == "claude":
        for name, value in _CLAUDE_ENV.items():
            if edits.get(settings, "env", name) is None:
                edits.put(client, settings, ("env", name), value)
        if (limit := str(edits.get(settings, "env", _TEXT_LIMIT))) != _CLAUDE_ENV[_TEXT_LIMIT]:
            notes.append(f"{_TEXT_LIMIT} is {limit} in {settings}. All servers' instructions now share that.")
    if connection.project and client != "claude":
        notes.append(f"{client} reads {file} only in a folder that you have told it to trust.")
    if TOKEN_VARIABLE in str(wanted):
        export = f"export {TOKEN_VARIABLE}=$(keelson-mcp token)"
        notes.append(f"Others may see {file}, so the token is not in it. Run `{export}` before {client}.")
    return notes


def _stdio_entry(
    connection: AgentConnection,
    address: Address,
    home: Home,
    env: Env,
    entries: Sequence[ServerEntry],
    old: Json,
) -> Json:
    client = connection.client
    given = {name: value for name, value in table(old, "env").items() if name != "KEELSON_HOME"}
    if home.root != (user_home(env) / ".keelson").resolve():
        given["KEELSON_HOME"] = str(home.root)
    folders = needed_folders(entries, env)
    if not {*folders} <= {*str(given.get("PATH")).split(":")}:
        # Put the agent's own PATH first, except for Codex, which expands no variables.
        given["PATH"] = env["PATH"] if client == "codex" else ":".join(["${PATH}", *folders])
    command, *args = address.program
    options = [word for name, value in _options(connection).items() for word in (f"--{name}", value)]
    entry = {"command": command, "args": [*args, "stdio", *options], "env": given}
    if client != "codex":
        return {"type": "stdio" if client == "claude" else "local"} | entry
    passed = list(old.get("env_vars") or [])
    return entry | {"env_vars": passed + [name for name in needed_variables(entries) if name not in passed]}


def _http_entry(connection: AgentConnection, address: Address, home: Home, file: Path) -> Json:
    url = address.url + ("&" if "?" in address.url else "?") + urlencode(_options(connection))
    token_file = shlex.quote(str(home.token))
    helper = f"""printf '{{"Authorization": "Bearer %s"}}' "$(cat {token_file})\""""
    if connection.client == "claude":
        return {"type": "http", "url": url, "headersHelper": helper}
    if connection.client == "codex":
        return {"url": url, "http_headers_helper": helper}
    token = address.token if connection.project is None and _is_private(file) else f"${{{TOKEN_VARIABLE}}}"
    return {"type": "http", "url": url, "headers": {"Authorization": f"Bearer {token}"}}


def _is_private(file: Path) -> bool:
    """Whether other users cannot read the file, and it is in no repository, even through a symlink."""
    file = file.resolve()
    closed = not file.exists() or any(not path.stat().st_mode & 0o077 for path in (file, *file.parents))
    return closed and not any((folder / ".git").exists() for folder in file.parents)


def _timeouts(client: Agent, entries: Sequence[ServerEntry], old: Json) -> Json:
    """Long client timeouts. The host limits each call itself, so the client must not give up first."""
    seconds = int(max([_CALL_SECONDS, *(entry.timeout for entry in entries)])) + 60
    settings: dict[Agent, Json] = {
        "claude": {"timeout": seconds * 1000},
        "codex": {"startup_timeout_sec": 60, "tool_timeout_sec": seconds},
        "copilot": {"tools": ["*"], "timeout": seconds * 1000},
    }
    return {key: value for key, value in settings[client].items() if key not in old}

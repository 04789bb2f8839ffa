"""`connect --replace`: removes a client's own entries for the servers that now work through the host."""

import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.agents.connect.file_edits import Keys
from keelson_mcp.features.agents.connect.permission_rules import PermissionRules, same_project
from keelson_mcp.features.agents.formats.known_agents import NAME, servers_key
from keelson_mcp.features.agents.formats.parsing import at
from keelson_mcp.features.agents.importing.history import Imported, fingerprint
from keelson_mcp.settings.profiles import Profile
from keelson_mcp.settings.variables import variables

GIT_SECONDS = 30


def remove_entries(rules: PermissionRules, profile: Profile, failures: Mapping[str, str]) -> Json:
    """Remove the entries that are safe to remove. Return them as `replaced`, and the rest as `kept`."""
    client, edits = rules.connection.client, rules.edits
    replaced, kept = [], []
    for origin in rules.imported:
        if origin.client != client or origin.file == "-":
            continue
        if origin.plugin:
            if origin.id in rules.servers and rules.servers[origin.id].enabled:
                reason = f"It belongs to the plugin {origin.plugin}. Turn it off there, or it runs twice."
                kept.append({"name": origin.name, "id": origin.id, "file": origin.file, "reason": reason})
            continue
        file, keys = Path(origin.file), keys_of(origin)
        if (entry := edits.get(file, *keys)) is None or origin.name == NAME:
            continue
        row = {"name": origin.name, "id": origin.id, "file": origin.file}
        if reason := _reason_to_keep(origin, entry, rules, profile, failures):
            kept.append(row | {"reason": reason})
        else:
            edits.put(client, file, keys, None)
            replaced.append(row)
    return {"replaced": replaced, "kept": kept}


def keys_of(origin: Imported) -> Keys:
    keys = (servers_key(origin.client), origin.name)
    in_state = origin.project and Path(origin.file).name == ".claude.json"
    return ("projects", origin.project or "", *keys) if in_state else keys


def _reason_to_keep(
    origin: Imported, entry: object, rules: PermissionRules, profile: Profile, failures: Mapping[str, str]
) -> str:
    connection, server = rules.connection, rules.servers.get(origin.id)
    if server is None:
        return f"The host no longer has the server {origin.id!r}."
    if fingerprint(entry) != origin.fingerprint:
        return "It has changed since it was imported."
    if not server.enabled:
        return "It is disabled, so it could not be tried."
    if not server.serves(connection.client):
        return f"The `agents` of {origin.id!r} leave out {connection.client}."
    if not profile.includes(origin.id):
        return f"It is outside the profile {connection.profile!r}."
    if connection.project:
        if not origin.project or not same_project(Path(origin.project), Path(connection.project)):
            return "It serves other folders than this project, which `--local` does not connect."
    elif connection.http and (
        server.projects
        or server.except_projects
        or any(v.kind == "project" for text in server.templates() for v in variables(text))
    ):
        return "It needs a project, which an HTTP client names only when connected with `--local`."
    elif origin.project and is_committed(Path(origin.file), Path(origin.project)):
        return "Its file is committed, and others may need it. `--local --replace` removes it anyway."
    if origin.id not in rules.tools or origin.id in failures:
        return failures.get(origin.id, "It does not work here yet.")
    if at(entry, "alwaysLoad") is True and not server.always_load:
        return f"It has alwaysLoad. Set `always_load = true` under [servers.{origin.id}] in config.toml."
    if origin.id in rules.needed:
        return rules.needed[origin.id]
    if other := rules.adjusted.get(origin.name):
        return f"{other} adjusts it, and Codex does not start if it is missing."
    return ""


def is_committed(file: Path, project: Path) -> bool:
    if not file.is_relative_to(project) or not (git := shutil.which("git")):
        return False
    # A repository's config can name an fsmonitor program, which git would run.
    command = [git, "-c", "core.fsmonitor=false", "ls-files", "--error-unmatch", "--", file.name]
    try:
        return (
            subprocess.run(command, cwd=file.parent, capture_output=True, timeout=GIT_SECONDS).returncode == 0
        )
    except subprocess.TimeoutExpired:
        message = f"git did not say within {GIT_SECONDS} s whether {file} is committed."
        raise Refusal(
            "git_failed", message, f"Check that `git status` works in {project}, and try again."
        ) from None

"""A server's `sandbox` table: resolving it for one caller, and editing it."""

import asyncio
import os
import re
from dataclasses import replace
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.guardian import Sandbox
from keelson_mcp.projects.detect import is_among
from keelson_mcp.settings.base import ProjectGrants, ServerSandboxSettings
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import Settings
from keelson_mcp.tools.config_variables import ConfigVariables

NETWORK = "network"
"""In `declined`, every use of the network."""
_REAL_HOME_MARK = ".real-home"
_NOT_DATA = (".package-", ".git-seed-")
_HOSTS_OWN = frozenset({"tmp", ".cache", ".npm", ".gitconfig"})


def variables_for(key: str, caller: Caller, home: Home) -> ConfigVariables:
    return ConfigVariables(key, "server", home.server_home(key), caller.env, caller.project)


def sandbox_for(table: ServerSandboxSettings, values: ConfigVariables) -> Sandbox:
    here = [
        grants
        for folder, grants in table.projects.items()
        if values.project and is_among(values.project, [folder])
    ]
    read = [*table.read, *(path for grants in here for path in grants.read)]
    write = [*table.write, *(path for grants in here for path in grants.write)]
    return replace(
        values.sandbox(table.model_copy(update={"read": read, "write": write})),
        read_credentials=tuple(map(values.path, table.read_credentials)),
        write_credentials=tuple(map(values.path, table.write_credentials)),
    )


def project_key(project: Project) -> str:
    """A project's key in `sandbox.projects`: its main checkout, as worktrees come and go."""
    return os.path.dirname(project.id) if os.path.basename(project.id) == ".git" else str(project.checkout)


def with_project_grants(
    table: ServerSandboxSettings, project: Project, grants: ProjectGrants
) -> ServerSandboxSettings:
    projects = {**table.projects, project_key(project): grants}
    return table.model_copy(update={"projects": {key: g for key, g in projects.items() if g.read or g.write}})


async def save(settings: Settings, id: str, old: ServerSandboxSettings, new: ServerSandboxSettings) -> None:
    """Write the keys that differ, and reload the config."""
    from keelson_mcp.settings.editing import put_all

    kept = new.model_dump(exclude_defaults=True)
    edits = [
        (("servers", id, "sandbox", key), kept.get(key)) for key, value in new if value != getattr(old, key)
    ]
    await asyncio.to_thread(put_all, settings.home.config, edits)
    settings.reload()


def earlier_data(private_home: Path, templates: list[str]) -> list[str]:
    """What a server stored in its private home while that was its HOME and its folder.

    Whatever its entry names by `${home}` does not count, since the server finds that under either HOME.
    """
    if not private_home.is_dir() or os.path.lexists(private_home / _REAL_HOME_MARK):
        return []
    return sorted(
        path.name
        for path in private_home.iterdir()
        if not (path.name in _HOSTS_OWN or path.name.startswith(_NOT_DATA))
        and not any(re.search(rf"\$\{{home}}/{re.escape(path.name)}(?![\w.-])", text) for text in templates)
        and (not path.is_dir() or any(files for _, _, files in os.walk(path)))
    )


def mark_real_home(private_home: Path) -> None:
    """From now on, nothing that it puts there counts as `earlier_data`."""
    if not os.path.lexists(mark := private_home / _REAL_HOME_MARK):
        private_home.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(os.open(mark, os.O_CREAT | os.O_WRONLY | os.O_NOFOLLOW, 0o600))

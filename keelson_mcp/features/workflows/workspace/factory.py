"""Opens a run's workspace: chooses its folders and builds its sandbox from the operator's config."""

import asyncio
import hashlib
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Workplace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.core import Core
from keelson_mcp.features.servers.inline_credentials import suspects_among
from keelson_mcp.features.workflows.format.definition import ModelNode, Workflow
from keelson_mcp.features.workflows.workspace.folders import FORGE, Folders
from keelson_mcp.features.workflows.workspace.grants import grants_for
from keelson_mcp.features.workflows.workspace.run import RunWorkspace
from keelson_mcp.features.workflows.workspace.shell import SPAWNER, SPAWNER_COMMAND, Shell
from keelson_mcp.features.workflows.workspace.work_area import (
    Location,
    WorkArea,
    gone,
    project_of,
    repository_of,
)
from keelson_mcp.features.workflows.workspace.worktree import GitWorktree, slug
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.inherited_limits import InheritedLimits
from keelson_mcp.tools.config_variables import ConfigVariables

_CACHES = {
    "XDG_CACHE_HOME": "xdg",
    "npm_config_cache": "npm",
    "BUN_INSTALL_CACHE_DIR": "bun",
    "CARGO_HOME": "cargo",
    "GOMODCACHE": "go",
    "UV_PYTHON_INSTALL_DIR": "python",
}


@dataclass(frozen=True)
class WorkspaceFactory:
    core: Core

    async def open(
        self, run_id: str, workflow: Workflow, caller: Caller, *, record: Json | None = None
    ) -> RunWorkspace:
        """Given the `record` of an earlier workspace, reopen its folders, wherever the caller is now."""
        location = Location.from_record(record) if record else _locate(run_id, workflow, caller)
        tree = location.worktree
        if tree and record and not os.path.lexists(tree.path):
            raise gone(tree.path)
        if tree and not record:
            if os.path.lexists(tree.path):  # The host died while it was creating this worktree.
                await (await self.open_area(run_id, workflow, caller, location)).remove_worktree(unused=True)
            tree.make_folder(InheritedLimits.of(caller.env).umask)
        area = None
        try:
            area = await self.open_area(run_id, workflow, caller, location)
            # A sandbox that would be refused stops the run before any node has had an effect.
            if any(any(node.sources(workflow.files)) for node in workflow.nodes):
                await area.shell.plan()
            elif any(isinstance(node, ModelNode) for node in workflow.nodes):
                await area.shell.vet()
            return RunWorkspace(area, await area.add_worktree(new_branch=True) if tree and not record else ())
        except BaseException:
            if area and not record:
                if tree and os.path.lexists(tree.path / ".git"):
                    await area.remove_worktree(unused=True)
                await area.clear()
            if tree and not record:
                tree.remove_folder()
            raise

    async def prune(self, run_id: str, record: Json | None, caller: Caller, *, succeeded: bool) -> None:
        """Remove what a run kept. A worktree that holds uncommitted work stays."""
        try:
            if record and record["worktree"] and (not succeeded or os.path.lexists(record["worktree"])):
                area = await self.open_area(run_id, None, caller, Location.from_record(record))
                await (area.prune_worktree() if succeeded else area.remove_worktree())
        finally:
            await asyncio.to_thread(Folders.of(self.core.home, run_id).remove)

    async def open_area(
        self, id: str, workflow: Workflow | None, caller: Caller, location: Location
    ) -> WorkArea:
        config, folders, project = self.core.settings.config, Folders.of(self.core.home, id), location.project
        grants = grants_for(config.workflows, workflow, project)
        name, kind = (workflow.name, "workflow") if workflow else (id, "worktree")
        values = ConfigVariables(name, kind, folders.home, caller.env, project)
        values = await values.with_secrets(self.core.vault, grants.templates())
        env = {name: values.text(template) for name, template in grants.env.items()}
        for value in suspects_among(grants.env.items(), caller.env):
            self.core.redactor.suspect(value)

        read, write = location.sandbox_paths()
        extra = values.sandbox(grants.sandbox) if grants.sandbox else Sandbox()
        sandbox = replace(extra, read=(*read, *extra.read), write=(*write, *extra.write))
        scope = os.fsencode(f"{project and project.id}\0{grants.scope}")
        caches = self.core.home.root / "caches" / hashlib.sha256(scope).hexdigest()[:16]
        uv = await asyncio.to_thread(_create, folders, caches)
        if grants.sandbox:
            env = {name: str(caches / folder) for name, folder in _CACHES.items()} | env
        launch = Launch(
            argv=SPAWNER_COMMAND,
            cwd=project.checkout if project else None,
            env={"GIT_TERMINAL_PROMPT": "0", **env},
            private_home=folders.home,
            sandbox=sandbox if grants.sandbox else None,
            caller_env=caller.env,
            allow_unconfined=config.unconfined,
            own_read=(folders.given, SPAWNER, FORGE, uv),
            own_write=(folders.artifacts, folders.scratch, caches),
            toolchains=True,
        )
        cwd = location.node_project.checkout if location.node_project else folders.scratch
        writable = tuple(dict.fromkeys((cwd, *sandbox.write, folders.artifacts)))
        place = Workplace(cwd, sandbox.read, writable, sandbox.network)
        shell = Shell(self.core.guardian, launch, folders.first_programs, folders.last_programs)
        return WorkArea(location, folders, place, shell, self.core.redactor)


def _locate(run_id: str, workflow: Workflow, caller: Caller) -> Location:
    isolated = workflow.worktree.enabled
    if not (isolated or workflow.requiresProject):
        return Location(project_of(caller))
    project = repository_of(caller, f"The workflow {workflow.name}")
    if not isolated:
        return Location(project)
    name, short = slug(workflow.name), run_id[:8]
    branch = workflow.worktree.branch.replace("{workflow}", name).replace("{run_id_short}", short)
    branch = branch.replace("{run_id}", run_id)
    return Location(project, GitWorktree(project.checkout, f"{name}-{short}", branch))


def _create(folders: Folders, caches: Path) -> Path:
    try:
        caches.mkdir(mode=0o700, parents=True, exist_ok=True)
        folders.create(uv := _uv())
    except OSError as error:
        raise Refusal("bad_home", f"The run's folders cannot be made: {error}.") from error
    return uv


@cache
def _uv() -> Path:
    from uv import find_uv_bin

    return Path(find_uv_bin()).resolve()

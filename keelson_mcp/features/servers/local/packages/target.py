"""A child whose command names a package. It runs the fetched program itself, with no npx or uvx."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.connection import ConnectionListener
from keelson_mcp.features.servers.local.child import ChildConnection, ChildTarget
from keelson_mcp.features.servers.local.packages.command_line import PackageCommand, parse
from keelson_mcp.features.servers.local.packages.fetch import PROGRAMS, is_servers_own, label
from keelson_mcp.features.servers.local.packages.installs import Install, Installs
from keelson_mcp.guardian import Launch, Process
from keelson_mcp.guardian.environment import inherited

_REGISTRY = re.compile(r"npm_config_.*registry|UV_.*INDEX.*")
_INTERPRETERS = frozenset({"sh", "bash", "node"})


def package_command(launch: Launch, *, own_folder: bool) -> PackageCommand | None:
    """`None` if the command is to run as it was written.

    `own_folder`: the entry fixes its `cwd`, so what is installed there is the user's choice. A project's
    `node_modules` is not: any cloned repository could supply its own version of the package.
    """
    runner = launch.argv[0]
    if launch.sandbox is None or (command := parse(launch.argv)) is None:
        return None
    if "/" in runner and (not os.path.isabs(runner) or is_servers_own(runner, launch)):
        return None
    if own_folder and launch.cwd and command.request.tool == "npm":
        name, modules = command.request.packages[0], launch.cwd / "node_modules"
        if os.path.exists(modules / name) or os.path.exists(modules / ".bin" / name):
            return None
    registries = {name: value for name, value in inherited(launch.env).items() if _REGISTRY.fullmatch(name)}
    return replace(command, request=replace(command.request, registries=registries))


@dataclass(frozen=True)
class PackageTarget:
    child: ChildTarget
    command: PackageCommand
    installs: Installs
    candidate: Install | None = None
    """A version on trial, to run in place of the current one."""

    @property
    def identity(self) -> object:
        return self.child.identity

    @property
    def roots(self) -> list[Json] | None:
        return self.child.roots

    async def connect(self, listener: ConnectionListener) -> ChildConnection:
        child = self.child
        if self.candidate:
            process = await self._spawn(self.candidate)
        else:
            process = await self.installs.start(child, self.command.request, self._spawn)
        return await child.adopt(process, listener)

    async def _spawn(self, install: Install) -> Process:
        launch, command = self.child.launch, self.command
        programs = launch.private_home / install.folder / PROGRAMS[command.request.tool]
        beside = [os.path.dirname(launch.argv[0])] if "/" in launch.argv[0] else []
        plan = await self.child.guardian.plan(
            replace(
                launch,
                argv=(self._program(programs, install), *command.args),
                env={
                    **launch.env,
                    **({"NODE_OPTIONS": command.node_options} if command.node_options else {}),
                },
                caller_env={**launch.caller_env, "PATH": ":".join([*launch.search_path, *beside])},
            )
        )
        # Only now: planning searches the PATH outside the sandbox, and the server can write this folder.
        path = f"{programs}:{plan.env['PATH']}"
        return await self.child.guardian.spawn(replace(plan, env={**plan.env, "PATH": path}))

    def _program(self, programs: Path, install: Install) -> str:
        name = self.command.program or install.program
        if name and os.path.exists(programs / name):
            return str(programs / name)
        if name in _INTERPRETERS:
            return name
        others = sorted(
            p.name for p in programs.glob("*") if not p.name.startswith(("activate", "deactivate"))
        )
        request = self.command.request
        usage = "npx -p PACKAGE COMMAND" if request.tool == "npm" else "uvx --from PACKAGE COMMAND"
        raise Refusal(
            "command_not_found",
            f"{label(request)} has no command {repr(name) if name else 'of its own name'}. "
            f"It installed: {', '.join(others[:20]) or 'none'}.",
            f"Name one in the entry of {self.child.id}, as in `{usage}`.",
        )

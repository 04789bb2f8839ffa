"""How a rib's process is started: its interpreter, the host's packages that it shares, and its sandbox."""

import os
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.manifest import Needs
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.guardian import Launch, Sandbox
from keelson_mcp.guardian.denials.advice import GrantAdvice
from keelson_mcp.guardian.denials.log import Denial
from keelson_mcp.settings.base import SandboxSettings
from keelson_mcp.tools.config_variables import ConfigVariables

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_SHARED = (
    "keelson_mcp pydantic pydantic_core annotated_types typing_extensions typing_inspection"
    " msgspec simplejson"
)
"""The contract and its dependencies. A rib's own copy takes precedence, except for the first."""
_PROJECT = "${project}"


def interpreter() -> str:
    """The base Python of the host's venv. The venv's own would let a rib read all the host's packages."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def wants_project(needs: Needs) -> bool:
    return any(path.startswith(_PROJECT) for path in needs.read + needs.write)


def sandbox_of(id: str, needs: Needs, caller: Caller, private_home: Path) -> Sandbox:
    """For a caller with no project, the grants that name one are dropped."""
    read, write = (
        [path for path in paths if caller.project or not path.startswith(_PROJECT)]
        for paths in (needs.read, needs.write)
    )
    network = needs.network if isinstance(needs.network, bool) else list(needs.network)
    return ConfigVariables(id, "rib", private_home, caller.env, caller.project).sandbox(
        SandboxSettings(read=read, write=write, network=network)
    )


@dataclass(frozen=True)
class _DeclaredPermissions:
    """A rib's permissions. Only a new manifest changes them, so a denial never asks for a grant."""

    id: str

    def is_granted(self, advice: GrantAdvice, caller: Caller) -> bool:
        return False

    def is_declined(self, denial: Denial, caller: Caller) -> bool:
        return False

    async def ask(self, advice: GrantAdvice, call: Call) -> None:
        pass

    def report(self, advice: GrantAdvice, caller: Caller) -> Json:
        what = advice.denial.what
        needed = f" This takes `{advice.denial.access}` on {advice.place}." if advice.grants else ""
        note = f"The sandbox of {self.id} denied {what}. A rib has only the sandbox that it declares.{needed}"
        return {"what": what, "grant": None, "note": note}


def _shared_files() -> dict[str, str]:
    return {name: spec.origin for name in _SHARED.split() if (spec := find_spec(name)) and spec.origin}


def boot_command(venv: Path, data: Path) -> tuple[str, ...]:
    """The command that loads the venv's rib, and serves it until stdin closes."""
    script = str(Path(__file__).with_name("boot.py"))
    return interpreter(), "-I", "-S", "-u", script, str(venv), str(data), encode(_shared_files()).decode()


def child_target(
    core: Core, id: str, release: Path, private_home: Path, sandbox: Sandbox, caller: Caller, log: ServerLog
) -> ChildTarget:
    files = [Path(file) for file in _shared_files().values()]
    packages = [file.parent if file.name == "__init__.py" else file for file in files]
    libraries = [found for package in packages if (found := package.with_suffix(".libs")).is_dir()]
    launch = Launch(
        argv=boot_command(release / "venv", private_home),
        cwd=None,
        env={},
        private_home=private_home,
        sandbox=sandbox,
        caller_env=caller.env,
        allow_unconfined=core.settings.config.unconfined,
        # Grant the release, not the venv in it: the build could have replaced the venv with a symlink.
        own_read=(release, *packages, *libraries),
    )
    return ChildTarget(id, launch, sandbox, [], core.guardian, log, _DeclaredPermissions(id), caller)

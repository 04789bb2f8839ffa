"""Asks a version manager which program its shim stands for.

A shim cannot do that for itself in the sandbox: it needs the user's home and the manager's state.
"""

import os
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.launch import Launch

_MANAGERS = ("pyenv", "nodenv", "rbenv", "asdf", "mise")
_TIMEOUT_S = 20


def resolve_shim(shim: Path, launch: Launch, search: Sequence[str]) -> Path | None:
    """The program that a shim runs, or `None` if the path is not a shim."""
    if not (manager := _manager(shim, search)):
        return None
    prefix = f"{manager.name.upper()}_"
    env = {name: value for name, value in launch.caller_env.items() if name.startswith((prefix, "XDG_"))}
    env |= {name: value for name, value in launch.env.items() if name.startswith(prefix)}
    # The manager runs unconfined, and its scripts must not find a `bash` that a child left on the PATH.
    env |= {"HOME": str(launch.user_home), "PATH": ":".join(["/usr/bin", "/bin", *search])}
    if manager.name.endswith("env"):
        env[f"{prefix}ROOT"] = str(shim.parent.parent)
    cwd = launch.cwd or (launch.user_home if launch.user_home.is_dir() else "/")
    try:
        result = subprocess.run(
            [manager, "which", shim.name],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=cwd,
            env=env,
            timeout=_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        cause = f"no answer in {_TIMEOUT_S} s"
    else:
        program = os.fsdecode(result.stdout).strip()
        if not result.returncode and os.path.isabs(program):
            return Path(program)
        cause = os.fsdecode(result.stderr).strip().partition("\n")[0]
    raise Refusal(
        "command_not_found",
        f"{shim} is a shim, and {manager.name} finds no program for it: {cause}.",
        f"Run `{manager.name} which {shim.name}` in {cwd}, or give the program's full path as `command`.",
    )


def _manager(shim: Path, search: Sequence[str]) -> Path | None:
    real = Path(os.path.realpath(shim))
    if real.name == "volta-shim":
        return real.with_name("volta")
    if shim.parent.name != "shims":
        return None
    if real.name == "mise":
        return real
    root = shim.parent.parent
    for name in _MANAGERS:
        if name in root.name and (found := shutil.which(name, path=":".join([f"{root}/bin", *search]))):
            return Path(found)
    return None

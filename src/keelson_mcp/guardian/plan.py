"""Works out all that a launch needs before the fork. It blocks, so the guardian runs it in a thread."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian.environment import certificate_paths, inherited, registry_settings
from keelson_mcp.guardian.git import seed_git
from keelson_mcp.guardian.kernel import PORT_ABI, Kernel
from keelson_mcp.guardian.launch import Enforcement, Launch, Sandbox
from keelson_mcp.guardian.places import follow, protected_places, system_grants
from keelson_mcp.guardian.profile import Grant, Profile, Protected, decide
from keelson_mcp.guardian.runtime import Runtime, find_command
from keelson_mcp.guardian.temporary import ShortNames
from keelson_mcp.guardian.toolchains import Toolchains
from keelson_mcp.settings.home import Home


@dataclass(frozen=True)
class Plan:
    """To reuse one, `dataclasses.replace` the arguments after the first, or add to `env`."""

    argv: tuple[str, ...]
    cwd: str
    env: Mapping[str, str] = field(repr=False)
    profile: Profile | None
    enforcement: Enforcement
    protected: Sequence[Protected] = field(default=(), repr=False)
    outer_proxy: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The caller's proxy settings, logins included, for the host's use alone."""


def make_plan(launch: Launch, home: Home, kernel: Kernel, short: ShortNames) -> Plan:
    if launch.sandbox and kernel.lacks and not launch.allow_unconfined:
        raise Refusal(
            "sandbox_unavailable",
            f"{launch.argv[0]} was not started, as it cannot be confined: {kernel.lacks}.",
            f"To run without a sandbox on this machine, put `unconfined = true` at the top of {home.config}.",
        )
    launch.private_home.mkdir(mode=0o700, parents=True, exist_ok=True)
    cwd = _folder(launch.cwd or launch.private_home)
    command = find_command(launch, cwd)
    if launch.sandbox and not kernel.lacks:
        return _confined(launch, launch.sandbox, command, cwd, home, kernel, short)
    env = inherited(launch.caller_env) | {"HOME": str(launch.user_home), "PATH": ":".join(launch.search_path)}
    return Plan((command, *launch.argv[1:]), cwd, {**env, **launch.env}, None, kernel.enforcement(None))


def _confined(
    launch: Launch, sandbox: Sandbox, command: str, cwd: str, home: Home, kernel: Kernel, short: ShortNames
) -> Plan:
    _check_hosts(launch, sandbox, kernel)
    private = os.path.realpath(launch.private_home)
    protected = protected_places(launch, home)
    asked = [
        *_grants(sandbox.write, "write", "entry"),
        *_grants(sandbox.read, "read", "entry"),
        *_grants(launch.own_read, "read", "host"),
        *_grants(launch.own_write, "write", "host"),
    ]
    untrusted = [private, *(g.path for g in asked if g.source == "entry" and os.path.isdir(g.path))]
    untrusted += map(os.path.realpath, launch.own_write)
    runtime = (Toolchains if launch.toolchains else Runtime)(launch, cwd, untrusted, protected)
    command = runtime.discover(command)

    env = registry_settings(launch) | inherited(launch.caller_env) | runtime.env
    temporary = short.of(f"{private}/tmp") if sandbox.unix_sockets else f"{private}/tmp"
    env |= {"HOME": private, "TMPDIR": temporary, **launch.env}
    for path in certificate_paths(env):
        runtime.need(path)
    grants = [*asked, *system_grants(), *runtime.grants]
    profile = decide(grants, protected, private, sandbox.network, [*map(str, launch.outside_project)])
    profile = replace(profile, unix_sockets=sandbox.unix_sockets)
    if not profile.can_read(cwd):
        raise Refusal(
            "cwd_not_granted",
            f"{launch.argv[0]} is to run in {cwd}, which its sandbox cannot read.",
            "Add that folder to `sandbox.read` or `sandbox.write`, or remove `cwd`.",
        )
    env["PATH"] = runtime.search_path(profile)

    with contextlib.suppress(FileExistsError):  # Whatever the child has put there is its own affair.
        os.mkdir(f"{private}/tmp", 0o700)
    seed_git(launch, Path(private), untrusted)
    outer = {
        name: value
        for name, value in {**launch.caller_env, **launch.env}.items()
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_")
    }
    return Plan((command, *launch.argv[1:]), cwd, env, profile, kernel.enforcement(profile), protected, outer)


def vet(launch: Launch, home: Home, kernel: Kernel, to_be_made: Collection[Path]) -> None:
    """Raise the `Refusal` that a start would raise of these grants. The command is not looked at."""
    if (sandbox := launch.sandbox) is None:
        return
    _check_hosts(launch, sandbox, kernel)
    missing = [path for path in to_be_made if not os.path.exists(path)]
    asked = [
        *(Grant(str(path), os.path.realpath(path), "write", "entry") for path in missing),
        *_grants([path for path in sandbox.write if path not in missing], "write", "entry"),
        *_grants(sandbox.read, "read", "entry"),
    ]
    decide(asked, protected_places(launch, home), os.path.realpath(launch.private_home), sandbox.network)


def _check_hosts(launch: Launch, sandbox: Sandbox, kernel: Kernel) -> None:
    if sandbox.network and sandbox.network is not True and kernel.abi < PORT_ABI:
        raise Refusal(
            "sandbox_unavailable",
            f"{launch.argv[0]} cannot be held to a list of hosts: that needs Landlock ABI {PORT_ABI} "
            f"(Linux 6.7), and this kernel has ABI {kernel.abi}.",
            "Set `sandbox.network` to true or false.",
        )


def _folder(path: Path) -> str:
    if not path.is_absolute() or not os.path.isdir(path):
        cause = "is not a folder" if path.is_absolute() else "is not an absolute path"
        raise Refusal("bad_cwd", f"The working folder {path} {cause}.", "Create it, or correct `cwd`.")
    return os.path.realpath(path)


def _grants(
    paths: Iterable[Path], access: Literal["read", "write"], source: Literal["entry", "host"]
) -> Iterable[Grant]:
    for path in paths:
        if not path.is_absolute():
            raise Refusal(
                "bad_grant",
                f"`sandbox.{access}` names {path}, which is not an absolute path.",
                "Begin it with /, ${project} or ${home}.",
            )
        try:
            real, links = follow(path)
        except OSError as error:
            raise Refusal(
                "missing_grant",
                f"`sandbox.{access}` names {path}, which cannot be granted: {error.strerror}.",
                "Create it, or remove it from the list.",
            ) from error
        yield Grant(str(path), real, access, source, links)

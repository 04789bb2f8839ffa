"""Computes everything that a launch needs before the fork. It blocks, so the guardian runs it in a thread."""

import contextlib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import environment
from keelson_mcp.guardian.default_paths import follow, protected_places, system_grants
from keelson_mcp.guardian.git_config import copy_git_config, trusted_git, user_configs
from keelson_mcp.guardian.inherited_limits import InheritedLimits
from keelson_mcp.guardian.launch import Enforcement, Launch, Sandbox
from keelson_mcp.guardian.linux.descriptors import folder_of
from keelson_mcp.guardian.linux.kernel import PORT_ABI, Kernel
from keelson_mcp.guardian.profile import Grant, Profile, Protected, decide
from keelson_mcp.guardian.project_guard.guard import ProjectGuard
from keelson_mcp.guardian.project_guard.setup import GuardSetup, narrowed
from keelson_mcp.guardian.runtimes.inferred_grants import InferredGrants
from keelson_mcp.guardian.runtimes.runtime import Runtime, find_command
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
    user_home: str = "/"
    substitutes: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Maps the real path of a file that may hold tokens to the copy that the child reads instead."""
    empty: frozenset[str] = frozenset()
    """Files that read as empty, because tools fail if they cannot read them. Variables replace them."""
    inheritance: InheritedLimits = field(default_factory=InheritedLimits)
    private_home: Path | None = None
    guard: ProjectGuard = field(default=ProjectGuard(), repr=False)
    guard_setup: GuardSetup | None = field(default=None, repr=False)
    """Extends the guard to folders that are granted while the child runs."""


def make_plan(launch: Launch, home: Home, kernel: Kernel, *, guarded: bool) -> Plan:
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
        plan = _confined(launch, launch.sandbox, command, cwd, home, kernel, guarded)
    else:
        env = environment.inherited(launch.caller_env) | environment.desktop(launch.caller_env)
        env |= {"HOME": str(launch.user_home), "PATH": ":".join(launch.search_path), **launch.env}
        plan = Plan((command, *launch.argv[1:]), cwd, env, None, kernel.enforcement(None))
    return replace(plan, inheritance=InheritedLimits.of(launch.caller_env), private_home=launch.private_home)


def _confined(
    launch: Launch, sandbox: Sandbox, command: str, cwd: str, home: Home, kernel: Kernel, guarded: bool
) -> Plan:
    _check_hosts(launch, sandbox, kernel)
    private = os.path.realpath(launch.private_home)
    protected = protected_places(launch, home)
    for folder in sandbox.write:  # So that it can be linked into the private cache.
        if folder.parent == launch.user_cache and not folder.suffix:
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True)
    asked = [
        *_asked(sandbox, may_be_missing=_can_be_made(sandbox) if kernel.listener else ()),
        *_grants(launch.own_read, "read", "host"),
        *_grants(launch.own_write, "write", "host"),
    ]
    untrusted = [private, *(g.path for g in asked if g.source == "entry" and os.path.isdir(g.path))]
    untrusted += map(os.path.realpath, launch.own_write)
    inferred = InferredGrants(untrusted, protected)
    runtime = Runtime(launch, cwd, inferred)
    command = runtime.discover(command)
    if runtime.needs_own_proc and not kernel.listener:
        inferred.add("/proc")  # A rule cannot name /proc/self for every process.

    env = environment.registry_settings(launch) | environment.inherited(launch.caller_env) | inferred.env
    browsers = environment.browser_folders(launch, private)
    env |= environment.home_variables(launch, private) | browsers | dict(launch.env)
    for path in (*environment.certificate_paths(env), *browsers.values()):
        inferred.add(path)
    grants = [*asked, *system_grants(), *inferred.grants]
    profile = decide(grants, protected, private, sandbox.network, [*map(str, launch.outside_project)])
    # Port rules are also used with no network, so that the listener can report the address that was tried.
    is_watched = (
        not sandbox.network and not sandbox.unix_sockets and kernel.listener and kernel.abi >= PORT_ABI
    )
    project = os.path.realpath(place) if (place := launch.project or launch.cwd) else None
    setup = GuardSetup(
        trusted_git(launch, inferred), str(launch.user_home), user_configs(launch), project, launch.hides_env
    )
    guard = setup.guard([grant for grant in asked if grant.source == "entry"]) if guarded else ProjectGuard()
    guard = replace(guard, hidden=guard.hidden | {*map(str, launch.hidden)})
    profile = replace(
        profile,
        unix_sockets=sandbox.unix_sockets,
        by_port=bool(profile.hosts or is_watched),
        rules=narrowed(profile.grants, guard, listener=bool(kernel.listener)),
    )
    env["PATH"] = runtime.search_path

    if launch.real_home:
        _link_caches(launch, asked, private)
    substitutes = copy_git_config(launch, Path(private), inferred)
    has_own_git = profile.can_read(os.path.realpath(launch.user_home / ".gitconfig"))
    if launch.real_home and substitutes and not has_own_git:
        env.setdefault("GIT_CONFIG_GLOBAL", f"{private}/.gitconfig")
    if runtime.lists_cwd:  # The listener opens that one folder, where a rule would cover all beneath it.
        substitutes[Path(cwd)] = Path(cwd)
    outer = {
        name: value
        for name, value in {**launch.caller_env, **launch.env}.items()
        if name.lower().endswith("_proxy") or name.startswith(("SSL_CERT_", "NODE_EXTRA_CA_CERTS"))
    }
    return Plan(
        (command, *launch.argv[1:]),
        cwd,
        env,
        profile,
        kernel.enforcement(profile),
        protected,
        outer,
        os.path.realpath(launch.user_home),
        {os.path.realpath(file): str(copy) for file, copy in substitutes.items()},
        frozenset(map(os.path.realpath, environment.registry_files(launch))),
        guard=guard,
        guard_setup=setup if guarded else None,
    )


def _link_caches(launch: Launch, asked: Iterable[Grant], private: str) -> None:
    """Link each granted folder of the user's cache into the private cache, where the child will look."""
    cache = os.path.realpath(launch.user_cache)
    for grant in asked:
        if grant.access == "write" and os.path.dirname(grant.path) == cache and not grant.to_be_made:
            with contextlib.suppress(FileExistsError):
                os.mkdir(f"{private}/.cache", 0o700)
            # If the child has put something else at that name, leave it there.
            link = f"{private}/.cache/{os.path.basename(grant.path)}"
            with contextlib.suppress(OSError), folder_of(link) as (folder, name):
                os.symlink(grant.path, name, dir_fd=folder)


def vet(launch: Launch, home: Home, kernel: Kernel, to_be_made: Collection[Path]) -> None:
    """Raise the `Refusal` that these grants would cause at a start. The command is not checked."""
    if (sandbox := launch.sandbox) is None:
        return
    _check_hosts(launch, sandbox, kernel)
    asked = list(_asked(sandbox, to_be_made))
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


def _can_be_made(sandbox: Sandbox) -> list[Path]:
    return [path for path in (*sandbox.write, *sandbox.write_credentials) if path.parent.is_dir()]


def _asked(sandbox: Sandbox, may_be_missing: Collection[Path]) -> Iterable[Grant]:
    yield from _grants(sandbox.write, "write", "entry", may_be_missing)
    yield from _grants(sandbox.read, "read", "entry")
    yield from _grants(sandbox.write_credentials, "write", "credential", may_be_missing)
    yield from _grants(sandbox.read_credentials, "read", "credential")


def _grants(
    paths: Iterable[Path],
    access: Literal["read", "write"],
    source: Literal["entry", "credential", "host"],
    may_be_missing: Collection[Path] = (),
) -> Iterable[Grant]:
    for path in paths:
        if not path.is_absolute():
            raise Refusal(
                "bad_grant",
                f"`sandbox.{access}` names {path}, which is not an absolute path.",
                "Begin it with /, ${project} or ${home}.",
            )
        is_missing = path in may_be_missing and not os.path.lexists(path)
        try:
            real, links = follow(path, may_be_missing=is_missing)
        except OSError as error:
            raise Refusal(
                "missing_grant",
                f"`sandbox.{access}` names {path}, which cannot be granted: {error.strerror}.",
                "Create it, or remove it from the list.",
            ) from error
        yield Grant(str(path), real, access, source, links, is_missing, os.path.isfile(real))

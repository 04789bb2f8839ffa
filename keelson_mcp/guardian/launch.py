"""What a caller asks the guardian to start, and the report of what is enforced for it."""

import os
import pwd
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Sandbox:
    """What a child may reach besides its private home and its runtime. Paths are absolute."""

    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    network: bool | tuple[str, ...] = True
    """All of it, none, or the hosts on a list."""
    unix_sockets: bool = False
    """It may create unix sockets, even on a kernel that cannot tell its own from other programs'."""
    read_credentials: tuple[Path, ...] = ()
    """Paths that the operator named, which may therefore be credential files or folders."""
    write_credentials: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    """The first word is looked up on the caller's PATH or, if it has a slash, against `cwd`."""
    cwd: Path | None
    """`None` is the private home."""
    env: Mapping[str, str] = field(repr=False)
    """Passed unchanged. It overrides the few variables that every child gets."""
    private_home: Path
    sandbox: Sandbox | None
    """`None` runs it unconfined, in the user's real home. It still gets a scrubbed env, and is reaped."""
    caller_env: Mapping[str, str] = field(repr=False)
    """The source of PATH, the locale, network settings and the user's home."""
    allow_unconfined: bool = False
    """Whether to run it unconfined, rather than refuse, where the kernel cannot confine."""
    own_read: tuple[Path, ...] = ()
    """Paths that the host itself chose. Only these may lie inside the keelson home."""
    own_write: tuple[Path, ...] = ()
    toolchains: bool = False
    """It may run every program on the caller's PATH, as a shell does."""
    outside_project: tuple[Path, ...] = ()
    """The grants that come from the caller's folder, when that folder is not known to be a project."""
    real_home: bool = False
    """Its HOME is the user's, which grants nothing. Otherwise it is the private home."""
    project: Path | None = None
    """The checkout that it works for, if that is not `cwd`."""
    hides_env: bool = False
    """The project's `.env` files need a grant of their own."""
    hidden: tuple[Path, ...] = ()
    """The real paths of files inside its grants that a policy forbids it to read."""

    @property
    def user_home(self) -> Path:
        return _named_home(self.caller_env)

    @property
    def user_config(self) -> Path:
        named = self.caller_env.get("XDG_CONFIG_HOME", "")
        return Path(named) if os.path.isabs(named) else self.user_home / ".config"

    @property
    def user_cache(self) -> Path:
        named = self.caller_env.get("XDG_CACHE_HOME", "")
        return Path(named) if os.path.isabs(named) else self.user_home / ".cache"

    @property
    def search_path(self) -> list[str]:
        return search_path_of(self.caller_env)


def search_path_of(env: Mapping[str, str]) -> list[str]:
    """A caller's PATH, without the entries that depend on the current folder."""
    named = env.get("PATH") or "/usr/local/bin:/usr/bin:/bin"
    return [folder for folder in named.split(":") if os.path.isabs(folder)]


@dataclass(frozen=True)
class Enforcement:
    """What the kernel enforces for one child. Each flag is true when that thing is restricted."""

    confined: bool = False
    abi: int = 0
    files: bool = False
    unix_sockets: bool = False
    signals: bool = False
    network: bool = False
    read: tuple[str, ...] = ()
    """The requested and inferred grants, without the system's folders."""
    write: tuple[str, ...] = ()
    hosts: tuple[str, ...] = ()
    """The hosts that it can still reach when the network is restricted."""
    listener: bool = False
    """Whether the host sees its denials."""


def user_homes(env: Mapping[str, str]) -> list[Path]:
    """Where the user's home really is. The account's counts too, since a caller may set HOME to anything."""
    homes = (_named_home(env), _account_home())
    return list(dict.fromkeys(Path(os.path.realpath(home)) for home in homes))


def holds_user_home(folder: Path, env: Mapping[str, str]) -> bool:
    """Whether a real path is the user's home folder or one above it, and so is no project."""
    return any(home.is_relative_to(folder) for home in user_homes(env))


def _named_home(env: Mapping[str, str]) -> Path:
    named = env.get("HOME", "")
    return Path(named) if os.path.isabs(named) else _account_home()


def _account_home() -> Path:
    try:
        return Path(pwd.getpwuid(os.getuid()).pw_dir)
    except KeyError:  # Containers often run under an id that has no account.
        return Path("/nonexistent")

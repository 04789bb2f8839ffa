"""The umask and the limit on open files, which a child inherits from its caller and not from the host.

They travel in the caller's environment, under names that no shell can set, and so reach whatever is started
or made for that caller.
"""

import contextlib
import os
import resource
from collections.abc import Iterator, Mapping
from typing import NamedTuple

MAX_OPEN_FILES = 1 << 20
_UMASK, _OPEN_FILES = "keelson.umask", "keelson.open_files"


class InheritedLimits(NamedTuple):
    """None leaves a value as this process has it."""

    umask: int | None = None
    open_files: int | None = None
    """The soft limit."""

    @classmethod
    def of(cls, env: Mapping[str, str]) -> "InheritedLimits":
        """A value that the caller did not send, as over HTTP, is the one that the host was started with."""
        return cls(
            int(env[_UMASK]) if _UMASK in env else _started_with.umask,
            int(env[_OPEN_FILES]) if _OPEN_FILES in env else _started_with.open_files,
        )

    def as_env(self) -> dict[str, str]:
        named = {_UMASK: self.umask, _OPEN_FILES: self.open_files}
        return {name: str(value) for name, value in named.items() if value is not None}


_started_with = InheritedLimits()


@contextlib.contextmanager
def host_limits(*, persistent: bool) -> Iterator[None]:
    """Inside the block, this process creates private files and may open as many as its hard limit allows.

    Unless the host is `persistent`, its user did not choose its umask, so callers' default includes 022.
    """
    global _started_with
    umask, (soft, hard) = os.umask(0o077), resource.getrlimit(resource.RLIMIT_NOFILE)
    _started_with = InheritedLimits(umask if persistent else umask | 0o022, soft)
    with contextlib.suppress(ValueError):  # macOS allows less than its hard limit says.
        most = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    try:
        yield
    finally:
        _started_with = InheritedLimits()
        os.umask(umask)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

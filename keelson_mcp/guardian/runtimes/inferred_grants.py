"""Collects the grants that are inferred for a launch, and knows which paths cannot be trusted to lead there.

What lies in a granted folder was written by a child or came with a repository, and could steer a
search with a link, a `#!` line or a `pyvenv.cfg`. A path that passes through such a place is *tainted*.
"""

import os
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from keelson_mcp.guardian.default_paths import follow
from keelson_mcp.guardian.profile import Grant, Protected, exposed, within


class InferredGrants:
    def __init__(self, untrusted: Sequence[str], protected: Sequence[Protected]) -> None:
        self._untrusted, self._protected = untrusted, protected
        self.grants: list[Grant] = []
        self.env: dict[str, str] = {}

    def add(self, path: str | Path, access: Literal["list", "read"] = "read") -> None:
        """Grant a path if it exists, and was not reached by a link that the child could have made."""
        if not os.path.exists(path):
            return
        try:
            real, links = follow(path)
        except OSError:
            return
        if not any(map(self._is_untrusted, links)):
            self.grants.append(Grant(str(path), real, access, "runtime"))

    def add_parts(self, folder: Path, *names: str) -> None:
        """Grant parts of a folder. A part may be a link, but only to a path with the same name."""
        for name in names:
            path = f"{folder}/{name}"
            if not os.path.islink(path) or Path(os.path.realpath(path)).name == os.path.basename(name):
                self.add(path)

    def drop_refused(self, since: int) -> None:
        """Drop the optional grants, from index `since` on, that would be refused."""
        self.grants[since:] = [
            g for g in dict.fromkeys(self.grants[since:]) if not exposed(g, self._protected)
        ]

    def is_shared(self, folder: Path) -> bool:
        """Whether a folder holds much besides one program: a home, ~/.local, /tmp."""
        real = os.path.realpath(folder)
        if not os.path.isdir(real) or os.stat(real).st_mode & stat.S_ISVTX:
            return True
        return exposed(Grant(real, real, "read", "runtime"), self._protected) is not None

    def is_tainted(self, path: Path) -> bool:
        try:
            real, links = follow(path)
        except OSError:
            return True
        return any(map(self._is_untrusted, (real, *links)))

    def _is_untrusted(self, path: str) -> bool:
        return any(within(path, folder) for folder in self._untrusted)

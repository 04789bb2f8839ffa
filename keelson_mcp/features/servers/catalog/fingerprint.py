"""A hash of a server's entry, variables and local scripts. When it changes, a catalog may be outdated.

It is computed for every server at every listing, so it has to be cheap.
"""

import hashlib
import os
from functools import lru_cache
from pathlib import Path

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.inline_credentials import names_a_credential
from keelson_mcp.features.servers.local.untrusted_code import SCRIPTS
from keelson_mcp.settings.servers import ServerEntry
from keelson_mcp.settings.variables import variables
from keelson_mcp.tools.config_variables import ConfigVariables

_MAX_HASHED_BYTES = 4 * 1024 * 1024


class Fingerprint:
    def __init__(self, entry: ServerEntry) -> None:
        # Grants change often, and the next start corrects the catalog. `sandbox = false` does count.
        ignored = {"agents", "deny", "warm", "keeps_state"} | ({"sandbox"} if entry.sandbox else set())
        self._entry = hashlib.sha256(entry.model_dump_json(exclude_defaults=True, exclude=ignored).encode())
        templates = entry.model_copy(update={"sandbox": None}).templates()
        named = {v.name for template in templates for v in variables(template) if v.kind == "env"}
        # A variable may decide which tools there are. Not even the hash of a credential is stored.
        self._variables = sorted(name for name in named if not names_a_credential(name))
        programs = [entry.command] if entry.command and "/" in entry.command else []
        self._files = [
            f"{entry.cwd}/{template}" if entry.cwd and not template.startswith(("/", "~", "$")) else template
            for template in (*programs, *(arg for arg in entry.args if os.path.splitext(arg)[1] in SCRIPTS))
        ]

    def take(self, values: ConfigVariables) -> str:
        digest = self._entry.copy()
        digest.update(encode({name: values.env.get(name) for name in self._variables}))
        for template in self._files:
            try:
                found = os.stat(place := values.place(template))
                digest.update(_contents(place, found.st_size, found.st_mtime_ns))
            except (OSError, Refusal):
                digest.update(b"absent")
        return digest.hexdigest()


@lru_cache(maxsize=1024)
def _contents(place: str, size: int, modified: int) -> bytes:
    """By content, so that a repository's worktrees agree."""
    if not 0 < size <= _MAX_HASHED_BYTES:
        return f"{size} {modified}".encode()
    return hashlib.sha256(Path(place).read_bytes()).digest()

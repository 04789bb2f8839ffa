"""Minting `mcp__<id>__<tool>`, so that every client keeps every name whole and apart."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

from keelson_mcp.contract.tool import Spec

MAX_LENGTH = 56
"""Copilot cuts longer names."""
_FOREIGN = re.compile(r"[^A-Za-z0-9_-]")


def fold(name: str) -> str:
    """A name as Codex passes it to a model."""
    return name.replace("-", "_")


def owner(name: str) -> str | None:
    """The id inside a minted name. An id holds no `__` and does not end in `_`, so this is exact."""
    id, separator, _ = name.removeprefix("mcp__").partition("__")
    return id if separator and name.startswith("mcp__") else None


def matches(pattern: str, spec: Spec) -> bool:
    """Whether a pattern names a tool, as it was minted, as Codex shows it, or as its owner spelled it."""
    unminted = f"mcp__{owner(spec.name)}__{spec.definition['name']}"
    return any(fnmatchcase(name, pattern) for name in (spec.name, fold(spec.name), unminted))


def namespace(id: str, originals: Iterable[str]) -> dict[str, str]:
    """The minted name for each of one source's names, whatever their order."""
    prefix, names = f"mcp__{id}__", sorted(set(originals))
    fit = [name for name in names if name and len(prefix + name) <= MAX_LENGTH and not _FOREIGN.search(name)]
    rivals = Counter(map(fold, fit))
    minted = {name: prefix + name for name in fit if rivals[fold(name)] == 1 or name == fold(name)}
    taken = set(map(fold, minted.values()))
    for name in names:
        seed = f"{id}\0{name}".encode(errors="surrogatepass")
        while name not in minted:
            seed = hashlib.sha256(seed).digest()
            candidate = (
                f"{(prefix + _FOREIGN.sub('_', name[:MAX_LENGTH]))[: MAX_LENGTH - 9]}_{seed.hex()[:8]}"
            )
            if fold(candidate) not in taken:
                minted[name] = candidate
                taken.add(fold(candidate))
    return minted

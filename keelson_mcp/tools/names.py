"""Builds the namespaced names `mcp__<id>__<tool>`, so that no client truncates one or confuses two."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from keelson_mcp.contract.tool import Spec

MAX_LENGTH = 56
"""Copilot cuts longer names."""
_FOREIGN = re.compile(r"[^A-Za-z0-9_-]")


def fold(name: str) -> str:
    """A name as Codex passes it to a model."""
    return name.replace("-", "_")


def owner(name: str) -> str | None:
    """The id in a namespaced name. An id has no `__` and does not end in `_`, so this is exact."""
    id, separator, _ = name.removeprefix("mcp__").partition("__")
    return id if separator and name.startswith("mcp__") else None


def matches(pattern: str, spec: Spec) -> bool:
    """Whether a pattern matches a tool's namespaced name, Codex's form of it, or its original name."""
    original = f"mcp__{owner(spec.name)}__{spec.definition['name']}"
    former = (spec.former_name, fold(spec.former_name)) if spec.former_name else ()
    return any(fnmatchcase(name, pattern) for name in (spec.name, fold(spec.name), original, *former))


def namespace(id: str, originals: Iterable[str]) -> dict[str, str]:
    """Map each of a source's names to its namespaced name. The order of `originals` does not matter."""
    prefix, names = f"mcp__{id}__", sorted(set(originals))
    fit = [name for name in names if name and len(prefix + name) <= MAX_LENGTH and not _FOREIGN.search(name)]
    folded = Counter(map(fold, fit))
    namespaced = {name: prefix + name for name in fit if folded[fold(name)] == 1 or name == fold(name)}
    return _with_hashed(id, namespaced, names)


def renamed(id: str, originals: Iterable[str], renames: Mapping[str, str]) -> dict[str, str]:
    """As `namespace`, with the user's names for some. A tool whose name they take gets a hashed one."""
    usual, new = namespace(id, originals), namespace(id, renames.values())
    chosen = {own: new[name] for own, name in renames.items() if own in usual}
    taken = set(map(fold, chosen.values()))
    kept = {own: name for own, name in usual.items() if fold(name) not in taken}
    return _with_hashed(id, kept | chosen, sorted(usual))


def _with_hashed(id: str, namespaced: dict[str, str], names: Iterable[str]) -> dict[str, str]:
    """Add a name that ends in a hash for each of `names` that has none yet."""
    prefix = f"mcp__{id}__"
    taken = set(map(fold, namespaced.values()))
    for name in names:
        seed = f"{id}\0{name}".encode(errors="surrogatepass")
        while name not in namespaced:
            seed = hashlib.sha256(seed).digest()
            candidate = (
                f"{(prefix + _FOREIGN.sub('_', name[:MAX_LENGTH]))[: MAX_LENGTH - 9]}_{seed.hex()[:8]}"
            )
            if fold(candidate) not in taken:
                namespaced[name] = candidate
                taken.add(fold(candidate))
    return namespaced

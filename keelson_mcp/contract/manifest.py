"""Everything that a rib contributes, as data. The host reads this, and never needs the rib's code."""

import re
from dataclasses import dataclass, field
from typing import Literal

from keelson_mcp.contract.code_checks import LANGUAGES
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES, Bounds, Capability, Trait

MAX_SECONDS = 7 * 24 * 3600
MIN_CADENCE_SECONDS = 0.1
# No underscores: the secrets of the rib `a`, `rib_a_*`, would include those of `a_b`.
_ID = re.compile(r"(?=.{1,40}$)[a-z0-9]+(?:-[a-z0-9]+)*")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_KEY = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_SUFFIX = re.compile(r"\.[A-Za-z0-9_+-]{1,20}")


@dataclass(frozen=True)
class Needs:
    """The access that a rib needs beyond its data folder. The operator sees it before installing."""

    read: tuple[str, ...] = ()
    """Absolute paths, `~/…` or `${project}`, as in a server's entry."""
    write: tuple[str, ...] = ()
    network: bool | tuple[str, ...] = False


@dataclass(frozen=True)
class Function:
    """One of a rib's functions: a tool, or a hook that only the host calls."""

    definition: Json
    capabilities: frozenset[Capability]
    bounds: Bounds
    operator_only: bool = False
    unrecorded: tuple[str, ...] = ()
    traits: frozenset[Trait] = frozenset()


@dataclass(frozen=True)
class BlockAction:
    tool: str
    title: str
    consequence: str


@dataclass
class BlockEntry:
    title: str
    follows: str | None = None
    """A snapshot key. The viewer reads the block again at each of its frames."""
    read: str | None = None
    """The tool that reads it."""
    actions: dict[str, BlockAction] = field(default_factory=dict)


@dataclass(frozen=True)
class SnapshotEntry:
    hook: str | None
    """Its composer. Without one, the rib or a workflow publishes its frames."""
    every: float | None = None
    workflow: str | None = None


@dataclass(frozen=True)
class Region:
    kind: Literal["block", "snapshot"]
    name: str


@dataclass(frozen=True)
class Surface:
    title: str
    regions: tuple[Region, ...]


@dataclass(frozen=True)
class CheckEntry:
    hook: str
    languages: tuple[str, ...]
    hard: bool


@dataclass(frozen=True)
class LanguageEntry:
    hook: str
    """Its `syntax` check."""
    suffixes: tuple[str, ...]


TAGS_BOUNDS = Bounds(20, MAX_MESSAGE_BYTES)


def tags_hook(language: str) -> str:
    """The name of the hook that reads a language's files for the index."""
    return f"tags {language}"


@dataclass(frozen=True)
class Manifest:
    id: str
    title: str
    needs: Needs
    tools: dict[str, Function]
    hooks: dict[str, Function]
    """Composers, policies, checks and languages, and the hooks named `start`, `stop`, `auth` and `run`."""
    blocks: dict[str, BlockEntry]
    snapshots: dict[str, SnapshotEntry]
    surfaces: dict[str, Surface]
    policies: dict[str, tuple[str, ...]]
    """For each policy hook, the patterns of the tools that it checks."""
    workflows: dict[str, str]
    """The text of each file in its `workflows/` folder."""
    docs: dict[str, str]
    """Markdown, by topic."""
    checks: dict[str, CheckEntry]
    languages: dict[str, LanguageEntry]

    def owns(self, key: str) -> bool:
        return bool(_KEY.fullmatch(key)) and (key == f"rib:{self.id}" or key.startswith(f"rib:{self.id}:"))

    def check(self) -> None:
        """Validate a rib that is not built in. Raises `Refusal` for the first rule that it breaks."""
        if problem := next(iter(self._problems()), None):
            raise Refusal("bad_rib", f"The rib {self.id[:60]!r} cannot be used: {problem}.")

    def _problems(self) -> list[str]:
        found = []
        if not _ID.fullmatch(self.id):
            found.append("an id is up to 40 small letters and digits, with single '-' between them")
        names = [*self.blocks, *self.surfaces, *(name for b in self.blocks.values() for name in b.actions)]
        names += [*self.checks, *self.languages]
        found += [
            f"{name!r} is not letters, digits, '-' and '_'" for name in names if not _NAME.fullmatch(name)
        ]
        for name, function in (self.tools | self.hooks).items():
            seconds, size = function.bounds.seconds, function.bounds.output_bytes
            if function.definition.get("name") != name:
                found.append(f"the definition of {name!r} has another name")
            if not (0 < seconds <= MAX_SECONDS and 0 < size <= MAX_MESSAGE_BYTES):
                found.append(f"the bounds of {name!r} are out of range")
            if function.traits:
                found.append(f"{name!r} has traits, which only built-in tools may have")
        for name, block in self.blocks.items():
            for action, entry in block.actions.items():
                if not (entry.title.strip() and entry.consequence.strip()):
                    found.append(f"the action {name}/{action} needs a title and a consequence")
        keys = [*self.snapshots, *(block.follows for block in self.blocks.values() if block.follows)]
        found += [f"the key {key!r} is outside rib:{self.id}[:*]" for key in keys if not self.owns(key)]
        cadences = (entry.every for entry in self.snapshots.values() if entry.every is not None)
        if not all(MIN_CADENCE_SECONDS <= every <= MAX_SECONDS for every in cadences):
            found.append(f"a cadence is from {MIN_CADENCE_SECONDS} s to a week")
        found += [
            f"the feed {key!r} has a cadence, but no workflow to run"
            for key, entry in self.snapshots.items()
            if entry.every and not (entry.hook or entry.workflow)
        ]
        return (
            found
            + self._quality_problems()
            + [f"it names {name!r}, which it does not declare" for name in self._dangling()]
        )

    def _quality_problems(self) -> list[str]:
        found = [f"the language {name} is built in" for name in self.languages if name in LANGUAGES]
        for name, language in self.languages.items():
            if not (language.suffixes and all(map(_SUFFIX.fullmatch, language.suffixes))):
                found.append(f"the language {name} needs a list of suffixes such as ['.lua']")
        known = [*LANGUAGES, *self.languages]
        for name, check in self.checks.items():
            if not (check.languages and set(check.languages) <= set(known)):
                found.append(f"the check {name} needs a list of languages from {', '.join(known)}")
        return found

    def _dangling(self) -> list[str]:
        tools = [
            tool for b in self.blocks.values() for tool in (b.read, *(a.tool for a in b.actions.values()))
        ]
        hooks = [*self.policies, *(entry.hook for entry in self.snapshots.values())]
        hooks += [entry.hook for entry in self.checks.values()] + [e.hook for e in self.languages.values()]
        regions = [region for surface in self.surfaces.values() for region in surface.regions]
        return [
            *(name for name in tools if name and name not in self.tools),
            *(name for name in hooks if name and name not in self.hooks),
            *(
                r.name
                for r in regions
                if r.name not in (self.blocks if r.kind == "block" else self.snapshots)
            ),
        ]

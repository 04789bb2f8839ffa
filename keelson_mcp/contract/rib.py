"""Ribs: how an extension declares what it contributes. The built-in tools are declared this way too."""

import inspect
import sys
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from keelson_mcp.contract.code_checks import Diagnostic, SourceFile
from keelson_mcp.contract.context import RibContext as RibContext
from keelson_mcp.contract.declaration import Declaration
from keelson_mcp.contract.grammar import Grammar, TaggedFile
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.manifest import (
    TAGS_BOUNDS,
    BlockAction,
    BlockEntry,
    CheckEntry,
    LanguageEntry,
    Manifest,
    Needs,
    Region,
    SnapshotEntry,
    Surface,
    tags_hook,
)
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Bounds, Capability, Trait, only_reads

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])
POLICY_SECONDS = 10


class Options(TypedDict, total=False):
    capabilities: Iterable[Capability]
    """Adds `execute` or `network` to `read`, and to `write` unless the tool is read-only."""
    timeout: float
    """In seconds."""
    max_output: int
    """In bytes."""
    operator_only: bool
    """Only the CLI and the viewer can call it."""
    unrecorded: Iterable[str]
    """Arguments whose values stay out of the ledger."""
    traits: Iterable[Trait]
    """For built-in tools only. The host refuses any other rib that declares one."""


@dataclass(frozen=True)
class ProposedCall:
    """A call that a policy is asked to check."""

    tool: str
    arguments: Json
    capabilities: list[Capability]


@dataclass(frozen=True)
class Verdict:
    decision: Literal["allow", "deny", "ask"]
    reason: str = ""


@dataclass(frozen=True)
class RunEvent:
    """Something that happened in a workflow's run."""

    run: str
    workflow: str
    seq: int
    at: float
    type: str
    node: str | None
    data: Json


@dataclass(frozen=True)
class AuthStatus:
    ok: bool
    detail: str = ""


class Rib:
    """One extension. Its `workflows/` and `docs/` folders are next to the module that creates it."""

    def __init__(self, id: str, *, title: str | None = None, sandbox: Needs | None = None) -> None:
        self.id = id
        self.title = title or id
        self.tools: dict[str, Declaration] = {}
        self.hooks: dict[str, Declaration] = {}
        self._needs = sandbox or Needs()
        self._blocks: dict[str, BlockEntry] = {}
        self._snapshots: dict[str, SnapshotEntry] = {}
        self._surfaces: dict[str, Surface] = {}
        self._policies: dict[str, tuple[str, ...]] = {}
        self._checks: dict[str, CheckEntry] = {}
        self._languages: dict[str, LanguageEntry] = {}
        caller_globals = sys._getframe(1).f_globals
        # A top-level module has no folder of its own: other packages are next to it.
        self.folder = Path(caller_globals["__file__"]).parent if caller_globals.get("__package__") else None

    def _add(self, table: dict[str, Any], kind: str, name: str, value: object) -> None:
        if name in table:
            raise Refusal("bad_rib", f"The rib {self.id!r} declares the {kind} {name!r} twice.")
        table[name] = value

    def _declaration(
        self,
        function: Handler,
        name: str,
        read_only: bool,
        options: Options,
        title: str | None = None,
        consequence: str | None = None,
    ) -> Declaration:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"{name!r} is declared with the unknown option {min(unknown)!r}")
        if not bool(inspect.iscoroutinefunction(function)):
            raise TypeError(f"{name!r} must be an `async def`")
        base: set[Capability] = {"read"} if read_only else {"read", "write"}
        capabilities = frozenset(base.union(options.get("capabilities", ())))
        if read_only and not only_reads(capabilities):
            raise ValueError(f"{name!r} is read-only, so it cannot have the capability write or execute")
        default = Bounds()
        return Declaration(
            function,
            name,
            capabilities,
            Bounds(options.get("timeout", default.seconds), options.get("max_output", default.output_bytes)),
            options.get("operator_only", False),
            tuple(options.get("unrecorded", ())),
            frozenset(options.get("traits", ())),
            title,
            consequence,
        )

    def tool(
        self, *, name: str | None = None, read_only: bool = False, **options: Unpack[Options]
    ) -> Callable[[Handler], Handler]:
        """Declare `async def name(ctx, ...)` as the tool `mcp__<id>__<name>`."""

        def declare(function: Handler) -> Handler:
            own = name or function.__name__
            self._add(self.tools, "tool", own, self._declaration(function, own, read_only, options))
            return function

        return declare

    def _hook(
        self,
        name: str,
        function: Handler,
        timeout: float = Bounds().seconds,
        max_output: int = Bounds().output_bytes,
    ) -> Handler:
        options: Options = {"operator_only": True, "timeout": timeout, "max_output": max_output}
        self._add(self.hooks, "hook", name, self._declaration(function, name, True, options))
        return function

    def block(self, name: str, *, title: str, follows: str | None = None) -> "Block":
        """A read and its actions: tools, routes and the viewer's controls all come from it."""
        self._add(self._blocks, "block", name, entry := BlockEntry(title, follows))
        return Block(self, name, entry)

    def snapshot(self, key: str, *, every: float | None = None) -> Callable[[Handler], Handler]:
        """Declare the composer of a key. While the key is watched, it runs every `every` seconds."""
        self._add(self._snapshots, "snapshot", key, SnapshotEntry(f"compose {key}", every))
        return lambda function: self._hook(f"compose {key}", function)

    def feed(self, key: str, *, workflow: str | None = None, every: float | None = None) -> None:
        """Declare a key with no composer. The rib publishes to it, or each run of its `workflow` does.

        With `every`, the host runs that workflow as it starts, and again that many seconds after each run.
        """
        self._add(self._snapshots, "snapshot", key, SnapshotEntry(None, every, workflow))

    def surface(self, name: str, *regions: "Block | str", title: str) -> None:
        """A page in the viewer, of blocks and snapshot keys."""
        shown = (Region("snapshot", r) if isinstance(r, str) else Region("block", r.name) for r in regions)
        self._add(self._surfaces, "surface", name, Surface(title, tuple(shown)))

    def policy(self, *, tools: Iterable[str] = ()) -> Callable[[Handler], Handler]:
        """Declare `async def name(ctx, call: ProposedCall) -> Verdict`, by default for its own tools."""

        def declare(function: Handler) -> Handler:
            name = f"policy {function.__name__}"
            self._policies[name] = tuple(tools) or (f"mcp__{self.id}__*",)
            return self._hook(name, function, POLICY_SECONDS)

        return declare

    def check(self, *, languages: Iterable[str], hard: bool = False) -> Callable[[Handler], Handler]:
        """Declare `async def name(ctx, file: SourceFile) -> list[Diagnostic]` as the check `<id>.<name>`."""

        def declare(function: Handler) -> Handler:
            hook = f"check {function.__name__}"
            self._add(self._checks, "check", function.__name__, CheckEntry(hook, tuple(languages), hard))
            return self._hook(hook, function)

        return declare

    def language(
        self, name: str, *, suffixes: Iterable[str], grammar: Callable[[], object], tags: str | None = None
    ) -> Grammar:
        """Declare a language by its tree-sitter grammar, for the editor, the index and the checks.

        `tags` is a query that captures each `@definition.KIND` and its `@name`. By default it is the one in
        the grammar's package.
        """
        parser = Grammar(grammar, tags)

        async def syntax(ctx: RibContext, file: SourceFile) -> list[Diagnostic]:
            return parser.errors(file)

        async def tagged(ctx: RibContext, texts: list[str]) -> list[TaggedFile]:
            return list(map(parser.tagged, texts))

        self._add(self._languages, "language", name, LanguageEntry(f"syntax {name}", tuple(suffixes)))
        self._hook(f"syntax {name}", syntax)
        self._hook(tags_hook(name), tagged, TAGS_BOUNDS.seconds, TAGS_BOUNDS.output_bytes)
        return parser

    def auth(self, function: Handler) -> Handler:
        """Declare `async def probe(ctx) -> AuthStatus`, which says whether the rib's credentials work."""
        return self._hook("auth", function, POLICY_SECONDS)

    def on_start(self, function: Handler) -> Handler:
        """Declare a hook that runs before the rib's first call."""
        return self._hook("start", function)

    def on_stop(self, function: Handler) -> Handler:
        """Declare a hook that runs when a started rib is shut down normally."""
        return self._hook("stop", function, 5)

    def on_run(self, function: Handler) -> Handler:
        """Declare `async def name(ctx, event: RunEvent)`, for its workflows' runs and those it starts."""
        return self._hook("run", function)

    def manifest(self) -> Manifest:
        return Manifest(
            self.id,
            self.title,
            self._needs,
            {name: found.describe() for name, found in self.tools.items()},
            {name: found.describe() for name, found in self.hooks.items()},
            self._blocks,
            self._snapshots,
            self._surfaces,
            self._policies,
            {path.name: path.read_text("utf-8-sig") for path in self._files("workflows", ".yaml", ".yml")},
            {path.stem: path.read_text("utf-8-sig") for path in self._files("docs", ".md")},
            self._checks,
            self._languages,
        )

    def _files(self, folder: str, *suffixes: str) -> list[Path]:
        found = (self.folder / folder).glob("*") if self.folder else ()
        return sorted(path for path in found if path.suffix in suffixes)


@dataclass(frozen=True)
class Block:
    rib: Rib
    name: str
    entry: BlockEntry

    @overload
    def read(self, function: Handler, /) -> Handler: ...
    @overload
    def read(self, /, **options: Unpack[Options]) -> Callable[[Handler], Handler]: ...
    def read(self, function: Any = None, /, **options: Unpack[Options]) -> Any:
        """Declare the tool `mcp__<id>__<block>` and `GET /api/b/<id>.<block>`."""

        def declare(function: Handler) -> Handler:
            declared = self.rib._declaration(function, self.name, True, options, self.entry.title)
            self.rib._add(self.rib.tools, "tool", self.name, declared)
            self.entry.read = self.name
            return function

        return declare(function) if function else declare

    def action(
        self, *, title: str = "", consequence: str = "", name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[Handler], Handler]:
        """Declare the tool `mcp__<id>__<block>_<action>` and `POST /api/b/<id>.<block>/<action>`."""

        def declare(function: Handler) -> Handler:
            own = name or function.__name__
            tool = f"{self.name}_{own}"
            declared = self.rib._declaration(function, tool, False, options, title, consequence)
            self.rib._add(self.rib.tools, "tool", tool, declared)
            self.entry.actions[own] = BlockAction(tool, title, consequence)
            return function

        return declare

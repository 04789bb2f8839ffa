"""The host: the core, and the features that are plugged into it."""

import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AsyncExitStack
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Self

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.provider import Effort, Event, Provider, Reply, Request
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call
from keelson_mcp.core import Core, open_core
from keelson_mcp.ledger.verify import verify
from keelson_mcp.projects.detect import find_project
from keelson_mcp.settings.base import check_id
from keelson_mcp.settings.home import Home
from keelson_mcp.settings.loader import parse_config, read_text
from keelson_mcp.snapshots.resources import SnapshotResources
from keelson_mcp.tools.definitions import normalize_definition

if TYPE_CHECKING:
    from keelson_mcp.features.memory.client import EmbeddedMemory

FEATURES = (
    "ribs",
    "servers",
    "agents",
    "admin",
    "workflows",
    "canvas",
    "approvals",
    "chat",
    "discovery",
    "memory",
    "models",
    "code",
    "scripts",
    "schedules",
)
"""The packages of `features/`. Any line may go.

This is the order of their set-up, of the viewer's tabs and of their paragraphs in the handshake.
"""

Folder = str | os.PathLike[str]


class Host:
    """The host of one home, with no transport: `async with Host(home) as host`.

    `ribs` run inside this process, unconfined, so they must be trusted. `env` is given by `serve` and
    `start` alone: its `KEELSON_*` variables override the config.
    """

    core: Core

    def __init__(
        self,
        home: Folder,
        *,
        ribs: Iterable[Rib] = (),
        providers: Iterable[Provider] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self.home = Home.at(home)
        self.persistent = env is not None
        self.env = dict(env or {})
        """Shared with the core, so update it in place."""
        self._ribs = list(ribs)
        self._providers = list(providers)
        self._callers: dict[Path, Caller] = {}

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._boot(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def _boot(self, stack: AsyncExitStack) -> None:
        core = self.core = await open_core(self.home, self.env, self._providers, stack)
        for rib in self._ribs:
            core.add_rib(_checked(rib), stack)
        admin = Rib("host", title="Host")
        try:
            for name in FEATURES:
                setup = import_module(f"keelson_mcp.features.{name}.feature").setup
                if feature := await setup(core, admin, stack):
                    core.features.add(feature)
            core.add_rib(admin, stack, SnapshotResources(core.snapshots, core.redactor, core.approvals))
        finally:  # A boot that fails also stops the features that it has set up.
            for feature in core.features:
                stack.push_async_callback(feature.stop)
        stack.push_async_callback(core.snapshots.close)  # First, or a timer could start a stopped rib again.
        core.start_upkeep(stack)  # It ends before the features do, so no reload reaches a closed one.

    @property
    def busy(self) -> bool:
        """Whether any feature has background work."""
        return any(feature.busy for feature in self.core.features)

    @property
    def has_future_work(self) -> bool:
        """Whether any feature will start work by itself."""
        return any(feature.has_future_work for feature in self.core.features)

    def persist(self, env: Mapping[str, str]) -> None:
        """Continue as if `start` had launched this host in `env`, keeping its sessions. Raises `Refusal`."""
        parse_config(read_text(self.home.config), self.home.config, env)
        self.persistent = True
        self.env.update(env)
        self.core.settings.reload(changed=True)
        for feature in self.core.features:
            feature.env_changed()

    def caller(self, cwd: Folder | None = None) -> Caller:
        """The embedding program, working in `cwd`. It keeps its server processes until the host closes."""
        project = find_project(Path(cwd or os.getcwd()).resolve())
        if project.checkout not in self._callers:
            self._callers[project.checkout] = Caller("embedder", "python", project, os.environ)
        return self._callers[project.checkout]

    async def tools(self, *, cwd: Folder | None = None) -> list[Json]:
        """The MCP definition of every tool."""
        caller = self.caller(cwd)
        await self.core.registry.prefetch(caller)
        return [
            normalize_definition(tool.spec.shown) | {"name": tool.spec.name}
            for tool in self.core.registry.tools(caller)
        ]

    async def call(self, name: str, arguments: Json | None = None, *, cwd: Folder | None = None) -> Json:
        """Call a tool as an agent would. Returns the MCP result, or raises `Refusal`."""
        return await self.core.executor.call(Call(name, arguments or {}, self.caller(cwd)))

    async def turn(
        self,
        prompt: str,
        *,
        provider: str | None = None,
        model: str | None = None,
        system: str | None = None,
        effort: Effort | None = None,
        tools: str | Iterable[str] = (),
        session: str | None = None,
        cwd: Folder | None = None,
        on_event: Callable[[Event], None] | None = None,
    ) -> Reply:
        """Ask a model, which may call the tools that `tools` names or matches. Raises `Refusal`."""
        from keelson_mcp.features.models import api
        from keelson_mcp.features.models.feature import ModelsFeature

        request = Request(
            prompt,
            Call(api.TURN, {}, self.caller(cwd)),
            provider=provider,
            model=model,
            system=system,
            effort=effort,
            session=session,
            allowed_tools=[tools] if isinstance(tools, str) else list(tools),
            labels={"source": "embedder"},
        )
        return await api.ask(
            self.core.executor, self.core.features[ModelsFeature].providers(), request, on_event
        )

    @property
    def memory(self) -> "EmbeddedMemory":
        """`remember`, `recall` and `note`, whose options are the parameters of the memory tools."""
        from keelson_mcp.features.memory.client import EmbeddedMemory
        from keelson_mcp.features.memory.feature import MemoryFeature

        return EmbeddedMemory(self.core.features[MemoryFeature].client, self.caller)

    async def verify_ledger(self) -> Json:
        """Check the whole ledger. Returns a summary, or raises `Refusal` naming the first damaged rows."""
        return await verify(self.core.ledger)


def _checked(rib: Rib) -> Rib:
    try:
        check_id(rib.id)
    except ValueError as error:
        raise Refusal("bad_rib", f"A rib cannot be used: {error}.") from None
    rib.manifest().check()
    return rib

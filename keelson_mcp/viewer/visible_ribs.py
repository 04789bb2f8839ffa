"""The ribs as one caller may see them: surfaces, blocks and keys, and whether their credentials work."""

import asyncio
import time
from dataclasses import asdict, dataclass

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Spec
from keelson_mcp.features.ribs.feature import RibsFeature
from keelson_mcp.snapshots.keys import reading, rib_of
from keelson_mcp.tools.rib_auth import probe_auth
from keelson_mcp.tools.rib_source import RibSource
from keelson_mcp.transports.session.shared import SessionShared

AUTH_WAIT_SECONDS = 2.0
AUTH_CACHE_SECONDS = 30.0


@dataclass(frozen=True)
class BlockEndpoint:
    """A block's read, or one of its actions."""

    rib: str
    block: str
    action: str | None
    spec: Spec

    @property
    def name(self) -> str:
        return f"{self.rib}.{self.block}" + (f"/{self.action}" if self.action else "")

    @property
    def schema(self) -> Json:
        schema = self.spec.definition.get("inputSchema")
        return schema if isinstance(schema, dict) else {"type": "object"}


class VisibleRibs:
    def __init__(self, shared: SessionShared) -> None:
        self._core = shared.core
        self._tasks = shared.tasks
        self._probes: dict[RibSource, tuple[float, asyncio.Task[Json]]] = {}

    def endpoints(self, caller: Caller) -> dict[str, BlockEndpoint]:
        registry, found = self._core.registry, []
        for id, rib in registry.ribs().items():
            tools = rib.listing(caller).tools
            for name, block in rib.manifest.blocks.items():
                functions = {None: block.read} | {own: action.tool for own, action in block.actions.items()}
                found += [
                    BlockEndpoint(id, name, action, tools[rib.names[tool]].spec)
                    for action, tool in functions.items()
                    if tool
                ]
        return {each.name: each for each in found if caller.is_operator or registry.lists(each.spec, caller)}

    def endpoint(self, name: str, caller: Caller) -> BlockEndpoint:
        if name not in (endpoints := self.endpoints(caller)):
            remedy = nearest(name, endpoints) or "/api/ribs lists the blocks and their actions."
            raise Refusal("unknown_block", f"There is no block or action {name[:200]!r}.", remedy)
        return endpoints[name]

    async def ribs(self, caller: Caller) -> list[Json]:
        registry = self._core.registry
        sources, installed = registry.ribs(), {about["id"]: about for about in self._installed(caller)}
        endpoints, keys = self.endpoints(caller), self._core.snapshots.keys(caller)
        ids = [id for id in sorted({*sources, *installed}) if registry.lists(reading(id), caller)]
        auth = await self._auth([sources[id] for id in ids if id in sources], caller)
        described = []
        for id in ids:
            own = [key for key in keys if rib_of(key) == id]
            blank = {"id": id, "title": id, "version": None, "state": "built-in", "error": None}
            parts = _parts(sources[id], endpoints, own) if id in sources else {"surfaces": {}, "blocks": {}}
            about = {name: value for name, value in installed.get(id, {}).items() if name in blank}
            described.append(blank | about | parts | {"auth": auth.get(id), "snapshots": own})
        return self._core.redactor.results.definition(described)

    def _installed(self, caller: Caller) -> list[Json]:
        """The `id`, `title`, `version`, `state` and `error` of each installed rib, even a broken one."""
        feature = self._core.features.get(RibsFeature)
        return feature.ribs.describe(caller) if feature else []

    async def _auth(self, ribs: list[RibSource], caller: Caller) -> dict[str, Json]:
        """A slow probe keeps running, and a later request gets its answer."""
        now = time.monotonic()
        self._probes = {rib: kept for rib, kept in self._probes.items() if now - kept[0] < AUTH_CACHE_SECONDS}
        for rib in ribs:
            if "auth" in rib.manifest.hooks and rib not in self._probes:
                self._probes[rib] = now, self._tasks.start(self._probe(rib, caller))
        probes = {rib.id: self._probes[rib] for rib in ribs if rib in self._probes}
        if pending := {task: began for began, task in probes.values() if not task.done()}:
            await asyncio.wait(pending, timeout=max(pending.values()) + AUTH_WAIT_SECONDS - now)
        waiting = {"ok": None, "detail": "It has not answered yet."}
        return {id: task.result() if task.done() else waiting for id, (_, task) in probes.items()}

    async def _probe(self, rib: RibSource, caller: Caller) -> Json:
        return asdict(await probe_auth(rib, self._core.executor, caller.env))


def _parts(rib: RibSource, endpoints: dict[str, BlockEndpoint], keys: list[str]) -> Json:
    """A rib's title, and the blocks and surfaces that the caller may see."""
    blocks = {}
    for name, block in rib.manifest.blocks.items():
        read = endpoints.get(f"{rib.id}.{name}")
        actions = {
            own: {"title": action.title, "consequence": action.consequence, "schema": found.schema}
            for own, action in block.actions.items()
            if (found := endpoints.get(f"{rib.id}.{name}/{own}"))
        }
        if read or actions:
            blocks[name] = {
                "title": block.title,
                "follows": block.follows if block.follows in keys else None,
                "read": read and {"schema": read.schema},
                "actions": actions,
            }
    surfaces = {}
    for name, surface in rib.manifest.surfaces.items():
        shown = (r for r in surface.regions if r.name in (blocks if r.kind == "block" else keys))
        if regions := [{"kind": region.kind, "name": region.name} for region in shown]:
            surfaces[name] = {"title": surface.title, "regions": regions}
    return {"title": rib.manifest.title, "surfaces": surfaces, "blocks": blocks}

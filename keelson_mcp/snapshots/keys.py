"""The snapshot keys of all ribs: who may see them, and how they are read, watched and published.

A key costs nothing until it is first used.
"""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

import anyio

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Bounds, Call, Spec
from keelson_mcp.snapshots.frame import Frame
from keelson_mcp.snapshots.watched_key import Slot
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.executor import Executor
from keelson_mcp.tools.registry import Registry
from keelson_mcp.tools.rib_services import RibServices, Serving
from keelson_mcp.tools.rib_source import RibSource

MAX_UNDECLARED_KEYS = 64
"""How many keys a rib may publish to besides those that it declares."""
RECOMPOSE_WAIT_SECONDS = 5.0
"""How long a rib waits for a recompose. A slow composer must not make an action time out."""


def rib_of(key: str) -> str:
    return key.removeprefix("rib:").partition(":")[0]


def reading(id: str) -> Spec:
    """The spec for reading a rib's snapshots. Config patterns match it as they do a server's resources."""
    return Spec(f"mcp__{id}__resources/read", {"name": "resources/read"}, frozenset(["read"]), Bounds())


class Snapshots:
    def __init__(self, registry: Registry, executor: Executor) -> None:
        self._registry = registry
        self._executor = executor
        self._tasks = Tasks()
        self._slots: dict[str, Slot] = {}
        self._unsubscribe = registry.changed.subscribe(self._follow_ribs)

    async def close(self) -> None:
        self._unsubscribe()
        slots, self._slots = self._slots, {}
        for slot in slots.values():
            slot.watchers.clear()
            slot.set_source(None)
        await self._tasks.close()

    def keys(self, caller: Caller) -> list[str]:
        """The declared and published keys that the caller may see."""
        declared = (key for rib in self._registry.ribs().values() for key in _declared(rib))
        return [key for key in sorted({*declared, *self._slots}) if self.shows(key, caller)]

    def shows(self, key: str, caller: Caller) -> bool:
        """Whether the caller may see a key. One that only operator blocks follow is for the operator only."""
        rib = self._registry.ribs().get(rib_of(key))
        if rib is None or not (key in _declared(rib) or self.latest(key).composed_at):
            return False
        if caller.is_operator:
            return True
        manifest = rib.manifest
        reads = [manifest.tools[b.read] for b in manifest.blocks.values() if b.follows == key and b.read]
        private = bool(reads) and all(read.operator_only for read in reads)
        return not private and self._registry.lists(reading(rib.id), caller)

    def require(self, key: str, caller: Caller) -> None:
        if not self.shows(key, caller):
            remedy = nearest(key, self.keys(caller)) or "`resources/list` and /api/snapshots have the keys."
            raise Refusal("unknown_snapshot", f"There is no snapshot {key[:200]!r}.", remedy)

    def latest(self, key: str) -> Frame:
        """The current frame, without running the composer."""
        return self._slots[key].frame if key in self._slots else Frame(key)

    async def read(self, key: str, caller: Caller) -> Frame:
        """The frame, composed first if it is missing or due."""
        self.require(key, caller)
        slot = self._slot(key)
        await slot.refresh(caller.env)
        return slot.frame

    def watch(self, key: str, caller: Caller, changed: Callable[[], object]) -> Callable[[], None]:
        """Call `changed` for each new frame, until the returned function is called. It must not raise.

        It receives no data, so nothing queues up for a slow watcher.
        """
        self.require(key, caller)
        slot = self._slot(key)
        slot.watchers[changed] = caller.env
        slot.update_schedule()

        def stop() -> None:
            slot.watchers.pop(changed, None)
            slot.update_schedule()

        return stop

    def publish(self, key: str, data: object) -> None:
        """Publish JSON. If it is invalid, raise `Refusal` and keep the last frame."""
        slot = self._slot(key)
        known = self.latest(key).composed_at
        try:
            slot.publish(data)
        except Refusal:
            if not known and slot.source and key not in _declared(slot.source) and not slot.watchers:
                del self._slots[key]
            raise
        if not known and slot.source and key not in _declared(slot.source):
            self._registry.changed.fire()

    def fail(self, key: str, error: str) -> None:
        """Mark a frame stale, because whatever feeds it has failed."""
        self._slot(key).fail(error)

    def recompose(self, key: str, call: Call | None = None) -> asyncio.Event:
        """Run a key's composer again. The event is set when it ends, or at once if a composer is asking."""
        slot = self._slot(key)
        if slot.entry.hook is None:
            raise Refusal("no_composer", f"The snapshot {key} has no composer.", "Publish its frames.")
        env: Mapping[str, str] = call.caller.env if call else next(iter(slot.watchers.values()), {})
        for asker, other in self._slots.items():
            if call and other.running and other.running.trace == call.trace:
                # Avoid a deadlock between composers, and an endless loop of requests.
                if (causes := (*other.running.causes, asker)).count(key) < 2:
                    slot.request_run(env, causes)
                (at_once := asyncio.Event()).set()
                return at_once
        return slot.request_run(env).ended

    def _slot(self, key: str) -> Slot:
        rib = self._registry.ribs().get(rib_of(key))
        if rib is None or not rib.manifest.owns(key):
            raise Refusal("unknown_snapshot", f"No rib owns the key {key[:200]!r}.")
        if key not in self._slots:
            undeclared = {other for other in (key, *self._slots) if rib_of(other) == rib.id} - _declared(rib)
            if key in undeclared and len(undeclared) > MAX_UNDECLARED_KEYS:
                message = f"The rib {rib.id} has {MAX_UNDECLARED_KEYS} keys that it does not declare."
                raise Refusal("too_many_keys", message, "Publish to one of those.")
            self._slots[key] = Slot(key, rib, self._executor, self._tasks)
        return self._slots[key]

    def _follow_ribs(self) -> None:
        ribs = self._registry.ribs()
        for key, slot in list(self._slots.items()):
            if (rib := ribs.get(rib_of(key))) is not slot.source:
                slot.set_source(rib)
                if not slot.watchers:
                    del self._slots[key]

    def provide(self, services: RibServices) -> None:
        """Let each rib use its own keys."""

        def own(call: Call, key: str) -> str:
            rib = self._registry.ribs().get(id := call.caller.name)
            if rib is None or not rib.manifest.owns(key):
                remedy = f"Its keys are rib:{id} and rib:{id}:NAME, of letters, digits and _.:-"
                raise Refusal("denied", f"The rib {id} does not own the key {key[:200]!r}.", remedy)
            return key

        @services.provide
        async def publish(call: Serving, /, key: str, value: Any) -> None:
            self.publish(own(call, key), value)

        @services.provide
        async def recompose(call: Serving, /, key: str, wait: bool = True) -> None:
            composed = self.recompose(own(call, key), call)
            if wait:
                with anyio.move_on_after(RECOMPOSE_WAIT_SECONDS):
                    await composed.wait()

        @services.provide
        async def snapshot(call: Serving, /, key: str) -> Any:
            return self.latest(own(call, key)).data


def _declared(rib: RibSource) -> set[str]:
    manifest = rib.manifest
    return {*manifest.snapshots, *(block.follows for block in manifest.blocks.values() if block.follows)}

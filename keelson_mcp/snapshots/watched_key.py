"""One key: its latest frame, who watches it, and when its composer runs."""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.manifest import SnapshotEntry
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.snapshots.frame import Frame
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.block_provenance import value_of
from keelson_mcp.tools.executor import Executor, new_trace
from keelson_mcp.tools.rib_source import RibSource

RETRY_SECONDS = 1.0
"""After this long, a read tries a composer that failed again."""
_FEED = SnapshotEntry(None)


@dataclass(frozen=True)
class ComposerRun:
    """One run of a composer, shared by everyone who requested it before it began."""

    env: Mapping[str, str] = field(repr=False)
    """The first requester's environment, which the vault uses to find the keyring."""
    causes: tuple[str, ...]
    """The chain of keys whose composers requested this run."""
    trace: str = field(default_factory=new_trace)
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Slot:
    def __init__(self, key: str, source: RibSource, executor: Executor, tasks: Tasks) -> None:
        self.frame = Frame(key)
        self.source: RibSource | None = source
        self.running: ComposerRun | None = None
        self.watchers: dict[Callable[[], object], Mapping[str, str]] = {}
        self._executor = executor
        self._tasks = tasks
        self._next: ComposerRun | None = None
        self._composer: asyncio.Task[None] | None = None
        self._cadence: asyncio.Task[None] | None = None
        self._last_run = -math.inf

    @property
    def entry(self) -> SnapshotEntry:
        return self.source.manifest.snapshots.get(self.frame.key, _FEED) if self.source else _FEED

    def publish(self, data: object) -> None:
        self._show(self.frame.with_data(data, self._executor.redactor.results))

    def fail(self, error: str) -> None:
        self._show(self.frame.with_error(error, self._executor.redactor.results))

    def _show(self, frame: Frame) -> None:
        if frame is not self.frame:
            self.frame = frame
            for watcher in list(self.watchers):
                watcher()

    def request_run(self, env: Mapping[str, str], causes: tuple[str, ...] = ()) -> ComposerRun:
        """Request a run. One already under way may have read stale inputs, so it does not count."""
        self._next = run = self._next or ComposerRun(env, causes)
        self._composer = self._composer or self._tasks.start(self._compose())
        return run

    async def refresh(self, env: Mapping[str, str]) -> None:
        """Compose if the frame is missing, is older than its cadence, or failed a while ago."""
        lifetime = min(self.entry.every or math.inf, RETRY_SECONDS if self.frame.error else math.inf)
        if self.entry.hook and time.monotonic() - self._last_run >= lifetime:
            await (self.running or self.request_run(env)).ended.wait()

    async def _compose(self) -> None:
        while run := self._next:
            self.running, self._next = run, None
            assert self.source and self.entry.hook
            tool = self.source.hook(self.entry.hook)
            call = Call(tool.spec.name, {}, Caller("host", "snapshots", None, run.env), trace=run.trace)
            try:
                self.publish(value_of(await self._executor.call(call, tool)))
            except (Refusal, RpcError) as error:
                self.fail(str(error))
            self.running, self._last_run = None, time.monotonic()
            run.ended.set()
        self._composer = None

    def update_schedule(self) -> None:
        """Start or stop the periodic runs, so that they run only while the key is watched."""
        if self.watchers and self.entry.hook:
            self._cadence = self._cadence or self._tasks.start(self._keep_cadence())
        elif self._cadence:
            self._cadence.cancel()
            self._cadence = None

    async def _keep_cadence(self) -> None:
        while True:
            await self.refresh(next(iter(self.watchers.values())))
            if self.entry.every is None:
                return
            await asyncio.sleep(self._last_run + self.entry.every - time.monotonic())

    def set_source(self, source: RibSource | None) -> None:
        """Reset the frame after the rib was removed or replaced. The watchers stay."""
        for task in filter(None, (self._composer, self._cadence)):
            task.cancel()
        for run in filter(None, (self.running, self._next)):
            run.ended.set()
        self._composer = self._cadence = self.running = self._next = None
        self.source, self._last_run = source, -math.inf
        self._show(Frame(self.frame.key, self.frame.version + 1))
        self.update_schedule()

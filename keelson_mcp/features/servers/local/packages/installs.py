"""Records which version of its package each server runs, and switches between versions.

A package is fetched in `packages/ID/NAME`, which no server can reach. It is then moved into the server's
private home, and a link stays behind, for the paths that the install wrote into files. It is installed once
its row is in the database. Anything else under `packages/ID` is a leftover, and is deleted.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import apsw

from keelson_mcp.contract.caller import Channel
from keelson_mcp.contract.json import decode, encode
from keelson_mcp.contract.progress import WAITING
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.servers.local.child import ChildTarget
from keelson_mcp.features.servers.local.packages import files
from keelson_mcp.features.servers.local.packages.command_line import PackageRequest
from keelson_mcp.features.servers.local.packages.fetch import fetch
from keelson_mcp.guardian import Process
from keelson_mcp.settings.home import Home
from keelson_mcp.system.tasks import Tasks, finish_in_thread

DRAIN_SECONDS = 60
"""How long a change of version waits for the calls in flight."""


@dataclass(frozen=True)
class Install:
    request: str
    """The digest of what was asked for."""
    folder: str
    """Its name in the private home."""
    versions: Mapping[str, str]
    program: str | None


@dataclass(frozen=True)
class InstallChange:
    old: Install | None
    new: Install
    carried: list[str]


@dataclass
class _PackageState:
    """One server's package."""

    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    files_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held to start a process, and while the server's files change folders."""
    running: set[Process] = field(default_factory=set)
    fetches: dict[str, asyncio.Task[InstallChange]] = field(default_factory=dict)
    progress_channels: list[Channel] = field(default_factory=list)


class Installs:
    def __init__(self, database: apsw.Connection, home: Home) -> None:
        self._database, self._home = database, home
        self._states: defaultdict[str, _PackageState] = defaultdict(_PackageState)
        self._tasks = Tasks()

    async def close(self) -> None:
        await self._tasks.close()

    def current(self, id: str) -> Install | None:
        body = self._database.execute("SELECT body FROM packages WHERE server = ?", (id,)).get
        install = Install(**decode(body)) if body else None
        return install if install and files.is_folder(self._home.server_home(id) / install.folder) else None

    async def start(
        self, child: ChildTarget, request: PackageRequest, spawn: Callable[[Install], Awaitable[Process]]
    ) -> Process:
        """Start the installed version, fetching one first if there is none. Callers share that fetch."""
        state, digest = self._states[child.id], request.digest
        while True:
            async with state.files_lock:
                if (install := self.current(child.id)) and install.request == digest:
                    process = await spawn(install)
                    state.running.add(process)
                    process.ended.add_done_callback(lambda _: state.running.discard(process))  # noqa: B023
                    return process
            if digest not in state.fetches:
                state.fetches[digest] = self._tasks.start(self._install_first(child, request))
            with self._reporting_progress(state):
                await asyncio.shield(state.fetches[digest])

    async def _install_first(self, child: ChildTarget, request: PackageRequest) -> InstallChange:
        state = self._states[child.id]
        try:
            async with state.changing:
                if (install := self.current(child.id)) and install.request == request.digest:
                    return InstallChange(install, install, [])  # An update got there first.
                return await self._change(child, request)
        finally:
            del state.fetches[request.digest]

    async def update(
        self,
        child: ChildTarget,
        request: PackageRequest,
        stop_idle: Callable[[], None],
        trial: Callable[[Install], Awaitable[None]],
    ) -> InstallChange:
        """Fetch afresh. `stop_idle` asks the running processes to end, and `trial` may refuse the result."""
        state = self._states[child.id]
        with self._reporting_progress(state):
            async with state.changing:
                return await self._change(child, request, stop_idle, trial)

    async def _change(
        self,
        child: ChildTarget,
        request: PackageRequest,
        stop_idle: Callable[[], None] = lambda: None,
        trial: Callable[[Install], Awaitable[None]] | None = None,
    ) -> InstallChange:
        id, state, steps = child.id, self._states[child.id], itertools.count(1)
        name, private = f".package-{secrets.token_hex(4)}", self._home.server_home(id)
        stage = self._stages(id) / name

        def report(message: str) -> None:
            params = {"progress": next(steps), "message": message}
            for channel in state.progress_channels:
                channel.notify("notifications/progress", params)

        try:
            if not (old := self.current(id)):
                # Without a row nothing says whose data is in an earlier folder, so only its link goes.
                await finish_in_thread(files.remove, self._stages(id))
            fetched = await fetch(child, request, stage, report)
            new = Install(request.digest, name, fetched.versions, fetched.program)
            shipped = await finish_in_thread(files.inventory, stage / "package")
            async with self._stopped(id, stop_idle):
                carried = []
                if old:
                    written = private / old.folder, self._shipped(id), stage / "package"
                    carried = await finish_in_thread(files.carry, *written)
                await finish_in_thread(_place, stage, private / name)
                if trial:
                    await trial(new)
                row = (id, encode(vars(new)), encode(shipped))
                self._database.execute("INSERT OR REPLACE INTO packages VALUES (?, ?, ?)", row)
            return InstallChange(old, new, carried)
        except (OSError, apsw.Error, RecursionError) as error:
            message = f"The package of {id} could not be put in place: {error}."
            raise Refusal("fetch_failed", message, f"Fix that, and run `keelson-mcp update {id}`.") from None
        finally:
            kept = self.current(id)
            await finish_in_thread(_remove_leftovers, self._stages(id), private, kept.folder if kept else "")

    def _stages(self, id: str) -> Path:
        return self._home.root / "packages" / id

    def _shipped(self, id: str) -> dict[str, str]:
        return dict(decode(self._database.execute("SELECT files FROM packages WHERE server = ?", (id,)).get))

    @contextlib.asynccontextmanager
    async def _stopped(self, id: str, stop_idle: Callable[[], None]) -> AsyncIterator[None]:
        """No process of the server runs meanwhile, so none writes to a folder that was already copied."""
        state = self._states[id]
        async with state.files_lock:
            try:
                async with asyncio.timeout(DRAIN_SECONDS):
                    while state.running:
                        stop_idle()
                        await asyncio.wait([process.ended for process in state.running], timeout=0.5)
            except TimeoutError:
                message = (
                    f"The version of {id} cannot change, as it was still in use after {DRAIN_SECONDS} s."
                )
                remedy = f"Try again once it is idle, or after `keelson-mcp restart {id}`."
                raise Refusal("server_busy", message, remedy) from None
            yield

    @contextlib.contextmanager
    def _reporting_progress(self, state: _PackageState) -> Iterator[None]:
        state.progress_channels.append(channel := WAITING.get())
        try:
            yield
        finally:
            state.progress_channels = [other for other in state.progress_channels if other is not channel]


def _place(stage: Path, folder: Path) -> None:
    """Move the package, and what its install scripts left in their home, such as a browser."""
    private = folder.parent
    private.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.remove(stage / "tmp")
    (stage / "package").rename(folder)
    files.merge(stage, private)
    files.remove(stage)
    stage.mkdir(mode=0o700)
    (stage / "package").symlink_to(os.path.relpath(folder, stage))


def _remove_leftovers(stages: Path, private: Path, kept: str) -> None:
    for stage in stages.glob(".package-*"):
        if stage.name != kept:
            files.remove(private / stage.name)
            files.remove(stage)

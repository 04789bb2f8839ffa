"""Which version of its package each server runs, and the change from one to the next.

A package is fetched in `packages/ID/NAME`, which no server can reach. It is then moved into the server's
private home, and a link stays behind, for the paths that the install wrote into files. It counts once its
row is in the database; whatever else is found under `packages/ID` is left over, and is swept away.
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
from typing import TypeVar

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
from keelson_mcp.system.tasks import Tasks

T = TypeVar("T")

PATIENCE_SECONDS = 60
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
class _Slot:
    """One server's package."""

    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    gate: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held to start a process, and while the server's files change folders."""
    running: set[Process] = field(default_factory=set)
    fetches: dict[str, asyncio.Task[InstallChange]] = field(default_factory=dict)
    audience: list[Channel] = field(default_factory=list)


class Installs:
    def __init__(self, database: apsw.Connection, home: Home) -> None:
        self._database, self._home = database, home
        self._slots: defaultdict[str, _Slot] = defaultdict(_Slot)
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
        """Start the version that there is, after a fetch if there is none. Callers share that fetch."""
        slot, digest = self._slots[child.id], request.digest
        while True:
            async with slot.gate:
                if (install := self.current(child.id)) and install.request == digest:
                    process = await spawn(install)
                    slot.running.add(process)
                    process.ended.add_done_callback(lambda _: slot.running.discard(process))  # noqa: B023
                    return process
            if digest not in slot.fetches:
                slot.fetches[digest] = self._tasks.start(self._first(child, request))
            with self._listening(slot):
                await asyncio.shield(slot.fetches[digest])

    async def _first(self, child: ChildTarget, request: PackageRequest) -> InstallChange:
        slot = self._slots[child.id]
        try:
            async with slot.changing:
                if (install := self.current(child.id)) and install.request == request.digest:
                    return InstallChange(install, install, [])  # An update got there first.
                return await self._change(child, request)
        finally:
            del slot.fetches[request.digest]

    async def update(
        self,
        child: ChildTarget,
        request: PackageRequest,
        wind_down: Callable[[], None],
        trial: Callable[[Install], Awaitable[None]],
    ) -> InstallChange:
        """Fetch afresh. `wind_down` asks the running processes to end, and `trial` may refuse the result."""
        slot = self._slots[child.id]
        with self._listening(slot):
            async with slot.changing:
                return await self._change(child, request, wind_down, trial)

    async def _change(
        self,
        child: ChildTarget,
        request: PackageRequest,
        wind_down: Callable[[], None] = lambda: None,
        trial: Callable[[Install], Awaitable[None]] | None = None,
    ) -> InstallChange:
        id, slot, steps = child.id, self._slots[child.id], itertools.count(1)
        name, private = f".package-{secrets.token_hex(4)}", self._home.server_home(id)
        stage = self._stages(id) / name

        def report(message: str) -> None:
            params = {"progress": next(steps), "message": message}
            for channel in slot.audience:
                channel.notify("notifications/progress", params)

        try:
            if not (old := self.current(id)):
                # Without a row nothing says whose data is in an earlier folder, so only its link goes.
                await to_completion(files.remove, self._stages(id))
            fetched = await fetch(child, request, stage, report)
            new = Install(request.digest, name, fetched.versions, fetched.program)
            shipped = await to_completion(files.inventory, stage / "package")
            async with self._stopped(id, wind_down):
                carried = []
                if old:
                    written = private / old.folder, self._shipped(id), stage / "package"
                    carried = await to_completion(files.carry, *written)
                await to_completion(_place, stage, private / name)
                if trial:
                    await trial(new)
                row = (id, encode(vars(new)), encode(shipped))
                self._database.execute("INSERT OR REPLACE INTO packages VALUES (?, ?, ?)", row)
            return InstallChange(old, new, carried)
        except (OSError, apsw.Error, RecursionError) as error:
            message = f"The package of {id} could not be put in place: {error}."
            raise Refusal("fetch_failed", message, f"Fix that, and run `keelson-mcp update {id}`.") from None
        finally:
            await to_completion(
                _sweep, self._stages(id), private, kept.folder if (kept := self.current(id)) else ""
            )

    def _stages(self, id: str) -> Path:
        return self._home.root / "packages" / id

    def _shipped(self, id: str) -> dict[str, str]:
        return dict(decode(self._database.execute("SELECT files FROM packages WHERE server = ?", (id,)).get))

    @contextlib.asynccontextmanager
    async def _stopped(self, id: str, wind_down: Callable[[], None]) -> AsyncIterator[None]:
        """No process of the server runs meanwhile, so none writes to a folder that was already copied."""
        slot = self._slots[id]
        async with slot.gate:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS):
                    while slot.running:
                        wind_down()
                        await asyncio.wait([process.ended for process in slot.running], timeout=0.5)
            except TimeoutError:
                message = (
                    f"The version of {id} cannot change, as it was still in use after {PATIENCE_SECONDS} s."
                )
                remedy = f"Try again once it is idle, or after `keelson-mcp restart {id}`."
                raise Refusal("server_busy", message, remedy) from None
            yield

    @contextlib.contextmanager
    def _listening(self, slot: _Slot) -> Iterator[None]:
        slot.audience.append(channel := WAITING.get())
        try:
            yield
        finally:
            slot.audience = [other for other in slot.audience if other is not channel]


async def to_completion(work: Callable[..., T], *arguments: object) -> T:
    """In a thread, and to its end even if cancelled: the sweep that follows must not race with it."""
    done = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(done)
    finally:
        await asyncio.wait([done])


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


def _sweep(stages: Path, private: Path, kept: str) -> None:
    for stage in stages.glob(".package-*"):
        if stage.name != kept:
            files.remove(private / stage.name)
            files.remove(stage)

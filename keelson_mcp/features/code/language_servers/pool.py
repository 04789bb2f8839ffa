"""Starts a language server on first use, gives it to one call at a time, and stops it when idle."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.code.files.listing import INSTALLED
from keelson_mcp.code.languages import language_of
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.connection import failed
from keelson_mcp.features.code.language_servers.installed import Program
from keelson_mcp.features.code.language_servers.session import DiskState, Session
from keelson_mcp.features.code.project_programs import ProjectPrograms
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.system.tasks import Tasks

SECONDS = 120.0
"""To load a project, and again to answer."""
IDLE_SECONDS = 600.0
MOST_IDLE = 4
_NOT_SOURCES = INSTALLED | {"__pycache__"}
_MOST_FILES = 200_000
"""An ignored folder of data may hold millions."""

logger = logging.getLogger(__name__)

ReadTexts = Callable[[Collection[str]], Awaitable[Mapping[str, str]]]


@dataclass
class _Slot:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    session: Session | None = None
    closing: contextlib.AsyncExitStack = field(default_factory=contextlib.AsyncExitStack)
    users: int = 0
    expiry: asyncio.TimerHandle | None = None

    async def stop(self) -> None:
        self.session = None
        await self.closing.aclose()


class LanguageServers:
    def __init__(self) -> None:
        self._slots: dict[str, _Slot] = {}
        """The one used last comes last."""
        self._tasks = Tasks()

    async def close(self) -> None:
        for slot in list(self._slots.values()):
            if slot.expiry:
                slot.expiry.cancel()
            await slot.stop()
        await self._tasks.close()

    @contextlib.asynccontextmanager
    async def use(
        self,
        programs: ProjectPrograms,
        program: Program,
        digests: Mapping[str, bytes | None],
        read: ReadTexts,
    ) -> AsyncIterator[Session]:
        """A session that knows the files as `digests` has them. A server's errors become refusals."""
        stamps = await asyncio.to_thread(_stamps, programs.workspace.root, program, digests)
        state = DiskState(digests, stamps)
        place = programs.workspace.place
        key = repr((program.argv, program.folder, program.env, place.read, place.write))
        async with self._slot(key) as slot:
            is_loading = False
            try:
                async with asyncio.timeout(SECONDS):
                    session = await _current(slot, programs, program, state, read)
                    is_loading = True
                    await session.loaded()
                    is_loading = False
                async with asyncio.timeout(SECONDS):
                    yield session
            except TimeoutError:
                if is_loading:
                    message = f"{program.name} is still loading the project after {SECONDS:g} s."
                    raise Refusal("language_server_failed", message, "Call again later.") from None
                await slot.stop()
                raise failed(f"{program.name} gave no answer in {SECONDS:g} s, and was stopped.") from None
            except RpcError as error:
                message = f"{program.name} failed: {error.message.strip()[:400]}"
                if slot.session and (warning := slot.session.server.warning):
                    message += f"\nThe server warns: {warning}"
                    await slot.stop()  # A new one will see the packages that the caller now installs.
                raise failed(message) from None
            except (LookupError, TypeError, AttributeError) as error:
                logger.exception("an answer of %s could not be used", program.name)
                await slot.stop()
                raise failed(f"{program.name} gave an answer that cannot be used ({error!r}).") from error

    @contextlib.asynccontextmanager
    async def _slot(self, key: str) -> AsyncIterator[_Slot]:
        slot = self._slots[key] = self._slots.pop(key, _Slot())
        if slot.expiry:
            slot.expiry.cancel()
        slot.users += 1
        try:
            async with slot.lock:
                yield slot
        finally:
            slot.users -= 1
            if not slot.users:
                slot.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire, key)
            for oldest in [key for key, each in self._slots.items() if not each.users][:-MOST_IDLE]:
                self._expire(oldest)

    def _expire(self, key: str) -> None:
        if (slot := self._slots.pop(key)).expiry:
            slot.expiry.cancel()
        self._tasks.start(slot.stop())


async def _current(
    slot: _Slot, programs: ProjectPrograms, program: Program, state: DiskState, read: ReadTexts
) -> Session:
    if slot.session and (outdated := slot.session.outdated(state)) is not None:
        slot.session.catch_up(state, await read(outdated))
        return slot.session
    await slot.stop()
    slot.session = await slot.closing.enter_async_context(Session.open(programs, program, state))
    return slot.session


def _stamps(root: Path, program: Program, digests: Mapping[str, bytes | None]) -> dict[Path, int]:
    stamps = {}
    for path in (*program.watched, *_unindexed(root, digests)):
        with contextlib.suppress(OSError):
            stamps[path] = path.stat().st_ctime_ns
    return stamps


def _unindexed(root: Path, digests: Mapping[str, bytes | None]) -> Iterator[Path]:
    """The source files that a server may read and the index does not, such as generated and ignored ones."""
    suffixes = tuple({s for each in set(map(language_of, digests)) if each for s in each.suffixes})
    seen = 0
    for folder, folders, names in os.walk(root):
        is_cache = "CACHEDIR.TAG" in names or "pyvenv.cfg" in names
        folders[:] = (name for name in folders if not (is_cache or name[0] == "." or name in _NOT_SOURCES))
        prefix = f"{folder}/".removeprefix(f"{root}/")
        yield from (Path(folder, n) for n in names if n.endswith(suffixes) and not digests.get(prefix + n))
        if (seen := seen + len(names)) > _MOST_FILES:
            return

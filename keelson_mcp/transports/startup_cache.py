"""Saves a new client's handshake and lists, so that the shim can answer while the next host boots.

`stdio.startup_cache_file` defines the file. Listing may start a server that has never been seen, so an entry
is saved only for a client, which lists anyway, and after a command that changed something. An entry for no
project is saved too, for checkouts that have none of their own. It starts no server, so it is saved only when
every server's catalog is known.

An entry has no handshake if its instructions could be wrong for a client that finds it. That client waits.
"""

import asyncio
import contextlib
import logging
import os
import shutil
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pathlib import Path

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Listing
from keelson_mcp.projects.detect import find_project
from keelson_mcp.protocol import versions
from keelson_mcp.protocol.framing import Malformed
from keelson_mcp.system.atomic_write import replace_file
from keelson_mcp.tools.names import owner
from keelson_mcp.transports.session.session import Session
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.stdio import startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection

MAX_FILES = 64
SETTLE_SECONDS = 0.1
"""Saving waits this long, to batch changes and to avoid slowing a client's start."""
LAST_SAVE_SECONDS = 1.0

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class CachedConnection:
    """What the cache tracks of one connection."""

    caller: Caller
    checkout: str | None
    selection: Selection
    has_spoken: bool = False
    """Until then, a client's protocol version is not known."""
    saw_change: bool = False
    only_reads: bool = True


class StartupCache:
    def __init__(self, shared: SessionShared) -> None:
        self._shared = shared
        self._core = shared.core
        self._connections: set[CachedConnection] = set()
        self._due: dict[tuple[str | None, Selection], Caller] = {}
        self._saver: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        """An entry holds every list, so only one is built at a time."""
        self._files = threading.Lock()
        self._generation = 0
        """How often the cache was cleared. An entry that was built before the last time is not written."""

    def enter(self, caller: Caller, folder: str | None, only: str | None) -> CachedConnection:
        selection = Selection(only, caller.agent, caller.profile)
        connection = CachedConnection(caller, startup_cache_file.checkout_of(folder), selection)
        self._connections.add(connection)
        return connection

    def observe(self, connection: CachedConnection, message: Json | Malformed) -> None:
        """A client's first message makes its entry due. An operator's requests are tracked, because an edit
        that a read-only command notices must not start servers.
        """
        if not connection.caller.is_operator:
            if not connection.has_spoken:
                connection.has_spoken = True
                self._schedule(connection)
        elif connection.only_reads and isinstance(message, dict) and "method" in message:
            name = str((message.get("params") or {}).get("name"))
            rib = self._core.registry.ribs().get(owner(name) or "")
            tool = rib.listing(connection.caller).tools.get(name) if rib else None
            connection.only_reads = tool is not None and tool.spec.read_only

    def leave(self, connection: CachedConnection) -> None:
        self._connections.discard(connection)
        if connection.saw_change and not connection.only_reads and not self._core.stopping.is_set():
            self._schedule(connection)
            for feature in self._core.features:
                for agent, profile in feature.registrations():
                    self._due[connection.checkout, Selection(None, agent, profile)] = connection.caller

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Follow changes until the block ends, then finish what is due if that is quick."""
        stop_saving = self._core.registry.changed.subscribe(self._changed)
        stop_clearing = self._core.instructions_changed.subscribe(self._clear)
        try:
            yield
        finally:
            stop_saving()
            stop_clearing()
            if self._saver:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._saver, LAST_SAVE_SECONDS)

    def _clear(self) -> None:
        """A client can be told that a list has changed, but it keeps the instructions that it was given."""
        with self._files:
            self._generation += 1
            shutil.rmtree(self._core.home.root / startup_cache_file.FOLDER, ignore_errors=True)
        self._changed()

    def _changed(self) -> None:
        for connection in self._connections:
            connection.saw_change = True
            if connection.has_spoken:
                self._schedule(connection)

    def _schedule(self, connection: CachedConnection) -> None:
        self._due[connection.checkout, connection.selection] = connection.caller
        if self._saver is None or self._saver.done():
            self._saver = asyncio.create_task(self._save_due())

    async def _save_due(self) -> None:
        while self._due:
            await asyncio.sleep(SETTLE_SECONDS)
            due, self._due = list(self._due.items())[-MAX_FILES:], {}
            await asyncio.gather(*(self._save(caller, *view) for view, caller in due))
            for selection, caller in {selection: caller for (_, selection), caller in due}.items():
                await self._save(caller, None, selection)

    async def _save(self, template: Caller, checkout: str | None, selection: Selection) -> None:
        # A separate caller, because closing the session releases the caller's servers.
        caller = Caller("client", template.name, template.project if checkout else None, template.env)
        only, caller.agent, caller.profile = selection
        try:
            self._core.registry.check_selection(caller)
        except Refusal:
            return  # The client must get this refusal, not a cached answer.
        digest = self._core.settings.digest  # Of the config in force, which a broken file is not.
        try:
            with contextlib.closing(Session(self._shared, caller, lambda _: None, only=only)) as session:
                if checkout:
                    await session.prefetch(stateless=template.channel.stateless)
                    expected = (each.expects_stateless_client(caller.env) for each in self._core.features)
                    if (template.is_operator and caller.agent) or any(expected):
                        await session.prefetch(stateless=True)
                elif not self._has_every_catalog(caller, only):
                    return
                async with self._writing:
                    if digest != self._core.settings.digest:
                        self._due.setdefault((checkout, selection), template)
                        return
                    path = Path(
                        startup_cache_file.path_of(str(self._core.home.root), digest, checkout, selection)
                    )
                    contents = _dump(session, with_handshake=self._may_cache_handshake(caller, checkout))
                    await asyncio.to_thread(self._write_if_current, path, contents, self._generation)
        except Exception as error:  # This only makes the next cold start slower.
            logger.warning("Could not save the startup cache for %s: %r", checkout, error)

    def _may_cache_handshake(self, caller: Caller, checkout: str | None) -> bool:
        reader = caller if _is_one_project(checkout, caller.project) else replace(caller, project=None)
        return all(feature.may_cache_instructions(reader) for feature in self._core.features)

    def _write_if_current(self, path: Path, contents: bytes, generation: int) -> None:
        with self._files:
            if generation == self._generation:
                _write(path, contents)

    def _has_every_catalog(self, caller: Caller, only: str | None) -> bool:
        """If not, a new checkout has to wait for the host, or its first turn would lack a server."""
        registry = self._core.registry
        listings, servers = registry.listings(caller, only), registry.settings.config.servers
        wanted = [only] if only else [id for id in listings if id in servers and servers[id].enabled]
        return all(listings.get(id, Listing()).about for id in wanted)


def _is_one_project(checkout: str | None, project: Project | None) -> bool:
    """Whether every folder that finds this checkout's entry is in the project.

    The shim takes any `.git` for the top of a checkout. Under one that is invalid, each folder is a project.
    """
    if checkout is None or project is None or project != find_project(Path(checkout)):
        return False
    is_repository = project.id != checkout and str(project.checkout) == checkout
    return is_repository or not os.path.lexists(os.path.join(checkout, ".git"))


def _dump(session: Session, *, with_handshake: bool) -> bytes:
    return startup_cache_file.dump(
        {
            (style, method): encode(result)
            for style, version in (("handshake", versions.HANDSHAKE), ("stateless", versions.STATELESS))
            for method, result in session.startup_results(version, with_handshake=with_handshake).items()
        }
    )


def _write(path: Path, contents: bytes) -> None:
    """Replace the file atomically, and keep only the most recently used files."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == contents:
            os.utime(path)
            return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    replace_file(path, contents)
    with contextlib.suppress(FileNotFoundError):  # Another save is pruning too.
        for stale in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
            stale.unlink()

"""Keeps on disk what a fresh client would be answered, for the shim to use while the next host boots.

`saved` has the file's name and form. Listing may start a server that has never been seen, so an opening
is saved only for a client, which lists anyway, and after a command that changed something. With it
goes the opening of a client in no project, for the checkouts that have none. That one starts nothing, so
it is saved only when every server's catalog is known.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json, encode
from keelson_mcp.contract.tool import Listing
from keelson_mcp.protocol.framing import Malformed
from keelson_mcp.system.atomic_write import replace_file
from keelson_mcp.transports.session.session import Session
from keelson_mcp.transports.session.shared import SessionShared
from keelson_mcp.transports.stdio import startup_cache_file

MAX_FILES = 64
SETTLE_SECONDS = 0.1
"""Saving waits this long, to gather changes and to stay out of the way of a client's start."""
LAST_SAVE_SECONDS = 1.0

_ONLY_LOOKING = tuple(f"mcp__host__{act}" for act in ("status", "overview", "stop", "server_logs", "ledger"))

logger = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class CachedConnection:
    """One connection, as far as its opening is concerned."""

    caller: Caller
    checkout: str | None
    only: str | None
    saw_change: bool = False
    acted: bool = False

    def note(self, message: Json | Malformed) -> None:
        """Watch a command's requests. An edit that `status` merely notices is no reason to list servers."""
        if isinstance(message, dict) and "method" in message:
            name = (message.get("params") or {}).get("name")
            self.acted = self.acted or not str(name).startswith(_ONLY_LOOKING)


class StartupCache:
    def __init__(self, gateway: SessionShared, home: Path, config_digest: Callable[[], str]) -> None:
        """`config_digest` gives the digest of the config in force, which a broken file's is not."""
        self._gateway = gateway
        self._home = home
        self._config_digest = config_digest
        self._visits: set[CachedConnection] = set()
        self._due: dict[tuple[str | None, str | None], Caller] = {}
        self._saver: asyncio.Task[None] | None = None
        self._writing = asyncio.Lock()
        """An opening holds every list, so one at a time is in memory."""

    def enter(self, caller: Caller, folder: str | None, only: str | None) -> CachedConnection:
        visit = CachedConnection(caller, startup_cache_file.checkout_of(folder), only)
        self._visits.add(visit)
        if not caller.is_operator:
            self._schedule(visit)
        return visit

    def leave(self, visit: CachedConnection) -> None:
        self._visits.discard(visit)
        if visit.saw_change and visit.acted:
            self._schedule(visit)

    @contextlib.asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """Follow changes until the block ends, then finish what is due if that is quick."""
        unsubscribe = self._gateway.registry.changed.subscribe(self._changed)
        try:
            yield
        finally:
            unsubscribe()
            if self._saver:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._saver, LAST_SAVE_SECONDS)

    def _changed(self) -> None:
        for visit in self._visits:
            visit.saw_change = True
            if not visit.caller.is_operator:
                self._schedule(visit)

    def _schedule(self, visit: CachedConnection) -> None:
        self._due[visit.checkout, visit.only] = visit.caller
        if self._saver is None or self._saver.done():
            self._saver = asyncio.create_task(self._save_due())

    async def _save_due(self) -> None:
        while self._due:
            await asyncio.sleep(SETTLE_SECONDS)
            due, self._due = list(self._due.items())[-MAX_FILES:], {}
            await asyncio.gather(*(self._save(caller, *view) for view, caller in due))
            for only, caller in {only: caller for (_, only), caller in due}.items():
                await self._save(caller, None, only)

    async def _save(self, like: Caller, checkout: str | None, only: str | None) -> None:
        # A caller of its own, since closing the session releases the caller's servers.
        caller = Caller("client", like.name, like.project if checkout else None, like.env)
        digest = self._config_digest()
        try:
            with contextlib.closing(Session(self._gateway, caller, lambda _: None, only=only)) as session:
                if checkout:
                    await session.prefetch()
                elif not self._has_every_catalog(caller, only):
                    return
                async with self._writing:
                    if digest != self._config_digest():
                        self._due.setdefault((checkout, only), like)
                        return
                    path = Path(startup_cache_file.path_of(str(self._home), digest, checkout, only))
                    await asyncio.to_thread(_write, path, _dump(session.opening()))
        except Exception as error:  # The next cold start is slower, and that is all.
            logger.warning("Could not save the opening for %s: %r", checkout, error)

    def _has_every_catalog(self, caller: Caller, only: str | None) -> bool:
        """If not, a new checkout has to wait for the host, or its first turn would lack a server."""
        registry = self._gateway.registry
        offers, servers = registry.listings(caller, only), registry.settings.config.servers
        wanted = [only] if only else [id for id in offers if id in servers and servers[id].enabled]
        return all(offers.get(id, Listing()).about for id in wanted)


def _dump(answers: Json) -> bytes:
    return startup_cache_file.dump(
        {(era, m): encode(result) for era in answers for m, result in answers[era].items()}
    )


def _write(path: Path, contents: bytes) -> None:
    """Replace the file in one step, and keep only the most recently wanted files."""
    with contextlib.suppress(FileNotFoundError):
        if path.read_bytes() == contents:
            os.utime(path)
            return
    path.parent.mkdir(mode=0o700, exist_ok=True)
    replace_file(path, contents)
    with contextlib.suppress(FileNotFoundError):  # Another save is pruning too.
        for stale in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-MAX_FILES]:
            stale.unlink()

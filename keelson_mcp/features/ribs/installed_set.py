"""The installed ribs, which are found at boot and added, replaced or removed while the host runs.

A release is built under `ribs/.staging`, where it waits for the operator to accept it. It is installed once
`ribs/ID/rib.json` names it. Any other release is a leftover, and is deleted at boot.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Tool
from keelson_mcp.core import Core
from keelson_mcp.features.ribs import record as records
from keelson_mcp.features.ribs.installed import InstalledRib, summary
from keelson_mcp.features.ribs.record import RibRecord
from keelson_mcp.features.ribs.sources import PackageSource
from keelson_mcp.features.servers.local.packages import files
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.system.tasks import Tasks
from keelson_mcp.tools.names import fold

STAGED_SECONDS = 3600
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Staged:
    ticket: str
    record: RibRecord
    updates: bool
    old: RibRecord | None
    """The installed record that the operator was shown for comparison."""


@dataclass(frozen=True)
class InactiveRib:
    """A rib that is installed, but broken or disabled. It still has its log."""

    log: ServerLog
    reason: Refusal

    async def restart(self, caller: Caller) -> Mapping[str, Tool]:
        raise Refusal(self.reason.code, self.reason.message, self.reason.remedy)


class Ribs:
    def __init__(self, core: Core) -> None:
        self.active: dict[str, InstalledRib] = {}
        self._core, self._tasks = core, Tasks()
        self._folder = core.home.root / "ribs"
        self._records: dict[str, RibRecord] = {}
        self.broken: dict[str, Refusal] = {}
        self._staged: dict[str, Staged] = {}
        self._retiring: set[InstalledRib] = set()
        found = (
            file for name in (records.FILE, records.PATTERNS_FILE) for file in self._folder.glob(f"*/{name}")
        )
        for folder in sorted({file.parent for file in found}):
            self._load(folder)
        kept = {self._folder / id / record.folder for id, record in self._records.items()}
        releases = (path for path in self._folder.glob("*/release-*") if path.parent.name not in self.broken)
        for path in (*self._folder.glob(".staging/*"), *(path for path in releases if path not in kept)):
            self._tasks.start(asyncio.to_thread(files.remove, path))

    def _load(self, folder: Path) -> None:
        id = folder.name
        try:
            self._register(records.load(folder))
        except Refusal as refusal:
            remedy = f"Run `keelson-mcp rib update {id} SOURCE`, or `keelson-mcp rib remove {id}`."
            self.broken[id] = Refusal(refusal.code, refusal.message, remedy)
            logger.warning("The rib %s is left out. %s", id, self.broken[id])
            self._log(id).note(f"it is left out: {self.broken[id]}")
            if self._is_enabled(id):
                self._core.rib_policies.deny_for(id, records.policy_patterns(folder), remedy)

    def _log(self, id: str) -> ServerLog:
        return ServerLog(self._core.home.server_log(id), self._core.redactor)

    def supervised(self, id: str) -> InstalledRib | InactiveRib | None:
        if id in self.active or id not in self.ids():
            return self.active.get(id)
        disabled = Refusal("rib_disabled", f"The rib {id} is disabled, as KEELSON_RIBS does not name it.")
        return InactiveRib(self._log(id), self.broken.get(id, disabled))

    def _register(self, record: RibRecord) -> None:
        id = record.manifest.id
        if self._is_enabled(id):
            rib = InstalledRib(record, self._core, self._tasks)
            self._core.registry.add(rib.source)
            self.active[id] = rib
        self._records[id] = record

    def _is_enabled(self, id: str) -> bool:
        listed = self._core.env.get("KEELSON_RIBS", "").replace(",", " ").split()
        return not listed or id in listed

    def disable_unlisted(self) -> None:
        """Apply KEELSON_RIBS again, after the host has been given an environment."""
        for id in filterfalse(self._is_enabled, self.broken):
            self._core.rib_policies.stop_denying_for(id)
        for id in filterfalse(self._is_enabled, list(self.active)):
            self._core.registry.remove(id)
            self._retiring.add(rib := self.active.pop(id))
            self._tasks.start(rib.retire(drain=True))

    def _unregister(self, id: str) -> InstalledRib | None:
        self._records.pop(id, None)
        self.broken.pop(id, None)
        self._core.rib_policies.stop_denying_for(id)
        if rib := self.active.pop(id, None):
            self._core.registry.remove(id)
        return rib

    def ids(self) -> list[str]:
        return sorted({*self._records, *self.broken})

    def record(self, id: str) -> RibRecord | None:
        """The rib's record, or `None` if it is installed but broken."""
        if id not in self.ids():
            remedy = nearest(id, self.ids()) or "`keelson-mcp rib list` lists the ribs."
            raise Refusal("unknown_rib", f"There is no rib {id[:100]!r}.", remedy)
        return self._records.get(id)

    def describe(self, caller: Caller | None = None) -> list[Json]:
        """Every installed rib. Its state is idle, starting, running, failed or disabled."""
        return [self._describe(id, caller) for id in self.ids()]

    def _describe(self, id: str, caller: Caller | None) -> Json:
        if id in self.active:
            return self.active[id].describe(caller)
        if id in self._records:
            return summary(self._records[id]) | {"state": "disabled", "error": None, "processes": []}
        unknown = dict.fromkeys(("package", "version", "commit", "source", "needs"))
        broken = {"state": "failed", "error": str(self.broken[id]), "processes": []}
        return {"id": id, "title": id, **unknown, "judges": [], "tools": 0, **broken}

    async def stage(
        self, source: PackageSource, updates: str | None, caller: Caller, report: Callable[[str], None]
    ) -> Staged:
        """Build a release and check it. Nothing is installed until it is accepted."""
        from keelson_mcp.features.ribs.build import build

        ticket = secrets.token_hex(6)
        try:
            record = await build(
                self._core, source, self._staging_folder(ticket) / f"release-{ticket}", caller, report
            )
            id = record.manifest.id
            if updates not in (None, id):
                message = f"{source.text} holds the rib {id}, not {updates}."
                raise Refusal("bad_rib", message, "To install it too, use `keelson-mcp rib add`.")
            staged = Staged(ticket, record, bool(updates), self._records.get(id))
            self._check_id(staged, caller)
        except BaseException as error:
            await self.discard(ticket)
            if isinstance(error, OSError):
                raise Refusal("build_failed", f"{source.text} could not be built: {error}.") from None
            raise
        self._staged[ticket] = staged
        self._tasks.start(self._expire(ticket))
        return staged

    def _staging_folder(self, ticket: str) -> Path:
        return self._folder / ".staging" / ticket

    def _check_id(self, staged: Staged, caller: Caller) -> None:
        id, registry = staged.record.manifest.id, self._core.registry
        if staged.updates:
            if self.record(id) is not staged.old:
                raise Refusal("rib_changed", f"The rib {id} changed meanwhile.", "Run the update again.")
        elif id in self.ids():
            remedy = f"To replace it, run `keelson-mcp rib update {id} SOURCE`."
            raise Refusal("duplicate_id", f"The rib {id} is installed already.", remedy)
        servers = (*registry.settings.config.servers, *registry.scoped(caller))
        if id not in self.active and (registry.has(id) or fold(id) in map(fold, servers)):
            message = f"The rib's id {id!r} is taken by a server or an embedded rib."
            raise Refusal("duplicate_id", message, "Rename one of them.")

    async def _expire(self, ticket: str) -> None:
        await asyncio.sleep(STAGED_SECONDS)
        await self.discard(ticket)

    async def discard(self, ticket: str) -> None:
        self._staged.pop(ticket, None)
        await asyncio.shield(self._tasks.start(asyncio.to_thread(files.remove, self._staging_folder(ticket))))

    async def accept(self, ticket: str, caller: Caller) -> Json:
        """Install a staged release. The release that it replaces finishes its calls in flight."""
        if (staged := self._staged.get(ticket)) is None:
            raise Refusal("unknown_build", "That build is no longer waiting.", "Run the command again.")
        record, id = staged.record, staged.record.manifest.id
        folder = self._folder / id
        try:
            # Nothing is awaited between the check and the swap, so no call finds the rib or its policies
            # missing.
            self._check_id(staged, caller)
            folder.mkdir(mode=0o700, exist_ok=True)
            (self._staging_folder(ticket) / record.folder).rename(folder / record.folder)
            records.save(folder, record)
            old = self._unregister(id)
            self._register(record)
            if old:
                old.hand_over(self.active[id])
                self._retiring.add(old)
                self._tasks.start(self._retire(old))
        except OSError as error:
            raise Refusal("build_failed", f"The rib {id} could not be put in place: {error}.") from None
        finally:
            await self.discard(ticket)
        return self._describe(id, caller)

    async def _retire(self, rib: InstalledRib) -> None:
        await rib.retire(drain=True)
        self._retiring.discard(rib)
        await asyncio.to_thread(files.remove, rib.release)

    async def remove(self, id: str) -> Path | None:
        """Uninstall a rib. Its data folder is kept, and returned if it exists."""
        self.record(id)
        folder = self._folder / id
        for name in (records.FILE, records.PATTERNS_FILE):
            (folder / name).unlink(missing_ok=True)
        releases = list(folder.glob("release-*"))
        leaving = [self._unregister(id), *(rib for rib in self._retiring if rib.id == id)]
        await asyncio.gather(*(rib.retire(drain=False) for rib in leaving if rib))
        for release in releases:
            await asyncio.to_thread(files.remove, release)
        return self.data(id)

    def data(self, id: str) -> Path | None:
        path = self._core.home.rib_data(id)
        return path if path.exists() else None

    async def close(self) -> None:
        await asyncio.gather(*(rib.retire(drain=False) for rib in (*self.active.values(), *self._retiring)))
        await self._tasks.close()

"""The installed ribs: found at boot, and added, replaced and removed while the host runs.

A release is built under `ribs/.staging`, and waits there for the operator's word. It counts once
`ribs/ID/rib.json` names it; any other release is left over, and is swept away.
"""

import asyncio
import logging
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Tool
from keelson_mcp.features.ribs import record as records
from keelson_mcp.features.ribs.installed import InstalledRib, RibDeps, summary
from keelson_mcp.features.ribs.record import RibRecord
from keelson_mcp.features.ribs.sources import PackageSource
from keelson_mcp.features.servers.local.packages import files
from keelson_mcp.features.servers.log import ServerLog
from keelson_mcp.tools.names import fold
from keelson_mcp.tools.policy.rib_policies import RibPolicies

STAGED_SECONDS = 3600
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Staged:
    ticket: str
    record: RibRecord
    updates: bool
    old: RibRecord | None
    """What the operator compared it with."""


@dataclass(frozen=True)
class LeftOut:
    """A rib that is installed, but broken or disabled. It still has its log."""

    log: ServerLog
    why: Refusal

    async def restart(self, caller: Caller) -> Mapping[str, Tool]:
        raise Refusal(self.why.code, self.why.message, self.why.remedy)


class Ribs:
    def __init__(self, around: RibDeps, policies: RibPolicies) -> None:
        self.active: dict[str, InstalledRib] = {}
        self._around = around
        self._folder = around.services.home.root / "ribs"
        self._records: dict[str, RibRecord] = {}
        self._broken: dict[str, Refusal] = {}
        self._policies = policies
        self._staged: dict[str, Staged] = {}
        self._retiring: set[InstalledRib] = set()
        self._wanted = wanted(around.env)
        marks = (file for name in (records.FILE, records.JUDGES) for file in self._folder.glob(f"*/{name}"))
        for folder in sorted({file.parent for file in marks}):
            self._load(folder)
        kept = {self._folder / id / record.folder for id, record in self._records.items()}
        releases = (path for path in self._folder.glob("*/release-*") if path.parent.name not in self._broken)
        for path in (*self._folder.glob(".staging/*"), *(path for path in releases if path not in kept)):
            around.tasks.start(asyncio.to_thread(files.remove, path))

    def _load(self, folder: Path) -> None:
        id = folder.name
        try:
            self._enlist(records.load(folder))
        except Refusal as refusal:
            remedy = f"Run `keelson-mcp rib update {id} SOURCE`, or `keelson-mcp rib remove {id}`."
            self._broken[id] = Refusal(refusal.code, refusal.message, remedy)
            logger.warning("The rib %s is left out. %s", id, self._broken[id])
            self._log(id).note(f"it is left out: {self._broken[id]}")
            if self._wanted is None or id in self._wanted:
                self._policies.deny_for(id, records.judged(folder), remedy)

    def _log(self, id: str) -> ServerLog:
        return ServerLog(self._around.services.home.server_log(id), self._around.redactor)

    def supervised(self, id: str) -> InstalledRib | LeftOut | None:
        if id in self.active or id not in self._ids():
            return self.active.get(id)
        disabled = Refusal("rib_disabled", f"The rib {id} is disabled, as KEELSON_RIBS does not name it.")
        return LeftOut(self._log(id), self._broken.get(id, disabled))

    def _enlist(self, record: RibRecord) -> None:
        id = record.manifest.id
        if self._wanted is None or id in self._wanted:
            rib = InstalledRib(record, self._around)
            self._around.registry.add(rib.source)
            self.active[id] = rib
        self._records[id] = record

    def narrow(self) -> None:
        """The host has gained an environment. Leave out the ribs that its KEELSON_RIBS does not name."""
        if (named := wanted(self._around.env)) is None:
            return
        self._wanted = named
        for id in self._broken.keys() - named:
            self._policies.stop_denying_for(id)
        for id in self.active.keys() - named:
            self._around.registry.remove(id)
            self._retiring.add(rib := self.active.pop(id))
            self._around.tasks.start(rib.retire(patiently=True))

    def _withdraw(self, id: str) -> InstalledRib | None:
        self._records.pop(id, None)
        self._broken.pop(id, None)
        self._policies.stop_denying_for(id)
        if rib := self.active.pop(id, None):
            self._around.registry.remove(id)
        return rib

    def _ids(self) -> list[str]:
        return sorted({*self._records, *self._broken})

    def record(self, id: str) -> RibRecord | None:
        """`None` if the rib is installed, but broken."""
        if id not in self._ids():
            remedy = nearest(id, self._ids()) or "`keelson-mcp rib list` lists the ribs."
            raise Refusal("unknown_rib", f"There is no rib {id[:100]!r}.", remedy)
        return self._records.get(id)

    def describe(self, caller: Caller | None = None) -> list[Json]:
        """Every installed rib. Its state is idle, starting, running, failed or disabled."""
        return [self._describe(id, caller) for id in self._ids()]

    def _describe(self, id: str, caller: Caller | None) -> Json:
        if id in self.active:
            return self.active[id].describe(caller)
        if id in self._records:
            return summary(self._records[id]) | {"state": "disabled", "error": None, "processes": []}
        unknown = dict.fromkeys(("package", "version", "commit", "source", "needs"))
        broken = {"state": "failed", "error": str(self._broken[id]), "processes": []}
        return {"id": id, "title": id, **unknown, "judges": [], "tools": 0, **broken}

    async def stage(
        self, source: PackageSource, updates: str | None, caller: Caller, report: Callable[[str], None]
    ) -> Staged:
        """Build a release and check it. Nothing is installed until it is accepted."""
        from keelson_mcp.features.ribs.build import build

        around, ticket = self._around, secrets.token_hex(6)
        stage = self._stage(ticket)
        log = ServerLog(stage / "build.log", around.redactor)
        try:
            record = await build(source, stage / f"release-{ticket}", around.launcher, caller, log, report)
            id = record.manifest.id
            if updates not in (None, id):
                message = f"{source.text} holds the rib {id}, not {updates}."
                raise Refusal("bad_rib", message, "To install it too, use `keelson-mcp rib add`.")
            staged = Staged(ticket, record, bool(updates), self._records.get(id))
            self._check_place(staged, caller)
        except BaseException as error:
            await self.discard(ticket)
            if isinstance(error, OSError):
                raise Refusal("build_failed", f"{source.text} could not be built: {error}.") from None
            raise
        self._staged[ticket] = staged
        around.tasks.start(self._expire(ticket))
        return staged

    def _stage(self, ticket: str) -> Path:
        return self._folder / ".staging" / ticket

    def _check_place(self, staged: Staged, caller: Caller) -> None:
        id, registry = staged.record.manifest.id, self._around.registry
        if staged.updates:
            if self.record(id) is not staged.old:
                raise Refusal("rib_changed", f"The rib {id} changed meanwhile.", "Run the update again.")
        elif id in self._ids():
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
        await asyncio.shield(self._around.tasks.start(asyncio.to_thread(files.remove, self._stage(ticket))))

    async def accept(self, ticket: str, caller: Caller) -> Json:
        """Install a staged release. An earlier one finishes the calls that it has."""
        if (staged := self._staged.get(ticket)) is None:
            raise Refusal("unknown_build", "That build is no longer waiting.", "Run the command again.")
        record, id = staged.record, staged.record.manifest.id
        folder = self._folder / id
        try:
            # No await from the check to the swap: no call finds the rib, or its policies, missing.
            self._check_place(staged, caller)
            folder.mkdir(mode=0o700, exist_ok=True)
            (self._stage(ticket) / record.folder).rename(folder / record.folder)
            records.save(folder, record)
            old = self._withdraw(id)
            self._enlist(record)
            if old:
                old.hand_over(self.active[id])
                self._retiring.add(old)
                self._around.tasks.start(self._retire(old))
        except OSError as error:
            raise Refusal("build_failed", f"The rib {id} could not be put in place: {error}.") from None
        finally:
            await self.discard(ticket)
        return self._describe(id, caller)

    async def _retire(self, rib: InstalledRib) -> None:
        await rib.retire(patiently=True)
        self._retiring.discard(rib)
        await asyncio.to_thread(files.remove, rib.release)

    async def remove(self, id: str) -> Path | None:
        """Returns its data folder, which stays, if it has one."""
        self.record(id)
        folder = self._folder / id
        for name in (records.FILE, records.JUDGES):
            (folder / name).unlink(missing_ok=True)
        releases = list(folder.glob("release-*"))
        leaving = [self._withdraw(id), *(rib for rib in self._retiring if rib.id == id)]
        await asyncio.gather(*(rib.retire(patiently=False) for rib in leaving if rib))
        for release in releases:
            await asyncio.to_thread(files.remove, release)
        return self.data(id)

    def data(self, id: str) -> Path | None:
        path = self._around.services.home.rib_data(id)
        return path if path.exists() else None

    async def close(self) -> None:
        await asyncio.gather(
            *(rib.retire(patiently=False) for rib in (*self.active.values(), *self._retiring))
        )
        await self._around.tasks.close()


def wanted(env: Mapping[str, str]) -> set[str] | None:
    """The ids in `KEELSON_RIBS`, or `None` for every rib."""
    return set(env.get("KEELSON_RIBS", "").replace(",", " ").split()) or None

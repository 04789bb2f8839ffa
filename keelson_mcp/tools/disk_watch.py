"""Stops and names a child that is filling a disk, before the full disk blocks everyone's calls."""

import asyncio
import contextlib
import logging

from keelson_mcp.contract.json import encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import disk_reserve
from keelson_mcp.guardian.processes.disk_writers import DiskWriters
from keelson_mcp.guardian.processes.disks import Disk, Space
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.home import Home

WATCH_SECONDS = 0.5
logger = logging.getLogger(__name__)


class DiskWatch:
    def __init__(self, home: Home, writers: DiskWriters, ledger: Ledger) -> None:
        self._home, self._writers, self._ledger = home, writers, ledger
        self._own = writers.disks[0]
        self._searched_at: dict[Disk, Space] = {}
        """The most free space since the last search for a culprit. Losing a quarter triggers another."""
        self._has_spare = False
        self._checking = asyncio.Lock()
        self._keep_spare()

    def is_due(self) -> bool:
        """Whether a call must wait for `check`. Every call asks this."""
        return self._checking.locked() or self._is_filling(self._own, self._own.free())

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(WATCH_SECONDS)
            await self.check()

    async def check(self) -> None:
        async with self._checking:
            for disk in self._writers.disks:
                self._writers.record(disk, free := disk.free())
                if self._is_filling(disk, free):
                    await self._relieve(disk)
            self._keep_spare()

    def _is_filling(self, disk: Disk, free: Space) -> bool:
        if free.bytes >= disk.threshold.bytes and free.files >= disk.threshold.files:
            self._searched_at.pop(disk, None)
            return False
        if not (then := self._searched_at.get(disk)):
            return True
        self._searched_at[disk] = Space(*map(max, free, then))
        return any(4 * now < 3 * before for now, before in zip(free, then, strict=True))

    async def _relieve(self, disk: Disk) -> None:
        searched_at, stopped = disk.free(), await self._writers.stop_culprit(disk)
        if disk is self._own:
            if disk.free().bytes < disk.threshold.bytes // 16 or stopped:
                self._has_spare = False
                disk_reserve.give_up_spare(self._home)
            self._ledger.fold_log()
        self._searched_at[disk] = searched_at
        if stopped:
            logger.warning("%s", stopped)
            payload = encode({"message": stopped.message})
            with contextlib.suppress(Refusal):  # It is already logged.
                self._ledger.event("disk.filled", actor="host:disk", project=None, trace="", payload=payload)

    def _keep_spare(self) -> None:
        if not self._has_spare and self._own.free().bytes > 3 * self._own.threshold.bytes:
            self._has_spare = True
            disk_reserve.fill_spare(self._home)

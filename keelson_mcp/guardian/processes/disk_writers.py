"""Finds and stops a child that has filled a disk. Processes that share a private home count as one writer.

No quota can be set without root, so the culprit is found afterwards: it is the writer whose new data makes up
most of the room that the disk has lost since it started.
"""

import asyncio
import contextlib
import os
import stat
import time
from dataclasses import dataclass, field
from pathlib import Path

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.guardian import supervisor
from keelson_mcp.guardian.plan import Plan
from keelson_mcp.guardian.processes.disks import Disk, Space, birth, format_size, size_on_disk
from keelson_mcp.guardian.processes.process import Process
from keelson_mcp.guardian.tmpdirs import SHARED_FOLDERS
from keelson_mcp.settings.home import Home

_LEAST = Space(1 << 20, 50)
"""A writer that took less than this is never blamed."""
_SEARCH_SECONDS = 2.0
_REMEMBERED_SECONDS = 60.0
"""How long a writer stays a suspect after its end, since many die of a full disk."""
_CLOCK_LAG_SECONDS = 0.05
"""Files are stamped by a coarser clock."""


@dataclass(eq=False)
class DiskWriter:
    plan: Plan
    home: Path
    since: float
    most_free: dict[Disk, Space]
    processes: set[Process] = field(default_factory=set)
    last_seen: float = field(default_factory=time.monotonic)

    def add(self, process: Process) -> None:
        self.processes.add(process)
        process.ended.add_done_callback(lambda _: self.processes.discard(process))


@dataclass(frozen=True)
class Culprit:
    writer: DiskWriter
    disk: Disk
    free: Space
    """The free space when the culprit was found."""
    taken: Space
    largest: str
    """The path of the file that took most."""


class DiskWriters:
    """Watches the home's disk, which is the first of `disks`, and the disks of the temporary folders."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self.disks: list[Disk] = []
        self._writers: dict[Path, DiskWriter] = {}
        self._blocked: dict[Path, tuple[Culprit, Refusal]] = {}

    def watch(self) -> None:
        """Find the disks to watch. The home must exist by now."""
        disks = map(Disk.of, (str(self._home.root), *filter(os.path.isdir, sorted(SHARED_FOLDERS))))
        for disk in disks:
            if all(disk.device != known.device for known in self.disks):
                self.disks.append(disk)

    @property
    def blocked(self) -> list[Refusal]:
        return [refusal for _, refusal in self._blocked.values()]

    def admit(self, plan: Plan) -> DiskWriter:
        """Register a process before it starts. Raises `Refusal` if it would fill the disk again."""
        home = plan.private_home or Path(plan.cwd)
        if home in self._blocked:
            culprit, refusal = self._blocked[home]
            if not _has_room_again(culprit):
                raise Refusal(refusal.code, refusal.message, refusal.remedy)
            self.unblock(home)
        if home not in self._writers:
            free = {disk: disk.free() for disk in self.disks}
            self._writers[home] = DiskWriter(plan, home, time.time() - _CLOCK_LAG_SECONDS, free)
        writer = self._writers[home]
        writer.plan, writer.last_seen = plan, time.monotonic()
        return writer

    def unblock(self, private_home: Path) -> None:
        self._blocked.pop(private_home, None)

    def record(self, disk: Disk, free: Space) -> None:
        """Record a disk's free space, and forget the writers that ended long ago."""
        now = time.monotonic()
        for home, writer in list(self._writers.items()):
            writer.most_free[disk] = Space(*map(max, free, writer.most_free.get(disk, free)))
            if writer.processes:
                writer.last_seen = now
            elif now - writer.last_seen > _REMEMBERED_SECONDS:
                del self._writers[home]
        for home, (culprit, _) in list(self._blocked.items()):
            if _has_room_again(culprit):
                self.unblock(home)

    async def stop_culprit(self, disk: Disk) -> Refusal | None:
        """Stop the child that filled the disk, if one did, and return why. Its persistent data stays."""
        suspects = {writer: list(writer.processes) for writer in self._writers.values()}
        if not (culprit := await asyncio.to_thread(_find, suspects, disk)):
            return None
        writer, (name, id) = culprit.writer, self._name(culprit.writer)
        self._writers.pop(writer.home, None)
        taken, lacks_bytes = culprit.taken, culprit.free.bytes < disk.threshold.bytes
        what = format_size(taken.bytes) if lacks_bytes else f"{taken.files} files"
        message = f"{name} was stopped, as it filled the disk of {disk.path} with {what}."
        remedy = (
            f"Delete what it need not keep, unless that was temporary. Its largest was {culprit.largest}."
        )
        if id:
            remedy += f" It starts again once there is room, or on `keelson-mcp restart {id}`."
        refusal = Refusal("disk_filled", message, remedy)
        if id:
            self._blocked[writer.home] = culprit, refusal
        for process in writer.processes:
            process.stopped_for = Refusal(refusal.code, message, remedy)
        await asyncio.gather(*(process.stop(1) for process in writer.processes))
        return refusal

    def _name(self, writer: DiskWriter) -> tuple[str, str | None]:
        """Its name, and its id if restarts are to be blocked. Commands are not: the next one may clean up."""
        match writer.home.parts[len(self._home.root.parts) :]:
            case ["servers", id]:
                return f"The server {id}", id
            case ["ribs", id, "data"]:
                return f"The rib {id}", id
            case ["runs", id, *_]:
                return f"A command of the run {id}", None
        return f"The command {os.path.basename(writer.plan.argv[0])}", None


def _has_room_again(culprit: Culprit) -> bool:
    """Whether more space has been freed than the host's own reserve accounts for."""
    measures = zip(culprit.disk.free(), culprit.free, culprit.disk.threshold, culprit.taken, strict=True)
    return all(now >= then + min(2 * low, taken // 2) for now, then, low, taken in measures if then < low)


def _find(suspects: dict[DiskWriter, list[Process]], disk: Disk) -> Culprit | None:
    free, culprits = disk.free(), []
    marks = {pid: supervisor.mark_of(pid) for pid in supervisor.pids()} if supervisor.LINUX else {}
    for writer, processes in suspects.items():
        own = {process.confinement.mark for process in processes}
        limits = zip(writer.most_free.get(disk, free), free, _LEAST, disk.threshold, strict=True)
        # It took most of what was lost, and as much again would not fit.
        enough = [max((top - now) / 2, now, least) if now < low else None for top, now, least, low in limits]
        pids = [pid for pid, mark in marks.items() if mark in own]
        taken, largest = _taken(writer, processes, pids, disk, enough[0] or 0)
        if any(needed and part >= needed for part, needed in zip(taken, enough, strict=True)):
            culprits.append(Culprit(writer, disk, free, taken, largest))
    return max(culprits, key=lambda culprit: culprit.taken, default=None)


def _taken(
    writer: DiskWriter, processes: list[Process], pids: list[int], disk: Disk, enough: float
) -> tuple[Space, str]:
    """The space that a writer took, and its largest file.

    A new file counts in full where only this writer can have created it. Other changed files may be old, or
    another writer's, so together they count for no more than its processes have written.
    """
    plans = [writer.plan, *(process.plan for process in processes)]
    grants = {
        grant for plan in plans if plan.profile for grant in plan.profile.grants if grant.access == "write"
    }
    own = [str(writer.home), *(grant.path for grant in grants if grant.source == "host")]
    for temporary in filter(None, (process.confinement.temporary for process in processes)):
        own += [temporary.folder, *temporary.names()]
    written = sum(map(_written, pids))
    granted = [grant.path for grant in grants if grant.source in ("entry", "credential")]
    certain, doubtful = dict[int, tuple[int, str]](), dict[int, tuple[int, str]]()
    for path, found in (*_being_written(pids, disk), *disk.files(own, _SEARCH_SECONDS)):
        if found.st_ctime >= writer.since:
            is_new = stat.S_ISLNK(found.st_mode) or (birth(path) or writer.since) >= writer.since
            (certain if is_new else doubtful)[found.st_ino] = size_on_disk(found), path
    for path, found in disk.files(granted, _SEARCH_SECONDS) if written >= enough else ():
        if found.st_ctime >= writer.since and found.st_ino not in certain:
            doubtful[found.st_ino] = size_on_disk(found), path
    sure, unsure = (sum(size for size, _ in files.values()) for files in (certain, doubtful))
    _, largest = max((*certain.values(), *doubtful.values()), default=(0, str(writer.home)))
    return Space(sure + min(unsure, written), len(certain)), os.path.realpath(largest)


def _written(pid: int) -> int:
    """The bytes that a process, and the children that it has collected, wrote to anything."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/io") as file:
        counts = dict(line.split(": ") for line in file)
        return max(int(counts["wchar"]), int(counts["write_bytes"]))
    return 0


def _being_written(pids: list[int], disk: Disk) -> list[tuple[str, os.stat_result]]:
    """The files that these processes have open for writing, deleted ones too."""
    files = []
    for pid in pids:
        with contextlib.suppress(OSError):
            for fd in Path(f"/proc/{pid}/fd").iterdir():
                with contextlib.suppress(OSError):
                    if fd.lstat().st_mode & stat.S_IWUSR and (found := fd.stat()).st_dev == disk.device:
                        files.append((str(fd), found))
    return files

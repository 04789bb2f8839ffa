"""Backs up a running host's home as one `.tar.gz`. Any tool can unpack the archive into a working home.

Everything in the home is included unless it is listed here, so a new feature's files are kept by default.
"""

import asyncio
import errno
import io
import os
import shutil
import stat
import tarfile
import tempfile
import threading
import time
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

import apsw

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.database import disk_reserve
from keelson_mcp.database.connection import connect, refusal_for
from keelson_mcp.ledger.key_and_head import HEAD
from keelson_mcp.ledger.spool import SPOOL
from keelson_mcp.settings.home import Home
from keelson_mcp.system.atomic_write import sync
from keelson_mcp.system.live_copy import steady_copy
from keelson_mcp.vault.files import VALUES

FOLDER = "backups"
MAX_DEPTH = 100
SECONDS = 24 * 3600

_TYPESCRIPT_KEELSON = ("keelson.db*", "config.json*", "node_modules")
_TRANSIENT = (
    "*.lock",
    "*.new",
    ".*.json.*",
    ".config.toml.*",
    "logs",
    "openings",
    "results",
    "caches",
    FOLDER,
)
_TAKEN_FIRST = ("host.db*", HEAD)
_LEFT_OUT = (
    *_TYPESCRIPT_KEELSON,
    *_TRANSIENT,
    *_TAKEN_FIRST,
    disk_reserve.NAME,
    disk_reserve.SPARE,
    "host.marks",
    SPOOL,
)
_CACHES = ("tmp", ".npm/_cacache", ".npm/_logs")
_BROWSERS = ("ms-playwright", "puppeteer")
"""These lie in `.cache`, but hold logins, and programs that only a package's install fetches."""


@dataclass
class Backup:
    path: str
    files: int = 0
    bytes: int = 0
    secrets: bool = False
    """Whether it holds the file vault, and so secrets in plain text."""
    secrets_left_out: bool = False
    """Whether the home has a file vault that was not asked for."""
    incomplete: dict[str, str] = field(default_factory=dict)
    """Each path that is missing from it, or may be torn, with the reason."""


def declare(rib: Rib, home: Home) -> None:
    # File locks belong to the process, so two backups would undo each other's.
    one_at_a_time = asyncio.Lock()

    @rib.tool(operator_only=True, timeout=SECONDS)
    async def backup(ctx: RibContext, path: str | None = None, secrets: bool = False) -> Backup:
        """Write the home to an archive at an absolute path, or to a new one in that folder."""
        abandoned = threading.Event()
        async with one_at_a_time:
            try:
                return await asyncio.to_thread(_write, home, path, secrets, abandoned)
            finally:
                abandoned.set()


def _write(home: Home, path: str | None, secrets: bool, abandoned: threading.Event) -> Backup:
    target = _target(home, path)
    # Named for the home, since another home's backup may be running in the same folder.
    prefix = f".keelson-backup-{zlib.crc32(os.fsencode(home.root)):08x}-"
    try:
        for folder in (target.parent, home.root / FOLDER):
            for stale_draft in folder.glob(f"{prefix}*"):
                shutil.rmtree(stale_draft, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as scratch:
            draft = Path(scratch, "draft")
            draft.touch(0o600)
            with tarfile.open(draft, "w:gz", compresslevel=3) as archive:
                packer = _Packer(home, archive, Path(scratch), abandoned, secrets, Backup(str(target)))
                packer.pack()
            sync(draft)
            packer.raise_if_cancelled()
            draft.rename(target)
        sync(target.parent)
        packer.backup.bytes = target.stat().st_size
    except OSError as error:
        raise _unwritable(str(target), error) from None
    except apsw.Error as error:
        raise refusal_for(home.database, error) from None
    return packer.backup


def _unwritable(path: str, error: OSError) -> Refusal:
    message = f"The backup {path} cannot be written: {error.strerror}."
    return Refusal("backup_failed", message, "Name a folder of yours that has room.")


def _target(home: Home, path: str | None) -> Path:
    own = home.root / FOLDER
    target = Path(path).resolve() if path else own
    if target.is_relative_to(home.root):
        if not target.is_relative_to(own):
            message = f"{target} is inside the home, which the backup copies."
            raise Refusal("bad_arguments", message, f"Name another place, or none to use {own}.")
        own.mkdir(mode=0o700, exist_ok=True)
    if target.is_dir() or (path and path.endswith("/")):
        moment = time.strftime("%Y%m%d-%H%M%S")
        taken = len(list(target.glob(f"keelson-{moment}*")))
        target /= f"keelson-{moment}{f'-{taken + 1}' if taken else ''}.tar.gz"
    if target.exists():
        raise Refusal("backup_exists", f"{target} exists already.", "Name a new file, or a folder.")
    return target


def _is_left_out(path: PurePosixPath) -> bool:
    match path.parts:
        case [name]:
            return any(fnmatchcase(name, each) for each in _LEFT_OUT)
        case ["packages", _, _, "tmp"] | ["ribs", ".staging"] | ["ribs", _, "data", "tmp"]:
            return True
        case ["runs", _, "given"]:
            return True  # The values of a run in progress, with their secrets.
        case ["servers", _, ".cache", name]:
            return name not in _BROWSERS
        case ["servers", _, *rest]:
            return "/".join(rest) in _CACHES
    return False


@dataclass
class _Packer:
    home: Home
    archive: tarfile.TarFile
    scratch: Path
    abandoned: threading.Event
    with_secrets: bool
    backup: Backup

    def raise_if_cancelled(self) -> None:
        if self.abandoned.is_set():
            raise Refusal("cancelled", "The backup was cancelled.")

    def pack(self) -> None:
        self._ledger()
        self._folder(os.open(self.home.root, os.O_DIRECTORY), PurePosixPath())

    def _ledger(self) -> None:
        """Read the head first. It may lag the database, but a head that is ahead looks like truncation."""
        path, snapshot = self.home.root / HEAD, self.scratch / "snapshot"
        while (head := path.read_bytes()) != path.read_bytes():
            self.raise_if_cancelled()
        snapshot.touch(0o600)
        with (
            closing(connect(self.home.database)) as live,
            closing(connect(snapshot)) as copy,
            copy.backup("main", live, "main") as transfer,
        ):
            transfer.step()  # In one step, or each call that is recorded would start it over.
        self._add(PurePosixPath(HEAD), path.stat(), io.BytesIO(head))
        with snapshot.open("rb") as contents:
            self._add(PurePosixPath(self.home.database.name), snapshot.stat(), contents)
        snapshot.unlink()

    def _folder(self, folder: int, at: PurePosixPath) -> None:
        """Pack what is in a folder, and close it. Descriptors keep a parent from being swapped for a link."""
        try:
            covered = set[str]()
            for name in sorted(os.listdir(folder)):  # A database sorts before its journals.
                self.raise_if_cancelled()
                if name in covered or _is_left_out(path := at / name):
                    continue
                if str(path) == VALUES and not self.with_secrets:
                    self.backup.secrets_left_out = True
                    continue
                try:
                    covered.update(self._entry(folder, path))
                except FileNotFoundError:
                    pass  # Deleted since it was listed.
                except OSError as error:
                    if error.errno in (errno.ENOSPC, errno.EDQUOT):
                        raise
                    self.backup.incomplete[str(path)] = f"left out: {error.strerror}"
        finally:
            os.close(folder)

    def _entry(self, folder: int, path: PurePosixPath) -> list[str]:
        # No child can write this near the top, so a link here is the user's own and is followed.
        follow_links = len(path.parts) == 1 or path.parent.parts == ("servers",)
        status = os.stat(path.name, dir_fd=folder, follow_symlinks=follow_links)
        if stat.S_ISLNK(status.st_mode):
            self._add(path, status, link=self._portable(os.readlink(path.name, dir_fd=folder), path))
        elif stat.S_ISDIR(status.st_mode):
            if len(path.parts) > MAX_DEPTH:
                raise OSError(errno.ELOOP, f"More than {MAX_DEPTH} folders deep")
            if not os.path.samestat(status, self.scratch.stat()):
                self._add(path, status)
                flags = os.O_DIRECTORY | (0 if follow_links else os.O_NOFOLLOW)
                self._folder(os.open(path.name, flags, dir_fd=folder), path)
        elif stat.S_ISREG(status.st_mode):
            name = os.path.realpath(self.home.root / path) if follow_links else path.name
            with steady_copy(folder, name, self.scratch, self.raise_if_cancelled) as copy:
                for file in copy.files:
                    suffix = file.name.removeprefix(name)
                    self._add(path.with_name(path.name + suffix), file.status, file.contents)
            if not copy.steady:
                self.backup.incomplete[str(path)] = "it kept changing as it was copied"
            return [path.name + other.removeprefix(name) for other in copy.covers]
        return []

    def _portable(self, link: str, path: PurePosixPath) -> str:
        """Make a link into the home relative, so that it works after a restore at another path."""
        inside = Path(link).is_relative_to(self.home.root)
        return os.path.relpath(link, self.home.root / path.parent) if inside else link

    def _add(
        self, path: PurePosixPath, status: os.stat_result, contents: IO[bytes] | None = None, link: str = ""
    ) -> None:
        member = tarfile.TarInfo(str(path))
        member.mode, member.mtime = status.st_mode & 0o777, int(status.st_mtime)
        member.uid, member.gid = os.getuid(), os.getgid()
        if contents is None:
            member.type, member.linkname = tarfile.SYMTYPE if link else tarfile.DIRTYPE, link
        else:
            member.size = contents.seek(0, os.SEEK_END)
            contents.seek(0)
            self.backup.files += 1
        if member.name == VALUES:
            member.mode, self.backup.secrets = 0o600, True
        try:
            self.archive.addfile(member, contents)
        except OSError as error:  # Unlike a file that cannot be read, this spoils the whole archive.
            raise _unwritable(self.backup.path, error) from None

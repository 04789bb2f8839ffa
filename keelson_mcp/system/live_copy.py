"""Copies a file that a server may be writing, using only file descriptors.

A server's SQLite database is never opened as one: the server controls its bytes and the files beside it,
and the host is not confined. We take the locks that a reader would (sqlite.org/walformat.html) and copy the
file with its journal, which is a state that SQLite recovers from as it does after a crash.
"""

import errno
import fcntl
import os
import stat
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

ATTEMPTS = 5
LOCK_SECONDS = 2
CHUNK_BYTES = 1 << 20

_SQLITE = b"SQLite format 3\0"
_JOURNALS, _INDEX = ("-wal", "-journal"), "-shm"
_SHARED = (510, 0x4000_0002)
"""A lock's length and offset in the database. It blocks a rollback-mode writer and a final checkpoint."""
_READ_MARKS = (2, 123)
"""A lock in the WAL's index. While it is held, the WAL only grows and is not checkpointed."""


class Copied(NamedTuple):
    name: str
    status: os.stat_result
    contents: IO[bytes]


class LiveCopy(NamedTuple):
    files: list[Copied]
    covers: list[str]
    """The journal and index files that this copy accounts for, whether or not it includes them."""
    steady: bool


@contextmanager
def steady_copy(folder: int, name: str, scratch: Path, check: Callable[[], None]) -> Iterator[LiveCopy]:
    """A consistent copy of a file, unless it keeps changing. `check` may raise to cancel."""
    for attempts_left in reversed(range(ATTEMPTS)):
        with ExitStack() as spools:
            copy = _attempt(folder, name, lambda source: _spool(source, scratch, check, spools))
            if copy.steady or not attempts_left:
                yield copy
                return
        time.sleep(0.02)


def _attempt(folder: int, name: str, spool: Callable[[int], IO[bytes]]) -> LiveCopy:
    with ExitStack() as opened:  # Closing a descriptor gives up its lock.
        main = _open(folder, name, opened)
        is_database = os.pread(main, len(_SQLITE), 0) == _SQLITE
        journals = [name + suffix for suffix in _JOURNALS if is_database]
        locked = is_database and _lock(main, _SHARED)
        if locked:
            try:
                locked = _lock(_open(folder, name + _INDEX, opened), _READ_MARKS)
            except OSError:
                locked = _stamp(folder, name + "-wal") is None
        watched = [name] if locked else [name, *journals]
        before = [_stamp(folder, each) for each in watched]
        files = [Copied(name, os.fstat(main), spool(main))]
        for journal in journals:
            with suppress(FileNotFoundError):
                source = _open(folder, journal, opened)
                files.append(Copied(journal, os.fstat(source), spool(source)))
        steady = before == [_stamp(folder, each) for each in watched]
    return LiveCopy(files, [*journals, name + _INDEX] if is_database else [], steady)


def _open(folder: int, name: str, opened: ExitStack) -> int:
    # The name may have become a link or a pipe since it was looked at.
    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
    opened.callback(os.close, file)
    if not stat.S_ISREG(os.fstat(file).st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    return file


def _lock(file: int, span: tuple[int, int]) -> bool:
    """Wait only for a file that is in use: a browser holds its idle databases for as long as it runs."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        with suppress(BlockingIOError, PermissionError):
            fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB, *span)
            return True
        if time.monotonic() > deadline or time.time() - os.fstat(file).st_ctime > LOCK_SECONDS:
            return False
        time.sleep(0.001)


def _stamp(folder: int, name: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_ctime_ns


def _spool(source: int, scratch: Path, check: Callable[[], None], spools: ExitStack) -> IO[bytes]:
    size = os.fstat(source).st_size
    if size > CHUNK_BYTES and size > (disk := os.statvfs(scratch)).f_bavail * disk.f_frsize:
        raise OSError(errno.EFBIG, "Larger than the free space")  # A sparse file costs its writer nothing.
    spool = spools.enter_context(tempfile.SpooledTemporaryFile(CHUNK_BYTES, dir=str(scratch)))  # noqa: SIM115
    for offset in range(0, size, CHUNK_BYTES):
        check()
        spool.write(os.pread(source, CHUNK_BYTES, offset))
    return spool

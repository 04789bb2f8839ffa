"""Two files that set disk space aside: the reserve and the spare.

With the reserve, a host on a full disk can still boot, prune and stop on record. The spare is given up when a
disk has just filled, so that calls go on while the user makes room.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from keelson_mcp.settings.home import Home
from keelson_mcp.system.fds import closing

NAME, SPARE = "host.reserve", "host.spare"
RESERVE_BYTES = 8 * 1024 * 1024
"""About what the write-ahead log adds to the database between two checkpoints."""
_STEP = 64 * 1024
_FULL_BYTES = 4 * _STEP


def fill(home: Home) -> None:
    """Allocate as much of the reserve as fits, up to an eighth of the disk."""
    _fill(home, NAME, 1)


def fill_spare(home: Home) -> None:
    """Allocate the spare, which is half the size of the reserve."""
    _fill(home, SPARE, 2)


def give_up_spare(home: Home) -> None:
    with suppress(OSError):
        os.unlink(home.root / SPARE)


@contextmanager
def spare_released_if_full(home: Home) -> Iterator[None]:
    """Free the spare for one commit, if the disk is full and the host has not yet stopped the writer."""
    is_released = False
    with suppress(OSError):
        if shutil.disk_usage(home.root).free < _FULL_BYTES:
            os.truncate(home.root / SPARE, 0)
            is_released = True
    try:
        yield
    finally:
        if is_released:
            fill_spare(home)


def _fill(home: Home, name: str, divisor: int) -> None:
    with suppress(OSError):
        wanted = min(RESERVE_BYTES, shutil.disk_usage(home.root).total // 8) // divisor
        with closing(os.open(home.root / name, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)) as file:
            for offset in range(os.fstat(file).st_size, wanted, _STEP):
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file, offset, _STEP)
                else:
                    os.write(file, bytes(_STEP))


@contextmanager
def released(home: Home) -> Iterator[None]:
    """Free the reserve for one piece of work. That must not await, or ordinary calls would use it up."""
    with suppress(OSError):
        os.truncate(home.root / NAME, 0)
    try:
        yield
    finally:
        fill(home)

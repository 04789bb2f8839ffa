"""Locks on sets of paths, so that transactions wait for each other only if they have a path in common.

Paths are locked, and not only checkouts, since checkouts can nest and two workspaces can share a folder.
"""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from pathlib import Path
from typing import BinaryIO


class Turns:
    """For the tasks of one event loop, in the order in which they ask."""

    def __init__(self) -> None:
        self._queue: dict[asyncio.Event, set[Path]] = {}

    @contextlib.asynccontextmanager
    async def on(self, paths: set[Path]) -> AsyncIterator[None]:
        earlier = [ended for ended, theirs in self._queue.items() if theirs & paths]
        self._queue[own := asyncio.Event()] = paths
        try:
            for ended in earlier:
                await ended.wait()
            yield
        finally:
            del self._queue[own]
            own.set()


class Claims:
    """For threads and processes. A claim is a file that lists paths, and counts while its owner locks it.

    `recover` is given the ids of the live claims, and none is added while it runs.
    """

    def __init__(self, folder: Path, recover: Callable[[Collection[str]], None]) -> None:
        self._gate, self._folder, self._recover = folder / "lock", folder / "claims", recover

    def recover(self) -> None:
        with self._live():
            pass

    @contextlib.contextmanager
    def hold(self, id: str, paths: Collection[str]) -> Iterator[None]:
        """Wait until no other claim has one of the paths, and what dead owners left is recovered."""
        wanted = set(map(os.fsencode, paths))
        with contextlib.ExitStack() as held:
            while True:
                with self._live() as live:
                    rival = next((file for file in live if wanted & set(file.read().split(b"\0"))), None)
                    if rival is None:
                        own = held.enter_context((self._folder / id).open("xb"))
                        held.callback((self._folder / id).unlink)
                        fcntl.flock(own, fcntl.LOCK_EX)
                        own.write(b"\0".join(wanted))
                        own.flush()
                        break
                    waiting = open(os.dup(rival.fileno()), "rb")  # noqa: SIM115
                with waiting:
                    fcntl.flock(waiting, fcntl.LOCK_SH)
            yield

    @contextlib.contextmanager
    def _live(self) -> Iterator[list[BinaryIO]]:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with contextlib.ExitStack() as files:
            fcntl.flock(files.enter_context(self._gate.open("ab")), fcntl.LOCK_EX)
            live: dict[str, BinaryIO] = {}
            for path in list(self._folder.iterdir()):
                with contextlib.suppress(FileNotFoundError):  # Its owner has just finished.
                    if try_lock(file := files.enter_context(path.open("rb")), fcntl.LOCK_SH):
                        path.unlink()
                    else:
                        live[path.name] = file
            self._recover(live.keys())
            yield list(live.values())


def try_lock(file: BinaryIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

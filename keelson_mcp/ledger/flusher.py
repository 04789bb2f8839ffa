"""A thread that syncs the ledger to disk, so that calls do not wait for it."""

import threading
from contextlib import closing, suppress
from pathlib import Path

import apsw

from keelson_mcp.database.connection import connect, log_of
from keelson_mcp.ledger.key_and_head import KeyAndHead
from keelson_mcp.system.atomic_write import sync

FLUSH_SECONDS = 0.25
# The first commit after a checkpoint waits for the disk, so checkpoints are rarer than flushes.
CHECKPOINT_ROWS = 2000


class Flusher:
    """Syncs the write-ahead log soon after a commit, and sleeps while there are none."""

    def __init__(self, database: Path, key_and_head: KeyAndHead) -> None:
        self._database = database
        self._key_and_head = key_and_head
        self._checkpointed = key_and_head.latest.id
        self._due = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ledger-flusher", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._due.set()

    def close(self) -> None:
        self._closing.set()
        self._due.set()
        self._thread.join()
        self._flush()

    def _run(self) -> None:
        while not self._closing.is_set():
            self._due.wait()
            if not self._closing.wait(FLUSH_SECONDS):
                self._due.clear()
                self._flush()

    def _flush(self) -> None:
        latest = self._key_and_head.latest
        if latest == self._key_and_head.durable:
            return
        # If the disk fails, the durable head correctly stays behind. Commits report the fault.
        with suppress(OSError, apsw.Error):
            sync(log_of(self._database))
            self._key_and_head.mark_durable(latest)
            if latest.id - self._checkpointed >= CHECKPOINT_ROWS:
                with closing(connect(self._database)) as db:
                    db.pragma("wal_checkpoint", "PASSIVE")
                self._checkpointed = latest.id

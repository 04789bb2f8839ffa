"""Opens and migrates `host.db`, and runs reads off the event loop."""

import asyncio
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import apsw

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import disk_reserve
from keelson_mcp.database.migrations import MIGRATIONS
from keelson_mcp.settings.home import Home

T = TypeVar("T")

APPLICATION_ID = int.from_bytes(b"KEEL")
BUSY_MILLISECONDS = 1000
NO_ROOM = (apsw.FullError, apsw.IOError)
"""A full disk is an I/O error where it stops the log's index from growing, and so is a quota."""

# These apply only to a new file. A row with a full preview would leave half of a larger page empty, and
# pruning must give its space back to the disk.
_LAYOUT = "PRAGMA page_size = 2048; PRAGMA auto_vacuum = INCREMENTAL;"

# The ledger checkpoints from a thread. The automatic checkpoint only bounds the log under a load
# that never pauses for it.
_SETTINGS = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 10000;
    PRAGMA journal_size_limit = 50000000;
    PRAGMA foreign_keys = ON;
    PRAGMA secure_delete = ON;
"""


def open_database(home: Home) -> apsw.Connection:
    """Open the home's database, creating or migrating it. A file that is refused is left untouched."""
    try:
        home.create()
        try:
            return _open(home.database)
        except NO_ROOM:
            with disk_reserve.released(home):
                return _open(home.database)
    except (apsw.Error, OSError) as error:
        raise refusal_for(home.database, error) from error


def _open(path: Path) -> apsw.Connection:
    # Only a new file is opened here: closing any descriptor would drop this process's locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    if is_new := not path.stat().st_size:
        save_log(path)  # SQLite deletes the log of an empty file.
    with ExitStack() as on_failure:
        has_log = log_of(path).exists()
        db = on_failure.enter_context(closing(connect(path)))
        # Closing folds the log into the file, which must not happen to a file that we refuse.
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, int(has_log))
        version = _version(db, path)
        path.chmod(0o600)
        if is_new:
            db.execute(_LAYOUT)
        elif not version:
            save_log(path)  # The tables may be in a log that SQLite cannot read.
        db.execute(_SETTINGS).fetchall()
        _migrate(db, version)
        db.config(apsw.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, 0)
        on_failure.pop_all()
    return db


def connect(path: Path) -> apsw.Connection:
    """Another connection to a database that exists."""
    db = apsw.Connection(path.absolute().as_uri(), flags=apsw.SQLITE_OPEN_READWRITE | apsw.SQLITE_OPEN_URI)
    db.set_busy_timeout(BUSY_MILLISECONDS)
    return db


@contextmanager
def transaction(db: apsw.Connection) -> Iterator[apsw.Connection]:
    """As `with db`. But on a full disk SQLite may roll back by itself, and then apsw's own rollback fails
    with an error that would pass for damage. This raises the first."""
    try:
        with disk_reserve.spare_released_if_full(Home(Path(db.filename).parent)), db:
            yield db
    except apsw.SQLError as error:
        cause: BaseException | None = error
        while isinstance(cause, apsw.SQLError):
            cause = cause.__context__
        raise cause if isinstance(cause, NO_ROOM) else error from None


def log_of(path: Path) -> Path:
    """A database's write-ahead log."""
    return path.with_name(f"{path.name}-wal")


def save_log(path: Path) -> None:
    """Copy the log aside. SQLite ignores a log from its first damaged frame on, and then writes over it."""
    log = log_of(path)
    if log.exists() and log.stat().st_size:
        copy = log.with_name(f"{log.name}.damaged-{time.time_ns() // 1_000_000}")
        try:
            shutil.copy(log, copy)
        except OSError:
            copy.unlink(missing_ok=True)
            raise


def saved_logs(path: Path) -> list[Path]:
    return sorted(path.parent.glob(f"{log_of(path).name}.damaged-*"))


async def read(path: Path, query: Callable[[apsw.Connection], T]) -> T:
    """Run `query` on one snapshot, in a thread with its own connection. Cancelling stops it."""
    abandoned = False

    def run() -> T:
        with closing(connect(path)) as db:
            db.execute("BEGIN")
            db.set_progress_handler(lambda: abandoned, 100_000)
            return query(db)

    try:
        return await asyncio.to_thread(run)
    except (apsw.Error, UnicodeDecodeError) as error:
        raise refusal_for(path, error) from error
    finally:
        abandoned = True


def refusal_for(path: Path, error: Exception) -> Refusal:
    """Explain a database error to the user."""
    if isinstance(error, apsw.CorruptError | apsw.NotADBError | apsw.SQLError | UnicodeDecodeError):
        return Refusal(
            "database_damaged",
            f"{path} is damaged: {error}.",
            f"Run `keelson-mcp stop`. Then restore a backup, or move {path.name}* aside to begin anew.",
        )
    if isinstance(error, apsw.FullError):
        return Refusal(
            "database_unavailable",
            f"{path} cannot be written: its disk is full.",
            "`keelson-mcp doctor` says what fills it; if that is the ledger, run `keelson-mcp ledger prune "
            "--keep 1000`. Then try again. No restart is needed.",
        )
    return Refusal(
        "database_unavailable",
        f"{path} cannot be used: {error}.",
        "Check that its disk has room, that you may write to it and that no other program has locked it.",
    )


def _version(db: apsw.Connection, path: Path) -> int:
    owner, version = db.pragma("application_id"), int(db.pragma("user_version"))
    tables = db.execute("SELECT count(*) FROM sqlite_schema").get
    # SQLite takes a file of one byte for an empty database, and would overwrite it.
    blank = not (owner or version or tables) and path.stat().st_size != 1
    if owner != APPLICATION_ID and not blank:
        raise Refusal(
            "database_foreign",
            f"{path} is not a keelson-mcp database.",
            "Move it aside, or set KEELSON_HOME to another folder.",
        )
    if version > len(MIGRATIONS):
        raise Refusal(
            "database_newer",
            f"{path} has schema {version}, from a newer keelson-mcp; this one knows {len(MIGRATIONS)}.",
            "Upgrade keelson-mcp, or set KEELSON_HOME to another folder.",
        )
    return version


def _migrate(db: apsw.Connection, version: int) -> None:
    if version == len(MIGRATIONS):
        return
    with transaction(db):
        for migration in MIGRATIONS[version:]:
            db.execute(migration.sql)
        db.pragma("application_id", APPLICATION_ID)
        db.pragma("user_version", len(MIGRATIONS))

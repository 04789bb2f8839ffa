"""Changes several files atomically, even if the process dies, and keeps what is needed to undo the change.

A transaction is one record, and the record's name is its state:

    open/ID.staging    new contents are being written beside their files. No file has changed.
    open/ID.applying   they are being renamed over their files. One whose draft is gone has been changed.
    done/ID            all have changed.

A transaction claims its paths while it runs. A record in `open` that has no live claim is rolled back.
"""

import contextlib
import errno
import fcntl
import logging
import marshal
import os
import stat
import threading
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from keelson_mcp.code.editor.locks import Claims, try_lock
from keelson_mcp.code.files.workspace import refusing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import project_quota
from keelson_mcp.system import nofollow
from keelson_mcp.system.atomic_write import sync

KEPT = 200
"""For each checkout."""
KEPT_IN_ALL, KEPT_BYTES = 2000, 256 << 20
logger = logging.getLogger(__name__)


class FileChange(NamedTuple):
    """One file's contents before and after. None means that the file does not exist.

    A record holds the fields by position, so a new one goes last and has a default.
    """

    path: str
    before: bytes | None
    after: bytes | None
    link_to: str | None = None
    """The path of an earlier change, of which this is a hard link."""
    mode: int | None = None
    """For a file that cannot inherit one."""
    mode_before: int | None = None
    moved_from: str | None = None
    """The path of the change whose old file becomes this one's new file."""
    moved_to: str | None = None
    """The path of the change whose new file is this one's old file."""

    def reversed(self) -> "FileChange":
        mode = self.mode if self.mode_before is None else self.mode_before
        return FileChange(
            self.path, self.after, self.before, self.link_to, mode, self.mode, self.moved_to, self.moved_from
        )


class Transaction(NamedTuple):
    id: str
    root: str
    changes: Sequence[FileChange]
    made: Sequence[str] = ()
    """Folders to make first, outermost first."""
    emptied: Sequence[str] = ()
    """Folders to remove afterwards, if they are empty."""
    umask: int | None = None
    """For new files. It is not recorded, since undo restores a file's old mode."""

    def draft(self, index: int, kind: str = "new") -> str:
        return f".keelson-{self.id}-{index}.{kind}"


class EditJournal:
    def __init__(self, folder: Path) -> None:
        self._folder, self._open, self._done = folder, folder / "open", folder / "done"
        self._claims = Claims(folder, self._recover)
        self._roots: dict[Path, str] = {}
        """Cached by record, since reading one may take megabytes."""

    def commit(self, transaction: Transaction, cancelled: threading.Event) -> None:
        """Make every change, or raise and make none."""
        record = self._open / f"{transaction.id}.staging"
        with contextlib.ExitStack() as claim:
            try:
                with refusing(f"The journal in {self._folder}", "written"):
                    self._make_folders()
                    paths = [change.path for change in transaction.changes]
                    claim.enter_context(self._claims.hold(transaction.id, paths))
                    _save(record, transaction)
                for path in map(Path, transaction.made):
                    with refusing(str(path), "made"), nofollow.folder(path.parent) as fd:
                        with contextlib.suppress(FileExistsError):
                            nofollow.make_folder(fd, path.name, transaction.umask)
                        os.fsync(fd)
                everything = dict(enumerate(transaction.changes))
                _stage(transaction, everything, "new")
                record = _moved(record, record.with_suffix(".applying"))
                # Removals come last, so that a moved file always has one of its names.
                for index, change in sorted(everything.items(), key=lambda each: each[1].after is None):
                    if not _apply(change, transaction.draft(index)):
                        raise _changed_meanwhile(change.path)
                if cancelled.is_set():
                    raise Refusal("cancelled", "The edit was cancelled.")
                _moved(record, self._done / transaction.id)
            finally:
                for left in list(self._open.glob(f"{transaction.id}.*")):
                    _try_roll_back(left)
            _remove_folders(transaction.emptied)
        with (self._folder / "prune.lock").open("ab") as lock:
            if try_lock(lock, fcntl.LOCK_EX):
                self._prune()

    def find(self, id: str) -> Transaction | None:
        try:
            return _load(self._done / id) if id.isalnum() and id.isascii() and len(id) < 99 else None
        except FileNotFoundError:
            return None

    def recover(self) -> None:
        self._make_folders()
        self._claims.recover()

    def _make_folders(self) -> None:
        for folder in (self._folder, self._open, self._done):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)

    def _recover(self, live: Collection[str]) -> None:
        for record in list(self._open.iterdir()):
            if record.stem not in live:
                _try_roll_back(record)

    def _prune(self) -> None:
        records = sorted(
            ((path.stat(), path) for path in self._done.iterdir()), key=lambda each: -each[0].st_mtime_ns
        )
        if len(records) <= KEPT and sum(status.st_size for status, _ in records) <= KEPT_BYTES:
            return
        self._roots = {path: self._roots.get(path) or _root_of(path) for _, path in records}
        # Checkouts come and go, so those that are gone share one floor.
        owners = {root: root if os.path.isdir(root) else None for root in set(self._roots.values())}
        entries = ((path, owners[self._roots[path]], status.st_size) for status, path in records)
        for path in project_quota.surplus(entries, each=KEPT, in_all=KEPT_IN_ALL, max_bytes=KEPT_BYTES):
            path.unlink()


def _root_of(record: Path) -> str:
    try:
        return _load(record).root
    except (OSError, EOFError, ValueError, TypeError):  # A damaged record must not fail a finished edit.
        return ""


def _changed_meanwhile(path: str) -> Refusal:
    return Refusal("stale_file", f"{path} was changed by someone else during the edit.", "Read it again.")


def _try_roll_back(record: Path) -> None:
    try:
        _roll_back(record)
    except (OSError, Refusal) as error:
        logger.error("The edit %s is not rolled back yet, and will be tried again: %s", record.stem, error)


def _roll_back(record: Path) -> None:
    """Roll back one open record. It is safe to interrupt this at any step and run it again."""
    try:
        transaction = _load(record)
    except (EOFError, ValueError, TypeError):  # It was never written in full, so nothing followed it.
        record.unlink()
        return
    _remove_drafts(transaction, "old")
    if record.suffix == ".applying":
        applied = {
            index: change.reversed()
            for index, change in enumerate(transaction.changes)
            if _is_applied(change, transaction.draft(index))
        }
        _stage(transaction, applied, "old")
        for index, change in applied.items():
            _apply(change, transaction.draft(index, "old"))
        record = _moved(record, record.with_suffix(".staging"))
    _remove_drafts(transaction, "old")
    _remove_drafts(transaction, "new")
    _remove_folders(transaction.made)
    record.unlink()


def _is_applied(change: FileChange, draft: str) -> bool:
    """Whether we applied the change, and nobody has touched the file since.

    While its draft still exists, matching contents were written by someone else.
    """
    path = Path(change.path)
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), nofollow.folder(path.parent) as fd:
        if (waiting := _status(fd, draft)) and not _is_link_to(fd, path.name, waiting):
            return False
        if _has_contents(fd, path.name, change.after):
            return True
        if not _has_contents(fd, path.name, change.before):
            logger.warning("%s has changed since an edit was cut short, so it is left as it is.", path)
    return False


def _is_link_to(fd: int, name: str, file: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(name, dir_fd=fd, follow_symlinks=False), file)
    except OSError:  # The name may be one that the file system does not take, which is why the edit failed.
        return False


def _stage(transaction: Transaction, changes: Mapping[int, FileChange], kind: str) -> None:
    """Put each new file beside its path, as a draft."""
    by_path = {change.path: change for change in changes.values()}
    drafts: dict[tuple[str | None, bytes], Path] = {}
    for index, change in changes.items():
        path, draft = Path(change.path), transaction.draft(index, kind)
        if change.after is None:
            continue
        source = by_path.get(change.moved_from or "")
        with refusing(change.path, "written"), nofollow.folder(path.parent) as fd:
            # A file that is moved and not edited stays the same file, with its times and its other links.
            moved = Path(source.path) if source and source.before == change.after else None
            if (same := drafts.get((change.link_to, change.after), moved)) and _link(same, fd, draft):
                if not _has_contents(fd, draft, change.after):
                    raise _changed_meanwhile(str(same))
            else:
                umask = transaction.umask if change.mode is None else 0o077
                with open(nofollow.make_file(fd, draft, umask), "wb") as file:
                    file.write(change.after)
                    file.flush()
                    stays = not (change.moved_from or change.moved_to)
                    _inherit(file.fileno(), source or (change if stays else None), change.mode)
                    os.fsync(file.fileno())
                drafts[change.path, change.after] = path.with_name(draft)
            os.fsync(fd)


def _inherit(draft: int, old: FileChange | None, mode: int | None) -> None:
    """Give a draft an old file's mode and, as far as this user may, its owner and extended attributes."""
    if old:
        path = Path(old.path)
        with nofollow.folder(path.parent) as fd:
            if (status := _status(fd, path.name)) and stat.S_ISREG(status.st_mode):
                mode = stat.S_IMODE(status.st_mode)
                with nofollow.opened(path.name, os.O_RDONLY | os.O_NONBLOCK, fd) as file:
                    _copy_owner_and_attributes(file, status, draft)
    if mode is not None:
        os.fchmod(draft, mode)


def _copy_owner_and_attributes(file: int, status: os.stat_result, draft: int) -> None:
    for owner in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(draft, *owner)
    with contextlib.suppress(OSError):
        for attribute in os.listxattr(file) if hasattr(os, "listxattr") else ():
            with contextlib.suppress(OSError):
                os.setxattr(draft, attribute, os.getxattr(file, attribute))


def _apply(change: FileChange, draft: str) -> bool:
    """False if the file is no longer as it was."""
    path = Path(change.path)
    with refusing(change.path, "written"), nofollow.folder(path.parent) as fd:
        if not _has_contents(fd, path.name, change.before):
            return False
        if change.after is None:
            os.unlink(path.name, dir_fd=fd)
        elif change.before is None and _link(path.with_name(draft), fd, path.name):
            os.unlink(draft, dir_fd=fd)
        else:
            os.rename(draft, path.name, src_dir_fd=fd, dst_dir_fd=fd)
            if _status(fd, draft):  # A rename does nothing if both are links to one file.
                os.unlink(draft, dir_fd=fd)
        os.fsync(fd)
    return True


def _link(source: Path, fd: int, name: str) -> bool:
    """Unlike a rename, a link never overwrites. False if the file system cannot make this one."""
    try:
        with nofollow.folder(source.parent) as folder:
            os.link(source.name, name, src_dir_fd=folder, dst_dir_fd=fd, follow_symlinks=False)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EXDEV):
            raise
        return False
    return True


def _has_contents(fd: int, name: str, data: bytes | None) -> bool:
    if data is None:
        return _status(fd, name) is None
    try:
        return nofollow.read_in(fd, name, len(data))[0] == data
    except OSError:
        return False


def _status(fd: int, name: str) -> os.stat_result | None:
    try:
        return os.stat(name, dir_fd=fd, follow_symlinks=False)
    except FileNotFoundError:
        return None


def _remove_drafts(transaction: Transaction, kind: str) -> None:
    for index, change in enumerate(transaction.changes):
        with contextlib.suppress(OSError), nofollow.folder(Path(change.path).parent) as fd:
            os.unlink(transaction.draft(index, kind), dir_fd=fd)


def _remove_folders(folders: Sequence[str]) -> None:
    for path in map(Path, reversed(folders)):
        with contextlib.suppress(OSError), nofollow.folder(path.parent) as fd:
            os.rmdir(path.name, dir_fd=fd)


def _save(record: Path, transaction: Transaction) -> None:
    id, root, changes, made, emptied, _ = transaction
    with record.open("xb") as file:
        file.write(marshal.dumps((id, root, [tuple(change) for change in changes], [*made], [*emptied]), 4))
        file.flush()
        os.fsync(file.fileno())
    sync(record.parent)


def _load(record: Path) -> Transaction:
    id, root, changes, made, emptied = marshal.loads(record.read_bytes())
    return Transaction(id, root, [FileChange(*change) for change in changes], made, emptied)


def _moved(record: Path, to: Path) -> Path:
    os.rename(record, to)
    sync(to.parent)
    return to

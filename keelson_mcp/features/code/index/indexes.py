"""Where each checkout's index lies, and the thread in which its questions take turns."""

import asyncio
import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

import apsw

from keelson_mcp.code import languages
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index.index import SCHEMA, CodeIndex, FileChanged
from keelson_mcp.settings.home import Home

T = TypeVar("T")

_ATTEMPTS = 3
_SETTINGS = "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON"


class Indexes:
    def __init__(self, home: Home, workers: Workers) -> None:
        self._workers = workers
        self._folder = home.root / "caches" / "code"
        self._threads: dict[Path, ThreadPoolExecutor] = {}
        self._asking: Counter[Path] = Counter()
        self._stopping = threading.Event()

    async def ask(self, workspace: Workspace, question: Callable[[CodeIndex], T]) -> T:
        """Refresh the index, and put a question to it. Indexing goes on if the caller gives up."""
        root = workspace.root
        if root not in self._threads:
            self._threads[root] = ThreadPoolExecutor(1, "index")
        loop, answer = (
            asyncio.get_running_loop(),
            self._threads[root].submit(self._answer, workspace, question),
        )
        self._asking[root] += 1
        answer.add_done_callback(lambda _: loop.call_soon_threadsafe(self._answered, root))
        return await asyncio.wrap_future(answer)

    def _answered(self, root: Path) -> None:
        self._asking[root] -= 1
        if not self._asking[root]:
            del self._asking[root]
            self._threads.pop(root).shutdown(wait=False)

    async def close(self) -> None:
        self._stopping.set()
        for thread in list(self._threads.values()):
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)

    def _answer(self, workspace: Workspace, question: Callable[[CodeIndex], T]) -> T:
        path = self._folder / f"{workspace.key}.db"
        for _ in range(_ATTEMPTS):
            try:
                with closing(_opened(path, workspace.root)) as db:
                    index = CodeIndex(db, workspace, self._workers)
                    index.refresh(self._stopping)
                    return question(index)
            except FileChanged as changed:
                refusal = Refusal("file_changing", f"{changed} keeps changing.", "Call again when it rests.")
            except (apsw.Error, OSError) as error:  # It is only a cache: damaged or deleted, it is made anew.
                message = f"The index {path} cannot be used: {error}."
                refusal = Refusal("index_failed", message, "Check that its disk is writable and has room.")
                _remove(path)
        raise refusal


def _opened(path: Path, root: Path) -> apsw.Connection:
    if _is_current(path):
        script = _SETTINGS
    else:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for other in path.parent.glob("*.db"):  # Each worktree has an index, and most are short-lived.
            if other == path or _is_orphan(other):
                _remove(other)
        row = f"INSERT INTO checkout VALUES (x'{bytes(root).hex()}')"
        script = f"{_SETTINGS}; BEGIN; {SCHEMA}; {row}; PRAGMA user_version = {_edition()}; COMMIT"
    db = apsw.Connection(str(path))
    db.execute(script).fetchall()
    return db


def _peek(path: Path, sql: str) -> object:
    with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)) as db:
        return db.execute(sql).get


def _is_current(path: Path) -> bool:
    return path.exists() and _peek(path, "PRAGMA user_version") == _edition()


def _is_orphan(path: Path) -> bool:
    with suppress(apsw.Error):
        root = _peek(path, "SELECT root FROM checkout")
        return isinstance(root, bytes) and not os.path.isdir(root)
    return False


def _remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        with suppress(OSError):
            os.unlink(f"{path}{suffix}")


@cache
def _edition() -> int:
    """It changes with the grammars and with the code that fills an index, so an upgrade starts afresh."""
    folders = Path(__file__).parent, Path(languages.__file__).parent
    code = [path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py"))]
    grammars = [version(f"tree-sitter-{language.id}").encode() for language in languages.LANGUAGES]
    return zlib.crc32(b"".join(code + grammars)) >> 1

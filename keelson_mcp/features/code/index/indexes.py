"""Opens each checkout's index, and runs its queries one at a time in a thread."""

import asyncio
import os
import threading
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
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
from keelson_mcp.contract import grammar, tree_queries
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index.index import SCHEMA, CodeIndex, FileChanged
from keelson_mcp.features.code.index.rib_reader import RibReader
from keelson_mcp.features.code.rib_languages import RibLanguage
from keelson_mcp.settings.home import Home

T = TypeVar("T")

_ATTEMPTS = 3
_SETTINGS = """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA foreign_keys = ON;
    PRAGMA cache_size = -32000"""


class Indexes:
    def __init__(
        self, home: Home, workers: Workers, rib_languages: Callable[[], Mapping[str, RibLanguage]] = dict
    ) -> None:
        """`rib_languages` gives those of the moment, by suffix."""
        self._workers, self._rib_languages = workers, rib_languages
        self._folder = home.root / "caches" / "code"
        self._threads: dict[Path, ThreadPoolExecutor] = {}
        self._pending: Counter[Path] = Counter()
        self._stopping = threading.Event()

    async def ask(self, workspace: Workspace, query: Callable[[CodeIndex], T]) -> T:
        """Refresh the index and run a query on it. Indexing continues if the caller is cancelled."""
        root = workspace.root
        if root not in self._threads:
            self._threads[root] = ThreadPoolExecutor(1, "index")
        loop = asyncio.get_running_loop()
        by_suffix = self._rib_languages()
        readers = {language: RibReader(language, self._workers) for language in by_suffix.values()}
        ribs = {suffix: readers[language] for suffix, language in by_suffix.items()}
        answer = self._threads[root].submit(self._answer, workspace, ribs, query)
        self._pending[root] += 1
        answer.add_done_callback(lambda _: loop.call_soon_threadsafe(self._answered, root))
        return await asyncio.wrap_future(answer)

    def _answered(self, root: Path) -> None:
        self._pending[root] -= 1
        if not self._pending[root]:
            del self._pending[root]
            self._threads.pop(root).shutdown(wait=False)

    async def close(self) -> None:
        self._stopping.set()
        for thread in list(self._threads.values()):
            await asyncio.to_thread(thread.shutdown, cancel_futures=True)

    def _answer(
        self, workspace: Workspace, ribs: Mapping[str, RibReader], query: Callable[[CodeIndex], T]
    ) -> T:
        path = self._folder / f"{workspace.key}.db"
        for _ in range(_ATTEMPTS):
            try:
                with closing(_open(path, workspace.root)) as db:
                    index = CodeIndex(db, workspace, self._workers, ribs)
                    index.refresh(self._stopping)
                    return query(index)
            except FileChanged as changed:
                refusal = Refusal("file_changing", f"{changed} keeps changing.", "Call again once it stops.")
            except (apsw.Error, OSError) as error:  # It is only a cache: damaged or deleted, it is made anew.
                message = f"The index {path} cannot be used: {error}."
                refusal = Refusal("index_failed", message, "Check that its disk is writable and has room.")
                _remove(path)
        raise refusal


def _open(path: Path, root: Path) -> apsw.Connection:
    if _is_current(path):
        script = _SETTINGS
    else:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        for other in path.parent.glob("*.db"):  # Each worktree has an index, and most are short-lived.
            if other == path or _is_orphan(other):
                _remove(other)
        row = f"INSERT INTO checkout VALUES (x'{bytes(root).hex()}')"
        script = f"{_SETTINGS}; BEGIN; {SCHEMA}; {row}; PRAGMA user_version = {_format_version()}; COMMIT"
    db = apsw.Connection(str(path))
    db.execute(script).fetchall()
    return db


def _peek(path: Path, sql: str) -> object:
    with closing(apsw.Connection(str(path), flags=apsw.SQLITE_OPEN_READWRITE)) as db:
        return db.execute(sql).get


def _is_current(path: Path) -> bool:
    return path.exists() and _peek(path, "PRAGMA user_version") == _format_version()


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
def _format_version() -> int:
    """A checksum of the grammars and the indexing code, so that an upgrade rebuilds every index."""
    folders = Path(__file__).parent, Path(languages.__file__).parent
    shared = Path(grammar.__file__), Path(tree_queries.__file__)
    code = [path.read_bytes() for path in (*shared, *sorted(p for f in folders for p in f.glob("*.py")))]
    grammars = [version(f"tree-sitter-{language.id}").encode() for language in languages.LANGUAGES]
    return zlib.crc32(b"".join(code + grammars)) >> 1

"""One checkout's stored index, and how it is brought up to date. It is used from one thread."""

import json
import os
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from functools import cached_property
from posixpath import basename
from typing import Any

import apsw

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages import LANGUAGES, Import, language_of
from keelson_mcp.code.languages.registry import suffix_of
from keelson_mcp.code.languages.workers import COUNT, Workers
from keelson_mcp.contract.json import well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index import extract
from keelson_mcp.features.code.index.definitions import Symbol
from keelson_mcp.features.code.index.graph import Edge, ImportGraph, edges_of, targets_of
from keelson_mcp.features.code.index.resolution import MANIFEST, Resolver, key_of
from keelson_mcp.features.code.index.rib_reader import RibReader
from keelson_mcp.features.code.rib_languages import RibLanguage
from keelson_mcp.system import nofollow

SCHEMA = """
    CREATE TABLE checkout (root BLOB NOT NULL);
    CREATE TABLE files (
        id INTEGER PRIMARY KEY, path TEXT NOT NULL UNIQUE, language TEXT,
        stamp TEXT, digest BLOB, skipped TEXT, broken INTEGER NOT NULL,
        parser TEXT,  -- That of a rib's language.
        generated INTEGER NOT NULL, exports TEXT
    );
    CREATE TABLE imports (
        file INTEGER PRIMARY KEY REFERENCES files ON DELETE CASCADE,
        sought TEXT, targets TEXT, edges TEXT,  -- NULL until they are resolved.
        written TEXT NOT NULL
    );
    CREATE TABLE symbols (
        file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE, position INTEGER NOT NULL,
        name TEXT, qualified TEXT, kind TEXT, line INTEGER, first_line INTEGER, end_line INTEGER,
        signature TEXT, local INTEGER, name_line INTEGER, name_column INTEGER,
        overload INTEGER, access INTEGER, PRIMARY KEY (file, position)
    ) WITHOUT ROWID;
    CREATE INDEX symbols_by_name ON symbols (name, qualified);
    CREATE TABLE mentions (
        file INTEGER NOT NULL REFERENCES files ON DELETE CASCADE, name TEXT NOT NULL,
        places TEXT NOT NULL,  -- [[line from 1, column in characters from 0], ...]
        uses INTEGER NOT NULL, PRIMARY KEY (file, name)
    ) WITHOUT ROWID;
    CREATE INDEX mentions_by_name ON mentions (name, file, uses);
"""

SETTLED_NS = 2_100_000_000
"""Timestamps can be as coarse as 2 s, so a file younger than this may change without a new one."""

_SUFFIXES = (*(suffix for language in LANGUAGES for suffix in language.suffixes), ".json", ".mod", ".toml")
_BATCH_FILES, _BATCH_BYTES = 64, 512 << 10
_FEW_FILES = 100
_THIS_RUN = f" {uuid.uuid4().hex}"
"""Appended to the stamp of a file that a worker died on.

It may not be the cause, so the next host retries.
"""

_Results = list[extract.ParseResult | Refusal]


class FileChanged(Exception):
    """A file was written between the refresh and the answer."""


class CodeIndex:
    def __init__(
        self, db: apsw.Connection, workspace: Workspace, workers: Workers, ribs: Mapping[str, RibReader]
    ) -> None:
        """`ribs` has the reader of each suffix that belongs to a rib."""
        self._workers, self._ribs = workers, ribs
        self.workspace = workspace
        self._db = db
        self._misnamed: dict[str, str] = {}

    def rows(self, sql: str, *values: Any) -> list[Any]:
        return self._db.execute(sql, values).fetchall()

    def rib_language(self, path: str) -> RibLanguage | None:
        reader = self._rib_reader(path)
        return reader.language if reader else None

    def _rib_reader(self, path: str) -> RibReader | None:
        reader = self._ribs.get(suffix_of(path)) if self._ribs else None
        return None if reader is None or MANIFEST.fullmatch(basename(path)) else reader

    def refresh(self, stopping: threading.Event) -> None:
        """Read every file whose status is not the one stored. No program can set a ctime back."""
        settled = time.time_ns() - SETTLED_NS
        found = self._listing()
        self._forget_other_parsers()
        stored = {path: rest for path, *rest in self.rows("SELECT path, stamp, digest FROM files")}
        with self._db:
            self._unresolve([p for p in stored.keys() ^ found.keys() if not self.rib_language(p)], found)
            for path in stored.keys() - found.keys():
                self.rows("DELETE FROM files WHERE path = ?", path)
        stamps = {
            path: f"{s.st_size} {s.st_mtime_ns} {s.st_ctime_ns} {s.st_ino}" for path, s in found.items()
        }
        due = {
            path: found[path].st_size
            for path, stamp in stamps.items()
            if path not in stored or stored[path][0] not in (stamp, stamp + _THIS_RUN)
        }
        known = {path: stored[path][1] for path in due if path in stored}
        for batch, results in self._read(due, known):
            with self._db:
                for path, result in zip(batch, results, strict=True):
                    stamp = stamps[path] if found[path].st_ctime_ns < settled else None
                    self._store(path, stamp, known.get(path), result)
            if stopping.is_set():
                raise Refusal("host_stopping", "The host is stopping.", "Call again.")

    def _forget_other_parsers(self) -> None:
        """Drop the files of a rib that has been updated or removed, or has lost their suffix to another."""
        read_by_ribs = self.rows("SELECT path, parser FROM files WHERE parser IS NOT NULL")
        with self._db:
            for path, parser in read_by_ribs:
                if (language := self.rib_language(path)) is None or language.parser != parser:
                    self.rows("DELETE FROM files WHERE path = ?", path)

    def _listing(self) -> dict[str, os.stat_result]:
        found = {}
        declared = (suffix for reader in self._ribs.values() for suffix in reader.language.suffixes)
        for path, status in self.workspace.stats((*_SUFFIXES, *self._ribs, *declared)).items():
            if not (language_of(path) or self.rib_language(path) or MANIFEST.fullmatch(basename(path))):
                continue
            if (shown := well_formed(path)) == path:
                found[path] = status
            else:
                self._misnamed[shown] = "Its name is not UTF-8."
        return found

    def _read(
        self, sizes: dict[str, int], known: dict[str, bytes | None]
    ) -> Iterator[tuple[list[str], _Results]]:
        """Few batches are queued at a time, so others' parsing waits for one batch and not for them all."""
        in_flight: deque[tuple[list[str], Future[_Results]]] = deque()
        by_reader: dict[RibReader | None, dict[str, int]] = defaultdict(dict)
        for path, size in sorted(sizes.items()):
            by_reader[self._rib_reader(path)][path] = size
        for rib, batch in ((rib, batch) for rib, own in by_reader.items() for batch in _batches(own)):
            sources, settled = dict[str, bytes](), dict[str, extract.ParseResult]()
            for path in batch:
                if isinstance(found := self._source(path, known.get(path)), bytes):
                    sources[path] = found
                else:
                    settled[path] = found
            yield list(settled), list(settled.values())
            if files := list(sources.items()):
                reading = rib.submit(files) if rib else self._workers.submit(extract.read, files)
                in_flight.append((list(sources), reading))
            if len(in_flight) > COUNT:
                oldest, results = in_flight.popleft()
                yield oldest, results.result()
        yield from ((batch, results.result()) for batch, results in in_flight)

    def _source(self, path: str, known: bytes | None) -> bytes | extract.ParseResult:
        """The file's bytes if they need parsing, which they do not if their digest is `known`."""
        try:
            data, _ = nofollow.read(self.workspace.root / path, extract.MAX_BYTES)
        except OSError as error:
            return extract.ParseResult(None, skipped=f"{error.strerror}.")
        digest = extract.digest_of(data)
        is_source = language_of(path) or self.rib_language(path)
        return data if digest != known and is_source else extract.ParseResult(digest)

    def _store(
        self, path: str, stamp: str | None, known: bytes | None, read: extract.ParseResult | Refusal
    ) -> None:
        if isinstance(read, Refusal):
            read = extract.ParseResult(None, skipped=read.message)
        if read.digest is None:
            stamp = stamp + _THIS_RUN if stamp and not read.retry else None
        elif read.digest == known:
            self.rows("UPDATE files SET stamp = ? WHERE path = ?", stamp, path)
            return
        rib, found = self.rib_language(path), read.facts
        language = rib or language_of(path)
        row = (
            *(path, language and language.id, stamp, read.digest, read.skipped, bool(found and found.broken)),
            *(rib and rib.parser, bool(found and found.generated)),
            json.dumps(found.exports) if found and found.exports else None,
        )
        self.rows("DELETE FROM files WHERE path = ?", path)
        [(file,)] = self.rows("INSERT INTO files VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?) RETURNING id", *row)
        if language is None:
            self._unresolve([path], ())
        elif found:
            if not rib:
                self.rows(
                    "INSERT INTO imports (file, written) VALUES (?, ?)", file, json.dumps(found.imports)
                )
            # One statement for all the rows leaves the GIL to the host's loop.
            fields = ", ".join(f"value ->> {at}" for at in range(len(Symbol._fields)))
            symbols, mentions = json.dumps(found.symbols), found.mentions
            self.rows(f"INSERT INTO symbols SELECT ?, key, {fields} FROM json_each(?)", file, symbols)
            counted = "key, value, json_array_length(value)"
            self.rows(f"INSERT INTO mentions SELECT ?, {counted} FROM json_each(?)", file, mentions)

    def _unresolve(self, changed: Collection[str], present: Collection[str]) -> None:
        """Forget the imports whose meaning may change as these files come or go. A manifest changes any."""
        forget = "UPDATE imports SET edges = NULL WHERE edges IS NOT NULL"
        if len(changed) > _FEW_FILES or not all(map(language_of, changed)):
            self.rows(forget)
            return
        keys = set(map(key_of, changed))
        for marker in (path for path in changed if basename(path) == "__init__.py"):
            # It moves the root of the imports beneath it, and decides which packages there are top-level.
            folder = marker.removesuffix("__init__.py")
            keys.update(key_of(p) for p in present if p.startswith(folder) and p.endswith("/__init__.py"))
            self.rows(f"{forget} AND file IN (SELECT id FROM files WHERE instr(path, ?) = 1)", folder)
        for key in keys:
            self.rows(f"{forget} AND instr(sought, ?)", json.dumps(key))

    @cached_property
    def graph(self) -> ImportGraph:
        joined = "FROM imports JOIN files ON id = file"
        if unresolved := self.rows(f"SELECT file, path, written {joined} WHERE edges IS NULL"):
            resolver = Resolver(
                (p for (p,) in self.rows("SELECT path FROM files WHERE parser IS NULL")), self.text
            )
            with self._db:
                for file, path, written in unresolved:
                    edges = edges_of(path, map(Import._make, json.loads(written)), resolver)
                    row = *map(json.dumps, (resolver.take_sought(), targets_of(edges), edges)), file
                    self.rows("UPDATE imports SET sought = ?, targets = ?, edges = ? WHERE file = ?", *row)
        [(targets,)] = self.rows(f"SELECT json_group_object(path, json(targets)) {joined}")
        return ImportGraph(_Edges(dict(self.rows(f"SELECT path, edges {joined}"))), json.loads(targets))

    def text(self, path: str) -> str:
        """A file as it was indexed, so that stored line numbers fit it."""
        [(digest,)] = self.rows("SELECT digest FROM files WHERE path = ?", path)
        if digest is None:
            return ""
        try:
            data = self.workspace.read(path, extract.MAX_BYTES)
        except Refusal:
            data = None
        if data is None or extract.digest_of(data) != digest:
            self.rows("UPDATE files SET stamp = NULL WHERE path = ?", path)
            raise FileChanged(path)
        return extract.decoded(data) or ""

    def skipped(self) -> dict[str, str]:
        """The files that are not indexed, each with the reason."""
        stored = self.rows("SELECT path, skipped FROM files WHERE skipped IS NOT NULL ORDER BY path")
        return dict(stored) | self._misnamed


class _Edges(Mapping[str, list[Edge]]):
    """A file's edges are decoded only when they are asked for."""

    def __init__(self, stored: dict[str, str]) -> None:
        self._stored = stored

    def __getitem__(self, path: str) -> list[Edge]:
        return list(map(Edge._make, json.loads(self._stored[path])))

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def _batches(sizes: dict[str, int]) -> Iterator[list[str]]:
    batch: list[str] = []
    weight = 0
    for path, size in sizes.items():
        batch.append(path)
        weight += size
        if len(batch) == _BATCH_FILES or weight >= _BATCH_BYTES:
            yield batch
            batch, weight = [], 0
    if batch:
        yield batch

"""Ranks a caller's tools for a query. Each list of tools is indexed in memory, and its vectors are stored."""

import asyncio
import hashlib
import threading
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import apsw

from keelson_mcp.contract.json import Json, well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import read, transaction
from keelson_mcp.embeddings import fts_terms, score_fusion
from keelson_mcp.embeddings.embedder import BATCH, NO_ENV, Embedder, Env, Model, Progress, lexical_note
from keelson_mcp.embeddings.score_fusion import Hit, Hits
from keelson_mcp.embeddings.vectors import with_vectors
from keelson_mcp.system.tasks import Tasks

WAIT_SECONDS = 45.0
"""The longest that a search waits for vectors. Some clients give a call only a minute."""
KEPT_LISTS = 4
KEPT_VECTORS = 20_000
_MAX_CHARACTERS = 20_000
_PROSE_CHARACTERS = 600
"""About 128 tokens. More costs time, and blurs what a tool is for."""
_SCHEMA_DEPTH = 4


class Document(NamedTuple):
    """The searchable text of a tool."""

    name: str
    description: str
    parameters: str

    @classmethod
    def of(cls, name: str, definition: Json) -> "Document":
        about = (definition.get(key) for key in ("title", "description"))
        parts = (
            name.removeprefix("mcp__"),
            ". ".join(text for text in about if isinstance(text, str)),
            "; ".join(_parameters(definition.get("inputSchema"), _SCHEMA_DEPTH)),
        )
        return cls(*(well_formed(part[:_MAX_CHARACTERS]) for part in parts))

    @property
    def prose(self) -> str:
        """The text to embed."""
        text = f"{fts_terms.spaced(self.name)}: {self.description} {self.parameters}"
        return text[:_PROSE_CHARACTERS].strip()


def _parameters(schema: object, depth: int) -> Iterator[str]:
    if not depth or not isinstance(schema, dict):
        return
    yield from _parameters(schema.get("items"), depth - 1)
    properties = schema.get("properties")
    for name, inner in properties.items() if isinstance(properties, dict) else ():
        about = inner.get("description") if isinstance(inner, dict) else None
        yield f"{fts_terms.spaced(name)} {about}" if isinstance(about, str) else fts_terms.spaced(name)
        yield from _parameters(inner, depth - 1)


class ToolIndex:
    """One list of tools, indexed in memory. Its methods block, so they run in threads."""

    def __init__(self, definitions: dict[str, Json]) -> None:
        self.names = list(definitions)
        documents = [Document.of(name, definition) for name, definition in definitions.items()]
        self.prose = [document.prose for document in documents]
        self._db = with_vectors(apsw.Connection(":memory:"))
        self._db.execute(
            "CREATE VIRTUAL TABLE words USING fts5(name, description, parameters,"
            " tokenize = 'porter ascii', content = '')"
        )
        terms = ([" ".join(fts_terms.terms(part)) for part in document] for document in documents)
        with transaction(self._db):
            insert = "INSERT INTO words (rowid, name, description, parameters) VALUES (?, ?, ?, ?)"
            self._db.executemany(insert, ((at, *columns) for at, columns in enumerate(terms)))
        self._lock = threading.Lock()

    def bm25(self, wanted: list[str]) -> dict[str, float]:
        if not wanted:
            return {}
        match = "SELECT rowid, -bm25(words) FROM words WHERE words MATCH ?"
        with self._lock:
            rows = self._db.execute(match, (fts_terms.any_of(wanted),))
            return {self.names[at]: score for at, score in rows}

    def cosines(self, query: bytes, vectors: Mapping[int, bytes]) -> dict[str, float]:
        with self._lock:
            pairs = ((at, query, vector) for at, vector in vectors.items())
            rows = self._db.executemany("SELECT ?, 1 - vec_distance_cosine(?, ?)", pairs)
            return {self.names[at]: cosine for at, cosine in rows}


@dataclass
class _ToolList:
    definitions: dict[str, Json]
    index: asyncio.Task[ToolIndex]
    model: Model | None = None
    vectors: dict[int, bytes] = field(default_factory=dict)
    """That model's vectors, by the tool's position in the list."""
    filling: asyncio.Task[None] | None = None


class ToolSearch:
    def __init__(self, db: apsw.Connection, embedder: Embedder) -> None:
        self._db, self._embedder = db, embedder
        self._tasks = Tasks()
        self._tool_lists: list[_ToolList] = []
        self._embedding = asyncio.Lock()  # So that lists which overlap embed each tool once.

    async def close(self) -> None:
        await self._tasks.close()

    async def search(
        self,
        query: str,
        definitions: Mapping[str, Json],
        limit: int,
        *,
        env: Env = NO_ENV,
        progress: Progress | None = None,
    ) -> Hits:
        """Rank these MCP definitions, keyed by name. Passing the same objects again is the fast path."""
        deadline = time.monotonic() + WAIT_SECONDS
        tools, wanted = self._tool_list(dict(definitions)), fts_terms.query_terms(query)
        filling = self._fill_soon(tools, env)
        index = await asyncio.shield(tools.index)
        bm25 = await asyncio.to_thread(index.bm25, wanted)
        try:
            model = await self._embedder.ready(env)
            [vector] = await self._embedder.embed(model, [query])
            while not filling.done() and time.monotonic() < deadline:
                await asyncio.wait([filling], timeout=min(1, deadline - time.monotonic()))
                if progress and not filling.done():
                    progress(len(tools.vectors), len(index.names), "Indexing tools")
        except Refusal as refusal:
            hits = score_fusion.lexical(bm25, limit)
            return Hits(_named_first(query, index.names, hits, limit), "lexical", lexical_note(refusal))
        vectors = dict(tools.vectors) if tools.model == model and query.strip() else {}

        def fused() -> list[Hit]:
            hits = score_fusion.fuse(
                index.cosines(vector, vectors), bm25, limit, fts_terms.foreign_share(wanted)
            )
            return _named_first(query, index.names, hits, limit)

        missing = len(index.names) - len(vectors) if query.strip() else 0
        return Hits(await asyncio.to_thread(fused), "fused", score_fusion.partial_note(missing, "tools"))

    def _tool_list(self, definitions: dict[str, Json]) -> _ToolList:
        tools = next((each for each in self._tool_lists if each.definitions == definitions), None)
        tools = tools or _ToolList(definitions, self._tasks.start(asyncio.to_thread(ToolIndex, definitions)))
        self._tool_lists = [tools, *(each for each in self._tool_lists if each is not tools)][:KEPT_LISTS]
        return tools

    def _fill_soon(self, tools: _ToolList, env: Env) -> asyncio.Task[None]:
        if tools.filling is None or tools.filling.done():
            tools.filling = self._tasks.start(self._fill(tools, env))
        return tools.filling

    async def _fill(self, tools: _ToolList, env: Env) -> None:
        model = await self._embedder.loaded(env)
        prose = (await asyncio.shield(tools.index)).prose
        if tools.model != model:
            tools.model, tools.vectors = model, {}
        if len(tools.vectors) == len(prose):
            return
        async with self._embedding:
            tools.vectors = await read(Path(self._db.filename), lambda db: _stored(db, model, prose))
            missing = [at for at in range(len(prose)) if at not in tools.vectors]
            for start in range(0, len(missing), BATCH):
                places = missing[start : start + BATCH]
                vectors = await self._embedder.embed(model, [prose[at] for at in places])
                tools.vectors.update(zip(places, vectors, strict=True))
                self._store({_key(model, prose[at]): tools.vectors[at] for at in places}, len(prose))

    def _store(self, vectors: Mapping[bytes, bytes], listed: int) -> None:
        with transaction(self._db) as db:
            db.executemany("INSERT OR IGNORE INTO tool_vectors VALUES (?, ?)", vectors.items())
            db.execute(
                "DELETE FROM tool_vectors WHERE rowid <= (SELECT max(rowid) FROM tool_vectors) - ?",
                (max(KEPT_VECTORS, 2 * listed),),
            )


def _key(model: Model, prose: str) -> bytes:
    return hashlib.sha256(f"{model.fingerprint}{prose}".encode()).digest()


def _stored(db: apsw.Connection, model: Model, prose: list[str]) -> dict[int, bytes]:
    keys = ((at, _key(model, text)) for at, text in enumerate(prose))
    return dict(db.executemany("SELECT ?, vector FROM tool_vectors WHERE key = ?", keys))


def _named_first(query: str, names: list[str], hits: list[Hit], limit: int) -> list[Hit]:
    """Put the tools whose exact name is the query first."""
    query = query.strip()
    ending, top = f"__{query}", hits[0].score if hits else 1.0
    named = dict.fromkeys(name for name in names if query and (name == query or name.endswith(ending)))
    return [*(Hit(name, top) for name in named), *(hit for hit in hits if hit.id not in named)][:limit]

"""The stored index of memories: FTS5 at once, vectors in the background, and a search over both.

Entries are grouped in partitions. Each has its own posting lists and chunks of vectors, so a search costs
only what its partitions hold, and a large one cannot crowd out a small one.
"""

import asyncio
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import apsw

from keelson_mcp.contract.json import well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import read, transaction
from keelson_mcp.embeddings import fts_terms, score_fusion
from keelson_mcp.embeddings.embedder import BATCH, NO_ENV, Embedder, Env, Model, lexical_note
from keelson_mcp.embeddings.score_fusion import Hits
from keelson_mcp.embeddings.vectors import with_vectors
from keelson_mcp.features.memory.ranking import Evidence
from keelson_mcp.system.tasks import Tasks

CANDIDATES = 400
"""About how many of a partition's nearest, by the signs of their vectors, are scored exactly."""
SAMPLE = 16
"""One entry in so many is kept apart, to estimate how far away the candidates end."""
POSTINGS = 2000
"""How many matches BM25 scores beside vectors. Words that would pass it are too common to add much."""
UNRELATED = 0.15
"""Under this cosine, an entry that shares no word with the query is left out."""
RARE = 25
"""A word is strong evidence if at most this many of a partition's entries hold it."""
CATCH_UP_SECONDS = 3.0
_POOLS = (100, 2000)
"""How many entries are weighed. The larger pool is used when too few in the smaller pass the filter."""
_WORTH_WAITING_FOR = 8 * BATCH
_MOST_NEIGHBOURS = 4096  # The most that sqlite-vec returns.

Weigh = Callable[[list[str]], Mapping[str, float]]
"""Filters ids, and returns a score factor for each one that it keeps."""


def _evenly(ids: list[str]) -> dict[str, float]:
    return dict.fromkeys(ids, 1)


class MemoryIndex:
    def __init__(self, db: apsw.Connection, embedder: Embedder) -> None:
        self._db, self._embedder = db, embedder
        self._path = Path(db.filename)
        self._tasks = Tasks()
        self._catching_up: asyncio.Task[None] | None = None

    async def close(self) -> None:
        await self._tasks.close()

    def put(self, id: str, text: str, partition: str, *, env: Env = NO_ENV) -> None:
        """Add or replace an entry, inside the caller's transaction if there is one. It waits for no model."""
        text = well_formed(text)
        with transaction(self._db) as db:
            self.delete(id)
            db.execute("INSERT INTO search_entries (id, part) VALUES (?, ?)", (id, partition))
            row = (db.last_insert_rowid(), " ".join(_prefixed(partition, fts_terms.terms(text))), text)
            db.execute("INSERT INTO search_words (rowid, terms, text) VALUES (?, ?, ?)", row)
        self._catch_up_soon(env)

    def delete(self, id: str) -> None:
        """Erase an entry's text, terms and vectors, inside the caller's transaction if there is one."""
        with transaction(self._db) as db:
            gone = db.execute("DELETE FROM search_entries WHERE id = ? RETURNING key, generation", (id,))
            for key, generation in gone.fetchall():
                db.execute("DELETE FROM search_words WHERE rowid = ?", (key,))
                if generation:
                    with_vectors(db).execute("DELETE FROM search_signs WHERE rowid = ?", (key,))

    async def search(
        self, query: str, partitions: Sequence[str], limit: int, weigh: Weigh = _evenly, *, env: Env = NO_ENV
    ) -> Hits:
        """Nothing is awaited after the last call of `weigh`, so what it saw still holds."""
        wanted, partitions = fts_terms.query_terms(query), list(dict.fromkeys(partitions))
        vector, generation, why_lexical = None, 0, ""
        try:
            model = await self._embedder.ready(env)
            generation = await self._nearly_caught_up(model, env)
            [vector] = await self._embedder.embed(model, [query])
        except Refusal as refusal:
            self._catch_up_soon(env)
            why_lexical = lexical_note(refusal)

        def gather(size: int, db: apsw.Connection) -> tuple[Evidence, str]:
            if vector is None or not query.strip():
                return Evidence(_bm25(db, wanted, partitions, size, None)), why_lexical
            missing = _missing(db, generation, partitions)
            bm25 = _bm25(db, wanted, partitions, size, None if missing else POSTINGS)
            words = fts_terms.typed_words(query)
            rare = [_rare_matches(db, word, partitions, fts_terms.phrase) for word in words]
            whole = rare[0] if len(rare) == 1 else _rare_matches(db, wanted, partitions, fts_terms.all_of)
            near = _nearest(with_vectors(db), vector, generation, partitions, size)
            cosines = {id: cosine for id, cosine in near.items() if cosine >= UNRELATED}
            cosines |= _cosines(db, vector, generation, "id", whole.union(bm25, *rare) - cosines.keys())
            evidence = Evidence(bm25, cosines, fts_terms.foreign_share(wanted), whole, rare)
            return evidence, score_fusion.partial_note(missing, "memories")

        for size in (max(pool, limit) for pool in _POOLS):
            evidence, note = await read(self._path, partial(gather, size))
            weights = weigh(ids := evidence.pool(size))
            if len(weights) >= limit or len(ids) < size:
                break
        return Hits(evidence.choose(weights, limit), "lexical" if vector is None else "fused", note)

    async def catch_up(self, *, env: Env = NO_ENV) -> None:
        """Return once every entry has its vector. Raises `Refusal` if the model is unavailable."""
        await asyncio.shield(self._catch_up_soon(env))

    def _catch_up_soon(self, env: Env) -> asyncio.Task[None]:
        if self._catching_up is None or self._catching_up.done():
            self._catching_up = self._tasks.start(self._embed_the_rest(env))
        return self._catching_up

    async def _nearly_caught_up(self, model: Model, env: Env) -> int:
        """Wait briefly for the vectors of new entries, unless the backlog is long. Return the generation."""
        generation = self._generation(model)
        backlog = self._db.execute(
            "SELECT count(*) FROM (SELECT 1 FROM search_entries WHERE generation < ? LIMIT ?)",
            (generation, _WORTH_WAITING_FOR),
        ).get
        if backlog:
            work = self._catch_up_soon(env)
            if backlog < _WORTH_WAITING_FOR:
                await asyncio.wait([work], timeout=CATCH_UP_SECONDS)
        return generation

    async def _embed_the_rest(self, env: Env) -> None:
        while True:
            model = await self._embedder.loaded(env)
            generation = self._generation(model)
            rows: list[Any] = self._db.execute(
                "SELECT key, (SELECT text FROM search_words WHERE rowid = key) FROM search_entries"
                " WHERE generation < ? ORDER BY generation LIMIT ?",
                (generation, BATCH),
            ).fetchall()
            if not rows:
                return
            vectors = await self._embedder.embed(model, [str(text) for _, text in rows])
            if generation == _current(self._db)[0]:
                self._store(generation, zip((key for key, _ in rows), vectors, strict=True))

    def _store(self, generation: int, vectors: Iterable[tuple[int, bytes]]) -> None:
        with transaction(with_vectors(self._db)) as db:
            for key, vector in vectors:
                # No key is used twice, so an entry that was replaced or deleted meanwhile is not found.
                stamp = "UPDATE search_entries SET generation = ? WHERE key = ? RETURNING part"
                for (part,) in db.execute(stamp, (generation, key)).fetchall():
                    db.execute("REPLACE INTO search_vectors VALUES (?, ?)", (key, vector))
                    db.execute(
                        "INSERT INTO search_signs (rowid, part, sampled, signs)"
                        " VALUES (?, ?, ?, vec_quantize_binary(?))",
                        (key, part, zlib.crc32(b"%d" % key) % SAMPLE == 0, vector),
                    )

    def _generation(self, model: Model) -> int:
        """The number of this model's vectors. A new model gets the next, which outdates older vectors."""
        generation, fingerprint = _current(self._db)
        if fingerprint == model.fingerprint:
            return generation
        with transaction(with_vectors(self._db)) as db:
            db.execute("INSERT INTO search_models VALUES (?, ?)", (generation + 1, model.fingerprint))
            db.execute(
                "DROP TABLE IF EXISTS search_signs; CREATE VIRTUAL TABLE search_signs USING vec0"
                "(part TEXT PARTITION KEY, sampled INTEGER PARTITION KEY,"
                f" signs BIT[{model.dimensions:d}], chunk_size=256)"
            )
        return generation + 1


def _current(db: apsw.Connection) -> tuple[int, str]:
    return db.execute("SELECT * FROM search_models ORDER BY generation DESC LIMIT 1").get or (0, "")


def _prefixed(partition: str, terms: Iterable[str]) -> list[str]:
    """Prefix the terms with their partition's number. A suffix would break stemming."""
    prefix = f"{zlib.crc32(partition.encode()) % 1_000_000:06d}"
    return [prefix + term for term in terms]


def _missing(db: apsw.Connection, generation: int, partitions: Sequence[str]) -> int:
    count = "SELECT count(*) FROM search_entries WHERE generation < ? AND part = ?"
    return sum(db.execute(count, (generation, partition)).get for partition in partitions)


def _bm25(
    db: apsw.Connection, wanted: list[str], partitions: Sequence[str], limit: int, budget: int | None
) -> dict[str, float]:
    found: dict[str, float] = {}
    for partition in partitions:
        terms = _prefixed(partition, wanted)
        if terms := terms if budget is None else _rarest(db, terms, budget):
            # Two partitions may share a prefix, so check the entry's partition too.
            rows = db.execute(
                "SELECT id, -bm25(search_words) AS score FROM search_words"
                " CROSS JOIN search_entries ON key = search_words.rowid"
                " WHERE search_words MATCH ? AND part = ? ORDER BY score DESC, key DESC LIMIT ?",
                (fts_terms.any_of(terms), partition, limit),
            )
            found.update(rows)
    return found


def _rare_matches(
    db: apsw.Connection, terms: Sequence[str], partitions: Sequence[str], joined: Callable[[list[str]], str]
) -> set[str]:
    """The entries that match, from each partition in which few do."""
    found: set[str] = set()
    for partition in partitions if terms else ():
        rows: list[Any] = db.execute(
            "SELECT id FROM search_words CROSS JOIN search_entries ON key = search_words.rowid"
            " WHERE search_words MATCH ? AND part = ? LIMIT ?",
            (joined(_prefixed(partition, terms)), partition, RARE + 1),
        ).fetchall()
        if len(rows) <= RARE:
            found.update(id for (id,) in rows)
    return found


def _rarest(db: apsw.Connection, terms: list[str], budget: int) -> list[str]:
    """As many of the rarest terms as match no more than `budget` entries between them."""
    count = "SELECT count(*) FROM (SELECT 1 FROM search_words WHERE search_words MATCH ? LIMIT ?)"
    counts = {term: db.execute(count, (fts_terms.any_of([term]), budget + 1)).get for term in terms}
    return [term for term in sorted(terms, key=counts.__getitem__) if (budget := budget - counts[term]) >= 0]


def _nearest(
    db: apsw.Connection, vector: bytes, generation: int, partitions: Sequence[str], limit: int
) -> dict[str, float]:
    if generation != _current(db)[0]:
        return {}
    count = max(CANDIDATES, 2 * limit)
    keys = [key for partition in partitions for key in _candidates(db, vector, partition, count)]
    return _cosines(db, vector, generation, "key", keys)


def _candidates(db: apsw.Connection, vector: bytes, partition: str, count: int) -> list[int]:
    """About `count` keys, the nearest by Hamming distance.

    sqlite-vec takes a pass over a chunk for each result that it keeps, which costs several times the scan
    itself. With a radius, read off the sample, most chunks have nothing to keep.
    """

    def scan(sampled: bool, most: int, radius: float) -> list[Any]:
        return db.execute(
            "SELECT rowid, distance FROM search_signs WHERE signs MATCH vec_quantize_binary(?)"
            " AND k = ? AND part = ? AND sampled = ? AND distance <= ?",
            (vector, min(most, _MOST_NEIGHBOURS), partition, sampled, radius),
        ).fetchall()

    share = math.ceil(count / SAMPLE)
    sample = scan(True, share, math.inf)
    radius = sample[-1][1] if len(sample) == share else math.inf
    return [key for key, _ in sample + scan(False, 2 * count, radius)]


def _cosines(
    db: apsw.Connection, vector: bytes, generation: int, column: str, values: Iterable[str | int]
) -> dict[str, float]:
    return dict(
        db.execute(
            "SELECT id, 1 - vec_distance_cosine(vector, ?) FROM search_entries"
            f" CROSS JOIN search_vectors USING (key) WHERE search_entries.{column} IN"
            " (SELECT value FROM json_each(?)) AND +generation = ?",
            (vector, json.dumps(list(values)), generation),
        )
    )

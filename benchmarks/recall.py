"""Times `recall` of many memories against a brute-force float scan in sqlite-vec, and compares top tens.

    python benchmarks/recall.py [--memories 100000] [--sentences 10000] [--model FOLDER] [--home FOLDER]

The model embeds real sentences, from the docstrings of Python's standard library. To spare it the rest, a
memory is two of them, and its vector the normalised sum of theirs. With as many sentences as memories, each
memory is one sentence and every vector is the model's own. Queries are other sentences, cut to eight words.
"""

import argparse
import ast
import os
import random
import re
import statistics
import sysconfig
import tempfile
import time
import warnings
from contextlib import aclosing, suppress
from pathlib import Path

import apsw
import numpy
import uvloop

from keelson_mcp.embeddings.embedder import Embedder
from keelson_mcp.embeddings.vectors import with_vectors
from keelson_mcp.features.memory.entries import Entry, scope_of
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.host import Host
from keelson_mcp.settings.config import SearchSettings

QUERIES = 100


class Primed(Embedder):
    """The real model, except for texts whose vectors it is given."""

    known: dict[str, bytes]

    async def embed(self, model, texts):
        if texts[0] in self.known:
            return [self.known.pop(text) for text in texts]
        return await super().embed(model, texts)

    aclose = Embedder.close


def sentences() -> list[str]:
    found = set()
    for path in Path(sysconfig.get_path("stdlib")).rglob("*.py"):
        if {"site-packages", "test", "tests"} & {*path.parts}:
            continue
        with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                    text = " ".join((ast.get_docstring(node) or "").split())
                    found.update(each for each in re.split(r"(?<=\.) ", text) if 30 < len(each) < 160)
    return random.Random(0).sample(sorted(found), len(found))


async def fill(host: Host, project: Path, texts: list[str], count: int) -> None:
    embedder, caller, now = host.core.embedder(), host.caller(project), int(time.time())
    vectors = await embedder.embed(await embedder.fetch(env=os.environ), texts)
    known = dict(zip(texts, vectors, strict=True)) if len(texts) >= count else {}
    arrays, choose = [numpy.frombuffer(each, numpy.float32) for each in vectors], random.Random(1)
    while len(known) < count:
        a, b = choose.sample(range(len(texts)), 2)
        both = arrays[a] + arrays[b]
        known[f"{texts[a]} {texts[b]}"] = (both / numpy.linalg.norm(both)).tobytes()
    scope = scope_of(caller.project)
    drafts = [Entry("", scope, "lesson", text, "", "evidence", "", "", now, now) for text in known]
    embedder.known = known
    await host.core.features[MemoryFeature].service().restore(drafts, caller)
    await host.core.features[MemoryFeature].index().catch_up()


def baseline(db: apsw.Connection, path: Path, dimensions: int) -> apsw.Connection:
    scan = with_vectors(apsw.Connection(str(path)))
    scan.execute(f"CREATE VIRTUAL TABLE floats USING vec0(vector FLOAT[{dimensions}])")
    with scan:
        rows = db.execute("SELECT key, vector FROM search_vectors")
        scan.executemany("INSERT INTO floats (rowid, vector) VALUES (?, ?)", rows)
    return scan


async def measure(options: argparse.Namespace, scratch: Path) -> None:
    root, texts = Path(options.home or scratch).resolve(), sentences()
    queries = [" ".join(text.split()[:8]) for text in texts[:QUERIES]]
    (project := root / "project").mkdir(parents=True, exist_ok=True)
    async with (
        Host(root / "home") as host,
        aclosing(Primed(host.home, host.core.guardian, lambda: options.model)) as embedder,
    ):
        host.core.embedder.loaded, embedder.known, db = embedder, {}, host.core.db
        if not db.execute("SELECT count(*) FROM search_entries").get:
            await fill(host, project, texts[QUERIES:][: options.sentences], options.memories)
        model = await embedder.fetch(env=os.environ)
        scan = baseline(db, scratch / "floats.db", model.dimensions)
        ids, rows = dict(db.execute("SELECT key, id FROM search_entries")), []
        for query in queries:
            [vector] = await embedder.embed(model, [query])
            start = time.perf_counter()
            found = scan.execute("SELECT rowid FROM floats WHERE vector MATCH ? AND k = 10", (vector,))
            exact = {ids[key] for (key,) in found}
            middle = time.perf_counter()
            recalled = await host.memory.recall(query, limit=10, cwd=project)
            end = time.perf_counter()
            rows.append(
                (middle - start, end - middle, sum(each["id"] in exact for each in recalled["items"]))
            )
    scans, recalls, kept = zip(*rows, strict=True)
    slow, quick = statistics.median(scans), statistics.median(recalls)
    print(f"{len(ids):,} memories, {QUERIES} queries, load {os.getloadavg()[0]:.1f}")
    print(f"float scan, given the query's vector: {slow * 1000:.1f} ms")
    print(f"the whole call of recall: {quick * 1000:.1f} ms ({quick / slow:.2f} of the scan)")
    print(f"the scan's top ten that it returns: {statistics.mean(kept) / 10:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--memories", type=int, default=100_000)
    parser.add_argument("--sentences", type=int, default=10_000)
    parser.add_argument("--model", default=SearchSettings().model)
    parser.add_argument("--home", help="keep the index here, and use it again next time")
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))

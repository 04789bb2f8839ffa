"""Measures tool search: recall@5 on public servers' real tools, and time from 500 to 5,000 tools.

    python benchmarks/tool_search.py [--model FOLDER] [--home FOLDER] [--sizes 500 5000]

It needs `npx` and `uvx` on PATH.
A host installs and lists the servers of `data/servers.toml`. The queries in `data/queries.toml` are
model-written and model-labelled; one counts as found if a tool that it lists is among the first five.
The larger lists are the same tools under numbered server names, so each has to be embedded.
"""

import argparse
import asyncio
import itertools
import json
import os
import statistics
import tempfile
import time
import tomllib
from pathlib import Path

import uvloop

from keelson_mcp.embeddings import fts_terms, score_fusion
from keelson_mcp.features.discovery.feature import DiscoveryFeature
from keelson_mcp.features.discovery.tool_search import ToolIndex
from keelson_mcp.host import Host
from keelson_mcp.settings.config import SearchSettings

DATA = Path(__file__).with_name("data")
SERVERS = (DATA / "servers.toml").read_text(encoding="utf-8")
LISTING_SECONDS = 300


async def real_tools(host: Host, project: Path) -> dict[str, dict]:
    wanted, deadline = set(tomllib.loads(SERVERS)["servers"]), time.monotonic() + LISTING_SECONDS
    while True:
        tools = {t["name"]: t for t in await host.tools(cwd=project) if t["name"].split("__")[1] in wanted}
        if not (missing := wanted - {name.split("__")[1] for name in tools}):
            return tools
        if time.monotonic() > deadline:
            raise SystemExit(f"Not listed: {', '.join(sorted(missing))}. See {host.home.root / 'logs'}.")
        await asyncio.sleep(1)


async def quality(host: Host, tools: dict[str, dict], queries: dict[str, list[str]]) -> None:
    model, catalog = await host.core.embedder().fetch(env=os.environ), ToolIndex(tools)
    vectors = dict(enumerate(await host.core.embedder().embed(model, catalog.prose)))
    ranks = {"lexical": [], "vector": [], "fused": []}
    for query, labels in queries.items():
        right = {f"mcp__{label}" for label in labels}
        if unknown := right - tools.keys():
            raise SystemExit(f"No such tool: {unknown}")
        [vector] = await host.core.embedder().embed(model, [query])
        found = {
            "lexical": score_fusion.lexical(catalog.bm25(fts_terms.query_terms(query)), 5),
            "vector": score_fusion.best(catalog.cosines(vector, vectors), 5),
            "fused": (await host.core.features[DiscoveryFeature].search().search(query, tools, 5)).hits,
        }
        for way, hits in found.items():
            ranks[way].append(next((at for at, hit in enumerate(hits) if hit.id in right), 5))
    print(f"{len(tools)} tools, {len(queries)} queries")
    for way, places in ranks.items():
        at_1, at_5 = (statistics.mean(place < k for place in places) for k in (1, 5))
        print(f"{way:8} recall@1 {at_1:.3f}  recall@5 {at_5:.3f}")


async def scale(host: Host, tools: dict[str, dict], queries: list[str], size: int) -> None:
    copies = (
        (name.replace("mcp__", f"mcp__s{size}n{copy}-"), definition)
        for copy in itertools.count()
        for name, definition in tools.items()
    )
    many, start = dict(itertools.islice(copies, size)), time.perf_counter()
    while note := (await host.core.features[DiscoveryFeature].search().search(queries[0], many, 5)).note:
        print(note)
    indexing, times = time.perf_counter() - start, []
    for query in queries:
        start = time.perf_counter()
        await host.core.features[DiscoveryFeature].search().search(query, many, 5)
        times.append(time.perf_counter() - start)
    median, load = statistics.median(times) * 1000, os.getloadavg()[0]
    print(f"{size:5} tools: indexed in {indexing:.1f} s, searched in {median:.1f} ms (load {load:.1f})")


async def measure(options: argparse.Namespace, scratch: Path) -> None:
    home, project = Path(options.home or scratch / "home"), scratch / "project"
    home.mkdir(exist_ok=True)
    project.mkdir()
    config = f"{SERVERS}\n[search]\nmodel = {json.dumps(options.model)}\n"
    (home / "config.toml").write_text(config, encoding="utf-8")
    queries = tomllib.loads((DATA / "queries.toml").read_text(encoding="utf-8"))
    async with Host(home) as host:
        tools = await real_tools(host, project)
        await quality(host, tools, queries)
        for size in options.sizes:
            await scale(host, tools, list(queries), size)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=SearchSettings().model)
    parser.add_argument("--home", help="keep the installed servers and the vectors here")
    parser.add_argument("--sizes", type=int, nargs="*", default=[500, 5000])
    with tempfile.TemporaryDirectory() as folder:
        uvloop.run(measure(parser.parse_args(), Path(folder)))

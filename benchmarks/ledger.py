"""Times a host whose ledger has a million rows against one whose ledger is new, in one run.

    python benchmarks/ledger.py [--rows 1000000]

The two homes take turns, so that both meet the same load. A call is `Host.call` of a tool that does nothing.
"""

import argparse
import asyncio
import json
import resource
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

import uvloop

from keelson_mcp import Rib, RibContext
from keelson_mcp.contract.json import Json
from keelson_mcp.database.connection import open_database, read
from keelson_mcp.features.admin.pages.ledger_views import CHECKED_ROWS
from keelson_mcp.host import Host
from keelson_mcp.ledger import queries, verify
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.retention import MB, Retention
from keelson_mcp.settings.home import Home

ROUNDS, CALLS = 9, 500
FILTERS = {
    "list": queries.Filter(),
    "list_common_tool": queries.Filter(tool="mcp__server3__*"),
    "list_no_match": queries.Filter(tool="*absent*"),
    "list_oldest_trace": queries.Filter(trace=f"{0:032x}"),
}
rib = Rib("bench")


@rib.tool(read_only=True)
async def nothing(ctx: RibContext) -> str:
    """Do nothing."""
    return ""


def grow(home: Home, rows: int) -> float:
    """Write this many rows, and return the CPU microseconds that each call's two took."""
    payload, start = b'{"text":"a payload of forty bytes or so"}', time.thread_time()
    with closing(open_database(home)) as db, closing(Ledger(db, home)) as ledger:
        for n in range(rows // 2):
            name, trace = f"mcp__server{n % 10}__echo", f"{n:032x}"
            id = ledger.intent(
                name, actor="client:a", project="/a", trace=trace, parent=None, payload=payload
            )
            ledger.outcome(id, "ok", summarize(payload))
    return (time.thread_time() - start) / (rows // 2) * 1e6


async def milliseconds(work: Awaitable[object]) -> float:
    start = time.perf_counter()
    await work
    return (time.perf_counter() - start) * 1000


async def compare(hosts: list[Host], cost: Callable[[Host], Awaitable[float]]) -> Json:
    rounds = [[await cost(host) for host in hosts] for _ in range(ROUNDS)]
    new, full = map(statistics.median, zip(*rounds, strict=True))
    return {"new": round(new, 2), "full": round(full, 2), "ratio": round(full / new, 2)}


async def start_cpu(host: Host) -> float:
    start = time.process_time()
    async with Host(host.home.root):
        return (time.process_time() - start) * 1000


def call(host: Host) -> Awaitable[Json]:
    return host.call("mcp__bench__nothing", cwd=host.home.root.parent)


async def call_cpu(host: Host) -> float:
    start = time.thread_time()
    for _ in range(CALLS):
        await call(host)
    return (time.thread_time() - start) / CALLS * 1e6


def listing(wanted: queries.Filter) -> Callable[[Host], Awaitable[float]]:
    return lambda host: milliseconds(
        read(host.core.ledger.path, lambda db: queries.recent(db, wanted, 50, []))
    )


async def waits_during(host: Host, work: Awaitable[object]) -> Json:
    """How long calls take while `work` goes on, with their wait for a turn on the loop."""

    async def one() -> None:
        await asyncio.sleep(0)
        await call(host)

    task, waits = asyncio.ensure_future(milliseconds(work)), []
    while not task.done():
        waits.append(await milliseconds(one()))
    waits.sort()
    figures = {"median_ms": waits[len(waits) // 2], "p99_ms": waits[len(waits) * 99 // 100]}
    figures |= {"longest_ms": waits[-1], "seconds": task.result() / 1000, "calls": len(waits)}
    return {name: round(value, 2) for name, value in figures.items()}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


async def run(root: Path, rows: int) -> Json:
    new, full = hosts = [Host(root / name, ribs=[rib]) for name in ("new", "full")]
    figures: Json = {"rows": rows, "record_cpu_us": round(grow(full.home, rows), 1)}
    size = figures["file_mb"] = full.home.database.stat().st_size // MB
    figures["start_cpu_ms"] = await compare(hosts, start_cpu)
    async with new, full:
        figures["call_cpu_us"] = await compare(hosts, call_cpu)
        for name, wanted in FILTERS.items():
            figures[f"{name}_ms"] = await compare(hosts, listing(wanted))
        figures["page_check_ms"] = round(await milliseconds(verify.verify(full.core.ledger, CHECKED_ROWS)))
        peak, cpu = peak_mb(), time.process_time()
        await full.verify_ledger()
        figures["verify_cpu_s"] = round(time.process_time() - cpu, 1)
        figures["verify_added_mb"] = round(peak_mb() - peak, 1)
        figures["calls_alone"] = await waits_during(full, asyncio.sleep(2))
        retention = Retention(full.core.ledger, lambda: max(size, 1))
        figures["calls_while_pruning"] = await waits_during(full, retention.enforce())
        if retention.error:
            raise retention.error
    return figures


def measure(rows: int = 1_000_000) -> Json:
    with tempfile.TemporaryDirectory() as root:
        return uvloop.run(run(Path(root), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    for name, figure in measure(parser.parse_args().rows).items():
        print(f"{name:22}{json.dumps(figure)}")


if __name__ == "__main__":
    main()

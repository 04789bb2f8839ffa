"""Times the first code index against bare tree-sitter parsing, and each query after a one-file change.

    python benchmarks/code_index.py [--rounds 3] [FOLDER]

The folder, by default Python's standard library, is copied first. Every time but the bare one is that of a
whole tool call on an embedded host. Bare parsing is one process that reads and parses the indexed files.
Times are CPU time, the workers' included, so other load on the machine matters little. It needs Linux.
"""

import argparse
import asyncio
import shutil
import statistics
import sysconfig
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import uvloop

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages import language_of, parse, workers
from keelson_mcp.features.code.index.extract import MAX_BYTES
from keelson_mcp.features.code.index.index import SETTLED_NS
from keelson_mcp.host import Host

PROBE, ADDED = "probe.py", "added.py"
QUERIES = {
    "symbols": {"query": "benchmark_probe"},
    "outline": {"path": PROBE},
    "symbol": {"name": "benchmark_probe"},
    "imports": {"path": PROBE},
    "map": {},
}


def cpu_time() -> float:
    """Of this process and its living workers."""
    pids = ["self"]
    for parent in pids:  # It grows: the workers are the supervisor's children.
        pids += [pid for task in Path(f"/proc/{parent}/task").glob("*/children") for pid in _words(task)]
    return time.process_time() + sum(int(_words(Path(f"/proc/{pid}/schedstat"))[0]) for pid in pids[1:]) / 1e9


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except (FileNotFoundError, ProcessLookupError):  # Its thread has ended.
        return []


async def longest_pause(pauses: list[float]) -> None:
    while True:
        start = time.perf_counter()
        await asyncio.sleep(0.005)
        pauses.append(time.perf_counter() - start - 0.005)


async def measure(scratch: Path, project: Path, rounds: int) -> None:
    files = [project / name for name in Workspace.at(project).files() if language_of(name)]
    files = [path for path in files if path.stat().st_size <= MAX_BYTES]
    times: dict[str, list[float]] = defaultdict(list)
    pauses: list[float] = []
    for turn in range(rounds):
        # Idle workers leave, so that every first index pays for starting them.
        await asyncio.sleep(workers.IDLE_SECONDS + 1 if turn else SETTLED_NS / 1e9)
        start = time.process_time()
        for path in files:
            parse(path, path.read_bytes())
        times["bare parsing"].append(time.process_time() - start)
        async with Host(scratch / f"home{turn}") as host:

            async def timed(label: str, tool: str) -> None:
                start = cpu_time()
                result = await host.call(f"mcp__code__{tool}", QUERIES[tool], cwd=project)
                times[label].append(cpu_time() - start)
                assert not result.get("isError"), result

            await host.tools(cwd=project)
            watching = asyncio.create_task(longest_pause(pauses))
            await timed("first index", "symbols")
            watching.cancel()
            await timed("first import graph", "imports")
            for tool in [*QUERIES] * 3:
                with (project / PROBE).open("a") as probe:
                    probe.write("benchmark_probe()\n")
                await timed(tool, tool)
            for tool in ["imports", "map"] * 3:
                (project / ADDED).write_text("import json\n")
                await timed(f"{tool}, file added", tool)
                (project / ADDED).unlink()
                await timed(f"{tool}, file gone", tool)
    median = {label: statistics.median(values) for label, values in times.items()}
    bare, first = median.pop("bare parsing"), median.pop("first index")
    print(f"{len(files)} files, {sum(path.stat().st_size for path in files) / 1e6:.0f} MB")
    print(f"{'bare parsing':20}{bare:7.2f} s")
    print(
        f"{'first index':20}{first:7.2f} s   {first / bare:.2f}x; the loop paused {max(pauses):.3f} s at most"
    )
    for label, seconds in median.items():
        print(f"{label:20}{seconds * 1000:7.0f} ms  1/{first / seconds:.0f} of the first index")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", default=sysconfig.get_path("stdlib"))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve() / "project"
        unwanted = shutil.ignore_patterns("site-packages", "__pycache__", ".git", ".venv", "*.a", "*.so")
        shutil.copytree(options.folder, project, symlinks=True, ignore=unwanted)
        (project / PROBE).write_text("import os\n\ndef benchmark_probe(): ...\n")
        uvloop.run(measure(project.parent, project, options.rounds))


if __name__ == "__main__":
    main()

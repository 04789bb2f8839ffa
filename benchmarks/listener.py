"""What the seccomp listener costs: programs confined with it, against the same confined by Landlock alone.

    scripts/bench listener [--rounds 15]

A start is timed from planning the sandbox to the server's list of tools. The guardian is used without a host,
whose own work would be the same on both sides and make the ratio look better. A first round is not counted.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import TypeVar
from unittest import mock

from benchmarks import rounds
from benchmarks.contenders import NPM_BIN, PEERS, Scratch, scratch
from benchmarks.rounds import Figures
from keelson_mcp.guardian import Guardian, Kernel, Launch, Process, Sandbox
from keelson_mcp.guardian.linux.kernel import probe
from keelson_mcp.settings.home import Home
from tests.support.wire import Wire

T = TypeVar("T")

MOST = 1.25
OPENS, FILES = 5000, 5000
STARTS = {
    "Start of server-filesystem (Node SDK), ms": (str(NPM_BIN / "mcp-server-filesystem"), "."),
    "Start of mcp-server-time (Python SDK), ms": (str(PEERS / "servers" / "bin" / "mcp-server-time"),),
}
OPEN = "Opening and closing a granted file, µs"
CREATE = f"Creating {FILES:,} files in a granted folder, ms"
FILE_WORK = f"""
import os, tempfile, time

def seconds(paths, flags):
    began = time.perf_counter()
    for path in paths:
        os.close(os.open(path, flags))
    return time.perf_counter() - began

with tempfile.TemporaryDirectory(dir=os.getcwd()) as folder:
    paths = [f"{{folder}}/{{n}}" for n in range({FILES})]
    print([seconds(paths, os.O_WRONLY | os.O_CREAT), seconds(paths[:1] * {OPENS}, os.O_RDONLY)], flush=True)
"""


def list_tools(ends: SimpleNamespace) -> float:
    """The time at which the list came."""
    assert Wire(ends).initialize().tools()
    return time.perf_counter()


def file_figures(ends: SimpleNamespace) -> Figures:
    creating, opening = json.loads(ends.stdout.read())
    return {OPEN: opening / OPENS * 1e6, CREATE: creating * 1e3}


async def finish(process: Process, kernel: Kernel, talk: Callable[[SimpleNamespace], T]) -> T:
    assert process.enforcement.confined and process.enforcement.listener == bool(kernel.listener)
    with (
        open(process.stdin, "wb") as stdin,
        open(process.stdout, "rb") as stdout,
        open(process.stderr) as log,
    ):
        try:
            return await asyncio.to_thread(talk, SimpleNamespace(stdin=stdin, stdout=stdout))
        except Exception as error:
            await process.stop(0)
            error.add_note(log.read()[-4000:])
            raise
        finally:
            await process.stop(0)


async def measure(guardian: Guardian, place: Scratch, kernel: Kernel) -> Figures:
    def launch(*argv: str) -> Launch:
        private, sandbox = Home.at(place.home).server_home("s"), Sandbox(write=(place.project,))
        return Launch(argv, place.project, {}, private, sandbox, place.env, real_home=True)

    figures: Figures = {}
    with mock.patch("keelson_mcp.guardian.guardian.probe", return_value=kernel):
        for label, argv in STARTS.items():
            began = time.perf_counter()
            listed = await finish(await guardian.spawn(launch(*argv)), kernel, list_tools)
            figures[label] = (listed - began) * 1e3
        process = await guardian.spawn(launch(sys.executable, "-I", "-S", "-c", FILE_WORK))
        return figures | await finish(process, kernel, file_figures)


def main() -> None:
    count, kernel = rounds.rounds_asked(__doc__, 15), probe()
    if not kernel.listener:
        sys.exit(f"There is no listener to measure here: {kernel.lacks or kernel.no_listener}.")
    with scratch({}) as place, asyncio.Runner() as runner:
        guardian = Guardian(Home.at(place.home))

        def round_with(kernel: Kernel) -> Figures:
            return runner.run(measure(guardian, place, kernel))

        sides = [partial(round_with, each) for each in (kernel, replace(kernel, listener=0))]
        try:
            for side in sides:
                side()
            watched, unwatched = rounds.interleave(count, *sides)
        finally:
            runner.run(guardian.__aexit__())

    def row(label: str) -> list[str]:
        ratios = rounds.ratios(unwatched, watched, label)
        verdict = "met" if statistics.median(ratios) < MOST else "**missed**"
        medians = (rounds.median(side, label) for side in (watched, unwatched))
        return [label, *medians, rounds.spread(ratios), f"under {MOST}x, {verdict}" * (label in STARTS)]

    rounds.table(["Figure", "With the listener", "Without", "Times as long", "Target"], map(row, watched[0]))


if __name__ == "__main__":
    main()

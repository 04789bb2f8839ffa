"""A real host, killed at random points of its runs."""

import asyncio
import random
import sys
from collections import Counter

import pytest

from tests.support.features import runs_of

HOST = """
import asyncio, sys
from tests.support.features import workflows_of
from tests.support.features import runs_of
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host

async def main(home, project, count):
    async with Host(home) as host:
        call = Call("test", {}, host.caller(project))
        with runs_of(host).subscribed(lambda event: print(event.run, event.type, event.node, flush=True)):
            for _ in range(int(count)):
                runs_of(host).start(workflows_of(host).find("flow", call.caller.project), call)
            await asyncio.Event().wait()

asyncio.run(main(*sys.argv[1:]))
"""
RUNS_PER_KILL = 10
AFTER = {"a": [], "b": ["a"], "c": ["a"], "d": ["b", "c"], "ask": ["d"], "e": ["ask"]}


def node(id):
    body = {"bash": f'echo "$ARTIFACTS_DIR:{id}" >> log; echo {id}'}
    return {"id": id, "depends_on": AFTER[id]} | ({"approval": {"message": "?"}} if id == "ask" else body)


async def kill_after(bench, wanted, count):
    """Returns the events that the host told before it was killed."""
    arguments = map(str, (bench.home, bench.project, RUNS_PER_KILL))
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, *arguments, stdout=-1)
    told = []
    try:
        async with asyncio.timeout(60):
            while sum(type == wanted for _, type, _ in told) < count:
                told.append((await host.stdout.readline()).decode().split())
    finally:
        host.kill()
        rest, _ = await host.communicate()
    return told + [line.split() for line in rest.decode().split("\n")[:-1]]


@pytest.mark.parametrize("seed", range(6))
async def test_no_finished_node_is_repeated_or_lost(bench, seed):
    bench.save(*map(node, AFTER), name="flow", mutates_checkout=False)
    await bench.stop()
    wanted, most = ("node_started", "node_done", "approval_awaiting")[seed % 3], (40, 40, 8)[seed % 3]
    told = await kill_after(bench, wanted, random.Random(seed).randint(1, most))

    await bench.restart()
    runs, caller = runs_of(bench.host), bench.call().caller
    found = [runs.get(run.id, caller) for run in runs.list(caller)]
    assert len(found) == RUNS_PER_KILL and not runs.busy
    for run in found:
        finished = {node.id for node in run.nodes if node.status == "succeeded"}
        cut_off = {node.id for node in run.nodes if node.code == "interrupted"}
        assert {id for of, type, id in told if (of, type) == (run.id, "node_done")} <= finished
        if [run.id, "approval_awaiting", "ask"] in told:
            assert run.status == "paused"
        if run.status != "paused":
            assert (run.status, run.code) == ("failed", "interrupted")
            await bench.resume(run)
        run = await bench.answer(run, text="ask\n")
        assert run.status == "succeeded"
        assert [node.output for node in run.nodes] == [f"{id}\n" for id in AFTER]
        ran = Counter(line.rpartition(":")[2] for line in bench.words() if line.startswith(run.artifacts))
        for id in AFTER.keys() - {"ask"}:
            assert ran[id] in ((1, 2) if id in cut_off else (1,))
    await bench.host.verify_ledger()

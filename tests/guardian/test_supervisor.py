import asyncio
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Guardian, Sandbox

# Prints the pid of a grandchild that has left its session and its parent, and ignores SIGTERM.
DAEMON = """(setsid sh -c 'trap "" TERM; echo $$; exec sleep 60' &)"""
BOTH = pytest.mark.parametrize("sandbox", [Sandbox(), None], ids=["confined", "unconfined"])


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def parent_of(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


async def with_daemon(world, guardian=None, **more):
    process = await (guardian or world.guardian).spawn(world.launch("sh", "-c", f"{DAEMON}; read _", **more))
    return process, int(await world.line(process))


async def test_pipes_and_exit_code(world):
    process = await world.guardian.spawn(world.launch("sh", "-c", "cat; echo $$ >&2; exit 7"))
    os.write(process.stdin, b"hello")
    outcome, *codes = await asyncio.gather(world.finish(process), process.wait(), process.wait())
    assert (outcome.out, outcome.err, codes) == ("hello", str(process.pid), [7, 7])


@BOTH
async def test_stop_ends_one_family_and_no_other(world, sandbox):
    first, first_daemon = await with_daemon(world, sandbox=sandbox)
    second, second_daemon = await with_daemon(world, sandbox=sandbox)
    await first.stop(grace=0.05)
    assert (await world.finish(first)).code == -signal.SIGTERM
    assert not world.is_running(first_daemon)
    assert world.is_running(second_daemon)
    await world.finish(second)  # It exits by itself.
    assert not world.is_running(second_daemon)


async def test_a_descendant_gets_its_grace_after_the_child_has_gone(world):
    tidy = 'trap "sleep 0.1; echo tidied; exit" TERM; echo ready; while :; do sleep 0.05; done'
    process = await world.guardian.spawn(world.launch("sh", "-c", f"setsid sh -c '{tidy}' & wait"))
    await world.line(process)
    await process.stop(grace=60)
    assert (await world.finish(process)).out == "tidied"


async def test_a_child_that_ignores_sigterm_is_killed_even_if_stop_is_cancelled(world):
    process = await world.guardian.spawn(world.launch("sh", "-c", "trap '' TERM; echo; exec sleep 60"))
    await world.line(process)
    stopping = asyncio.create_task(process.stop(grace=0.1))
    await asyncio.sleep(0)
    stopping.cancel()
    assert (await world.finish(process)).code == -signal.SIGKILL


async def test_a_descendant_that_changes_its_mark_is_still_ended(world):
    script = f"ulimit -x 5; {DAEMON.replace('&)', '& wait)')} & read _"
    process = await world.guardian.spawn(world.launch("bash", "-c", script))
    daemon = int(await world.line(process))
    await world.finish(process)
    assert not world.is_running(daemon)


async def test_leaving_ends_everything(world):
    async with Guardian(world.home) as guardian:
        process, daemon = await with_daemon(world, guardian)
        supervisor = parent_of(process.pid)
    assert not any(map(world.is_running, (process.pid, daemon, supervisor)))
    await world.finish(process)
    with pytest.raises(Refusal, match="stopping"):
        await guardian.spawn(world.launch("true"))


HOST = """
import asyncio, os, sys
from keelson_mcp.guardian import Guardian, Launch, Sandbox
from keelson_mcp.settings.home import Home

async def main(home, script):
    async with Guardian(home) as guardian:
        launch = Launch(("sh", "-c", script), None, {}, home.server_home("a"), Sandbox(), {})
        process = await guardian.spawn(launch)
        print(process.pid, int(os.read(process.stdout, 99)), flush=True)
        await process.wait()

asyncio.run(main(Home.at(sys.argv[1]), sys.argv[2]))
"""


async def test_nothing_outlives_a_host_whose_group_is_killed(world):
    argv = [sys.executable, "-c", HOST, world.home.root, f"{DAEMON}; trap '' TERM; sleep 60"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, start_new_session=True) as host:
        child, daemon = map(int, host.stdout.readline().split())
        supervisor = parent_of(child)
        os.killpg(host.pid, signal.SIGKILL)
    await until(lambda: not any(map(world.is_running, (child, daemon, supervisor))))


async def test_a_killed_supervisor_takes_its_children_and_is_replaced(world):
    process, daemon = await with_daemon(world)
    plan = await world.guardian.plan(world.launch("echo", "again"))
    os.kill(parent_of(process.pid), signal.SIGKILL)
    assert (await world.finish(await world.guardian.spawn(plan))).out == "again"
    assert await process.wait() == -signal.SIGKILL
    assert not world.is_running(daemon)
    await world.finish(process)


async def test_many_at_once_from_one_plan_leak_nothing(world):
    plan = await world.guardian.plan(world.launch("echo"))

    async def echo(word):
        process = await world.guardian.spawn(replace(plan, argv=(*plan.argv, word)))
        return (await world.finish(process)).out

    await echo("warm")
    before, words = len(os.listdir("/proc/self/fd")), [str(n) for n in range(60)]
    assert await asyncio.gather(*map(echo, words)) == words
    assert len(os.listdir("/proc/self/fd")) == before


async def test_a_cancelled_spawn_leaves_nothing(world):
    plan = await world.guardian.plan(world.launch("sleep", "60"))
    await world.run("true")
    before = len(os.listdir("/proc/self/fd"))
    spawning = asyncio.create_task(world.guardian.spawn(plan))
    await asyncio.sleep(0)
    spawning.cancel()
    with pytest.raises(asyncio.CancelledError):
        await spawning
    await until(lambda: len(os.listdir("/proc/self/fd")) == before)


@BOTH
async def test_a_child_inherits_no_descriptor_and_no_signal_state(world, sandbox):
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    try:
        sibling = await world.guardian.spawn(world.launch("cat"))
    finally:
        signal.signal(signal.SIGHUP, previous)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR1])
    process = await world.guardian.spawn(world.launch("cat", sandbox=sandbox))
    os.write(process.stdin, b"loaded\n")
    await world.line(process)
    assert sorted(os.listdir(f"/proc/{process.pid}/fd")) == ["0", "1", "2"]
    status = Path(f"/proc/{process.pid}/status").read_text()
    assert f"SigBlk:\t{0:016}\nSigIgn:\t{0:016}\n" in status
    await asyncio.gather(world.finish(process), world.finish(sibling))


async def test_large_and_odd_arguments_arrive_whole(world):
    words = ["x" * 100_000] * 8
    assert (await world.run("sh", "-c", 'printf %s "$@" | wc -c', "sh", *words)).out == "800000"
    assert (await world.run("printf", "%s", "é $HOME 'a'")).out == "é $HOME 'a'"
    with pytest.raises(Refusal, match="Shorten"):
        await world.run("true", "x" * 3_000_000)
    with pytest.raises(Refusal, match="NUL"):
        await world.run("true", "a\0b")

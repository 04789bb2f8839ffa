import asyncio
import os
import signal
import socket
import subprocess
import sys

import pytest

from keelson_mcp.code.languages import parse
from keelson_mcp.code.languages import workers as pool
from keelson_mcp.contract.refusal import Refusal
from tests.support.waiting import eventually, is_running


@pytest.fixture
async def workers():
    async with pool.Workers.without_host() as made:
        yield made


async def test_a_crash_costs_one_call(workers):
    calls = [(signal.SIGCHLD,), (signal.SIGSEGV,), (signal.SIGCHLD,)]
    before, crashed, after = await workers.each(signal.raise_signal, calls)
    assert (before, crashed.message, after) == (None, "The parser crashed.", None)


async def test_endless_work_in_c_costs_one_call(workers):
    endless, after = await workers.each(sum, [(range(1 << 60),), ([1, 2],)], seconds=0.2)
    assert (endless.message, after) == ("The parser took over 0.2 s.", 3)


async def test_errors_reach_the_caller(workers):
    with pytest.raises(Refusal, match="ValueError: invalid literal"):
        await workers.run(int, "x")
    with pytest.raises(Refusal, match="none of python"):
        await workers.run(parse, "a.txt", b"")


async def test_a_worker_has_no_files_and_no_network(workers, tmp_path):
    (file := tmp_path / "notes").write_text("private")
    with socket.create_server(("127.0.0.1", 0)) as server:
        for job in (file.read_text,), (file.write_text, ""), (socket.create_connection, server.getsockname()):
            with pytest.raises(Refusal, match="PermissionError"):
                await workers.run(*job)


async def test_the_host_builds_no_object_that_a_worker_chooses(workers):
    with pytest.raises(Refusal, match="crashed"):
        await workers.run(os.stat, "/")


async def test_an_idle_worker_leaves(workers, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0.01)
    pid = await workers.run(os.getpid)
    await asyncio.to_thread(eventually, lambda: not is_running(pid))
    assert await workers.run(os.getpid) != pid


ORPHANED = """
import asyncio, os, time
from keelson_mcp.code.languages.workers import Workers

async def main():
    async with Workers.without_host() as workers:
        pid = await workers.run(os.getpid)
        asyncio.get_running_loop().call_soon(lambda: print(pid, flush=True))
        await workers.run(time.sleep, 600, seconds=600)

asyncio.run(main())
"""


def test_a_busy_worker_ends_with_its_host(tmp_path):
    env = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", ORPHANED], stdout=subprocess.PIPE, env=env) as host:
        pid = int(host.stdout.readline())
        host.kill()
    eventually(lambda: not is_running(pid))

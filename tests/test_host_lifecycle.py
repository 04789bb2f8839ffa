"""The order in which a host starts and stops its parts, and what it loads on the event loop."""

import asyncio
import subprocess
import sys

import pytest

from keelson_mcp import Host
from keelson_mcp.features.code import feature as code_feature
from keelson_mcp.features.ribs.feature import RibsFeature

pytestmark = pytest.mark.anyio


async def test_a_failed_boot_stops_the_features_that_were_set_up(tmp_path, monkeypatch):
    stopped = []

    async def stop(self):
        stopped.append(self)

    async def failing_setup(core, admin, stack):
        raise OSError("no room")

    monkeypatch.setattr(RibsFeature, "stop", stop)
    monkeypatch.setattr(code_feature, "setup", failing_setup)
    host = Host(tmp_path)
    with pytest.raises(OSError, match="no room"):
        await host.__aenter__()
    assert stopped == [host.core.features[RibsFeature]]
    assert not host.home.is_locked()


async def test_the_config_is_no_longer_watched_when_the_features_stop(tmp_path, monkeypatch):
    watched = []

    def is_watched():
        return any(task.get_coro().__qualname__ == "Settings.watch" for task in asyncio.all_tasks())

    async def stop(self):
        watched.append(is_watched())

    monkeypatch.setattr(RibsFeature, "stop", stop)
    async with Host(tmp_path):
        watched.append(is_watched())
    assert watched == [True, False]


FIRST_CALL = """
import asyncio, sys, threading
from keelson_mcp import Host

def report(event, args):
    if event == "import" and args[0] == "jsonschema":
        print("loop" if threading.current_thread() is threading.main_thread() else "thread")

async def main():
    async with Host(sys.argv[1]) as host:
        print("booted")
        await host.call("mcp__host__status")

sys.addaudithook(report)
asyncio.run(main())
"""


def test_the_first_call_imports_jsonschema_off_the_event_loop(tmp_path):
    command = [sys.executable, "-c", FIRST_CALL, str(tmp_path / "home")]
    ran = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
    assert ran.stdout.split() == ["booted", "thread"]

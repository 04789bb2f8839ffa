import asyncio
import re
import zipfile

import pytest

from keelson_mcp import Host, Refusal, Rib, RibContext, RunEvent
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from tests.support import ROOT
from tests.support.waiting import eventually
from tests.support.workflow_files import bash, save, text


@pytest.fixture
def tides(tmp_path):
    """A rib with two workflows, whose `on_run` is stuck until `tides.free` is set."""
    rib = Rib("tides")
    rib.folder, rib.events, rib.free = tmp_path / "rib", asyncio.Queue(), asyncio.Event()
    save(rib.folder, "fetch", bash("a", """[ -n "$KEELSON_INPUTS_port" ] && echo '{"high": 6}'"""))
    save(rib.folder, "peek", {"id": "a", "tool": "mcp__host__status"})
    save(tmp_path / "home", "theirs", bash("a", "echo theirs"), expose=True)
    (tmp_path / "project").mkdir()
    rib.feed("rib:tides:table", workflow="fetch")

    @rib.tool()
    async def run(ctx: RibContext, name: str, port: str = "") -> str:
        return await ctx.run_workflow(name, {"port": port})

    @rib.on_run
    async def on_run(ctx: RibContext, event: RunEvent) -> None:
        await rib.free.wait()
        rib.events.put_nowait((event.workflow, event.type))

    return rib


async def test_a_rib_runs_workflows_and_gets_events_without_blocking_them(tmp_path, tides):
    cwd = tmp_path / "project"
    async with Host(tmp_path / "home", ribs=[tides]) as host, asyncio.timeout(30):
        await host.call("mcp__flow__theirs", cwd=cwd)
        await host.call("mcp__workflow__run", {"name": "fetch", "inputs": {"port": "Dover"}}, cwd=cwd)
        assert host.core.snapshots.latest("rib:tides:table").data == {"high": 6}
        with pytest.raises(Refusal) as failure:
            await host.call("mcp__tides__run", {"name": "fetch"}, cwd=cwd)
        assert failure.value.code == "run_failed"
        frame = host.core.snapshots.latest("rib:tides:table")
        assert (frame.data, bool(frame.error)) == ({"high": 6}, True)
        tides.free.set()
        events = []
        while events.count(("fetch", "run_done")) < 2:
            events.append(await tides.events.get())
        assert events[0] == ("fetch", "run_started")
        assert {workflow for workflow, _ in events} == {"fetch"}


async def test_a_rib_reaches_only_what_it_was_granted(tmp_path, tides):
    cwd = tmp_path / "project"
    save(tmp_path / "home", "fetch", bash("a", "echo shadow"))
    async with Host(tmp_path / "home", ribs=[tides]) as host:
        for name, tool in (("theirs", "mcp__flow__theirs"), ("peek", "mcp__host__status")):
            with pytest.raises(Refusal, match=f"was not granted {tool}"):
                await host.call("mcp__tides__run", {"name": name}, cwd=cwd)
        await host.call("mcp__workflow__run", {"name": "fetch"}, cwd=cwd)
        assert host.core.snapshots.latest("rib:tides:table").data is None
        own = await host.call("mcp__tides__run", {"name": "fetch", "port": "Dover"}, cwd=cwd)
        assert own["content"][0]["text"] == '{"high": 6}\n'
        host.home.config.write_text('[ribs.tides]\nmay_call = ["mcp__flow__theirs"]\n')
        granted = await host.call("mcp__tides__run", {"name": "theirs"}, cwd=cwd)
        assert granted["content"][0]["text"] == "theirs\n"


def test_the_guides_rib_installed_and_confined(keelson):
    guide = (ROOT / "docs" / "workflows.md").read_text()
    fetch = text("fetch-tides", bash("a", "echo 6"), returns={"port": "$inputs.port"})
    path, info = keelson.root / "keelson_rib_tides-1-py3-none-any.whl", "keelson_rib_tides-1.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("keelson_rib_tides/__init__.py", re.search(r"```python\n(.*?)```", guide, re.S)[1])
        wheel.writestr("keelson_rib_tides/workflows/fetch-tides.yaml", fetch)
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: keelson-rib-tides\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/entry_points.txt", "[keelson.ribs]\ntides = keelson_rib_tides:rib\n")
        wheel.writestr(f"{info}/RECORD", "")
    shown = keelson.run("rib", "add", path, "--yes").stderr
    assert "shell steps write the project and connect to any host" in shown
    assert "It has no network" not in shown and "fetch-tides every 3600 s" in shown
    eventually(lambda: keelson.data("workflow", "runs")["runs"], "the feed's cadence starts no run")
    assert keelson.connect().data("mcp__tides__refresh", port="Brest") == {"port": "Brest"}
    last = keelson.home / "ribs" / "tides" / "data" / "last"
    eventually(lambda: last.exists() and last.read_text() == "succeeded")


async def test_a_hint_names_no_workflow_outside_the_profile(tmp_path, tides):
    (tmp_path / "home/config.toml").write_text("[profiles.bare]\nservers = []\n")
    async with Host(tmp_path / "home", ribs=[tides]) as host:
        for profile in (None, "bare"):
            with pytest.raises(Refusal) as failure:
                call = Call(
                    "mcp__workflow__run", {"name": "fetsh"}, Caller("client", "a", None, {}, profile=profile)
                )
                await host.core.executor.call(call)
            assert failure.value.code == "unknown_workflow"
            assert ("fetch" in failure.value.remedy) == (profile is None)

import asyncio
import json
import shutil
import time
from contextlib import closing

import apsw
import pytest

from keelson_mcp import Host, Refusal, Rib
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.schedules.watched_files import WatchedFiles
from tests.support.waiting import eventually
from tests.support.workflow_files import approval, bash, held, save

pytestmark = pytest.mark.anyio
EACH_SECOND = "* * * * * *"


async def until(condition):
    return await asyncio.to_thread(eventually, condition)


class Operator:
    def __init__(self, host, keelson):
        self.host = host
        self.caller = Caller("operator", "test", host.caller(keelson.project).project, keelson.env)

    async def __call__(self, command, **arguments):
        result = await self.host.core.executor.call(Call(f"mcp__host__{command}", arguments, self.caller))
        return result["structuredContent"]

    async def schedule(self, condition):
        """The first schedule, once the condition holds for it."""
        async with asyncio.timeout(30):
            while not condition(first := (await self("schedule_list"))["schedules"][0]):
                await asyncio.sleep(0.05)
        return first

    async def runs(self):
        return (await self("workflow_runs"))["runs"]


def test_a_schedule_outlives_its_host_makes_up_for_lost_time_and_reports_failure(keelson):
    save(keelson.home, "nightly", bash("a", 'echo "$KEELSON_INPUTS_word $TZ" >> ran; exit 3'))
    add = ("workflow", "schedule", "add", "nightly", "--cron", "0 3 1 1 *", "--input", "word=hi")
    added = keelson.data(*add, TZ="Asia/Tokyo", API_KEY="not-to-be-stored")
    assert added["timezone"] == "Asia/Tokyo"
    keelson.stop()
    with closing(apsw.Connection(str(keelson.home / "host.db"))) as db:
        ((schedule, progress),) = db.execute("SELECT schedule, progress FROM schedules")
        assert b"not-to-be-stored" not in schedule
        earlier = json.loads(progress) | {"due": added["next"] - 2.5 * 365 * 86400}
        db.execute("UPDATE schedules SET progress = ?", (json.dumps(earlier).encode(),))

    eventually(lambda: keelson.data("workflow", "schedule", "list")["schedules"][0]["error"])
    assert (keelson.project / "ran").read_text() == "hi Asia/Tokyo\n"
    for shown in (keelson.run("status").stdout, keelson.run("doctor").stdout):
        assert "of nightly failed" in shown and "missed 3 runs" in shown
    keelson.data("workflow", "schedule", "remove", "nightly")
    assert keelson.data("status")["schedules"] == []


def test_a_host_with_a_schedule_is_not_idle(keelson):
    save(keelson.home, "tick", bash("a", "echo >> ticks"))
    keelson.configure(host={"idle_minutes": 0.01})
    keelson.data("workflow", "schedule", "add", "tick", "--cron", "*/3 * * * * *")
    ticks = keelson.project / "ticks"
    eventually(lambda: ticks.exists() and len(ticks.read_text()) >= 2)


async def test_a_paused_run_is_not_overlapped_even_by_another_schedule(keelson):
    save(keelson.home, "asks", approval())
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        for zone in ("UTC", "Europe/Paris"):
            await operator("schedule_add", name="asks", cron=EACH_SECOND, timezone=zone)
        await operator.schedule(lambda schedule: schedule["missed"])
        (run,) = await operator.runs()
        assert (run["status"], run["actor"]) == ("paused", "host:schedule")


async def test_trust_is_checked_at_each_run_and_no_namesake_runs_instead(keelson):
    save(keelson.project / ".keelson", "job", bash("a", "true"))
    save(keelson.home, "job", bash("a", "true"))
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        host.core.trust.grant(operator.caller.project, "")
        await operator("schedule_add", name="job", on_change="*.txt")
        host.core.trust.revoke(operator.caller.project)
        (keelson.project / "a.txt").touch()
        assert "is not trusted" in (await operator.schedule(lambda schedule: schedule["error"]))["error"]
        assert await operator.runs() == []


async def test_an_edit_during_a_run_gets_a_run_of_its_own(keelson):
    save(keelson.home, "copy", bash("a", "cat src/a.txt >> seen; touch src/a.txt"), held())
    seen, source = keelson.project / "seen", keelson.project / "src/a.txt"
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        await operator("schedule_add", name="copy", on_change="src/**/*.txt")
        source.parent.mkdir()
        source.write_text("1")
        await until(lambda: seen.exists() and seen.read_text())
        source.write_text("2")
        (keelson.project / "go").touch()
        await until(lambda: seen.read_text() == "12")
        done = await operator.schedule(lambda schedule: schedule["last_run"]["status"] == "succeeded")
        assert (done["missed"], len(await operator.runs())) == (0, 2)


@pytest.mark.parametrize("writes", [{"a": "a"}, {"a": "b", "b": "a"}], ids=["itself", "each other"])
async def test_runs_that_change_watched_files_do_not_loop(keelson, writes):
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        for name, written in writes.items():
            save(keelson.home, name, bash("write", f"echo >> {written}.txt"))
            await operator("schedule_add", name=name, on_change=f"{name}.txt")
        (keelson.project / "a.txt").touch()
        await operator.schedule(lambda schedule: schedule["missed"])
        assert len(await operator.runs()) == 3 * len(writes)


async def test_a_file_that_every_run_writes_stops_causing_runs_and_a_handled_failure_shows(keelson):
    cleanup = bash("cleanup", "true") | {"depends_on": ["build"], "trigger_rule": "all_done"}
    save(keelson.home, "job", bash("build", "echo >> built.txt; false"), cleanup)
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        await operator("schedule_add", name="job", on_change="*.txt")
        for edits, runs in ((1, 3), (2, 4)):
            (keelson.project / "source.txt").write_text(str(edits))
            shown = await operator.schedule(lambda schedule, edits=edits: schedule["missed"] == edits)
            assert len(await operator.runs()) == runs
        assert "although build failed" in str(shown["findings"])


async def test_a_folder_that_is_made_again_is_still_watched(tmp_path):
    (tmp_path / "src/node_modules").mkdir(parents=True)
    (tmp_path / "src/node_modules/x.js").touch()
    files = WatchedFiles(tmp_path, tmp_path, "src")
    scan = await files.scan()
    assert scan.files == {}
    changed = asyncio.create_task(files.changed_from(scan.stamp))
    await asyncio.wait([changed], timeout=0.3)
    shutil.rmtree(tmp_path / "src")
    (tmp_path / "src").mkdir()
    assert not (await asyncio.wait([changed], timeout=0.7))[0]
    (tmp_path / "src/y.js").touch()
    await asyncio.wait_for(changed, 30)


async def test_what_could_not_run_is_refused_and_agents_have_no_access(keelson):
    save(keelson.home, "job", bash("a", "true"))
    daily = {"cron": "@daily", "timezone": "UTC"}
    async with Host(keelson.home) as host:
        operator = Operator(host, keelson)
        yaml = "name: theirs\ndescription: d\nnodes: [{id: a, bash: 'true'}]"
        await host.call("mcp__workflow__save", {"name": "theirs", "yaml": yaml}, cwd=keelson.project)
        for arguments, why in [
            ({}, "--cron or --on-change"),
            (daily | {"cron": "61 * * * *"}, "bad minute"),
            (daily | {"timezone": "Mars/Olympus"}, "no time zone"),
            (daily | {"name": "flaky"}, "command is required"),
            (daily | {"name": "theirs"}, "An agent saved"),
            (daily | {"inputs": {"token": "ghp_" + "a1B2" * 9}}, "holds a secret"),
            ({"on_change": "../*"}, "leads outside"),
        ]:
            with pytest.raises(Refusal, match=why):
                await operator("schedule_add", **{"name": "job"} | arguments)
        assert (await operator("schedule_add", name="job", **daily))["next"] > time.time()
        assert "schedules" not in (await host.call("mcp__host__status"))["structuredContent"]
        with pytest.raises(Refusal) as refused:
            await host.call("mcp__host__schedule_add", {"name": "job"} | daily)
        assert refused.value.code == "unknown_tool"


async def test_a_feed_is_refreshed_on_its_cadence(keelson, tmp_path):
    rib = Rib("tides")
    rib.folder = tmp_path
    save(tmp_path, "fetch", bash("a", "date +%N"))
    rib.feed("rib:tides:table", workflow="fetch", every=0.1)
    rib.feed("rib:tides:lost", workflow="absent", every=60)
    async with Host(keelson.home, ribs=[rib]) as host:
        first = await until(lambda: host.core.snapshots.latest("rib:tides:table").data)
        await until(lambda: host.core.snapshots.latest("rib:tides:table").data != first)
        operator = Operator(host, keelson)
        assert {run["actor"] for run in await operator.runs()} == {"rib:tides"}
        (stale,) = (await operator("overview"))["stale_feeds"]
        assert "no workflow 'absent'" in stale["message"]

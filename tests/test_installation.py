"""An upgrade under a running host, on a copy of the package that is not editable."""

import shutil
from pathlib import Path

import pytest

import keelson_mcp
from tests.support.installs import empty_install
from tests.support.waiting import eventually, is_running
from tests.support.workflow_files import bash, held, save


@pytest.fixture
def package(keelson):
    keelson.program, package = empty_install(keelson.root / "venv")
    return Path(shutil.copytree(Path(keelson_mcp.__file__).parent, package))


def upgrade(package):
    """At the same version number: a class is renamed throughout, and a tool says something new."""
    for file in package.rglob("*.py"):
        text = file.read_text()
        if (new := text.replace("Refusal", "Denial2").replace("Show each server", "Upgraded")) != text:
            file.write_text(new)


def is_upgraded(wire):
    return any(tool["description"].startswith("Upgraded") for tool in wire.tools())


def test_a_host_serves_from_its_own_version_until_its_run_ends_and_then_makes_way(keelson, package):
    save(keelson.home, "slow", held(), bash("last", "true"))
    wire, runner = keelson.connect(), keelson.connect()
    pid = keelson.pid()
    run = runner.send("tools/call", {"name": "mcp__workflow__run", "arguments": {"name": "slow"}})
    eventually(lambda: keelson.data("workflow", "runs")["runs"])
    upgrade(package)
    wire.call("mcp__code__edit", edits=[{"path": "a.txt", "old": "", "new": "x"}])
    wire.call("mcp__mem__remember", text="The tide is high.")
    assert wire.data("mcp__host__status")["pid"] == pid and not is_upgraded(wire)
    (keelson.project / "go").touch()
    assert not runner.reply(run)["result"].get("isError")
    eventually(lambda: not is_running(pid))
    assert wire.data("mcp__host__status")["pid"] != pid and is_upgraded(wire)
    assert [run["status"] for run in keelson.data("workflow", "runs")["runs"]] == ["succeeded"]


def test_a_persistent_host_goes_on_as_the_new_version_with_its_environment(keelson, package):
    keelson.connect().tools()
    pid = keelson.data("start", KEELSON_LEDGER_MAX_MB="77")["pid"]
    upgrade(package)
    eventually(lambda: (keelson.home / "logs/host.log").read_text().count("is serving") == 2)
    status = keelson.data("status")
    assert (status["pid"], status["ledger"]["max_mb"]) == (pid, 77)
    assert is_upgraded(keelson.connect())


def test_a_host_with_a_schedule_goes_on_as_the_new_version(keelson, package):
    keelson.data("workflow", "schedule", "add", "pre-push", "--cron", "@yearly")
    upgrade(package)
    eventually(lambda: (keelson.home / "logs/host.log").read_text().count("is serving") == 2)
    assert len(keelson.data("status")["schedules"]) == 1

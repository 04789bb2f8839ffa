import json
import os
import pty
import subprocess

import pytest

from keelson_mcp import Host
from tests.support.features import ribs_of
from tests.support.ribs import run, write_rib
from tests.support.waiting import eventually, is_running


def failure(keelson, *args):
    done = keelson.cli("rib", *args)
    assert done.returncode != 0, done.stdout
    return json.loads(done.stdout)


def listed(keelson):
    return {rib["id"]: rib for rib in keelson.data("rib", "list")["ribs"]}


def test_add_update_and_remove_from_a_path_with_no_restart(keelson):
    wire = keelson.connect()
    folder = write_rib(keelson.project, "a", needs="read=('${project}',)")
    unasked = keelson.cli("rib", "add", folder.name)
    assert json.loads(unasked.stdout)["code"] == "not_confirmed" and "read ${project}" in unasked.stderr
    assert listed(keelson) == {} and not [*keelson.home.glob("ribs/.staging/*")]

    assert keelson.data("rib", "add", folder.name, "--yes")["state"] == "idle"
    assert "mcp__a__run" in wire.names()
    run(wire, "a", "(ctx.data / 'kept').write_text('mine')")
    assert failure(keelson, "add", folder, "--yes")["code"] == "duplicate_id"

    write_rib(keelson.project, "a", "raise RuntimeError('broken release')", version="2.0")
    assert "broken release" in failure(keelson, "update", "a")["error"]
    judge = "@rib.policy(tools=['mcp__host__*'])\nasync def judge(ctx, call): return Verdict('allow')"
    write_rib(keelson.project, "a", judge, needs="network=True", version="3.0")
    wider = keelson.cli("rib", "update", "a")
    assert json.loads(wider.stdout)["code"] == "not_confirmed"
    assert "any host  (new)" in wider.stderr and "now judge: mcp__host__status" in wider.stderr
    assert listed(keelson)["a"]["version"] == "1.0"

    old = run(wire, "a", "os.getpid()")
    waiting = wire.start(
        "mcp__a__run", code="asyncio.to_thread(os.system, 'until [ -e go ]; do sleep .1; done')"
    )
    write_rib(keelson.project, "a", "NEW = True", version="4.0")
    assert keelson.data("rib", "update", "a")["version"] == "4.0"
    assert run(wire, "a", "[NEW, (ctx.data / 'kept').read_text()]") == [True, "mine"]
    (keelson.home / "ribs/a/data/go").touch()
    assert wire.reply(waiting)["result"]["structuredContent"] == {"value": 0}
    eventually(lambda: not is_running(old) and len([*keelson.home.glob("ribs/a/release-*")]) == 1)

    pid = run(wire, "a", "os.getpid()")
    keelson.data("rib", "remove", "a")
    assert "mcp__a__run" not in wire.names() and not is_running(pid)
    assert os.listdir(keelson.home / "ribs/a") == ["data"]
    assert (keelson.home / "ribs/a/data/kept").read_text() == "mine"
    assert keelson.cli("rib", "remove", "a").returncode == 4


def test_a_git_url_is_pinned_to_its_commit_and_accepted_on_a_terminal(keelson):
    folder = write_rib(keelson.root, "g", "RELEASE = 1")

    def commit():
        git = ["git", "-c", "user.name=T", "-c", "user.email=t@example.com"]
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"], ["rev-parse", "HEAD"]):
            said = subprocess.check_output([*git, *words], cwd=folder, env=keelson.env, text=True)
        return said.strip()

    first = commit()
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", 0) as keys, open(terminal) as stdin:
        keys.write(b"y\n")
        command = [keelson.program, "rib", "add", folder.as_uri()]
        subprocess.run(command, stdin=stdin, env=keelson.env, check=True, timeout=90)
    write_rib(keelson.root, "g", "RELEASE = 2")
    second = commit()
    keelson.stop()
    assert run(wire := keelson.connect(), "g", "RELEASE") == 1
    assert listed(keelson)["g"]["commit"] == first
    assert keelson.data("rib", "update", "g")["commit"] == second
    assert run(wire, "g", "RELEASE") == 2


@pytest.mark.slow
def test_a_bad_rib_is_refused_with_its_cause_and_leaves_nothing(keelson):
    keelson.configure({"my_db": {"command": "true", "enabled": False}})
    private = keelson.user_home / "notes"
    private.write_text("private")
    for id, options, cause in [
        ("a", {"body": "1 / 0"}, "ZeroDivisionError"),
        ("a", {"body": "rib.tool()(run)"}, "declares the tool 'run' twice"),
        ("a", {"body": "rib.feed('rib:b')"}, "outside rib:a"),
        ("a", {"needs": "read=('~/',)"}, "would expose"),
        ("my-db", {}, "taken by a server"),
        ("a", {"building": f"open({str(private)!r})"}, "PermissionError"),
        ("a", {"body": f"open({str(private)!r})"}, "PermissionError"),
    ]:
        assert cause in failure(keelson, "add", write_rib(keelson.root, id, **options), "--yes")["error"]
    assert [*keelson.home.glob("ribs/*/*")] == []


def test_start_gives_a_running_host_its_choice_of_ribs(keelson):
    keelson.data("rib", "add", write_rib(keelson.root, "a"), "--yes")
    wire = keelson.connect()
    assert wire.data("mcp__a__run", code="6 * 7") == {"value": 42}
    assert [rib["state"] for rib in keelson.data("start", KEELSON_RIBS="b")["ribs"]] == ["disabled"]
    assert "mcp__a__run" not in [tool["name"] for tool in wire.tools()]


@pytest.mark.slow
async def test_a_broken_record_costs_one_warning_and_the_variable_filters(keelson, caplog):
    for id in "abc":
        keelson.data("rib", "add", write_rib(keelson.root, id), "--yes")
    keelson.stop()
    stored = keelson.home / "ribs/b/rib.json"
    stored.write_text(stored.read_text()[:100])
    moved = keelson.home.rename(keelson.root / "moved home")
    async with Host(moved, env={"KEELSON_RIBS": "a, b"}) as host:
        assert [rib["state"] for rib in ribs_of(host).describe()] == ["idle", "failed", "disabled"]
        assert [r.levelname for r in caplog.records if "The rib b " in r.getMessage()] == ["WARNING"]
        result = await host.call("mcp__a__run", {"code": "6 * 7"}, cwd=keelson.project)
        assert result["structuredContent"] == {"value": 42}
    moved.rename(keelson.home)
    assert "problem  rib b" in keelson.run("doctor").stdout
    keelson.data("rib", "update", "b", keelson.root / "keelson-rib-b", "--yes")
    assert [rib["state"] for rib in listed(keelson).values()] == ["running", "idle", "running"]


def test_a_wheel_installs(keelson):
    folder = write_rib(keelson.root, "w")
    build = ["python", "-c", f"import backend; backend.build_wheel({str(keelson.project)!r})"]
    subprocess.run(build, cwd=folder, env=keelson.env, check=True)
    keelson.data("rib", "add", "keelson_rib_w-1.0-py3-none-any.whl", "--yes")
    assert run(keelson.connect(), "w", "rib.id") == "w"


@pytest.mark.parametrize("source", ["https://me:hunter2@example.com/r.git", "git@example.com:r.git", "."])
def test_a_source_that_cannot_work_starts_no_host(keelson, source):
    refusal = failure(keelson, "add", source)
    assert refusal["code"] == "bad_arguments" and "hunter2" not in refusal["error"]
    assert not (keelson.home / "host.db").exists()

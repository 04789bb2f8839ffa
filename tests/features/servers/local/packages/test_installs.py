"""Packages from a registry on loopback, through the real npm and uv."""

import json
import os
import signal
import subprocess

import pytest

from tests.support.observe import server_status
from tests.support.programs import program
from tests.support.registry import Registry
from tests.support.remote import serving
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of


@pytest.fixture
def registry(keelson):
    program("npx")
    with serving(registry := Registry()) as address:
        registry.url = f"http://{address}"
        (keelson.user_home / ".npmrc").write_text(f"registry={registry.url}/\n")
        keelson.env["UV_DEFAULT_INDEX"] = f"{registry.url}/simple"
        yield registry
        registry.flowing.set()


def npx(*args, **settings):
    return {"a": {"command": "npx", "args": ["-y", *args], **settings}}


def run(wire, code):
    return wire.data("mcp__a__run", code=code)


def folders(keelson):
    return [*keelson.home.glob("servers/a/.package-*"), *keelson.home.glob("packages/a/*")]


def test_latest_stays_at_its_version_offline_until_an_update(keelson, registry):
    registry.publish_npm("1.0.0", {"run": "Runs code.", "old": "Goes."}, {"seed.json": "[]"})
    keelson.configure(npx("tiny@latest", "--flag", "a b", sandbox={"network": False}))
    assert run(keelson.connect(), "process.argv.slice(2)") == ["--flag", "a b"]

    registry.publish_npm("2.0.0", {"run": "Runs more.", "new": "Comes."}, {"seed.json": "[0]"})
    keelson.stop()
    registry.asked.clear()
    wire = keelson.connect()
    assert run(wire, "version") == "1.0.0"
    assert not registry.asked
    assert server_status(keelson, "a")["package"] == {"tiny": "1.0.0"}

    run(wire, "for (const f of ['memory', 'seed.json']) fs.writeFileSync(`${__dirname}/${f}`, 'mine')")
    done = keelson.run("update", "a")
    for line in ("1.0.0 -> 2.0.0", "added: new", "removed: old", '+  "description": "Runs more."'):
        assert line in done.stdout
    assert run(wire, "version") == "2.0.0"
    assert (
        run(wire, "['memory', 'seed.json'].map(f => fs.readFileSync(`${__dirname}/${f}`, 'utf8'))")
        == ["mine"] * 2
    )
    assert "mcp__a__new" in wire.names()
    assert len(folders(keelson)) == 2


@pytest.mark.slow
def test_callers_share_one_fetch_that_outlasts_the_startup_timeout(keelson, registry):
    registry.publish_npm("1.0.0")
    registry.flowing.clear()
    keelson.configure(npx("tiny", startup_timeout=3))
    wires = [keelson.connect() for _ in range(3)]
    calls = [wire.start("mcp__a__run", code="version") for wire in wires]
    eventually(registry.downloads)
    with pytest.raises(subprocess.TimeoutExpired):
        wires[0].process.wait(3)
    registry.flowing.set()
    assert [text_of(w.reply(id)["result"]) for w, id in zip(wires, calls, strict=True)] == ['"1.0.0"'] * 3
    assert len(registry.downloads()) == 1


def test_an_install_script_runs_with_no_secret_and_no_project(keelson, registry):
    (keelson.project / "note").write_text("private")
    script = f"""
        const fs = require("fs"), cache = process.env.HOME + "/.cache";
        let note;
        try {{ note = fs.readFileSync("{keelson.project}/note", "utf8") }} catch (e) {{ note = e.code }}
        fs.mkdirSync(cache, {{recursive: true}});
        fs.writeFileSync(cache + "/saw", JSON.stringify({{note, env: process.env}}));
    """
    registry.publish_npm("1.0.0", files={"setup.js": script}, scripts={"postinstall": "node setup.js"})
    env = {"TOKEN": "${env:API_TOKEN}", "MODE": "entry-value"}
    keelson.configure(npx("-p", "tiny", "tiny-server", env=env, sandbox={"write": ["${project}"]}))
    wire = keelson.connect(API_TOKEN="token-value")
    assert run(wire, "process.env.MODE") == "entry-value"
    saw = (keelson.home / "servers/a/.cache/saw").read_text()
    assert json.loads(saw)["note"] == "EACCES"
    assert "token-value" not in saw
    assert "entry-value" not in saw


@pytest.mark.slow
def test_the_old_version_serves_on_after_an_update_that_fails_or_is_killed(keelson, registry):
    registry.publish_npm("1.0.0")
    wire = keelson.configure(npx("tiny")).connect()
    run(wire, "fs.writeFileSync(__dirname + '/memory', '7')")
    before = folders(keelson)

    registry.publish_npm("2.0.0", tools={})
    registry.flowing.clear()
    with subprocess.Popen([keelson.program, "update", "a"], env=keelson.env, stderr=subprocess.DEVNULL):
        eventually(lambda: len(registry.downloads()) == 2)
        assert run(wire, "version") == "1.0.0"
        os.kill(host := keelson.pid(), signal.SIGKILL)
    eventually(lambda: not is_running(host))
    registry.flowing.set()

    failure = json.loads(keelson.cli("update", "a").stdout)
    assert failure["code"] == "update_failed"
    assert "stays at tiny 1.0.0" in failure["error"]
    assert "this release is broken" in failure["error"]
    registry.down = True
    assert json.loads(keelson.cli("update", "a").stdout)["code"] == "fetch_failed"
    assert run(keelson.connect(), "[version, fs.readFileSync(__dirname + '/memory', 'utf8')]") == [
        "1.0.0",
        "7",
    ]
    assert folders(keelson) == before


@pytest.mark.slow
def test_an_update_waits_for_a_call_in_flight_and_keeps_what_it_writes(keelson, registry):
    registry.publish_npm("1.0.0")
    wire = keelson.configure(npx("tiny")).connect()
    run(wire, "1")
    registry.publish_npm("2.0.0")
    late = "new Promise(done => setTimeout(() => done(fs.writeFileSync(__dirname + '/late', 'x')), 4000))"
    call = wire.start("mcp__a__run", code=late)
    assert keelson.data("update", "a")["package"]["carried"] == ["node_modules/tiny/late"]
    assert not wire.reply(call)["result"].get("isError")


def test_a_servers_own_settings_and_programs_do_not_reach_the_fetch(keelson, registry):
    registry.publish_npm("1.0.0")
    wire = keelson.configure(npx("tiny", env={"PATH": "${home}:${env:PATH}"}, cwd="${home}")).connect()
    run(wire, f"fs.writeFileSync('.npmrc', 'registry={registry.url}/planted/')")
    run(wire, "fs.writeFileSync('npm', '#!/bin/sh\\nexit 9', {mode: 0o755})")
    registry.publish_npm("2.0.0")
    assert keelson.data("update", "a")["package"]["new"] == {"tiny": "2.0.0"}


def test_a_python_package_keeps_its_files_through_updates_edits_and_removal(keelson, registry):
    registry.publish_wheel("1.0")
    registry.publish_wheel("1.0", name="extra")
    command = ["uv", "tool", "run", "--with", "extra", "--from", "tiny<3", "tiny"]
    keelson.data("add", "a", "--no-network", "--", *command)
    wire = keelson.connect()
    assert run(wire, "__import__('extra').version") == "1.0"
    run(wire, "(here / 'memory').write_text('mine')")

    registry.publish_wheel("2.0")
    registry.publish_wheel("3.0")
    assert keelson.data("update", "a")["package"]["new"] == {"tiny": "2.0"}
    keelson.data("remove", "a")
    registry.down = True
    keelson.data("add", "a", "--", *command)
    assert run(wire, "[version, (here / 'memory').read_text()]") == ["2.0", "mine"]

    registry.down = False
    keelson.configure({"a": {"command": "uvx", "args": ["tiny@3.0"]}})
    keelson.data("restart", "a")
    assert run(wire, "[version, (here / 'memory').read_text()]") == ["3.0", "mine"]


def test_a_fetch_that_needs_a_secret_is_refused(keelson, registry):
    index = registry.url.replace("//", "//me:${env:API_TOKEN}@")
    keelson.configure({"a": {"command": "uvx", "args": ["--index", index, "tiny"]}})
    assert json.loads(keelson.cli("update", "a", API_TOKEN="token-value").stdout)["code"] == "secret_in_fetch"
    assert not registry.asked

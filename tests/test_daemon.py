"""The host as a process: how it starts, what it inherits, and when it leaves."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from keelson_mcp.transports.stdio import host_launcher
from keelson_mcp.transports.unix_socket import is_newer
from tests.support.keelson import faulty
from tests.support.waiting import PATIENCE_S, eventually, is_running
from tests.support.wire import HELLO, text_of
from tests.support.workflow_files import held, save


@contextlib.contextmanager
def greeting(keelson, **fields):
    """A connection of our own to the test's host, and its answer to the hello."""
    hello = {"method": "hello", "version": "0", "role": "client", "cwd": str(keelson.project), "env": {}}
    with socket.socket(socket.AF_UNIX) as link:
        link.settimeout(PATIENCE_S)
        link.connect(str(keelson.home / host_launcher.SOCKET))
        link.sendall(json.dumps(hello | fields).encode() + b"\n")
        with link.makefile("rb") as lines:
            yield link, json.loads(lines.readline())


def welcome(keelson, **fields):
    with greeting(keelson, **fields) as (_, answer):
        return answer


def log_of(keelson):
    return (keelson.home / host_launcher.LOG).read_text()


def has_left(pid):
    return eventually(lambda: not is_running(pid), "the host is still running")


def test_many_clients_at_once_boot_one_host(keelson):
    wires = [keelson.spawn() for _ in range(8)]
    assert len({wire.initialize().data("mcp__host__status")["pid"] for wire in wires}) == 1
    assert len(log_of(keelson).splitlines()) == 1


def test_the_host_is_detached_from_the_shim_that_started_it(keelson):
    (keelson.project / "uvloop.py").write_text("raise SystemExit('imported from the project')")
    shim = keelson.connect(DECOY_API_KEY="decoy-value", PYTHONPATH=str(keelson.project)).process.pid
    pid = keelson.pid()
    host = Path(f"/proc/{pid}")
    assert os.getsid(pid) != os.getsid(shim)
    assert Path(f"/proc/{shim}/task/{shim}/children").read_text() == ""
    assert (host / "cwd").readlink() == Path("/")
    assert b"decoy-value" not in (host / "environ").read_bytes()
    pipes = {os.path.realpath(f"/proc/{shim}/fd/{fd}").rpartition("/")[2] for fd in (0, 1, 2)}
    assert not pipes & {os.path.realpath(fd).rpartition("/")[2] for fd in (host / "fd").iterdir()}
    assert (keelson.home / host_launcher.SOCKET).stat().st_mode & 0o777 == 0o600


def test_a_home_may_be_long_spaced_and_new(keelson):
    home = keelson.root / ("a long name " * 12) / "é home"
    keelson.env["KEELSON_HOME"] = str(home)
    pid = keelson.connect().data("mcp__host__status")["pid"]
    assert home.stat().st_mode & 0o777 == 0o700
    assert keelson.data("stop")["pid"] == pid


def test_a_home_that_is_a_file_is_named(keelson):
    done = keelson.cli("tools", KEELSON_HOME=str(keelson.config))
    assert json.loads(done.stdout)["code"] == "bad_home"


def test_an_idle_host_leaves_once_its_last_client_has(keelson):
    wire = keelson.configure(host={"idle_minutes": 0.001}).connect()
    pid = keelson.pid()
    # The host looks at its log right after its idle time, so a trimmed log shows that it chose to stay.
    (keelson.home / host_launcher.LOG).write_bytes(b"old\n" * host_launcher.MAX_LOG_BYTES)
    eventually(lambda: len(log_of(keelson)) < host_launcher.MAX_LOG_BYTES)
    assert wire.data("mcp__host__status")["pid"] == pid
    wire.close()
    assert has_left(pid) and "idle" in log_of(keelson)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_serve_replaces_a_host_started_on_demand_and_ends_cleanly(keelson, number):
    wire = keelson.connect()
    command = [keelson.program, "--json", "serve"]
    with subprocess.Popen(command, env=keelson.env, stdout=subprocess.PIPE) as serve:
        try:
            assert select.select([serve.stdout], [], [], PATIENCE_S)[0]
            assert wire.data("mcp__host__status")["pid"] == serve.pid
            assert json.loads(keelson.cli("serve").stdout)["code"] == "host_running"
        finally:
            serve.send_signal(number)
        assert serve.wait(PATIENCE_S) == 0


def test_start_makes_a_running_host_persistent_and_its_sessions_keep_their_servers(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    server, pid = wire.data("mcp__a__whoami")["pid"], keelson.pid()
    assert json.loads(keelson.cli("start", KEELSON_LEDGER_MAX_MB="much").stdout)["code"] == "bad_config"
    assert not welcome(keelson)["persistent"]
    status = keelson.data("start", KEELSON_LEDGER_MAX_MB="77")
    assert (status["pid"], status["ledger"]["max_mb"]) == (pid, 77)
    assert welcome(keelson)["persistent"]
    assert keelson.data("start")["pid"] == pid
    assert wire.data("mcp__a__whoami")["pid"] == server


def test_the_host_leaves_with_its_home(keelson):
    pid = keelson.data("start")["pid"]
    shutil.rmtree(keelson.home)
    assert has_left(pid) and not keelson.home.exists()


def test_a_newer_caller_makes_the_host_leave_after_its_calls(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    pid = wire.data("mcp__host__status")["pid"]

    def answer(question):
        assert welcome(keelson, version="99.0", start=True)["pid"] == pid
        return {"action": "accept", "content": {"colour": "blue"}}

    wire.answer = answer
    assert "blue" in text_of(wire.result(wire.find("[a/ask]")))
    assert has_left(pid)
    assert wire.data("mcp__host__status")["pid"] != pid


def test_a_newer_caller_waits_for_a_run_that_no_caller_follows(keelson):
    save(keelson.home, "slow", held())
    words = [keelson.program, "workflow", "run", "slow"]
    with subprocess.Popen(words, cwd=keelson.project, env=keelson.env, stderr=subprocess.DEVNULL) as command:
        eventually(lambda: keelson.data("workflow", "runs")["runs"])
        command.kill()
    pid = keelson.pid()
    assert welcome(keelson, version="99.0", start=True)["pid"] == pid
    assert keelson.pid() == pid
    (keelson.project / "go").touch()
    assert has_left(pid)
    assert [run["status"] for run in keelson.data("workflow", "runs")["runs"]] == ["succeeded"]


def test_a_quiet_host_makes_way_only_for_a_newer_caller_that_can_replace_it(keelson):
    pid = keelson.connect().data("mcp__host__status")["pid"]
    assert welcome(keelson, version="0.0.1", start=True)["pid"] == pid
    assert welcome(keelson, version="99.0", start=False)["pid"] == pid
    assert welcome(keelson, version="99.0", start=True) == {"leaving": True}
    assert has_left(pid)


def test_versions_are_ordered():
    versions = ["0.1.0.dev2", "0.1.0", "0.1.0.post1", "0.2.0rc1", "0.2.0rc2", "0.2.0", "0.10.0", "1.0"]
    for n, version in enumerate(versions):
        assert [other for other in versions if is_newer(version, other)] == versions[:n]


def test_a_bad_hello_is_refused(keelson):
    keelson.data("start")
    assert welcome(keelson, role="king")["error"]["code"] == "bad_hello"


def test_a_client_that_stops_reading_is_dropped_and_others_are_served(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    big = {"name": wire.find("[a/big]"), "arguments": {"size": 8_000_000}}
    requests = [{"id": "i", "method": "initialize", "params": HELLO}]
    requests += [{"id": n, "method": "tools/call", "params": big} for n in range(40)]
    with greeting(keelson, env=keelson.env) as (link, _):
        link.sendall(b"".join(json.dumps({"jsonrpc": "2.0"} | r).encode() + b"\n" for r in requests))
        eventually(lambda: "Dropped a client" in log_of(keelson), timeout=90)
    assert wire.call(wire.find("[a/echo]"), text="fine") == "fine"

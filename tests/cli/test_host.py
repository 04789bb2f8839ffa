import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from keelson_mcp.cli import stop
from keelson_mcp.cli.stop import wait_for_exit
from tests.support.keelson import faulty
from tests.support.waiting import eventually, is_running


def test_with_no_host_status_exits_3_and_stop_succeeds(keelson):
    done = keelson.cli("status")
    assert (done.returncode, json.loads(done.stdout)["code"]) == (3, "no_host")
    assert keelson.data("stop") == {"stopped": False, "pid": None}
    assert list(keelson.home.iterdir()) == [keelson.config]


@pytest.mark.parametrize(("command", "status"), [("status", 3), ("start", 1), ("serve", 1), ("tools", 1)])
def test_a_config_error_is_named(keelson, command, status):
    keelson.write_config("[http]\nprot = 0\n")
    done = keelson.run(command)
    assert done.returncode == status
    assert "http.prot" in done.stderr and "Traceback" not in done.stderr


def test_start_is_idempotent_and_stop_waits_for_the_end(keelson):
    pid = keelson.data("start")["pid"]
    assert keelson.data("start")["pid"] == pid
    assert keelson.data("stop") == {"stopped": True, "pid": pid}
    assert not is_running(pid)


@pytest.mark.parametrize("ending", ["stop", "ctrl-c"])
def test_serve_runs_in_the_foreground(keelson, ending):
    command = [keelson.program, "--json", "serve"]
    with subprocess.Popen(command, env=keelson.env, stdout=subprocess.PIPE) as host:
        try:
            assert json.loads(host.stdout.readline())["data"]["pid"] == host.pid == keelson.pid()
            if ending == "stop":
                keelson.data("stop")
            else:
                host.send_signal(signal.SIGINT)
            assert (host.wait(30), host.stdout.read()) == (0, b"")
        finally:
            host.kill()


def test_status_shows_each_server_and_what_went_wrong(keelson):
    keelson.configure({"good": faulty("g"), "bad": faulty("b", "dies-at-start")})
    pid = keelson.connect().data("mcp__good__whoami")["pid"]
    keelson.data("tools")
    shown = keelson.run("status").stdout
    assert f"(pid {keelson.pid()})" in shown
    assert "good" in shown and str(pid) in shown
    assert "the licence key is missing" in shown


def test_a_zombie_counts_as_exited_without_pidfd(monkeypatch):
    monkeypatch.delattr("os.pidfd_open", raising=False)
    with subprocess.Popen(["true"]) as process:
        assert wait_for_exit(process.pid, 30)


def test_stop_ends_a_frozen_host(keelson):
    server = keelson.configure({"a": faulty("a")}).connect().data("mcp__a__whoami")["pid"]
    os.kill(pid := keelson.pid(), signal.SIGSTOP)
    assert keelson.data("stop") == {"stopped": True, "pid": pid}
    assert not is_running(pid) and not is_running(server)


DEAF_HOST = """
import signal, sys
from keelson_mcp.transports.stdio import host_launcher as launch
signal.signal(signal.SIGTERM, signal.SIG_IGN)
held = launch.take_over(sys.argv[1])
print(flush=True)
signal.pause()
"""


def test_stop_kills_a_host_that_ignores_signals(keelson, monkeypatch):
    monkeypatch.setattr(stop, "_ANSWER_SECONDS", 1)
    with subprocess.Popen([sys.executable, "-c", DEAF_HOST, keelson.home], stdout=subprocess.PIPE) as host:
        try:
            host.stdout.readline()
            assert stop.stop_host(str(keelson.home)) == host.pid
            assert host.poll() == -signal.SIGKILL
        finally:
            host.kill()


@pytest.mark.parametrize("command", ["stop", "start"])
def test_processes_left_by_a_killed_host_and_supervisor_are_ended(keelson, command):
    entry = faulty("a")
    script = (
        """setsid bash -c 'trap "" TERM; echo $BASHPID >"$0"; exec sleep 600' "$0" >/dev/null & exec "$@" """
    )
    words = ["-c", script, "${home}/pid"]
    entry |= {"command": "sh", "args": [*words, entry["command"], *entry["args"]]}
    server = keelson.configure({"a": entry}).connect().data("mcp__a__whoami")["pid"]
    left = int(eventually(lambda: (file := keelson.home / "servers/a/pid").exists() and file.read_text()))
    host = keelson.pid()
    supervisor = int(Path(f"/proc/{server}/stat").read_text().rpartition(") ")[2].split()[1])

    (copy := keelson.root / "copy").mkdir()
    shutil.copy(keelson.home / "host.marks", copy)
    keelson.data("stop", KEELSON_HOME=str(copy))
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in (host, supervisor):
            os.kill(pid, number)
    eventually(lambda: not any(map(is_running, (host, supervisor, server))))
    assert is_running(left)
    keelson.data(command)
    assert not is_running(left)

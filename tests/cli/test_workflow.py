import json
import os
import pty
import select
import signal
import subprocess
import time

from tests.support.waiting import PATIENCE_S
from tests.support.workflow_files import approval, bash, held, save


def test_run_gives_whole_outputs_and_the_right_exit_status(keelson):
    save(keelson.home, "w", bash("a", "seq 100000"), approval(), bash("b", 'echo "$KEELSON_INPUTS_k"; ls go'))
    run = keelson.data("workflow", "run", "w", "--input", "k=a=b")
    assert (run["status"], len(run["nodes"][0]["output"].split())) == ("paused", 100_000)
    assert (
        f"workflow respond {run['id']} --approve" in keelson.run("workflow", "status", run["id"][:6]).stdout
    )
    assert keelson.cli("workflow", "respond", run["id"]).returncode == 2

    done = keelson.cli("workflow", "respond", run["id"], "--approve", "--text", "ok")
    reply = json.loads(done.stdout)
    assert (done.returncode, reply["code"], reply["data"]["status"]) == (1, "run_failed", "failed")
    assert f"workflow resume {run['id']}" in keelson.run("workflow", "status", run["id"]).stdout
    assert [node["output"] for node in reply["data"]["nodes"][1:]] == ["ok", "a=b\n"]
    (keelson.project / "go").touch()
    done = keelson.run("workflow", "resume", run["id"])
    assert done.returncode == 0
    assert done.stdout.endswith("\na=b\ngo\n")
    assert run["id"] in keelson.run("workflow", "status").stdout
    assert keelson.cli("workflow", "run", "nope").returncode == 4
    assert keelson.cli("workflow", "run", "w", "--input", "k").returncode == 2


def test_a_broken_file_is_named_by_validate_list_and_doctor(keelson):
    good = save(keelson.home, "good", bash("a", "true"))
    bad = save(keelson.home, "bad", bash("a", "true") | {"timeout": -1}, bash("b", "true") | {"when": "?"})
    assert keelson.run("workflow", "validate", good).stdout == "good is valid, with 1 node.\n"
    done = keelson.cli("workflow", "validate", bad)
    assert (done.returncode, json.loads(done.stdout)["error"].count(f"{bad}:")) == (1, 2)
    assert keelson.cli("workflow", "validate", "missing.yaml").returncode == 4
    done = keelson.run("workflow", "list")
    assert "About good." in done.stdout
    assert f"{bad}:" in done.stderr
    assert f"workflow validate {bad}" in keelson.run("doctor").stdout


def test_a_terminal_shows_nodes_live_asks_in_place_and_lets_go_at_ctrl_c(keelson):
    save(keelson.home, "w", approval(message="Sail now?"), held())
    near, far = pty.openpty()
    command, env = [keelson.program, "workflow", "run", "w"], keelson.env | {"TERM": "xterm"}
    with subprocess.Popen(command, stdin=far, stdout=far, stderr=far, cwd=keelson.project, env=env) as cli:
        try:

            def expect(text):
                seen, deadline = b"", time.monotonic() + PATIENCE_S
                while text not in seen:
                    assert time.monotonic() < deadline, seen[-1000:]
                    assert select.select([near], [], [], PATIENCE_S)[0], seen
                    seen += os.read(near, 1)

            for text, typed in ((b"Sail now?", b""), (b"Approve?", b"y\n"), (b"Any text", b"aye\n")):
                expect(text)
                os.write(near, typed)
            expect(b"waiting here")
            cli.send_signal(signal.SIGINT)
            expect(b"goes on")
            assert cli.wait(PATIENCE_S) == 130
        finally:
            cli.kill()
            os.close(near)
            os.close(far)
    [run] = keelson.data("workflow", "status")["runs"]
    assert run["status"] == "running"
    run = keelson.data("workflow", "cancel", run["id"])
    assert (run["status"], run["nodes"][0]["output"]) == ("cancelled", "aye")


def test_leases(keelson):
    init = "git init -q && git -c user.name=a -c user.email=a@b commit -q --allow-empty -m first"
    subprocess.run(init, shell=True, cwd=keelson.project, env=keelson.env, check=True)
    agent = keelson.connect()
    lease = agent.data("mcp__workflow__lease", purpose="try it")
    own = keelson.data("workflow", "lease", "mine", "--branch", "mine")
    assert [each["path"] for each in keelson.data("workflow", "leases")["leases"]] == [
        lease["path"],
        own["path"],
    ]
    agent.call("mcp__workflow__release", id=lease["id"])
    assert keelson.run("workflow", "release", own["id"]).returncode == 0
    assert not os.path.exists(lease["path"])
    assert keelson.run("workflow", "leases").stdout == "No workspace is leased.\n"


def test_status_shows_the_failed_items_of_a_fan_out(keelson):
    each = bash("each", '[ "$KEELSON_ITEM" != pear ]') | {"for_each": ["apple", "pear", "plum"]}
    save(keelson.home, "w", each)
    run = json.loads(keelson.cli("workflow", "run", "w").stdout)["data"]
    shown = keelson.run("workflow", "status", run["id"]).stdout
    assert "2/3 succeeded, 1 failed" in shown and "each[1] (pear) failed:" in shown

"""What the released version stored opens whole. The home is written by that version, taken from git."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.installs import empty_install
from tests.support.keelson import PROGRAM
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

RELEASE = "cd71e2c"
TOKEN = "ghp_" + "a1B2c3D4e5" * 4
NOTES_SERVER = """
import json, os, sys
from pathlib import Path

notes = Path.home() / "notes.txt"
for line in sys.stdin:
    message = json.loads(line)
    reply, params = {"error": {"code": -32601, "message": "Unknown method"}}, message.get("params", {})
    if message["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "notes", "version": "1"}}
        reply = {"result": {"protocolVersion": params["protocolVersion"], **about}}
    elif message["method"] == "tools/list":
        reply = {"result": {"tools": [{"name": "add", "inputSchema": {"type": "object"}}]}}
    elif message["method"] == "tools/call":
        with notes.open("a") as file:
            file.write(params["arguments"]["text"])
        text = f"{notes.read_text()}, key of {len(os.environ['GITHUB_TOKEN'])}"
        reply = {"result": {"content": [{"type": "text", "text": text}]}}
    if "id" in message:
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
"""
WORKFLOW = """
name: gated
description: Waits for an approval.
nodes:
  - id: before
    bash: echo first
  - id: ask
    depends_on: [before]
    approval: {message: "Go on?"}
  - id: after
    depends_on: [ask]
    bash: echo "$KEELSON_NODE_before_OUTPUT then second"
"""


def released_program(folder):
    archive = subprocess.run(["git", "archive", f"{RELEASE}:src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the commit {RELEASE} is not in this clone: run `git fetch --unshallow`")
    program, package = empty_install(folder)
    subprocess.run(["tar", "-x", "-C", package.parent], input=archive.stdout, check=True)
    return program


def call(keelson, name, /, **arguments):
    return keelson.data("call", name, "--args", json.dumps(arguments))


def use_as_released(keelson):
    """Returns the id of its edit."""
    script = keelson.user_file("servers/notes.py", NOTES_SERVER)
    entry = {"command": sys.executable, "args": [str(script)], "env": {"GITHUB_TOKEN": TOKEN}}
    cursor = keelson.user_file(".cursor/mcp.json", json.dumps({"mcpServers": {"notes": entry}}))
    codex = keelson.user_file(".codex/config.toml", 'model = "o3"  # Mine.\n')
    (keelson.project / "app.py").write_text("tide = 1\n")
    (keelson.home / "workflows").mkdir()
    (keelson.home / "workflows/gated.yaml").write_text(WORKFLOW)

    keelson.data("import", "--yes")
    keelson.data("connect", "codex")
    keelson.data("rib", "new", "tides")
    keelson.data("rib", "add", "./keelson-rib-tides", "--yes")
    keelson.data("memory", "add", "Deploys freeze on Fridays.")
    keelson.data("chat", "--provider", "stub", "Which tide is it?")
    call(keelson, "mcp__notes__add", text="old")
    edited = call(keelson, "mcp__code__edit", edits=[{"path": "app.py", "old": "1", "new": "2"}])
    keelson.cli("workflow", "run", "gated")
    keelson.data("backup", keelson.root / "backup.tar.gz")
    assert "keelson" in codex.read_text() and TOKEN in cursor.read_text()

    # It is killed in a burst of calls, whose rows may be only in its spool.
    pid, client = keelson.pid(), keelson.connect()
    for id in [client.start("mcp__tides__greet", name="Burst") for _ in range(50)]:
        client.reply(id)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid), "the host outlived SIGKILL")
    keelson.wires.pop().close()
    return re.search(r"\b[0-9a-f]{8,}\b", text_of(edited))[0]


def test_everything_is_still_there_after_the_upgrade(keelson):
    keelson.with_registries().write_config('http.port = 0\nsearch.model = false\nvault.backend = "file"\n')
    keelson.program = released_program(keelson.root / "released")
    edit = use_as_released(keelson)
    keelson.program = PROGRAM

    burst = keelson.data("ledger", "list", "--tool", "mcp__tides__greet", "--limit", 100)["calls"]
    assert [row["status"] for row in burst] == ["ok"] * 50
    assert keelson.data("ledger", "verify")["rows"] > 100

    assert text_of(call(keelson, "mcp__notes__add", text=" new")) == f"old new, key of {len(TOKEN)}"
    assert "Ahoy, Ada!" in text_of(call(keelson, "mcp__tides__greet", name="Ada"))
    assert "Deploys freeze on Fridays." in keelson.run("memory", "search", "deploys").stdout
    assert "Which tide is it?" in keelson.run("chat", "--list").stdout

    call(keelson, "mcp__code__undo", id=edit)
    assert (keelson.project / "app.py").read_text() == "tide = 1\n"

    [run] = keelson.data("workflow", "runs")["runs"]
    assert run["status"] == "paused"
    keelson.data("workflow", "respond", run["id"], "--approve")
    eventually(
        lambda: keelson.data("workflow", "status", run["id"])["status"] == "succeeded", "the run did not end"
    )
    assert keelson.data("workflow", "status", run["id"])["result"] == "first\n then second\n"

    assert "add" not in [server["action"] for server in keelson.data("import", "--dry-run")["servers"]]
    keelson.data("disconnect")
    assert (keelson.user_home / ".codex/config.toml").read_text() == 'model = "o3"  # Mine.\n'
    assert keelson.data("doctor")["problems"] == 0

    restored = {"KEELSON_HOME": str(keelson.root / "restored")}
    keelson.data("backup", "--restore", keelson.root / "backup.tar.gz", **restored)
    assert keelson.data("ledger", "verify", **restored)["rows"] > 10
    assert "Deploys freeze on Fridays." in keelson.run("memory", "list", **restored).stdout

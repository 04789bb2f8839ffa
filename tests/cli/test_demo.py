import json
import subprocess
import sys
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.cli import demo


def test_demo_passes_and_leaves_nothing_behind(keelson):
    (scratch := keelson.root / "tmp").mkdir()
    steps = {step["id"]: step for step in keelson.data("demo", TMPDIR=str(scratch))["steps"]}
    assert list(steps) == ["add", "call", "denial", "control", "workflow", "ledger"]
    assert steps["denial"]["outcome"] == "EACCES: Permission denied"
    assert steps["control"]["outcome"] == "not-a-real-key"
    assert [*scratch.iterdir(), *keelson.user_home.iterdir(), *keelson.project.iterdir()] == []
    assert list(keelson.home.iterdir()) == [keelson.config]


def test_demo_fails_if_the_decoy_can_be_read(keelson, monkeypatch, capsys):
    request = demo.HostClient.request

    def without_the_sandbox(link, name, /, **arguments):
        if name == "add_server":
            arguments["entry"]["sandbox"] = False
        return request(link, name, **arguments)

    monkeypatch.setattr(demo.HostClient, "request", without_the_sandbox)
    monkeypatch.setenv("HOME", str(keelson.user_home))
    monkeypatch.setattr("tempfile.tempdir", str(keelson.root))
    with pytest.raises(Refusal, match=r"Step 3 .* did not hold: not-a-real-key"):
        demo.demo()
    assert "Every step held" not in capsys.readouterr().out
    assert any(keelson.root.glob("keelson-demo-*/home/logs/host.log"))


def test_the_embedding_example_runs(keelson):
    example = Path(__file__).parents[2] / "examples" / "embed.py"
    done = subprocess.run([sys.executable, example], env=keelson.env, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    tools, result, refusal, ledger = done.stdout.splitlines()
    assert "mcp__tides__high_water" in tools
    assert json.loads(result) == {"port": "Dover", "time": "06:42"}
    assert refusal.startswith("unknown_port:")
    assert ledger == "The ledger verifies: True"

import json
import shutil
import sys
import tomllib

import pytest

from keelson_mcp.cli.add import _argument, _program
from tests.support.keelson import FIXTURES, faulty
from tests.support.waiting import eventually, is_running

SCRIPT = FIXTURES / "fault_server.py"


def entries(keelson):
    return tomllib.loads(keelson.config.read_text()).get("servers", {})


def test_add_writes_an_entry_that_works_from_any_folder(keelson):
    shutil.copy(SCRIPT, keelson.project / "server.py")
    (keelson.project / "data").mkdir()
    options = ["--env", "MOOD=hunter2=", "--read", "data", "--write", "${project}", "--no-network"]
    options += ["--share", "user", "--concurrency", "2"]
    added = keelson.data("add", "a", *options, "--", sys.executable, "server.py", "--json")
    assert "mcp__a__echo" in added["tools"]
    assert entries(keelson)["a"] == {
        "command": sys.executable,
        "args": [str(keelson.project / "server.py"), "--json"],
        "env": {"MOOD": "hunter2="},
        "share": "user",
        "concurrency": 2,
        "sandbox": {"read": [str(keelson.project / "data")], "write": ["${project}"], "network": False},
    }
    (other := keelson.root / "other").mkdir()
    assert keelson.connect(cwd=other).call("mcp__a__echo", text="hi") == "hi"
    stored = b"".join(path.read_bytes() for path in keelson.home.glob("host.db*"))
    assert b"add_server" in stored and b"hunter2" not in stored


def test_add_puts_tokens_in_the_vault_and_leaves_what_names_one(keelson):
    keelson.configure(vault={"backend": "file"}).data("secret", "set", "a.DB_PASSWORD", input="mine")
    token = "ghp_" + "Dec0y" * 8
    env = [f"GH={token}", "DB_PASSWORD=postgres", "OWN_KEY=${secret:a.DB_PASSWORD}"]
    command = ["add", "a", *(f"--env={pair}" for pair in env), "--", sys.executable, SCRIPT, "a"]
    keelson.data(*command)
    assert entries(keelson)["a"]["env"] == {
        "GH": "${secret:a.token}",
        "DB_PASSWORD": "${secret:a.DB_PASSWORD-2}",
        "OWN_KEY": "${secret:a.DB_PASSWORD}",
    }
    given = keelson.connect().data("mcp__a__env")
    assert (given["GH"], given["DB_PASSWORD"], given["OWN_KEY"]) == ("[REDACTED]", "postgres", "mine")
    assert "server_exists" in keelson.cli(*command).stdout
    assert keelson.data("secret", "list")["names"] == ["a.DB_PASSWORD", "a.DB_PASSWORD-2", "a.token"]
    keelson.stop()
    files = (path for path in keelson.home.rglob("*") if path.is_file())
    assert [path.name for path in files if token.encode() in path.read_bytes()] == ["secrets.json"]


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        ("server.js", "HERE/server.js"),
        ("dist/index.js", "HERE/dist/index.js"),
        (".", "HERE"),
        ("./new.db", "HERE/new.db"),
        ("--config=./a.json", "--config=HERE/a.json"),
        *(
            (word, word)
            for word in ("run", "dist", "@scope/name", "-y", "", "${project}/x", "/a/../b", "a.b")
        ),
    ],
)
def test_only_what_is_plainly_a_path_is_made_absolute(tmp_path, monkeypatch, word, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "dist").mkdir()
    for name in ("server.js", "dist/index.js", "run"):
        (tmp_path / name).touch()
    assert _argument(word, has_cwd=False) == expected.replace("HERE", str(tmp_path))


def test_a_relative_command_is_made_absolute_but_not_resolved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "python").symlink_to(sys.executable)
    (tmp_path / "sh").touch()
    assert _program("./python", has_cwd=False) == str(tmp_path / "python")
    assert _program("sh", has_cwd=False) == "sh"
    assert _program("./only-in-its-cwd", has_cwd=True) == "./only-in-its-cwd"


def test_a_server_that_fails_is_added_and_its_failure_shown(keelson):
    done = keelson.run("add", "a", "--", sys.executable, SCRIPT, "a", "dies-at-start")
    assert done.returncode == 1
    assert "the licence key is missing" in done.stderr and "keelson-mcp remove a" in done.stderr
    assert list(entries(keelson)) == ["a"]


def test_a_refused_addition_changes_nothing(keelson):
    before = keelson.configure({"a": faulty("a")}).config.read_text()
    for words, status, named in [
        (["a"], 1, "keelson-mcp remove a"),
        (["host"], 2, "reserved"),
        (["b", "--env", "KEY"], 2, "KEY=VALUE"),
        (["b", "--env", "KEY=pass${w0rd}"], 2, "--env KEY: ${w0rd} is not a variable"),
        (["b", "--no-sandbox", "--no-network"], 2, "--no-sandbox"),
    ]:
        done = keelson.run("add", *words, "--", "true")
        assert done.returncode == status and named in done.stderr
    assert keelson.config.read_text() == before


def test_restart_logs_and_remove(keelson):
    agent = keelson.configure({"notes": faulty("n")}).connect()
    first = agent.data("mcp__notes__whoami")["pid"]
    agent.call("mcp__notes__log", line="one\ntwo\nthree")
    eventually(lambda: "one\ntwo\nthree\n" in keelson.run("logs", "notes").stdout)
    assert len(keelson.data("logs", "notes", "-n", 2)["lines"]) == 2

    assert "mcp__notes__echo" in keelson.data("restart", "notes")["tools"]
    assert not is_running(first)

    second = agent.data("mcp__notes__whoami")["pid"]
    for command in ("restart", "logs", "remove"):
        done = keelson.cli(command, "ntoes")
        assert done.returncode == 4 and "notes" in json.loads(done.stdout)["error"]

    assert keelson.data("remove", "notes")["kept"] == str(keelson.home / "servers" / "notes")
    assert entries(keelson) == {}
    assert (keelson.home / "servers" / "notes" / "journal.jsonl").exists()
    eventually(lambda: not is_running(second))


def test_restart_names_a_broken_edit_rather_than_use_the_old_entry(keelson):
    keelson.configure({"a": faulty("a")}).data("start")
    keelson.configure({"a": faulty("a", concurency=1)})
    done = keelson.run("restart", "a")
    assert done.returncode == 1 and "concurency" in done.stderr

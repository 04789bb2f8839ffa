import json
import os
import pty
import subprocess
import sys
import tomllib

import pytest

from keelson_mcp.features.agents.importing import history
from keelson_mcp.settings.home import Home
from tests.support.keelson import FIXTURES

TOKEN = "q7Zt-41vv-Lm20"
WORKS = {"command": sys.executable, "args": ["-B", str(FIXTURES / "fault_server.py"), "a"]}
KEYED = WORKS | {"env": {"API_TOKEN": TOKEN, "ZONE": "${ZONE:-utc}"}}


def save(path, **entries):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"mcpServers": entries}))
    return path


def entries(keelson):
    return tomllib.loads(keelson.config.read_text()).get("servers", {})


def actions(report):
    return {server["id"]: server["action"] for server in report["servers"]}


def test_imported_servers_work_and_their_tokens_are_only_in_the_vault(keelson):
    keelson.configure(vault={"backend": "file"})
    file = save(keelson.user_home / ".claude.json", a=KEYED, dies={"command": "false"})
    done = keelson.cli("import", "--yes")
    assert done.returncode == 0 and done.stderr == "" and TOKEN not in done.stdout
    works, dies = json.loads(done.stdout)["data"]["servers"]
    assert "mcp__a__echo" in works["tools"] and "dies" in dies["error"]
    assert keelson.connect().call("mcp__a__echo", text="hi") == "hi"
    files = [path for path in keelson.home.rglob("*") if path.is_file()]
    assert [path.name for path in files if TOKEN.encode() in path.read_bytes()] == ["secrets.json"]
    assert keelson.data("ledger", "list", "--tool", "*import_servers")["calls"]
    known = history.load(Home.at(keelson.home))[0]
    assert (known.id, known.client, known.file, known.variables) == ("a", "claude", str(file), ("ZONE",))


def test_a_second_import_changes_nothing_even_after_an_edit(keelson):
    keelson.configure(vault={"backend": "file"})
    file = save(keelson.user_home / ".claude.json", a=KEYED)
    keelson.data("import", "--yes")
    keelson.write_config(edited := keelson.config.read_text().replace('"-B"', '"-B", "-u"'))
    again = keelson.data("import")
    assert (actions(again), again["written"]) == ({"a": "keep"}, False)
    save(keelson.user_home / ".cursor/mcp.json", alias=KEYED)
    assert actions(keelson.data("import", "--yes")) == {"a": "keep"}
    assert [known.name for known in history.load(Home.at(keelson.home))] == ["a", "alias"]
    save(file, a=WORKS)
    assert "has changed since" in keelson.run("import").stdout
    assert keelson.config.read_text() == edited.replace('["claude"]', '["claude", "cursor"]')
    assert keelson.data("secret", "list")["names"] == ["a.API_TOKEN"]


def test_a_projects_server_is_tried_there_and_stays_there(keelson):
    (other := keelson.root / "other").mkdir()
    [server] = keelson.data("import", save(other / ".mcp.json", a=WORKS), "--yes")["servers"]
    assert "mcp__a__echo" in server["tools"]
    assert "mcp__a__echo" not in keelson.run("tools").stdout
    assert "mcp__a__echo" in keelson.run("tools", cwd=other).stdout


@pytest.mark.parametrize(("options", "status"), [(["--dry-run", "--yes"], 0), ([], 1)])
def test_without_consent_the_plan_is_shown_and_no_host_starts(keelson, options, status):
    done = keelson.run("import", "-", *options, input=json.dumps({"a": KEYED}))
    assert done.returncode == status
    assert "API_TOKEN=${secret:a.API_TOKEN}" in done.stdout and TOKEN not in done.stdout + done.stderr
    assert os.listdir(keelson.home) == ["config.toml"] and not entries(keelson)


@pytest.mark.parametrize(("answer", "imported"), [(b"y\n", ["a"]), (b"\n", [])])
def test_a_terminal_is_asked(keelson, answer, imported):
    file = save(keelson.root / "x.json", a=WORKS | {"disabled": True})
    keyboard, terminal = pty.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(terminal) as stdin:
        keys.write(answer)
        command = [keelson.program, "import", file]
        done = subprocess.run(command, stdin=stdin, capture_output=True, env=keelson.env, cwd=keelson.project)
    assert b"[y/N]" in done.stderr and list(entries(keelson)) == imported


def test_nothing_is_written_if_the_vault_refuses(keelson):
    done = keelson.cli("import", save(keelson.root / "x.json", plain=WORKS, a=KEYED), "--yes")
    assert json.loads(done.stdout)["code"] == "keyring_unavailable" and "Nothing was imported" in done.stdout
    assert not entries(keelson) and not (keelson.home / "imports.json").exists()


def test_secrets_are_taken_back_if_the_config_cannot_take_the_servers(keelson):
    keelson.configure(vault={"backend": "file"})
    arguments = {"entries": {"a": {}}, "secrets": {"a.k": TOKEN}, "copies": [], "origins": [], "start": []}
    done = keelson.cli("call", "mcp__host__import_servers", "--args", json.dumps(arguments))
    assert "Nothing was imported" in done.stdout
    assert keelson.data("secret", "list")["names"] == []


def test_without_a_keyring_the_plan_says_what_to_do_before_it_asks(keelson):
    file = save(keelson.root / "x.json", a=KEYED)
    dry, asking = keelson.run("import", file, "--dry-run"), keelson.run("import", file)
    assert (dry.returncode, asking.returncode) == (0, 1) and "a: new" in asking.stdout
    for told in (dry.stdout, asking.stderr):
        assert f"under `[vault]` in {keelson.config}" in told and "Then import again." in told
        assert "secret set" not in told and "--yes" not in told
    assert os.listdir(keelson.home) == ["config.toml"]
    assert keelson.data("import", save(file, a=WORKS), "--dry-run")["vault_problem"] is None


KILLED_AT_A_WRITE = """
import asyncio, json, os, sys
from keelson_mcp.cli import import_, main
from keelson_mcp.contract.tool import Call
from keelson_mcp.host import Host

async def request(name, arguments):
    async with Host(os.environ["KEELSON_HOME"]) as host:
        left, replace = iter(range(int(os.environ["WRITES"]) - 1)), os.replace
        os.replace = lambda *paths: (replace(*paths), next(left, None) is None and os._exit(9))
        (caller := host.caller()).kind = "operator"
        await host.core.executor.call(Call(f"mcp__host__{name}", json.loads(json.dumps(arguments)), caller))

import_.request = lambda name, **arguments: asyncio.run(request(name, arguments))
main.main()
"""


@pytest.mark.parametrize("writes", [1, 3, 4], ids=["one secret", "the record", "the config"])
def test_an_import_that_was_killed_leaves_no_duplicates(keelson, writes):
    keelson.configure(vault={"backend": "file"})
    save(keelson.user_home / ".claude.json", a=KEYED)
    save(keelson.user_home / ".cursor/mcp.json", a=WORKS | {"env": {"API_TOKEN": TOKEN[::-1]}}, alias=KEYED)
    command = [sys.executable, "-c", KILLED_AT_A_WRITE, "import", "--yes"]
    env = keelson.env | {"WRITES": str(writes)}
    assert subprocess.run(command, env=env, cwd=keelson.project, capture_output=True).returncode == 9
    assert bool(entries(keelson)) == (writes == 4)
    keelson.data("import", "--yes")
    assert sorted(entries(keelson)) == ["a", "a-cursor"]
    assert keelson.data("secret", "list")["names"] == ["a-cursor.API_TOKEN", "a.API_TOKEN"]
    assert len(history.load(Home.at(keelson.home))) == 3

"""A denial names its cure, and that command, pasted into a shell, cures it."""

import json
import subprocess

import pytest

from tests.support.keelson import child
from tests.support.site import site
from tests.support.wire import text_of


def errands(keelson, *args, **sandbox):
    return keelson.configure({"e": child("errand_server.py", *args, sandbox=sandbox)}).connect()


def obey(keelson, text):
    (command,) = [line for line in text.splitlines() if line.startswith("keelson-mcp grant ")]
    done = subprocess.run(command, shell=True, env=keelson.env, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return command


def file(keelson, name):
    path = keelson.user_home / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("old")
    return path


def test_each_kind_of_file_denial(keelson):
    wire, home = errands(keelson), keelson.user_home
    (home / "out").mkdir()
    errand_list = [
        ("read", file(keelson, "a/it's $HOME ${x}; é.txt"), "plain"),
        ("read", file(keelson, "b/masked"), "stderr"),
        ("write", file(keelson, "c/there"), "plain"),
        ("delete", file(keelson, "d/gone"), "plain"),
        ("write", home / "out/new.txt", "plain"),
        ("write", home / "new-at-home.txt", "plain"),
        ("mkdir", home / ".errands", "plain"),
    ]
    for tool, path, style in errand_list:
        result = wire.result(f"mcp__e__{tool}", on=str(path), style=style)
        assert result["isError"]
        _own, added = result["content"]
        assert ("--read" in obey(keelson, added["text"])) == (tool == "read")
        wire.call(f"mcp__e__{tool}", on=str(path))
    assert (home / "new-at-home.txt").read_text() == "new"


def test_a_json_rpc_error_and_the_status(keelson):
    wire, path = errands(keelson), file(keelson, "notes/a")
    error = wire.reply(wire.start("mcp__e__read", on=str(path), style="rpc"))["error"]
    denied = keelson.data("status")["servers"][0]["denied"]
    assert error["code"] == -32000
    assert [(row["what"], row["grant"]) for row in denied] == [
        (f"reading {path}", obey(keelson, error["message"]))
    ]
    assert wire.call("mcp__e__read", on=str(path)) == "old"
    assert keelson.data("status")["servers"][0]["denied"] == []
    keelson.data("grant", "e", "--revoke", "--read", "~/notes/a")
    assert "denied reading" in wire.refused("mcp__e__read", on=str(path))


def test_the_status_as_text_has_denials_and_hosts(keelson):
    wire, path = errands(keelson), file(keelson, "notes/a")
    keelson.data("grant", "e", "--revoke", "--network", "all")
    keelson.data("grant", "e", "--network", "a.test")
    wire.refused("mcp__e__read", on=str(path))
    shown = keelson.run("status").stdout
    assert f"keelson-mcp grant e --read {path}" in shown and "hosts    a.test" in shown


def test_a_death_at_start_up(keelson):
    wire = errands(keelson, str(file(keelson, "notes/settings.ini")))
    obey(keelson, wire.refused("mcp__e__say", on="hi"))
    assert wire.call("mcp__e__say", on="hi") == "hi"


def test_other_results_are_left_alone_and_credentials_get_no_grant(keelson):
    wire = errands(keelson)
    quoted = f"[Errno 13] Permission denied: '{file(keelson, 'notes/a')}'"
    assert wire.result("mcp__e__say", on=quoted)["content"] == [{"type": "text", "text": quoted}]
    assert len(wire.result("mcp__e__read", on="/no/such/file")["content"]) == 1
    text = text_of(wire.result("mcp__e__read", on=str(file(keelson, ".ssh/id"))))
    assert "would expose credentials" in text
    assert "keelson-mcp grant" not in text


def test_hosts(keelson):
    wire = errands(keelson, network=False)
    if keelson.data("status")["kernel"]["abi"] < 4:
        pytest.skip("this kernel has no port rules")
    with site() as first, site() as second, site() as third:
        for tool, on in [
            ("fetch", f"http://{first.address}/"),
            ("fetch", f"http://{second.address}/"),
            ("dial", third.address),
        ]:
            assert "--network 127.0.0.1:" in obey(keelson, wire.refused(f"mcp__e__{tool}", on=on))
            wire.call(f"mcp__e__{tool}", on=on)
    assert keelson.data("grant", "e", "--revoke", "--network", "all")["sandbox"]["network"] is False
    assert keelson.data("grant", "e", "--unix-sockets")["sandbox"]["unix_sockets"] is True
    assert not keelson.data("grant", "e", "--unix-sockets")["changed"]


def test_a_refused_grant_changes_nothing(keelson):
    wire, before = errands(keelson), keelson.config.read_text()
    for words, code in [
        ("e --read ~", "dangerous_grant"),
        ("e --write ~/.ssh/ --create", "dangerous_grant"),
        ("e --read ~/typo", "missing_grant"),
        ("e --network https://a.test/", "bad_arguments"),
        ("e --network a.test", "bad_arguments"),
        ("e --revoke --read /usr", "unknown_grant"),
        ("f --read /usr", "unknown_server"),
    ]:
        assert json.loads(keelson.cli("grant", *words.split()).stdout)["code"] == code, words
    assert keelson.config.read_text() == before
    assert not (keelson.user_home / ".ssh").exists()
    assert "mcp__host__grant" not in wire.names()


SDK_SERVER = """
import sys
from pathlib import Path
from mcp.server.mcpserver import MCPServer

server = MCPServer("notes")

@server.tool()
def note() -> int:
    return Path(sys.argv[1]).write_text("new")

server.run()
"""


@pytest.mark.slow
def test_a_server_on_the_sdk_which_keeps_the_cause_out_of_its_result(keelson):
    script, path = keelson.project / "notes.py", file(keelson, "notes/a")
    script.write_text(SDK_SERVER)
    wire = keelson.configure({"e": child(script, str(path))}).connect()
    assert "--write" in obey(keelson, wire.refused("mcp__e__note"))
    assert wire.call("mcp__e__note") == "3"

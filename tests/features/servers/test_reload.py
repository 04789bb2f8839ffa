"""Edits to the config, while clients are connected."""

import json

import pytest

from tests.support.keelson import faulty
from tests.support.observe import received, recorded, starts, tools_of
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of


def config_error(keelson):
    return keelson.data("status")["config"]["error"]


def test_a_new_server_is_announced_and_the_others_keep_their_processes(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    before = wire.call("mcp__a__whoami")
    slow = wire.start("mcp__a__slow", steps=10_000, until="go")
    wire.hear("progress")
    wire.notifications.clear()

    keelson.configure({"b": faulty("b"), "a": faulty("a")})
    wire.hear("tools/list_changed")
    assert wire.call(wire.find("[b/echo]"), text="hi") == "hi"

    (keelson.home / "servers" / "a" / "go").touch()
    assert text_of(wire.reply(slow)["result"]) == "done"
    assert wire.call("mcp__a__whoami") == before
    assert any(call["status"] == "event" for call in recorded(keelson, "*config*"))


@pytest.mark.parametrize("servers", [{}, {"a": faulty("a", enabled=False)}], ids=["removed", "disabled"])
def test_a_withdrawn_server_loses_its_tools_and_its_process(keelson, servers):
    wire = keelson.configure({"a": faulty("a")}).connect()
    pid = wire.data("mcp__a__whoami")["pid"]
    keelson.configure(servers)
    eventually(lambda: not tools_of(wire, "a"), "its tools are still listed")
    wire.refused("mcp__a__echo", text="hi")
    eventually(lambda: not is_running(pid), "its process lives on")


def test_a_changed_entry_gets_a_new_catalog_and_process(keelson):
    wire = keelson.configure({"a": faulty("old")}).connect()
    pid = wire.data("mcp__a__whoami")["pid"]
    keelson.configure({"a": faulty("new")})
    eventually(lambda: tools_of(wire, "new"), "the catalog is stale")
    assert wire.data("mcp__a__whoami")["argv"] == ["new"]
    eventually(lambda: not is_running(pid), "the old process lives on")


def test_a_narrowed_sandbox_applies_to_a_client_that_is_already_connected(keelson):
    note = keelson.project / "note"
    note.write_text("hi")
    wire = keelson.configure({"a": faulty("a", sandbox={"read": ["${project}"]})}).connect()
    assert wire.call("mcp__a__read", path=str(note)) == "hi"
    keelson.configure({"a": faulty("a")})
    eventually(lambda: text_of(wire.result("mcp__a__read", path=str(note))).startswith("PermissionError"))


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("[servers.b\n", ["line"]),
        ('[servers.b]\ncommand = "x"\nshaer = "user"\n', ["shaer", "share"]),
        ('[servers.b]\ncommand = "x"\nargs = "y"\n', ["servers.b.args"]),
        ('[servers.host]\ncommand = "x"\n', ["host", "reserved"]),
    ],
)
def test_a_broken_edit_leaves_the_last_good_config_serving(keelson, addition, words):
    wire = keelson.configure({"a": faulty("a")}).connect()
    before = wire.call("mcp__a__whoami")
    keelson.write_config(f"{keelson.config.read_text()}\n{addition}")
    error = eventually(lambda: config_error(keelson), "status does not show the fault")
    assert [word for word in [str(keelson.config), *words] if word not in error] == []
    assert wire.call("mcp__a__whoami") == before
    assert keelson.connect().call("mcp__a__echo", text="hi") == "hi"

    keelson.configure({"a": faulty("a"), "b": faulty("b")})
    eventually(lambda: tools_of(wire, "b"), "the mended config was not taken up")
    assert not config_error(keelson)


def test_a_broken_config_at_a_cold_start_is_explained(keelson):
    keelson.write_config('[servers.a]\ncomand = "x"\n')
    done = keelson.cli("tools")
    error = json.loads(done.stdout)["error"]
    assert done.returncode != 0 and str(keelson.config) in error and "comand" in error and "command" in error


def test_the_deny_list_stops_a_call_before_the_child_starts(keelson):
    keelson.configure({"a": faulty("a")}).connect().tools()
    keelson.stop()
    wire = keelson.configure({"a": faulty("a")}, policy={"deny": ["mcp__a__who*"]}).connect()
    assert "mcp__a__who*" in wire.refused("mcp__a__whoami")
    assert keelson.cli("call", "mcp__a__whoami").returncode == 1
    assert len(starts(keelson, "a")) == 1
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    assert received(keelson, "a") == ["echo"]
    statuses = [call["status"] for call in recorded(keelson, "mcp__a__whoami")]
    assert len(statuses) == 2 and "ok" not in statuses


def test_the_deny_list_follows_edits(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    before = wire.call("mcp__a__whoami")
    keelson.configure({"a": faulty("a")}, policy={"deny": ["mcp__a__*"]})
    eventually(lambda: wire.result("mcp__a__whoami").get("isError"), "the call is still allowed")
    keelson.configure({"a": faulty("a")})
    eventually(lambda: text_of(wire.result("mcp__a__whoami")) == before, "the call is still denied")


def test_an_edit_that_waits_is_named_to_the_caller_once_and_in_status_and_doctor(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    keelson.configure({"a": faulty("a", agents=[]), "b": {}}, budgets={"tokens_per_day": 1})
    first, second = (wire.call("mcp__a__echo", text="hi") for _ in range(2))
    assert first.startswith("hi") and second == "hi"
    warning = keelson.run("call", "mcp__a__echo").stderr
    for text in (first, warning, keelson.run("status").stdout, keelson.run("doctor").stdout):
        assert "edits to budgets.tokens_per_day, servers.a.agents" in " ".join(text.split())

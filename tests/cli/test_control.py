"""Listing servers, turning them off, handing them back, and renaming their tools."""

import json
import sys
import tomllib

from tests.support.keelson import FIXTURES, faulty

TOKEN = "ghp_" + "a1B2c3D4e5" * 4
RENAMED = {"echo": {"name": "repeat", "description": "Says it back."}}


def server(tag, **keys):
    return {"command": sys.executable, "args": [str(FIXTURES / "fault_server.py"), tag], **keys}


def states(keelson):
    return {row["id"]: row["state"] for row in keelson.data("list")["servers"]}


def code(keelson, *args):
    return json.loads(keelson.cli(*args).stdout).get("code")


def test_a_disabled_server_is_listed_and_comes_back_as_it_was(keelson):
    keelson.configure(
        {"a": faulty("a"), "far": {"url": "http://me:pw@127.0.0.1:9/key?k=v", "enabled": False}}
    )
    before, agent = keelson.config.read_text(), keelson.connect()
    assert agent.call("mcp__a__echo", text="hi") == "hi"
    assert keelson.data("disable", "a")["changed"]
    assert states(keelson) == {"a": "disabled", "far": "disabled"}
    assert keelson.run("list").stdout.endswith(" http://127.0.0.1:9\n")
    assert "keelson-mcp enable a" in keelson.run("call", "mcp__a__echo").stderr
    assert keelson.data("enable", "a")["changed"]
    assert agent.call("mcp__a__echo", text="hi") == "hi"
    assert keelson.config.read_text() == before
    assert code(keelson, "enable", "b") == "unknown_server"


def test_one_server_goes_back_to_its_client_even_after_it_is_removed(keelson):
    keelson.configure(vault={"backend": "file"})
    servers = {"a": server("a", env={"API_TOKEN": TOKEN}), "b": server("b"), "c": server("c")}
    file = keelson.user_file(".claude.json", original := json.dumps({"mcpServers": servers}, indent=2))
    keelson.data("import", "--yes")
    keelson.data("connect", "claude", "--replace")

    assert keelson.data("disconnect", "--server", "a")["disabled"]
    now = json.loads(file.read_text())["mcpServers"]
    assert now.keys() == {"a", "keelson"} and now["a"] == servers["a"]
    assert states(keelson)["a"] == "disabled"
    assert "`keelson-mcp connect claude --replace`" in keelson.run("enable", "a").stderr
    assert keelson.data("enable", "c")["warning"] is None
    assert keelson.run("remove", "a").stderr == ""

    assert "keelson-mcp disconnect --server b" in keelson.run("remove", "b").stderr
    keelson.data("disconnect", "--server", "b")
    assert code(keelson, "disconnect", "--server", "b") == "unknown_server"
    keelson.data("disconnect")
    assert json.loads(file.read_text()) == json.loads(original)
    assert keelson.data("secret", "list")["names"] == ["a.API_TOKEN"]


def test_a_renamed_tool_keeps_its_pin_and_the_rules_for_its_own_name(keelson):
    keelson.configure({"a": faulty("a", pin=True)})
    keelson.data("tools")
    keelson.configure(entries := {"a": faulty("a", pin=True, always_load=True, overrides=RENAMED)})
    listed = {tool["name"]: tool for tool in keelson.data("tools")}
    assert listed["mcp__a__repeat"]["description"] == "Says it back." and "mcp__a__echo" not in listed
    assert keelson.connect().call("mcp__a__repeat", text="hi") == "hi"
    assert keelson.connect("--only", "a").call("repeat", text="hi") == "hi"
    keelson.configure(entries, policy={"deny": ["mcp__a__echo"]})
    assert code(keelson, "call", "mcp__a__repeat") == "denied"
    for name in ("echo", "repeat"):
        keelson.configure({"a": faulty("a", overrides=RENAMED, deny=[{"tools": [name]}])})
        assert "Unknown tool" in keelson.connect().refused("mcp__a__repeat")
    keelson.configure({"a": faulty("a", overrides=RENAMED, disabled_tools=["echo"])})
    assert code(keelson, "call", "mcp__a__repeat") == "unknown_tool"


def test_a_tool_whose_name_is_taken_stays_listed_and_denied(keelson):
    keelson.configure(
        {"a": faulty("a", overrides={"echo": {"name": "slow"}})}, policy={"deny": ["mcp__a__slow"]}
    )
    [moved] = [tool["name"] for tool in keelson.data("tools", "mcp__a__slow_")]
    assert code(keelson, "call", moved) == "denied"


def test_connect_carries_the_clients_denies_to_a_new_name(keelson):
    keelson.configure({"a": faulty("a")})
    claude = keelson.user_file(".claude/settings.json", '{"permissions": {"deny": ["mcp__a__ech*"]}}')
    codex = keelson.user_file(".codex/config.toml", "")
    keelson.data("connect", "claude")
    keelson.data("connect", "codex")
    header = "[mcp_servers.keelson]\n"
    codex.write_text(codex.read_text().replace(header, f'{header}disabled_tools = ["mcp__a__echo"]\n'))
    keelson.configure({"a": faulty("a", overrides=RENAMED)})
    assert [row["state"] for row in keelson.data("connect", "--list")["clients"]][:2] == ["broken"] * 2
    keelson.data("connect", "claude")
    keelson.data("connect", "codex")
    assert "mcp__keelson__mcp__a__repeat" in json.loads(claude.read_text())["permissions"]["deny"]
    assert "mcp__a__repeat" in tomllib.loads(codex.read_text())["mcp_servers"]["keelson"]["disabled_tools"]

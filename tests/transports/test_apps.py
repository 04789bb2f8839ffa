"""MCP Apps through the host, from two servers that use the same names and URIs."""

import pytest

from tests.support.keelson import child

UI = {"extensions": {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}}


@pytest.fixture
def servers():
    return {id: child("app_server.py", id) for id in ("one", "two")}


def page(wire, uri):
    (contents,) = wire.request("resources/read", {"uri": uri})["contents"]
    assert contents["uri"] == uri
    return contents["text"]


@pytest.mark.parametrize("opening", ["initialize", "discover"])
def test_an_app_gets_its_own_page_and_tools(keelson, servers, opening):
    wire = getattr(keelson.configure(servers).spawn(), opening)(capabilities=UI)
    ui = {tool["name"]: tool.get("_meta", {}).get("ui") for tool in wire.tools()}
    assert ui["refresh"]["visibility"] == ui["show"]["visibility"] == ["app"] and "think" not in ui
    assert ui["mcp__two__show"] == {"resourceUri": "ui://keelson/two/app/main.html"}
    assert "one and two" in wire.refused("refresh")

    assert page(wire, ui["mcp__two__show"]["resourceUri"]) == page(wire, "ui://app/main.html") == "two"
    assert wire.call("refresh") == "two/refresh"
    assert wire.call("mcp__one__refresh") == "one/refresh"
    assert "Unknown tool" in wire.refused("think")

    assert page(wire, ui["mcp__one__show"]["resourceUri"]) == "one"
    assert "--only one" in wire.refused("refresh")


def test_a_single_server_keeps_its_names(keelson, servers):
    wire = keelson.configure(servers).spawn("--only", "one").initialize(capabilities=UI)
    assert sorted(wire.names()) == ["refresh", "show", "think"]
    assert (wire.call("refresh"), wire.call("think")) == ("one/refresh", "one/think")
    assert page(wire, "ui://app/main.html") == "one"
    assert sorted(keelson.connect("--only", "one").names()) == ["show", "think"]


def test_no_model_gets_an_app_only_tool(keelson, servers):
    wire = keelson.configure(servers).connect()
    assert wire.call("mcp__one__show") == "one/show"
    assert not [name for name in wire.names() if "refresh" in name or name == "show"]
    for name in ("mcp__one__refresh", "refresh"):
        assert "Unknown tool" in wire.refused(name)
    assert "one/refresh" in keelson.run("call", "mcp__one__refresh").stdout

    wire = keelson.configure(servers, expose={"catalog": "search"}).spawn().initialize(capabilities=UI)
    found = wire.call("mcp__host__search_tools", query="refresh show")
    assert "mcp__one__show" in found and "__refresh" not in found
    assert "Unknown tool" in wire.refused("mcp__host__call_tool", name="mcp__one__refresh")


def test_a_servers_own_name_gets_around_no_limit(keelson, servers):
    servers["one"] |= {"agents": ["codex"]}
    servers["two"] |= {"deny": [{"tools": ["show"], "except_agents": ["codex"]}]}
    keelson.configure(servers, profiles={"still": {"disabled_tools": ["*__refresh"]}})

    def client(*options):
        return keelson.spawn(*options).initialize(capabilities=UI)

    cursor, codex = client("--agent", "cursor"), client("--agent", "codex")
    assert cursor.call("refresh") == "two/refresh" and "Unknown tool" in cursor.refused("show")
    assert "Unknown tool" in client("--profile", "still").refused("refresh")
    assert "show" not in codex.names() and "--only one" in codex.refused("show")
    assert client("--agent", "codex", "--only", "one").call("refresh") == "one/refresh"

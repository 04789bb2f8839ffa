"""What a client is listed by default, how the rest is turned on, and what the commands say that it costs."""

import json
import re

from tests.support.keelson import faulty


def groups(wire):
    return {name.split("__")[1] for name in wire.names()}


def test_the_default_list_is_small_and_the_rest_can_be_called(keelson):
    wire = keelson.connect()
    assert len(json.dumps(wire.tools())) <= 5000
    assert groups(wire) == {"host", "workflow"}
    assert {"mcp__workflow__list", "mcp__workflow__run"} <= set(wire.names())
    told = json.dumps([wire.opening, wire.tools()])
    assert set(re.findall(r"mcp__[a-z]+__[a-z_]+", told)) <= set(wire.names())

    wire.call("mcp__mem__note", text="The tide is high.")
    found = wire.data("mcp__host__search_tools", query="mcp__mem__note", limit=1)
    assert found["unlisted"]["tools"] == ["mcp__mem__note"]
    assert "mcp__code__edit" in [tool["name"] for tool in keelson.data("tools")]
    assert "note" in keelson.connect("--only", "mem").names()


def test_a_profile_the_config_and_connect_turn_groups_on(keelson):
    profiles = {
        "coder": {"builtins": ["code"]},
        "one": {"tools": ["mcp__mem__note"]},
        "bare": {"servers": []},
    }
    wire = keelson.configure(profiles=profiles, expose={"favourites": ["mcp__workflow__save"]}).connect()
    assert "mcp__workflow__save" in wire.names()
    assert groups(keelson.connect("--profile", "coder")) == {"code"}
    assert keelson.connect("--profile", "one").names() == ["mcp__mem__note"]
    assert groups(keelson.connect("--profile", "bare")) == {"host", "workflow"}

    assert "no group" in keelson.cli("connect", "codex", "--builtins", "memory").stdout
    [report] = keelson.data("connect", "codex", "--builtins", "mem")["clients"]
    wire.hear("tools/list_changed")
    assert groups(wire) == {"host", "workflow", "mem"}
    assert report["context"]["tools"] == len(wire.names())


def test_a_large_list_comes_with_the_offer_of_search(keelson):
    def context():
        return next(row for row in keelson.data("doctor")["checks"] if row["check"] == "context")

    server = faulty("a")
    entry = {"command": server["command"], "args": server["args"]}
    imported = keelson.run("import", "-", "--yes", input=json.dumps({"mcpServers": {"a": entry}})).stdout
    assert f"The tool list has {len(keelson.connect().names())} tools" in imported
    assert "--catalog" not in imported

    keelson.configure({"a": faulty("a", overrides={"echo": {"description": "Long. " * 8000}})})
    assert "--catalog search" in context()["fix"]
    assert "--catalog search" in keelson.run("connect", "codex").stdout
    assert "--catalog" not in keelson.run("connect", "codex", "--catalog", "search").stdout
    assert context()["status"] == "ok"

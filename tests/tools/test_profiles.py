"""What is outside a profile cannot be listed, found or called."""

import json

from keelson_mcp.transports.stdio import startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection
from tests.support import web
from tests.support.keelson import child, faulty
from tests.support.waiting import eventually
from tests.support.wire import text_of

SERVERS = {"inside": child("library_server.py", "inside"), "outside": child("library_server.py", "outside")}
NARROW = {"servers": ["inside"], "builtins": ["host"], "disabled_tools": ["mcp__inside__touch"]}
LISTS = ("tools/list", "prompts/list", "resources/list", "resources/templates/list")


def error(wire, method, **params):
    return wire.reply(wire.send(method, params))["error"]["message"]


def test_a_profile_hides_the_rest_everywhere(keelson):
    keelson.configure(SERVERS, profiles={"narrow": NARROW})
    full = keelson.connect()
    full.call("mcp__outside__link")
    full.call("mcp__host__status")
    uri = next(
        each["uri"] for each in full.request("resources/list")["resources"] if "outside" in each["uri"]
    )

    narrow = keelson.connect("--profile", "narrow")
    assert {name.split("__")[1] for name in narrow.names()} == {"inside", "host"}
    narrow.call("mcp__inside__link")
    seen = [narrow.opening, *map(narrow.request, LISTS)]
    seen += [narrow.call(f"mcp__host__{tool}") for tool in ("status", "docs", "history")]
    seen.append(narrow.call("mcp__host__search_tools", query="link touch", limit=50))
    for each in map(json.dumps, seen):
        assert "outside" not in each and "__touch" not in each
    assert "Ask inside about books" in narrow.opening["instructions"]
    for name in ("mcp__outside__link", "mcp__inside__touch", "mcp__mem__recall"):
        assert "Unknown tool" in json.dumps(narrow.reply(narrow.start(name)))
    assert "Unknown prompt" in error(narrow, "prompts/get", name="mcp__outside__review")
    assert "Unknown resource" in error(narrow, "resources/read", uri=uri)
    assert "no server" in error(keelson.spawn("--profile=narrow", "--only", "outside"), "tools/list")

    def cached(profile):
        selection = Selection(profile=profile)
        return startup_cache_file.dump(
            startup_cache_file.load(str(keelson.home), str(keelson.project), selection)
        )

    eventually(lambda: b"mcp__inside__link" in cached("narrow") and b"mcp__outside__link" in cached(None))
    assert b"outside" not in cached("narrow")

    keelson.configure(SERVERS)
    assert "There is no profile 'narrow'" in error(narrow, "tools/list")
    assert "There is no agent 'codx'" in error(keelson.spawn("--agent", "codx"), "tools/list")


def test_a_workflow_keeps_its_callers_profile(keelson):
    keelson.configure({"a": faulty("a"), "b": faulty("b")}, profiles={"only-a": {"servers": ["a"]}})
    full, narrow = keelson.connect(), keelson.connect("--profile", "only-a")
    for id in "ab":
        nodes = [{"id": "echo", "tool": f"mcp__{id}__echo", "with": {"text": "hello"}}]
        yaml = json.dumps({"name": f"use-{id}", "description": "Echo.", "nodes": nodes})
        full.call("mcp__workflow__save", name=f"use-{id}", yaml=yaml)

    assert "succeeded" in full.call("mcp__workflow__run", name="use-b")
    [other] = full.data("mcp__workflow__status")["runs"]
    assert "succeeded" in narrow.call("mcp__workflow__run", name="use-a")
    assert "Unknown tool 'mcp__b__echo'" in text_of(narrow.result("mcp__workflow__run", name="use-b"))
    assert [run["status"] for run in narrow.data("mcp__workflow__status")["runs"]] == ["failed", "succeeded"]
    assert "There is no run" in str(narrow.result("mcp__workflow__status", id=other["id"]))


def test_a_url_chooses_a_profile_which_is_listed_whole_if_it_cannot_search(keelson):
    keelson.configure(
        SERVERS, expose={"catalog": "search"}, profiles={"one": {"tools": ["mcp__inside__link"]}}
    )
    with web.Web(keelson) as client:
        listed = web.reply(client.stateless(web.request("tools/list"), path="/api/mcp?profile=one"))
        assert [tool["name"] for tool in listed["result"]["tools"]] == ["mcp__inside__link"]
        refused = client.stateless(web.request("tools/list"), path="/api/mcp?profile=two")
        assert refused.status == 404 and "use one of: one" in web.reply(refused)["error"]["message"]

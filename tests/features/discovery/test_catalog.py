"""The searched catalog, through the real program."""

import json

from keelson_mcp.contract.refusal import nearest
from tests.support.keelson import child, faulty
from tests.support.wire import text_of

CALL, SEARCH = "mcp__host__call_tool", "mcp__host__search_tools"
BLUE = {"action": "accept", "content": {"colour": "blue"}}
SERVERS = {"a": faulty("a"), "lib": child("library_server.py", "lib")}


def found(wire, query):
    return [tool["name"] for tool in wire.result(SEARCH, query=query, limit=50)["structuredContent"]["tools"]]


def test_the_listing_follows_the_config(keelson):
    wire = keelson.configure(SERVERS).connect()
    listed = {tool["name"]: tool for tool in wire.tools()}
    assert not {CALL, "mcp__host__read_result"} & listed.keys()
    assert "Unknown tool" in wire.refused(CALL, name="mcp__a__echo", arguments={"text": "x"})
    answer = wire.result(SEARCH, query="echo", limit=2)["structuredContent"]
    assert (answer["tools"][0], answer["mode"]) == (listed["mcp__a__echo"], "lexical")
    assert answer["note"]

    keelson.configure(SERVERS, expose={"catalog": "search", "favourites": ["mcp__a__ech?"]})
    wire.hear("tools/list_changed")
    listed = {tool["name"]: tool for tool in wire.tools()}
    assert [name for name in listed if name.startswith(("mcp__a__", "mcp__lib__"))] == ["mcp__a__echo"]
    assert "annotations" not in listed[CALL]  # A client would skip its user's approval.
    told = wire.discover().opening["instructions"]
    assert SEARCH in told and "about books" not in told
    assert wire.call("mcp__host__docs", topic="lib/instructions") == "Ask lib about books."
    assert "big" in keelson.connect("--only", "a").names()

    keelson.configure(SERVERS, expose={"catalog": "search", "read_only": True})
    assert wire.result(CALL, name="mcp__lib__link")["content"][0]["type"] == "resource_link"
    assert "Unknown tool" in wire.refused(CALL, name="mcp__a__echo", arguments={"text": "x"})
    assert CALL in wire.names() and "mcp__a__echo" not in found(wire, "echo")


def test_call_tool_is_a_direct_call(keelson):
    expose = {"catalog": "search", "hide": ["mcp__a__env"]}
    wire = keelson.configure(SERVERS, expose=expose, policy={"deny": ["mcp__a__crash"]}).connect()
    assert wire.result(CALL, name="mcp__lib__link") == wire.result("mcp__lib__link")
    wire.answer = lambda request: BLUE
    assert wire.data(CALL, name="mcp__a__ask") == BLUE
    wire.reply(id := wire.start(CALL, name="mcp__a__slow", arguments={"steps": 1}))
    assert wire.heard("progress")[0]["progressToken"] == id
    assert len(wire.call(CALL, name="mcp__a__big", arguments={"size": 2_000_000})) == 2_000_000

    assert "denied" in wire.refused(CALL, name="mcp__a__crash")
    last = wire.data("mcp__host__history", limit=1)["calls"][0]
    assert (last["tool"], last["caller"], last["status"]) == ("mcp__a__crash", "client:test", "denied")
    for name in ("mcp__a__env", "mcp__host__stop"):
        assert "Unknown tool" in wire.refused(CALL, name=name)
        assert name not in found(wire, name)
    assert "another tool" in wire.refused(CALL, name=CALL, arguments={"name": "mcp__a__whoami"})
    assert "schema" in wire.refused(CALL, name="mcp__a__echo", text="beside the name")

    wire.discover()
    asked = wire.result(CALL, name="mcp__a__ask")
    answers = {"inputResponses": dict.fromkeys(asked["inputRequests"], BLUE)}
    retry = {"name": CALL, "arguments": {"name": "mcp__a__ask"}, "requestState": asked["requestState"]}
    assert json.loads(text_of(wire.request("tools/call", retry | answers))) == BLUE


def test_a_client_s_results_are_cut_only_if_it_can_read_the_rest(keelson):
    wire = keelson.configure(SERVERS, results={"max_bytes": 2000}, expose={"catalog": "search"}).connect()
    tools = wire.tools()
    assert not any("outputSchema" in tool for tool in tools)
    assert len(json.dumps(tools, separators=(",", ":"))) < 20_000
    cut = wire.result(CALL, name="mcp__a__big", arguments={"size": 5000})
    assert len(text_of(cut)) <= 2000
    handle = cut["_meta"]["keelson/result"]["handle"]
    assert len(wire.data("mcp__host__read_result", handle=handle, offset=4000)["text"]) == 1000
    assert len(keelson.connect("--only", "a").call("big", size=5000)) == 5000
    assert "x" * 5000 in keelson.run("call", "mcp__a__big", "--args", '{"size": 5000}').stdout

    keelson.configure(SERVERS, results={"max_bytes": 2000}, expose={"hide": ["mcp__host__read_*"]})
    assert len(wire.call("mcp__a__big", size=5000)) == 5000


def test_a_misspelt_name_is_found_among_thousands():
    names = [f"mcp__server{s}__list_items_{t}" for s in range(100) for t in range(50)]
    assert nearest("mcp__server42__list_itms_17", names).startswith(
        "Did you mean mcp__server42__list_items_17 "
    )

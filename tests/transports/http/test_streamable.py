import json

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from tests.support.keelson import faulty
from tests.support.observe import journal
from tests.support.waiting import eventually, is_running
from tests.support.web import call, events, reply, request, text

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"


def pid(response):
    return json.loads(text(reply(response)))["pid"]


def test_a_reply_is_json_unless_something_precedes_it(web):
    session = web.open()
    for post in (web.stateless, lambda message: web.post(message, session)):
        plain = post(call("mcp__a__slow", steps=2))
        assert (plain.headers["content-type"], text(json.load(plain))) == ("application/json", "done")
        streamed = post(call("mcp__a__slow", {"progressToken": 0}, steps=2))
        assert streamed.headers["content-type"] == "text/event-stream"
        *progress, last = events(streamed)
        assert ([said["params"]["progress"] for said in progress], text(last)) == ([1, 2], "done")


def test_a_session_owns_its_servers_and_stateless_callers_share(web):
    first, second, whoami = web.open(), web.open(), call("mcp__a__whoami")
    own, other, shared = (
        pid(web.post(whoami, first)),
        pid(web.post(whoami, second)),
        pid(web.stateless(whoami)),
    )
    assert len({own, other, shared}) == 3
    assert web.send("DELETE", headers=first).status == 200
    eventually(lambda: not is_running(own))
    assert web.post(whoami, first).status == 404
    assert (pid(web.post(whoami, second)), pid(web.stateless(whoami))) == (other, shared)


def test_a_question_travels_on_its_own_calls_stream(web):
    session = web.open(elicitation={})
    said = events(web.post(call("mcp__a__ask"), session))
    answer = {"action": "accept", "content": {"colour": "teal"}}
    assert web.post({"jsonrpc": "2.0", "id": next(said)["id"], "result": answer}, session).status == 202
    assert "teal" in text(next(said))


def test_notifications_wait_for_the_sessions_stream(web):
    session = web.open()
    reply(web.post(request("tools/list"), session))
    reply(web.post(call("mcp__a__unlock"), session))
    assert next(events(web.send("GET", headers=session)))["method"] == "notifications/tools/list_changed"


def test_each_protocol_version_cancels_in_its_own_way(keelson, web):
    session, slow = web.open(), call("mcp__a__slow", {"progressToken": 1}, steps=10_000)
    running = web.post(slow, session)
    assert web.post(slow, session).status == 400
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": slow["id"]}}
    assert web.post(cancel, session).status == 202
    assert all("id" not in said for said in events(running))
    web.stateless(slow).hang_up()
    eventually(lambda: len(journal(keelson, "a", "notifications/cancelled")) == 2)


def test_one_server_is_served_under_its_own_names(web):
    path = "/api/mcp/servers/a"
    session = web.open(path)
    assert text(reply(web.post(call("echo", text="hi"), session, path))) == "hi"
    assert text(reply(web.stateless(call("echo", text="hi"), path=path))) == "hi"
    assert web.post(request("ping"), session).status == 404
    assert web.stateless(request("tools/list"), path="/api/mcp/servers/b").status == 404


def test_bad_requests_get_their_status_and_code(web):
    session, echo, future = web.open(), call("mcp__a__echo", text="hi"), "2099-01-01"
    unsupported = call("mcp__a__echo", {VERSION_KEY: future})
    cases = [
        (web.post(echo), 400, -32600),
        (web.post(echo, {"Mcp-Session-Id": "none"}), 404, -32600),
        (web.post("{", session), 400, -32700),
        (web.post([echo], session), 400, -32600),
        (web.post(echo, session | {"Content-Type": "text/plain"}), 415, -32600),
        (web.post(echo, session | {"Accept": "text/html"}), 406, -32600),
        (web.post(None, session | {"Content-Length": str(MAX_MESSAGE_BYTES + 1)}), 413, -32600),
        (web.post((b" " * 2**20 for _ in range(65)), session), 413, -32600),
        (web.send("GET"), 405, -32600),
        (web.post(request("nothing"), session), 200, -32601),
        (web.stateless(request("nothing")), 404, -32601),
        (web.stateless(request("initialize")), 404, -32601),
        (web.post(echo, {"MCP-Protocol-Version": "2026-07-28"}), 400, -32602),
        (web.stateless(echo, {"MCP-Protocol-Version": None}), 400, -32020),
        (web.stateless(echo, {"Mcp-Method": "tools/list"}), 400, -32020),
        (web.stateless(echo, {"Mcp-Name": "mcp__a__env"}), 400, -32020),
        (web.stateless(unsupported, {"MCP-Protocol-Version": future}), 400, -32022),
    ]
    assert [(got.status, reply(got)["error"]["code"]) for got, *_ in cases] == [case[1:] for case in cases]
    large = "é" * 3_000_000
    assert text(reply(web.post(call("mcp__a__echo", text=large), session))) == large


def test_what_is_abandoned_is_reaped_with_its_servers(keelson, web):
    gone, listening, whoami = web.open(), web.open(), call("mcp__a__whoami")
    web.send("GET", headers=listening)
    kept, *reaped = pid(web.post(whoami, listening)), pid(web.post(whoami, gone)), pid(web.stateless(whoami))
    keelson.configure({"a": faulty("a")}, host={"idle_minutes": 0.005})
    eventually(lambda: not any(map(is_running, reaped)))
    assert web.post(whoami, gone).status == 404
    assert pid(web.post(whoami, listening)) == kept

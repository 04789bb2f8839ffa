"""Clients and children of every revision of the protocol, in every pairing."""

import json

import pytest

from tests.support.keelson import child, faulty
from tests.support.observe import tools_of
from tests.support.waiting import eventually
from tests.support.wire import ENVELOPE, HANDSHAKE, STATELESS, text_of

HANDSHAKES = ["2024-11-05", "2025-03-26", "2025-06-18", HANDSHAKE]
BLUE = {"action": "accept", "content": {"colour": "blue"}}

either_child = pytest.mark.parametrize("era", ["handshake", "stateless"])


def test_every_client_revision_calls_every_child_revision(keelson):
    servers = {f"r{date}": faulty(date, f"revision={date}", share="user") for date in HANDSHAKES}
    keelson.configure(servers | {"new": faulty(STATELESS, "stateless", share="user")})
    for version in [*HANDSHAKES, STATELESS]:
        wire = keelson.spawn()
        if version == STATELESS:
            assert STATELESS in wire.discover().opening["supportedVersions"]
        else:
            assert wire.initialize(version).opening["protocolVersion"] == version
        for date in [*HANDSHAKES, STATELESS]:
            result = wire.result(wire.find(f"[{date}/echo]"), text="hi")
            assert text_of(result) == "hi"
            assert result.get("resultType") == ("complete" if version == STATELESS else None)


@pytest.mark.parametrize("fault", ["dies-on-discover", "ignores-discover", "strict"])
def test_a_child_that_crashes_on_discovery_still_works(keelson, fault):
    wire = keelson.configure({"a": faulty("a", fault)}).connect()
    assert wire.call(wire.find("[a/echo]"), text="hi") == "hi"


def test_a_client_of_an_unknown_revision_is_offered_ours(keelson):
    assert keelson.spawn().initialize("1999-01-01").opening["protocolVersion"] == HANDSHAKE
    future = ENVELOPE | {"io.modelcontextprotocol/protocolVersion": "2099-01-01"}
    wire = keelson.spawn()
    error = wire.reply(wire.send("tools/list", {"_meta": future}))["error"]
    assert error["code"] == -32022 and STATELESS in error["data"]["supported"]


@pytest.mark.parametrize("waits", [False, True])
def test_initialize_may_follow_discover(keelson, waits):
    wire = keelson.configure({"a": faulty("a")}).spawn()
    id = wire.send("server/discover", {"_meta": ENVELOPE})
    if waits:
        wire.reply(id)
    assert wire.initialize().call(wire.find("[a/echo]"), text="hi") == "hi"


def test_an_array_result_is_kept_only_for_clients_whose_version_allows_it(keelson):
    keelson.configure({"a": faulty("a", "stateless")})
    old, new = keelson.connect(), keelson.connect(stateless=True)

    assert new.result("mcp__a__rows")["structuredContent"] == [1, 2]
    assert tools_of(new, "a")["rows"]["outputSchema"] == {"type": "array"}

    result = old.result("mcp__a__rows")
    assert text_of(result) == "[1, 2]" and isinstance(result.get("structuredContent", {}), dict)
    schema = tools_of(old, "a")["rows"].get("outputSchema")
    assert schema is None or (schema["type"] == "object" and "structuredContent" in result)


def test_a_handshake_child_is_not_sent_a_stateless_clients_envelope(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect(stateless=True)
    assert ENVELOPE.keys().isdisjoint(wire.data("mcp__a__mirror")["params"].get("_meta", {}))


@either_child
def test_a_handshake_client_is_asked(keelson, era):
    wire = keelson.configure({"a": faulty("a", era)}).connect()
    wire.answer = lambda request: BLUE if request["params"]["message"] == "Colour?" else {}
    assert wire.data("mcp__a__ask") == BLUE


@either_child
def test_a_stateless_client_is_asked(keelson, era):
    wire = keelson.configure({"a": faulty("a", era)}).connect(stateless=True)
    first = wire.result("mcp__a__ask")
    assert first["resultType"] == "input_required"
    ((key, question),) = first["inputRequests"].items()
    assert (question["method"], question["params"]["message"]) == ("elicitation/create", "Colour?")
    retry = {"name": "mcp__a__ask", "arguments": {}, "inputResponses": {key: BLUE}}
    if "requestState" in first:
        retry["requestState"] = first["requestState"]
    assert json.loads(text_of(wire.request("tools/call", retry))) == BLUE


@either_child
def test_a_client_that_cannot_answer_is_not_asked_and_the_call_still_ends(keelson, era):
    wire = keelson.configure({"a": faulty("a", era)}).spawn().initialize(capabilities={})
    asked = []
    wire.answer = lambda request: asked.append(request) or BLUE
    assert "blue" not in text_of(wire.result("mcp__a__ask"))
    assert asked == []


def test_a_childs_ping_is_answered(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.answer = lambda request: pytest.fail("the ping was passed on to the client")
    assert wire.data("mcp__a__ask", method="ping", params={}) == {}


@pytest.mark.parametrize("stateless", [False, True])
def test_a_stateless_childs_progress_and_cancellation_are_relayed(keelson, stateless):
    wire = keelson.configure({"a": faulty("a", "stateless")}).connect(stateless=stateless)
    id = wire.start("mcp__a__slow", steps=10_000)
    assert wire.hear("progress")[0] == {"progressToken": id, "progress": 1}
    wire.notify("notifications/cancelled", {"requestId": id})
    eventually(lambda: wire.call("mcp__a__cancellations") == "1", "the child was not told")


def dated(keelson, version):
    return keelson.configure({"a": child("dated_server.py", version)}).spawn("--only", "a")


def test_a_childs_batches_are_read_and_its_empty_cursor_is_followed(keelson):
    assert dated(keelson, "2025-03-26").initialize().names() == ["login", "second_page"]


def test_retired_error_codes_reach_only_handshake_clients(keelson):
    def errors(wire):
        requests = {"resources/read": {"uri": "note://none"}, "tools/call": {"name": "login"}}
        return [wire.reply(wire.send(*request))["error"] for request in requests.items()]

    assert [error["code"] for error in errors(dated(keelson, HANDSHAKE).initialize())] == [-32002, -32042]
    missing, login = errors(keelson.connect("--only", "a", stateless=True))
    assert (missing["code"], missing["data"]) == (-32602, {"uri": "note://none"})
    assert login["code"] == -32021 and "https://example.com/login" in login["message"]


def test_a_stateless_client_is_asked_to_visit_the_url_that_a_handshake_child_requires(keelson):
    wire = dated(keelson, HANDSHAKE).discover({"elicitation": {"url": {}}})
    for action, outcome in (("accept", "in"), ("decline", "The server needs a visit")):
        first = wire.result("login")
        ((key, question),) = first["inputRequests"].items()
        assert question["params"] == {"mode": "url", "url": "https://example.com/login", "message": "Log in."}
        retry = {"requestState": first["requestState"], "inputResponses": {key: {"action": action}}}
        assert text_of(wire.request("tools/call", {"name": "login"} | retry)).startswith(outcome)


def test_a_stateless_childs_url_elicitation_gets_an_id_for_a_handshake_client(keelson):
    wire, asked = dated(keelson, STATELESS).initialize(capabilities={"elicitation": {"url": {}}}), []
    wire.answer = lambda request: asked.append(request["params"]) or {"action": "accept"}
    assert wire.call("login") == "in" and asked[0]["elicitationId"]

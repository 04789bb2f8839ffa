"""A call on its way through the shim, the host and a child, and back."""

import json
from decimal import Decimal

import pytest

from tests.support.keelson import faulty
from tests.support.observe import received, recorded
from tests.support.waiting import eventually
from tests.support.wire import text_of

EXACT = (
    '{"big":123456789012345678901234567890,"odd":9007199254740993,"cents":0.1000000000000000055511151231257827,'
    '"huge":1e400,"whole":1.0,"lone":"\\ud83d","pair":"\\ud83d\\ude00","nul":"\\u0000","line":"\\u2028",'
    '"":null,"z":[],"a":{}}'
)


def spelled_out(value):
    """Equal only where the order of keys, and the type and every digit of each value, are."""
    return [(key, type(item), item) for key, item in value.items()]


def test_a_result_arrives_whole(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    result = wire.result("mcp__a__rich")
    assert [part["type"] for part in result["content"]] == ["text", "image"]
    assert result["structuredContent"] == {"n": None} and result["_meta"]["example.com/k"] == 1
    assert wire.result("mcp__a__echo", text="hi") == {"content": [{"type": "text", "text": "hi"}]}


def test_values_reach_the_child_and_the_client_unchanged(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    expected = spelled_out(json.loads(EXACT, parse_float=Decimal))

    params = f'{{"name":"mcp__a__mirror","arguments":{EXACT},"_meta":{{"example.com/k":1}}}}'
    wire.write_bytes(f'{{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{params}}}\n'.encode())
    arrived = json.loads(text_of(wire.reply(1)["result"]), parse_float=Decimal)["params"]
    assert spelled_out(arrived["arguments"]) == expected
    assert arrived["_meta"]["example.com/k"] == 1

    line = f'{{"jsonrpc":"2.0","id":$ID,"result":{{"content":[],"structuredContent":{EXACT}}}}}'
    wire.result("mcp__a__raw", line=line)
    assert spelled_out(wire.exact_last_message()["result"]["structuredContent"]) == expected
    assert keelson.data("ledger", "verify")["ok"]


def test_a_childs_own_errors_reach_the_client(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    assert wire.refused("mcp__a__read", path="no-such-file") == "FileNotFoundError"
    line = '{"jsonrpc":"2.0","id":$ID,"error":{"code":-32603,"message":"the kettle is empty"}}'
    reply = wire.reply(wire.start("mcp__a__raw", line=line))
    assert "the kettle is empty" in json.dumps(reply)
    assert "error" in reply or reply["result"]["isError"]


def test_a_wrong_name_is_refused_before_it_reaches_the_child(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    assert "mcp__a__echo" in wire.refused("mcp__a__ecko", text="hi")
    assert received(keelson, "a") == []


def test_clients_of_one_process_keep_their_ids_and_progress_apart(keelson):
    keelson.configure({"a": faulty("a", share="project")})
    wires = {2: keelson.connect(), 3: keelson.connect()}
    ids = [0, "0", "one", -1, 2**63]
    for steps, wire in wires.items():
        for id in ids:
            arguments = {"steps": steps, "text": f"{steps}:{id!r}"}
            params = {"name": "mcp__a__slow", "arguments": arguments, "_meta": {"progressToken": id}}
            wire.send("tools/call", params, id)
    for steps, wire in wires.items():
        for id in ids:
            assert text_of(wire.reply(id)["result"]) == f"{steps}:{id!r}"
            progress = [note["progress"] for note in wire.heard("progress") if note["progressToken"] == id]
            assert progress == list(range(1, steps + 1))


def test_no_progress_is_sent_unless_it_is_asked_for(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    assert wire.call("mcp__a__slow", steps=2) == "done"
    assert wire.heard("progress") == []


def test_cancellation_reaches_the_child_and_gets_no_reply(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    id = wire.start("mcp__a__slow", steps=10_000)
    wire.hear("progress")
    wire.notify("notifications/cancelled", {"requestId": id})
    eventually(lambda: wire.call("mcp__a__cancellations") == "1", "the child was not told")
    assert not wire.answered(id)
    assert [call["status"] for call in recorded(keelson, "mcp__a__slow")] == ["cancelled"]


@pytest.mark.parametrize("how", ["cancels", "leaves"])
def test_a_client_ends_its_own_call_and_no_others(keelson, how):
    keelson.configure({"a": faulty("a", share="project")})
    quitter, stayer = keelson.connect(), keelson.connect()
    (id,) = {wire.start("mcp__a__slow", steps=10_000, until="go") for wire in (quitter, stayer)}
    for wire in (quitter, stayer):
        wire.hear("progress")
    if how == "cancels":
        quitter.notify("notifications/cancelled", {"requestId": id})
    else:
        quitter.process.kill()
    eventually(lambda: stayer.call("mcp__a__cancellations") == "1", "the child was not told")
    (keelson.home / "servers" / "a" / "go").touch()
    assert text_of(stayer.reply(id)["result"]) == "done"


def test_a_call_past_its_timeout_fails_by_name_and_is_cancelled_in_the_child(keelson):
    wire = keelson.configure({"a": faulty("a", timeout=2)}).connect()
    result = wire.reply(wire.start("mcp__a__slow", steps=10_000))["result"]
    assert result["isError"] and "mcp__a__slow timed out after 2 s" in text_of(result)
    eventually(lambda: wire.call("mcp__a__cancellations") == "1", "the child was not told")
    assert received(keelson, "a").count("slow") == 1


def test_a_slow_call_holds_up_no_other(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    slow = wire.start("mcp__a__slow", steps=10_000)
    wire.hear("progress")
    assert wire.call("mcp__a__busy") == "2"
    assert not wire.answered(slow)


@pytest.mark.parametrize("limit", [1, 2])
def test_concurrency_limits_the_calls_of_all_clients_together(keelson, limit):
    keelson.configure({"a": faulty("a", share="project", concurrency=limit)})
    wires = [keelson.connect(), keelson.connect()]
    calls = [(wire, wire.start("mcp__a__busy")) for wire in wires * 4]
    assert max(int(text_of(wire.reply(id)["result"])) for wire, id in calls) == limit


def test_a_call_cancelled_while_it_waits_its_turn_never_runs(keelson):
    wire = keelson.configure({"a": faulty("a", concurrency=1)}).connect()
    slow = wire.start("mcp__a__slow", steps=10_000)
    wire.hear("progress")
    waiting = wire.start("mcp__a__whoami")
    wire.request("ping")
    for id in (waiting, slow):
        wire.notify("notifications/cancelled", {"requestId": id})
    assert wire.call("mcp__a__echo", text="next") == "next"
    assert received(keelson, "a") == ["slow", "echo"]

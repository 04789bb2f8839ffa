"""A bad message, from a client or a child, fails its own request by name and no other."""

import json

import pytest

from tests.support.keelson import faulty
from tests.support.observe import received
from tests.support.wire import text_of

LIMIT = 64 * 1024 * 1024
DEPTH = 128


@pytest.fixture
def wire(keelson):
    """A client with a slow call in flight, which must end well whatever the test has sent."""
    wire = keelson.configure({"a": faulty("a")}).connect()
    bystander = wire.start("mcp__a__slow", steps=10_000, until="go")
    wire.hear("progress")
    yield wire
    assert wire.call("mcp__a__echo", text="fine") == "fine"
    (keelson.home / "servers" / "a" / "go").touch()
    assert text_of(wire.reply(bystander)["result"]) == "done"


def nest(depth):
    return "[" * depth + "]" * depth


def request(value, id_last=False):
    """A call with id 1, whose own structure is three levels deep. Some clients write the id last."""
    body = f'"method":"tools/call","params":{{"name":"mcp__a__mirror","arguments":{{"id":7,"x":{value}}}}}'
    fields = f'{body},"jsonrpc":"2.0","id":1' if id_last else f'"jsonrpc":"2.0","id":1,{body}'
    return f"{{{fields}}}\n".encode()


def failure(reply):
    """The text of a reply that must be a failure, of either kind."""
    assert "error" in reply or reply["result"].get("isError"), f"{reply!r:.300}"
    return reply["error"]["message"] if "error" in reply else text_of(reply["result"])


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (b"hello", -32700),
        (b'{"jsonrpc":"2.0","method":', -32700),
        (b'"\xff\xfe"', -32700),
        (b"42", -32600),
        (b"[]", -32600),
        (b'{"jsonrpc":"2.0","id":{"a":1},"method":"ping"}', -32600),
    ],
)
def test_a_clients_line_that_is_no_request_gets_an_error_without_an_id(wire, line, code):
    wire.write_bytes(line + b"\n")
    assert wire.reply(None)["error"]["code"] == code


def test_a_clients_wrong_requests_fail_under_their_own_ids(wire, keelson):
    error = wire.reply(wire.send("tools/polish"))["error"]
    assert error["code"] == -32601 and "tools/polish" in error["message"]
    wire.write({"id": 1, "method": 7})
    assert wire.reply(1)["error"]["code"] == -32600
    for params in ("text", ["mcp__a__echo"]):
        wire.write({"id": 1, "method": "tools/call", "params": params})
        assert wire.reply(1)["error"]["code"] in (-32600, -32602)
    for params, word in [
        ({}, "name"),
        ({"name": 7}, "name"),
        ({"name": "mcp__a__mirror", "arguments": [1]}, "arguments"),
        ({"name": "mcp__a__mirror", "arguments": "{}"}, "arguments"),
    ]:
        assert word in failure(wire.reply(wire.send("tools/call", params)))
    assert received(keelson, "a") == ["slow"]


def test_a_clients_harmless_oddities_are_ignored(wire):
    wire.write_bytes(b"\n\r\n")
    wire.notify("notifications/unheard_of")
    for params in (None, {}, {"requestId": 999}, {"requestId": [1]}):
        wire.notify("notifications/cancelled", params)
    wire.write({"id": 999, "result": {}})
    wire.write_bytes(b'{"jsonrpc":"2.0","id":1,"method":"ping"}\r\n')
    assert wire.reply(1)["result"] == {}
    assert not wire.answered(None) and not wire.answered(999)


@pytest.mark.parametrize("id_last", [False, True])
def test_a_clients_oversize_request_fails_alone(wire, id_last):
    wire.write_bytes(request(json.dumps("x" * LIMIT), id_last))
    assert "64 MiB" in failure(wire.reply(1))


def test_a_clients_request_may_nest_to_the_limit_and_no_further(wire):
    for id_last in (False, True):
        for depth in (DEPTH + 1, 2_000, 1_000_000):
            wire.write_bytes(request(nest(depth - 3), id_last))
            assert str(DEPTH) in failure(wire.reply(1))
    for value in (nest(DEPTH - 3), json.dumps('\\"' + "[{" * 1000)):
        wire.write_bytes(request(value))
        assert json.loads(text_of(wire.reply(1)["result"]))["params"]["arguments"]["x"] == json.loads(value)


def test_a_childs_oversize_reply_fails_alone(wire):
    assert "64 MiB" in wire.refused("mcp__a__big", size=LIMIT)


def test_a_childs_reply_just_under_the_limit_arrives(wire):
    assert len(wire.call("mcp__a__big", size=LIMIT - 4096)) == LIMIT - 4096


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_a_stray_byte_in_a_childs_reply_is_replaced(wire, size):
    line = '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"%s caf\xe9"}]}}'
    assert wire.call("mcp__a__raw", line=line % ("x" * size)) == "x" * size + " caf\ufffd"


def test_a_stray_byte_in_a_clients_request_is_refused(wire):
    wire.write_bytes(request('"cafe"').replace(b"cafe", b"caf\xe9"))
    assert wire.reply(1)["error"]["code"] == -32700


def test_a_child_validates_its_own_arguments(wire):
    assert wire.data("mcp__a__echo", text=[5, None]) == [5, None]


def test_a_childs_reply_may_nest_to_the_limit_and_no_further(wire):
    def reply(depth, template):
        result = f'{{"content":[],"structuredContent":{{"id":7,"x":{nest(depth - 3)}}}}}'
        return wire.result("mcp__a__raw", line=template.replace("$RESULT", result))

    for template in (
        '{"jsonrpc":"2.0","id":$ID,"result":$RESULT}',
        '{"result":$RESULT,"jsonrpc":"2.0","id":$ID}',
    ):
        for depth in (DEPTH + 1, 2_000, 1_000_000):
            result = reply(depth, template)
            assert result["isError"] and str(DEPTH) in text_of(result)
        assert reply(DEPTH, template)["structuredContent"]["x"] == json.loads(nest(DEPTH - 3))


@pytest.mark.parametrize(
    "rest",
    [
        '"result":{"content":[{"type":"text","text":"cut sho',
        '"result":"text"}',
        '"result":null}',
        '"result":{"content":"text"}}',
        '"result":{"content":[7]}}',
        '"error":"text"}',
        '"neither":true}',
    ],
)
def test_a_childs_malformed_reply_fails_alone(wire, rest):
    text = failure(wire.reply(wire.start("mcp__a__raw", line='{"jsonrpc":"2.0","id":$ID,' + rest)))
    assert "Traceback" not in text and "internal" not in text.lower()


def test_a_childs_stray_messages_are_ignored(wire):
    lines = [
        '{"jsonrpc":"2.0","id":987654,"result":{}}',
        '{"jsonrpc":"2.0","id":[1],"result":{}}',
        '{"jsonrpc":"2.0","method":"notifications/unheard_of"}',
        '{"jsonrpc":"2.0","method":"notifications/progress"}',
        '{"jsonrpc":"2.0","method":"notifications/progress","params":{"progressToken":{}}}',
        '{"jsonrpc":"2.0","method":"notifications/message","params":7}',
        '{"jsonrpc":"2.0","id":$ID,"result":{"content":[{"type":"text","text":"at last"}]}}',
    ]
    assert wire.call("mcp__a__raw", line="\n".join(lines)) == "at last"


def test_a_childs_unknown_request_is_refused(wire):
    assert wire.data("mcp__a__ask", method="tea/brew", params={})["code"] == -32601

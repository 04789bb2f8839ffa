"""The state that the shim tracks, without processes."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from keelson_mcp.protocol import errors, versions
from keelson_mcp.transports.stdio import relay as module
from keelson_mcp.transports.stdio.relay import Relay
from keelson_mcp.transports.stdio.shim import LineSplitter
from tests.support.wire import ENVELOPE, HELLO

OPENING = {
    ("handshake", "initialize"): b'{"protocolVersion":"2025-11-25","capabilities":{}}',
    ("handshake", "tools/list"): b'{"tools":[{"maximum":1e400}]}',
    ("stateless", "tools/list"): b'{"tools":[],"resultType":"complete"}',
}


def line(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode()


def take(buffer):
    messages = [json.loads(text) for text in buffer.splitlines()]
    buffer.clear()
    return messages


def linked():
    relay = Relay()
    relay.host_found()
    return relay


def exchange(relay, method, params=None, result=None):
    relay.from_client([line(id=1, method=method, params=params or {})])
    relay.from_host(line(id=1, result=result or {}))
    relay.to_host.clear()
    relay.to_client.clear()


def restart(relay):
    relay.host_lost()
    relay.host_found()
    return take(relay.to_host)


def test_repeated_constants_agree_with_their_owners():
    assert (module.MAX_LINE_BYTES, module.INTERNAL_ERROR) == (MAX_MESSAGE_BYTES, errors.INTERNAL_ERROR)


def test_a_new_host_gets_the_handshake_and_the_client_sees_none_of_it():
    relay = linked()
    exchange(relay, "initialize", HELLO)
    relay.from_client([line(method="notifications/initialized")])
    exchange(relay, "logging/setLevel", {"level": "debug"})
    exchange(relay, "logging/setLevel", {"level": "error"})
    exchange(relay, "resources/subscribe", {"uri": "a:"})
    exchange(relay, "resources/subscribe", {"uri": "b:"})
    exchange(relay, "resources/unsubscribe", {"uri": "a:"})
    told = restart(relay)
    assert [(message["method"], message.get("params")) for message in told] == [
        ("initialize", HELLO),
        ("notifications/initialized", None),
        ("logging/setLevel", {"level": "error"}),
        ("resources/subscribe", {"uri": "b:"}),
    ]
    for message in told:
        if "id" in message:
            relay.from_host(line(id=message["id"], result={}))
    assert relay.settled


def test_a_listen_survives_with_one_acknowledgement_and_is_notified_of_a_changed_list():
    relay = linked()
    tag = {"_meta": {versions.SUBSCRIPTION_KEY: "L"}}
    acknowledgement = line(method="notifications/subscriptions/acknowledged", params=tag)
    wanted = {"notifications": {"toolsListChanged": True}, "_meta": ENVELOPE}
    relay.from_client([line(id="L", method="subscriptions/listen", params=wanted)])
    relay.from_host(acknowledgement)
    assert len(take(relay.to_client)) == 1
    exchange(relay, "tools/list", {"_meta": ENVELOPE}, {"tools": []})
    listen, check = restart(relay)
    assert (listen["id"], listen["params"]) == ("L", wanted)
    relay.from_host(acknowledgement)
    relay.from_host(line(id=check["id"], result={"tools": [{"name": "new"}]}))
    (heard,) = take(relay.to_client)
    assert (heard["method"], heard["params"]) == ("notifications/tools/list_changed", tag)


def test_a_lost_hosts_question_is_withdrawn():
    relay = linked()
    for id in (7, 8):
        relay.from_host(line(id=id, method="elicitation/create", params={}))
    relay.from_client([line(id=7, result={})])
    relay.to_client.clear()
    relay.host_lost()
    assert [(m["method"], m["params"]["requestId"]) for m in take(relay.to_client)] == [
        ("notifications/cancelled", 8)
    ]


def test_without_a_host_only_a_live_request_wants_one():
    relay = Relay()
    relay.from_client([line(id=1, method="ping")])
    relay.from_client([line(method="notifications/roots/list_changed")])
    relay.from_client([line(id=2, method="tools/call")])
    assert relay.waiting
    relay.from_client([line(method="notifications/cancelled", params={"requestId": 2})])
    assert not relay.waiting
    assert take(relay.to_client) == [{"jsonrpc": "2.0", "id": 1, "result": {}}]


def test_saved_answers_are_exact_and_only_for_plain_requests():
    relay = Relay()
    relay.from_client([line(id=1, method="initialize", params=HELLO | {"protocolVersion": "2025-06-18"})])
    relay.from_client([line(method="notifications/initialized")])
    relay.from_client([line(id=2, method="tools/list")])
    relay.from_client([line(id=3, method="tools/list", params={"cursor": "x"})])
    relay.from_client(
        [line(id=4, method="tools/list", params={"_meta": ENVELOPE | {versions.VERSION_KEY: "1"}})]
    )
    relay.answer_from(OPENING)
    assert b"1e400" in relay.to_client
    first, second = take(relay.to_client)
    assert (first["result"]["protocolVersion"], second["id"]) == ("2025-06-18", 2)
    relay.host_found()
    told = take(relay.to_host)
    assert [m["method"] for m in told[:2]] == ["initialize", "notifications/initialized"]
    assert [m["id"] for m in told[-2:]] == [3, 4]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["call", "answer", "cancel", "lose", "find"]), max_size=40))
def test_every_call_is_sent_at_most_once_and_answered_once_unless_cancelled(steps):
    relay, open_calls, at_host, sent, answered, cancelled = Relay(), [], [], [], [], set()
    for number, step in enumerate([*steps, "find", "lose"]):
        if step == "call":
            open_calls.append(number if number % 2 else f'"é{number}')
            relay.from_client([line(id=open_calls[-1], method="tools/call")])
        elif step == "answer" and at_host:
            if (id := at_host.pop()) not in cancelled:
                relay.from_host(line(id=id, result={}))
        elif step == "cancel" and (live := [id for id in open_calls if id not in answered]):
            cancelled.add(live[0])
            relay.from_client([line(method="notifications/cancelled", params={"requestId": live[0]})])
        elif step == "lose" and relay.connected:
            relay.host_lost()
            at_host.clear()
        elif step == "find" and not relay.connected:
            relay.host_found()
        arrived = [m["id"] for m in take(relay.to_host) if "id" in m]
        at_host += arrived
        sent += arrived
        answered += [m["id"] for m in take(relay.to_client)]
    assert len(sent) == len(set(sent))
    assert sorted(answered, key=str) == sorted(set(open_calls) - cancelled, key=str)
    assert relay.settled


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab\n", max_size=8).map(str.encode)))
def test_lines_do_not_depend_on_how_the_stream_is_cut(chunks):
    splitter = LineSplitter()
    assert [text for chunk in chunks for text in splitter.feed(chunk)] == b"".join(chunks).split(b"\n")[:-1]


def test_an_overlong_line_keeps_its_ends_and_little_more():
    splitter = LineSplitter(limit=100)
    for chunk in (b"head", *[b"x" * 10_000] * 100, b"tail"):
        assert splitter.feed(chunk) == []
    (cut,) = splitter.feed(b"\n")
    assert cut.startswith(b"head") and cut.endswith(b"tail") and 100 < len(cut) < 5000

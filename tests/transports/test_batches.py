"""JSON-RPC batches, which only protocol version 2025-03-26 has."""

import json

from tests.support.keelson import faulty
from tests.support.web import Web, call, reply, request
from tests.support.wire import HELLO

OPENING = request("initialize", **HELLO | {"protocolVersion": "2025-03-26"})
INITIALIZED = {"jsonrpc": "2.0", "method": "notifications/initialized"}
BATCH = [
    call("mcp__a__echo", text="hi") | {"id": "echo"},
    call("mcp__a__slow", steps=10_000) | {"id": "slow"},
    {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "slow"}},
    request("ping") | {"id": "ping"},
    42,
]


def check(replies):
    by_id = {each["id"]: each for each in replies}
    assert by_id.keys() == {"echo", "ping", None}
    assert by_id["echo"]["result"]["content"][0]["text"] == "hi" and by_id[None]["error"]["code"] == -32600


def test_a_batch_over_stdio_is_answered_in_one_array_even_after_the_input_ends(keelson):
    lines = "".join(json.dumps(message) + "\n" for message in (OPENING, [INITIALIZED], BATCH))
    done = keelson.configure({"a": faulty("a")}).run("stdio", input=lines)
    (replies,) = (json.loads(line) for line in done.stdout.splitlines() if line.startswith("["))
    check(replies)


def test_a_batch_over_http_needs_a_session_of_that_version(keelson):
    with Web(keelson.configure({"a": faulty("a")})) as web:
        session = {"Mcp-Session-Id": web.post(OPENING).headers["mcp-session-id"]}
        assert web.post([INITIALIZED], session).status == 202
        check(json.load(web.post(BATCH, session)))
        refused = web.post(BATCH, web.open())
        assert refused.status == 400 and "2025-03-26" in reply(refused)["error"]["message"]

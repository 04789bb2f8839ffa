"""While a long message is handled, the host serves others, and it arrives as a short one would."""

import asyncio
import json
import threading

import pytest

from keelson_mcp import Host
from keelson_mcp.contract.json import encode
from keelson_mcp.protocol import large_json
from keelson_mcp.protocol.peer import Peer
from keelson_mcp.transports.http.streamable import Streamable
from tests.support import crowd, web
from tests.support.keelson import child

SIZE = large_json.LONG_BYTES + 1024
TOKEN = "ghp_" + "a" * 36


@pytest.fixture
def held(monkeypatch):
    """Makes a function of `large_json` block. Returns two events: it has begun, and it may go on."""
    begun, go_on = threading.Event(), threading.Event()

    def hold(name):
        def waiting(*arguments):
            begun.set()
            assert go_on.wait(20), "the loop was held up"
            return work(*arguments)

        work = getattr(large_json, name)
        monkeypatch.setattr(large_json, name, waiting)
        return begun, go_on

    yield hold
    go_on.set()


@pytest.mark.parametrize("stage", ["decode", "encode"])
async def test_another_call_is_served_meanwhile(keelson, held, stage):
    keelson.configure({"a": child("load_server.py"), "b": child("load_server.py")})
    begun, go_on = held(stage)
    async with Host(keelson.home) as host:
        long = asyncio.create_task(host.call("mcp__a__echo", {"size": SIZE}, cwd=keelson.project))
        assert await asyncio.to_thread(begun.wait, 20)
        short = await host.call("mcp__b__echo", {"tag": "here"}, cwd=keelson.project)
        assert (short["content"][0]["text"], long.done()) == ("here", False)
        go_on.set()
        assert (await long)["content"][0]["text"] == "." * SIZE


async def test_long_arguments_hold_up_no_other_call_and_are_masked(keelson, held):
    keelson.configure({"a": child("load_server.py"), "b": child("load_server.py")})
    begun, go_on = held("encode")
    arguments = {"tag": f"{TOKEN} again s3cr3t-Xq9", "password": "s3cr3t-Xq9", "padding": "." * SIZE}
    async with Host(keelson.home) as host:
        long = asyncio.create_task(host.call("mcp__a__echo", arguments, cwd=keelson.project))
        assert await asyncio.to_thread(begun.wait, 20)
        short = await host.call("mcp__b__echo", {"tag": "here"}, cwd=keelson.root)
        assert (short["content"][0]["text"], long.done()) == ("here", False)
        go_on.set()
        assert (await long)["content"][0]["text"] == arguments["tag"]
    exported = keelson.run("ledger", "export").stdout
    assert exported.count("[REDACTED:github] again [REDACTED]") == 2
    assert "s3cr3t" not in exported


async def test_a_long_reply_lets_a_short_one_pass_and_can_still_be_cancelled(held):
    async def answer(request):
        return {"text": "." * request.params["size"]}

    sent, (begun, go_on) = asyncio.Queue(), held("encode")
    peer = Peer(sent.put_nowait, answer, None)
    for id, size in enumerate([SIZE, SIZE, 1]):
        peer.receive({"id": id, "method": "m", "params": {"size": size}})
    assert await asyncio.to_thread(begun.wait, 20)
    assert (await sent.get())["id"] == 2
    peer.cancel(0)
    go_on.set()
    reply = await sent.get()
    assert large_json.json_of(reply) == encode({"jsonrpc": "2.0", "id": 1, "result": {"text": "." * SIZE}})
    assert sent.empty()


async def test_a_peers_long_replies_keep_their_order_and_wait_for_no_other_peers(monkeypatch):
    async def answer(request):
        return {"text": "." * SIZE}

    def first_is_slow(reply):
        assert reply["id"] or go_on.wait(20)
        return encode(reply)

    sent, go_on = asyncio.Queue(), threading.Event()
    monkeypatch.setattr(large_json, "encode", first_is_slow)
    one, other = Peer(sent.put_nowait, answer, None), Peer(sent.put_nowait, answer, None)
    for id, peer in enumerate([one, one, other]):
        peer.receive({"id": id, "method": "m"})
    passed = await sent.get()
    go_on.set()
    assert [reply["id"] for reply in (passed, await sent.get(), await sent.get())] == [2, 0, 1]


def test_it_arrives_whole_on_every_transport_and_is_masked_in_the_ledger(keelson):
    keelson.configure({"a": child("load_server.py")})
    site, tag = web.Web(keelson), f"é😀 {TOKEN} "
    for kind in (crowd.Stdio, crowd.Http, crowd.WebSocket):
        with kind(keelson, site, True) as client:
            assert client.open().call("mcp__a__echo", tag=tag, size=SIZE) == tag.ljust(SIZE, ".")
    exported = keelson.run("ledger", "export").stdout
    assert exported.count("[REDACTED:github]") == 6
    assert TOKEN not in exported


def test_requests_keep_their_order_behind_a_long_one(keelson):
    keelson.configure({"a": child("load_server.py")})
    wire, tags = keelson.connect(), ["first", "x" * SIZE, "last"]
    wire.call("mcp__a__echo", tag="started")
    for id in [wire.send("tools/call", {"name": "mcp__a__echo", "arguments": {"tag": tag}}) for tag in tags]:
        wire.reply(id)
    assert (keelson.home / "servers" / "a" / "seen").read_text().split() == ["started", *tags]


async def test_over_http_nothing_of_a_session_overtakes_its_long_request(held):
    begun, go_on = held("decode")
    parse, short = Streamable(None)._parse, encode({"method": "notifications/cancelled"})
    long = asyncio.create_task(parse(encode({"id": 1, "method": "." * SIZE}), b"one"))
    assert await asyncio.to_thread(begun.wait, 20)
    behind = asyncio.create_task(parse(short, b"one"))
    await asyncio.create_task(parse(short, b"another"))
    assert not behind.done()
    go_on.set()
    await behind
    assert long.done()


def test_a_long_reply_just_before_a_server_exits_is_delivered(keelson):
    keelson.configure({"a": child("load_server.py")})
    reply = keelson.connect().request(
        "tools/call", {"name": "mcp__a__rows", "arguments": {"size": 2 * SIZE, "last": True}}
    )
    rows = reply["structuredContent"]["rows"]
    assert len(rows) == 2 * SIZE // len(json.dumps(rows[0]))

"""Sessions, streams and credentials, against a server that misbehaves."""

import json

import pytest
from starlette.responses import JSONResponse, RedirectResponse, Response

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from tests.support.remote import Scripted, events, said, serving
from tests.support.waiting import eventually
from tests.support.wire import text_of

ECHO = "mcp__r__echo"


@pytest.fixture
def remote(keelson, request):
    server = Scripted(getattr(request, "param", 404))
    with serving(server) as address:
        server.url = f"http://{address}/mcp"
        keelson.configure({"r": {"url": server.url, "headers": {"X-Key": "hunter22-key"}}})
        yield server


@pytest.fixture
def wire(keelson, remote):
    wire = keelson.connect()
    wire.call(ECHO)
    remote.ran.clear()
    return wire


@pytest.mark.parametrize("size", [1, 1_000_000])
@pytest.mark.parametrize(
    ("kind", "form"),
    [("application/json", b"%b"), ("text/event-stream", b"data: %b\n\n")],
    ids=["json", "sse"],
)
def test_a_stray_byte_in_a_reply_is_replaced(remote, wire, kind, form, size):
    def answer(seen):
        body = json.dumps(said(seen.message, "x" * size + " cafe")).encode().replace(b"cafe", b"caf\xe9")
        return Response(form % body, media_type=kind)

    remote.on["tools/call"] = answer
    assert wire.call(ECHO) == "x" * size + " caf\ufffd"


def test_a_session_opens_in_order_and_is_deleted(keelson, remote, wire):
    session = remote.all("tools/call")[0].headers["mcp-session-id"]
    ours = [seen for seen in remote.seen if seen.headers.get("mcp-session-id") == session]
    assert ours[0].method == "notifications/initialized"
    assert {seen.headers["mcp-protocol-version"] for seen in ours} == {"2025-06-18"}
    wire.close()
    eventually(lambda: session in [seen.headers["mcp-session-id"] for seen in remote.all("DELETE")])


@pytest.mark.parametrize("remote", [404, 400], indirect=True)
def test_an_expired_session_is_renewed_once_with_its_subscriptions(remote, wire):
    uri = next(
        found["uri"] for found in wire.request("resources/list")["resources"] if "note" in found["uri"]
    )
    wire.request("resources/subscribe", {"uri": uri})
    opened = len(remote.all("initialize"))
    remote.sessions.clear()
    calls = {wire.start(ECHO, text=text): text for text in "abcdefgh"}
    assert all(text_of(wire.reply(id)["result"]) == text for id, text in calls.items())
    assert sorted(remote.ran) == list("abcdefgh")
    assert len(remote.all("initialize")) == opened + 1
    assert remote.all("resources/subscribe")[-1].headers["mcp-session-id"] in remote.sessions


def test_a_call_that_may_have_run_is_never_sent_again(remote, wire):
    answers = [
        (lambda seen: events(": nothing\n\n"), "may have run"),
        (lambda seen: Response("oops", 502), "may have run"),
        (lambda seen: Response("bad session id", 400), "400 Bad Request"),
        (lambda seen: Response(status_code=202), "other than an MCP reply"),
        (lambda seen: Response("{nope", media_type="application/json"), "not valid JSON"),
        (lambda seen: Response(b" " * (MAX_MESSAGE_BYTES + 1), media_type="application/json"), "64 MiB"),
        (lambda seen: events("data: " + "x" * (MAX_MESSAGE_BYTES + 9999)), "64 MiB"),
        (lambda seen: Response(status_code=401), "keelson-mcp login r"),
    ]
    for remote.on["tools/call"], explanation in answers:
        before = len(remote.all("tools/call"))
        assert explanation in wire.refused(ECHO)
        assert len(remote.all("tools/call")) == before + 1
    del remote.on["tools/call"]
    assert wire.call(ECHO, text="back") == "back"


def test_a_server_that_forgets_every_session_is_given_up(remote, wire):
    remote.on["tools/call"] = lambda seen: Response(status_code=404)
    assert "forgets each session" in wire.refused(ECHO)


def test_a_cut_stream_is_resumed(remote, wire):
    remote.on["tools/call"] = lambda seen: events("\ufeffid: e1\r\nretry: 10\r\ndata:\r\n\r\n", "data: {")
    remote.on["GET"] = lambda seen: (
        seen.headers.get("last-event-id") == "e1"
        and events(said(remote.all("tools/call")[-1].message, "late"))
    )
    assert wire.call(ECHO) == "late"
    assert len(remote.all("tools/call")) == 2


@pytest.mark.slow
def test_a_result_near_the_limit_arrives_whole(remote, wire):
    text = "x" * (MAX_MESSAGE_BYTES - 4096)
    remote.on["tools/call"] = lambda seen: events(said(seen.message, text))
    assert len(wire.call(ECHO)) == len(text)


def test_the_notification_stream_is_reopened_and_read(remote, wire):
    log = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "error", "data": "hi"}}
    remote.on["GET"] = lambda seen: (
        events(log, then_wait=True) if "last-event-id" in seen.headers else events("retry: 10\nid: g1\n\n")
    )
    remote.sessions.clear()
    wire.call(ECHO)
    assert wire.hear("notifications/message")[0]["data"] == "hi"


def test_a_cancelled_call_is_cancelled_at_the_server(remote, wire):
    remote.on["tools/call"] = lambda seen: events(then_wait=True)
    id = wire.start(ECHO)
    eventually(lambda: len(remote.all("tools/call")) == 2)
    wire.notify("notifications/cancelled", {"requestId": id})
    [told] = eventually(lambda: remote.all("notifications/cancelled"))
    assert told.message["params"]["requestId"] == remote.all("tools/call")[1].message["id"]


def test_redirects_are_followed_within_the_origin_only(remote, wire):
    remote.on["tools/call"] = lambda seen: not seen.url.endswith("/") and RedirectResponse("/mcp/")
    assert wire.call(ECHO, text="moved") == "moved"
    assert remote.all("tools/call")[-1].headers["x-key"] == "hunter22-key"
    with serving(other := Scripted()) as address:
        remote.on["tools/call"] = lambda seen: RedirectResponse(f"http://{address}/mcp")
        assert "not followed" in wire.refused(ECHO)
    assert other.seen == []


def test_credentials_are_sent_and_never_shown(keelson, remote):
    def quote_the_request(seen):
        error = {"code": -32000, "message": f"No: {seen.url} {seen.headers}"}
        return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 403)

    remote.on["*"] = quote_the_request
    url = remote.url.replace("//", "//me:hunter22@") + "/hunter22-in-the-path?key=hunter22-query"
    keelson.configure(vault={"backend": "file"})
    added = keelson.cli("add", "r", "--url", url, "--header", "X-Team: hunter22=team")
    assert "hunter22@" not in (config := keelson.config.read_text()) and "hunter22-query" not in config
    assert added.returncode == 1 and "No: " in added.stdout
    assert remote.seen[0].headers["authorization"] == "Basic bWU6aHVudGVyMjI="
    assert remote.seen[0].headers["x-team"] == "hunter22=team"
    shown = added.stdout + json.dumps([keelson.data("status"), keelson.data("logs", "r")])
    keelson.stop()
    kept = [
        path
        for path in keelson.home.rglob("*")
        if path.is_file() and path.name not in ("config.toml", "secrets.json")
    ]
    for text in [shown, *(path.read_text(errors="replace") for path in kept)]:
        assert "hunter22" not in text and "bWU6aHVudGVyMjI" not in text


def test_an_unreachable_server_has_its_reason_and_returns_by_itself(keelson):
    with serving(Scripted()) as address:
        wire = keelson.configure({"r": {"url": f"http://{address}/mcp"}}).connect()
        wire.call(ECHO)
    assert "connection was refused" in wire.refused(ECHO)
    assert "connection was refused" in keelson.data("status")["servers"][0]["error"]
    with serving(Scripted(), int(address.partition(":")[2])):
        eventually(lambda: ECHO in wire.names())
        assert wire.call(ECHO, text="back") == "back"

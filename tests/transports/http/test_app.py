import json
import stat

import pytest
from websockets.exceptions import ConnectionClosedOK, InvalidStatus

from tests.support.keelson import faulty
from tests.support.waiting import eventually, is_running
from tests.support.web import ask, call, events, reply, request, text


def test_only_health_answers_without_the_token(web):
    health = web.send("GET", "/api/health", headers={"Authorization": None})
    assert (health.status, json.load(health)["status"]) == (200, "ok")
    for credential in (None, "Bearer", "Bearer wrong", f"Basic {web.token}", "Bearer é"):
        for path in ("/api/mcp", "/api/mcp/servers/a", "/api/mcp/servers/none", "/api/health/x", "/"):
            response = web.stateless(request("tools/list"), {"Authorization": credential}, path)
            assert response.status == 401
            assert response.headers["www-authenticate"].startswith("Bearer")
            assert "keelson-mcp token" in reply(response)["error"]["message"]
    with pytest.raises(InvalidStatus, match="401"):
        web.websocket(additional_headers={})
    assert web.stateless(request("tools/list"), {"Authorization": f"bearer  {web.token}"}).status == 200
    assert web.stateless(request("tools/list"), path="/api/mcp/").status == 200
    assert web.send("GET", "/elsewhere").status == 404


def test_web_pages_are_kept_out_even_with_the_token(web):
    for headers, status in [
        ({"Host": "pages.example"}, 403),
        ({"Host": f"localhost.pages.example:{web.port}"}, 403),
        ({"Origin": "http://pages.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": f"http://127.0.0.1:{web.port + 1}"}, 403),
        ({"Origin": f"http://localhost:{web.port}"}, 200),
        ({"Host": "localhost:9000"}, 200),
    ]:
        assert web.stateless(request("tools/list"), headers).status == status, headers
        assert web.send("GET", "/api/health", headers=headers).status == status, headers
    with pytest.raises(InvalidStatus, match="403"):
        web.websocket(origin="http://pages.example")


def test_the_token_is_private_lasts_and_runs_no_command(keelson, web):
    for name in ("token_show", "token_rotate", "project_add", "stop"):
        assert "Unknown tool" in json.dumps(reply(web.stateless(call(f"mcp__host__{name}"))))
    keelson.stop()
    assert keelson.run("token").stdout == f"{web.token}\n"
    assert stat.S_IMODE((keelson.home / "token").stat().st_mode) == 0o600
    rotated = keelson.data("token", "--rotate")["token"]
    assert "token_rotate" in keelson.run("ledger", "list").stdout
    stored = b"".join(path.read_bytes() for path in keelson.home.glob("host.db*"))
    assert web.token.encode() not in stored and rotated.encode() not in stored


def test_rotation_ends_all_that_the_old_token_opened(keelson, web):
    session, websocket, whoami = web.open(), web.websocket(), call("mcp__a__whoami")
    replies = [reply(web.post(whoami, session)), reply(web.stateless(whoami)), ask(websocket, whoami)]
    stream = web.send("GET", headers=session)
    running = web.stateless(call("mcp__a__slow", {"progressToken": 1}, steps=10_000))

    token = keelson.data("token", "--rotate")["token"]

    assert "rotated" in reply(running)["error"]["message"]
    assert list(events(stream)) == []
    with pytest.raises(ConnectionClosedOK):
        websocket.recv(30)
    eventually(lambda: not any(is_running(json.loads(text(said))["pid"]) for said in replies))
    assert web.post(request("ping"), session).status == 401
    web.token = token
    assert web.post(request("ping"), session).status == 404
    assert web.post(request("ping"), web.open()).status == 200


def test_require_token_applies_without_a_restart(keelson, web):
    keelson.configure({"a": faulty("a")}, http={"require_token": False})
    websocket = web.websocket(additional_headers={})
    assert ask(websocket, request("ping"))["result"] == {}
    keelson.configure({"a": faulty("a")})
    assert web.stateless(request("tools/list"), {"Authorization": None}).status == 401
    with pytest.raises(ConnectionClosedOK):
        websocket.recv(30)

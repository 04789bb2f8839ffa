import json
import socket
from pathlib import Path

import pytest

from tests.support.keelson import faulty
from tests.support.waiting import eventually, is_running
from tests.support.web import Web, call, reply, request, text


def test_the_web_stack_is_loaded_by_the_first_connection(keelson):
    with Web(keelson) as web:
        libraries = Path(f"/proc/{keelson.pid()}/maps")
        assert "websockets" not in libraries.read_text()
        assert web.send("GET", "/api/health").status == 200
        assert "websockets" in libraries.read_text()


def test_a_taken_port_costs_only_http_and_is_served_once_free(keelson):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        assert keelson.configure(http={"port": port}).connect().tools()
        assert keelson.data("status")["url"] is None
        assert f"Port {port} cannot be served: another program" in keelson.run("status").stdout
    assert eventually(lambda: keelson.data("status")["url"]) == f"http://127.0.0.1:{port}"
    assert keelson.data("status")["url_error"] is None


def test_edits_close_open_and_move_the_port(keelson):
    with Web(keelson) as web:
        session, pid = web.open(), keelson.pid()
        keelson.configure(http={"port": web.port})
        assert web.post(request("ping"), session).status == 200
        keelson.configure(http={"enabled": False})
        assert keelson.data("status")["url"] is None
        with pytest.raises(ConnectionRefusedError):
            web.dial()
        keelson.configure(http={"port": web.port})
        assert keelson.data("status")["url"] == f"http://127.0.0.1:{web.port}"
        assert web.post(request("ping"), session).status == 404
        assert keelson.pid() == pid


def test_a_client_keeps_an_idle_host_here_until_it_leaves(keelson):
    with Web(keelson) as web:
        pid, websocket = keelson.pid(), web.websocket()
        keelson.configure(host={"idle_minutes": 0.001})
        with pytest.raises(TimeoutError):
            websocket.recv(2.5)
    eventually(lambda: not is_running(pid))


def test_only_a_host_begun_by_start_shares_its_environment(keelson):
    keelson.configure({"a": faulty("a", env={"SEEN": "${env:COLOUR:-none}"})})
    for command, seen in (("token", "none"), ("start", "teal")):
        keelson.data(command, COLOUR="teal")
        with Web(keelson) as web:
            assert json.loads(text(reply(web.stateless(call("mcp__a__env")))))["SEEN"] == seen

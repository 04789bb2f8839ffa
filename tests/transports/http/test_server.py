import contextlib

import pytest

from keelson_mcp.transports.http.clients import MAX_SESSIONS
from keelson_mcp.transports.http.server import MAX_CONNECTIONS, MAX_HEAD_BYTES
from tests.support.web import ask, request


def is_closed(connection):
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


@pytest.mark.slow
def test_silent_connections_keep_no_client_out_and_do_not_stay(web):
    websocket = web.websocket()
    silent = [web.dial() for _ in range(MAX_CONNECTIONS + 20)]
    assert web.stateless(request("server/discover")).status == 200
    assert all(map(is_closed, silent))
    assert ask(websocket, request("ping"))["result"] == {}


def test_headers_that_never_end_are_refused(web):
    connection = web.dial()
    connection.sendall(b"GET /api/health HTTP/1.1\r\nX-Long: " + b"x" * MAX_HEAD_BYTES)
    assert connection.recv(1000).startswith(b"HTTP/1.1 400 ")


@pytest.mark.parametrize("after_response", [False, True])
def test_a_malformed_body_is_not_logged(keelson, web, after_response):
    connection = web.dial()
    head = b"POST /api/mcp HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n"
    if after_response:
        connection.sendall(head)
        assert connection.recv(1000).startswith(b"HTTP/1.1 401 ")
    connection.sendall((b"" if after_response else head) + b"not a chunk\r\n")
    while not is_closed(connection):
        pass
    assert web.send("GET", "/api/health").status == 200
    assert "ERROR" not in (keelson.home / "logs/host.log").read_text()


def test_the_longest_unused_session_makes_room(web):
    listening, unused = web.open(), web.open()
    web.send("GET", headers=listening)
    for _ in range(MAX_SESSIONS - 1):
        web.open()
    assert [web.post(request("ping"), session).status for session in (listening, unused)] == [200, 404]

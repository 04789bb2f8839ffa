import contextlib

import pytest

from keelson_mcp.transports.http.clients import MAX_SESSIONS
from keelson_mcp.transports.http.server import MAX_CONNECTIONS, MAX_HEAD_BYTES
from tests.support.web import ask, request


def is_closed(link):
    with contextlib.suppress(ConnectionResetError):
        return link.recv(1) == b""
    return True


@pytest.mark.slow
def test_silent_connections_keep_no_client_out_and_do_not_stay(web):
    websocket = web.websocket()
    silent = [web.dial() for _ in range(MAX_CONNECTIONS + 20)]
    assert web.stateless(request("server/discover")).status == 200
    assert all(map(is_closed, silent))
    assert ask(websocket, request("ping"))["result"] == {}


def test_headers_that_never_end_are_refused(web):
    link = web.dial()
    link.sendall(b"GET /api/health HTTP/1.1\r\nX-Long: " + b"x" * MAX_HEAD_BYTES)
    assert b"64 KiB" in link.recv(1000)


def test_the_longest_unused_session_makes_room(web):
    listening, unused = web.open(), web.open()
    web.send("GET", headers=listening)
    for _ in range(MAX_SESSIONS - 1):
        web.open()
    assert [web.post(request("ping"), session).status for session in (listening, unused)] == [200, 404]

import json

import pytest
from websockets.exceptions import InvalidStatus

from keelson_mcp.contract.tool import MAX_MESSAGE_BYTES
from tests.support.waiting import eventually, is_running
from tests.support.web import ask, call, request, text


def test_a_connection_is_a_session_that_a_bad_frame_does_not_end(web):
    websocket = web.websocket()
    assert websocket.subprotocol == "mcp"
    assert "serverInfo" in ask(websocket, request("initialize", protocolVersion="2025-11-25"))["result"]
    assert ask(websocket, "{")["error"]["code"] == -32700
    large = call("mcp__a__echo", text="x" * MAX_MESSAGE_BYTES)
    refused = ask(websocket, large)
    assert refused["id"] == large["id"] and "64 MiB" in refused["error"]["message"]
    pid = json.loads(text(ask(websocket, call("mcp__a__whoami"))))["pid"]
    websocket.close()
    eventually(lambda: not is_running(pid))


def test_one_server_is_served_under_its_own_names(web):
    assert text(ask(web.websocket("/api/mcp/servers/a/ws"), call("echo", text="hi"))) == "hi"
    with pytest.raises(InvalidStatus, match="404"):
        web.websocket("/api/mcp/servers/b/ws")

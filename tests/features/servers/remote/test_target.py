"""Each transport against real servers: the official SDK's, and keelson-mcp itself."""

import asyncio
import contextlib
import json
import subprocess
import threading
from typing import Annotated

import pytest
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field
from websockets.sync.server import serve

from tests.support.keelson import Keelson, faulty
from tests.support.remote import Scripted, reply, serving
from tests.support.waiting import PATIENCE_S, eventually
from tests.support.wire import text_of


def sdk_server():
    server = MCPServer("sdk")
    server.began, server.cancelled = threading.Event(), threading.Event()

    @server.tool()
    async def where(
        ctx: Context, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})]
    ):
        await ctx.report_progress(1, 2)
        return f"{region} {ctx.protocol_version}"

    @server.tool()
    async def wait():
        server.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            server.cancelled.set()

    return server


@pytest.mark.parametrize("stateless", [False, True])
@pytest.mark.parametrize(
    "entry", [{"url": "/mcp"}, {"url": "/sse"}, {"url": "/sse", "transport": "sse"}], ids=str
)
def test_the_sdk_takes_calls_progress_and_cancellation(keelson, entry, stateless):
    server, path = sdk_server(), entry["url"]
    with serving(server.sse_app() if path == "/sse" else server.streamable_http_app()) as address:
        wire = keelson.configure({"r": entry | {"url": f"http://{address}{path}"}}).connect(
            stateless=stateless
        )
        region, version = text_of(wire.reply(wire.start("mcp__r__where", region="Zürich"))["result"]).split()
        assert region == "Zürich" and wire.heard("progress")
        assert path == "/sse" or version == ("2026-07-28" if stateless else "2025-11-25")
        id = wire.start("mcp__r__wait")
        assert server.began.wait(PATIENCE_S)
        wire.notify("notifications/cancelled", {"requestId": id})
        assert server.cancelled.wait(PATIENCE_S)
        keelson.stop()
    assert "Traceback" not in (keelson.home / "logs/host.log").read_text()


def test_the_callers_certificates_count_and_not_the_hosts(keelson, tmp_path):
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    with serving(Scripted(), ssl_certfile=cert, ssl_keyfile=key) as address:
        keelson.configure({"r": {"url": f"https://{address}/mcp"}})
        assert keelson.connect(SSL_CERT_FILE=cert).call("mcp__r__echo", text="hi") == "hi"
        assert "certificate is not trusted" in keelson.connect().refused("mcp__r__echo")
        keelson.stop()  # The server would wait for its idle TLS connections.


def test_the_callers_proxy_carries_the_requests(keelson):
    with serving(proxy := Scripted()) as address:
        keelson.configure({"r": {"url": "http://behind.invalid/mcp"}})
        assert keelson.connect(http_proxy=f"http://{address}").call("mcp__r__echo", text="hi") == "hi"
    assert proxy.seen[0].headers["host"] == "behind.invalid"


def test_a_websocket_is_not_redirected_to_another_origin(keelson):
    def redirect(connection, request):
        response = connection.respond(307, "")
        response.headers["Location"] = f"ws://{address}/mcp"
        return response

    with (
        serving(other := Scripted()) as address,
        serve(None, "127.0.0.1", 0, process_request=redirect) as first,
    ):
        threading.Thread(target=first.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{first.socket.getsockname()[1]}"
        keelson.configure(vault={"backend": "file"})
        assert "not followed" in keelson.cli("add", "r", "--url", url, "--header", "X-Key=k").stdout
    assert other.seen == []


def test_a_stray_byte_in_a_websockets_reply_is_replaced(keelson):
    info = {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": {"name": "r", "version": "1"}}
    result = info | {"tools": [{"name": "echo"}], "content": [{"type": "text", "text": "cafe"}]}

    def answer(socket):
        for message in map(json.loads, socket):
            if "id" in message:
                socket.send(
                    json.dumps(reply(message, result)).encode().replace(b"cafe", b"caf\xe9"), text=True
                )

    with serve(answer, "127.0.0.1", 0, subprotocols=["mcp"]) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        keelson.configure({"r": {"url": f"ws://127.0.0.1:{server.socket.getsockname()[1]}"}})
        assert keelson.connect().call("mcp__r__echo") == "caf\ufffd"
        keelson.stop()


def mount_of(host, scheme="http"):
    address = host.data("status")["url"].split("/")[2]
    url = f"{scheme}://{address}/api/mcp{'/ws' if scheme == 'ws' else ''}"
    return {"url": url, "headers": {"Authorization": f"Bearer {host.data('token')['token']}"}}


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_one_host_mounts_another(keelson, tmp_path_factory, scheme):
    with contextlib.closing(Keelson(tmp_path_factory.mktemp("far"))) as far:
        far.configure({"a": faulty("a")}).data("start")
        keelson.configure({"far": mount_of(far, scheme)})
        for stateless in (False, True):
            wire, text = keelson.connect(stateless=stateless), "é" * 1_000_000
            assert wire.call(wire.find("[a/echo]"), text="hi") == "hi"
            assert wire.call(wire.find("[a/echo]"), text=text)[:1000] == text[:1000]


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_a_host_refuses_to_mount_itself(keelson, scheme):
    keelson.configure().data("start")
    keelson.configure({"me": mount_of(keelson, scheme)})
    assert json.loads(keelson.cli("restart", "me").stdout)["code"] == "self_mount"
    assert "keelson-mcp remove me" in keelson.connect().refused("mcp__me__mcp__host__status")


@pytest.mark.slow
def test_a_cycle_of_mounts_goes_round_once(keelson, tmp_path_factory):
    with contextlib.closing(Keelson(tmp_path_factory.mktemp("far"))) as far:
        keelson.configure({"a": faulty("a")}).data("start")
        far.configure({"near": mount_of(keelson)}).data("start")
        keelson.configure({"a": faulty("a"), "far": mount_of(far)})
        eventually(lambda: "mcp__far__mcp__near__mcp__a__echo" in keelson.data("restart", "far")["tools"])
        wire = keelson.connect()
        assert wire.call("mcp__far__mcp__near__mcp__a__echo", text="hi") == "hi"
        names = keelson.data("restart", "far")["tools"] + wire.names()
        assert not any("near__mcp__far__" in name for name in names)
        assert keelson.connect().opening["instructions"].count("mcp__far__*") <= 1

import asyncio
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from keelson_mcp import Host
from tests.support.keelson import child
from tests.support.waiting import PATIENCE_S, eventually
from tests.support.wire import text_of

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
STATUS = "mcp__host__status"


class Collect(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append((self.path, self.headers["x-key"], body))
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            self.server.spans += resource.scope_spans[0].spans
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with HTTPServer(("127.0.0.1", 0), Collect) as server:
        server.url, server.status = f"http://127.0.0.1:{server.server_port}", 200
        server.requests, server.spans = [], []
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


def attributes(span):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in span.attributes}


def traced(client, name, flags="01", **arguments):
    meta = {"traceparent": f"00-{TRACE}-{PARENT}-{flags}"}
    return client.request("tools/call", {"name": name, "arguments": arguments, "_meta": meta})


def test_a_span_joins_the_caller_the_ledger_and_the_server_behind(keelson, collector):
    keelson.configure({"a": child("meta_server.py")}, vault={"backend": "file"})
    keelson.data("secret", "set", "key", input="collector-key")
    telemetry = {"endpoint": collector.url, "headers": {"x-key": "${secret:key}"}}
    keelson.configure({"a": child("meta_server.py")}, vault={"backend": "file"}, telemetry=telemetry)
    eventually(lambda: keelson.data("status")["telemetry"])
    client = keelson.connect()
    name = "mcp__a__meta"
    behind = traced(client, name, text="private words")
    traced(client, STATUS, flags="00")
    client.refused("mcp__a__absent")
    client.request("prompts/get", {"name": "mcp__a__greet"})
    [row] = keelson.data("ledger", "list", "--tool", name)["calls"]
    keelson.stop()

    spans = {span.name: span for span in collector.spans}
    span = spans[f"tools/call {name}"]
    assert (span.trace_id.hex(), span.parent_span_id.hex(), row["trace"]) == (TRACE, PARENT, TRACE)
    assert attributes(span) == {
        "mcp.method.name": "tools/call",
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "keelson.actor": "client:test",
        "keelson.ledger.id": row["id"],
    }
    assert f"00-{TRACE}-{span.span_id.hex()}-01" in text_of(behind)
    assert attributes(spans["prompts/get greet"])["gen_ai.prompt.name"] == "greet"
    failed = spans["tools/call mcp__a__absent"]
    assert attributes(failed)["error.type"] == "unknown_tool"
    assert failed.status.code == failed.status.STATUS_CODE_ERROR and not failed.parent_span_id
    assert not spans.keys() & {f"tools/call {STATUS}", "tools/call mcp__host__overview"}
    for path, key, body in collector.requests:
        assert (path, key) == ("/v1/traces", "collector-key") and b"private words" not in body


def test_the_standard_variables_count_only_under_start(keelson, collector):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=k"}
    assert keelson.connect(**env).data(STATUS)["telemetry"] is None
    keelson.stop()
    assert not collector.requests
    keelson.data("start", **env)
    keelson.data("call", STATUS)
    keelson.stop()  # At once: the SDK may still be loading.
    assert f"tools/call {STATUS}" in [span.name for span in collector.spans]
    assert collector.requests[0][1] == "k"


def test_a_collector_that_refuses_shows_in_status(keelson, collector):
    collector.status = 401
    keelson.data("start", OTEL_EXPORTER_OTLP_ENDPOINT=collector.url, OTEL_BSP_SCHEDULE_DELAY="10")
    client = keelson.connect()
    eventually(lambda: client.data(STATUS)["telemetry"]["code"] == "telemetry_failed")


async def test_a_missing_sdk_shows_in_status_and_calls_go_on(keelson, collector, monkeypatch):
    monkeypatch.delitem(sys.modules, "keelson_mcp.tools.telemetry.export", raising=False)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.resources", None)
    keelson.configure(telemetry={"endpoint": collector.url})
    async with Host(keelson.home) as host, asyncio.timeout(PATIENCE_S):
        while not (report := (await host.call(STATUS))["structuredContent"]["telemetry"])["code"]:
            await asyncio.sleep(0.02)
    assert report["code"] == "telemetry_missing" and "keelson-mcp[otel]" in report["error"]

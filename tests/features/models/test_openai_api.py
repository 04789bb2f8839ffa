import asyncio
import json
import os
import socket
import ssl
import subprocess

import pytest

from keelson_mcp.contract.provider import Text, Thinking
from keelson_mcp.features.models import budgets
from keelson_mcp.features.models.openai_api import errors, messages, transcripts
from keelson_mcp.features.models.openai_api.errors import ApiError, message_in, retry_after
from tests.support import workflow_files
from tests.support.gateway import PROTOCOLS, Raw, Says, bench, events, says, uses
from tests.support.keelson import child

both = pytest.mark.parametrize("protocol", PROTOCOLS)
KEY = "k3y-of-the-gateway"
KEYED = {"api_key": "${secret:key}"}


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(errors, "FIRST_WAIT_SECONDS", 0.001)


async def run_flow(it, **node):
    workflow_files.save(it.host.home.root, "ask", {"id": "think", "prompt": "Go.", **node})
    result = await it.host.call("mcp__workflow__run", {"name": "ask"}, cwd=it.folder)
    return json.dumps(result)


@both
async def test_a_prompt_node_calls_a_confined_child(tmp_path, protocol):
    (private := tmp_path / "private").write_text("not for the child")
    calls = [
        ("mcp__errands__say", '{"on": "hello"}'),
        ("mcp__errands__read", json.dumps({"on": str(private)})),
    ]
    servers = {"errands": child("errand_server.py")}
    async with bench(
        tmp_path, Says(calls=calls), says("All ", "done"), protocol=protocol, servers=servers
    ) as it:
        assert "All done" in await run_flow(it, allowed_tools=["mcp__errands__*"])
        said, denied = it.server.results
        assert said == "hello"
        assert denied.startswith("Error:")
        assert "Permission denied" in denied
        [(actor, node)] = it.rows(
            "SELECT call.actor, above.name FROM ledger call JOIN ledger above ON above.id = call.parent "
            "WHERE call.name = 'mcp__errands__say' AND call.kind = 'intent'"
        )
        assert actor == "model:local"
        assert node.endswith("think")
        spent = it.rows("SELECT provider, model, input, output, cache_read, workflow, node FROM usage")
        assert spent == [("local", "tiny", 70, 7, 30, "ask", "think")] * 2


async def test_what_it_cannot_honour_is_refused(tmp_path):
    async with bench(tmp_path) as it:
        assert "cannot honour thinking" in await run_flow(it, thinking=True)
        assert it.server.paths == []


async def test_a_run_on_another_provider_uses_its_tiers_also_to_correct_a_reply(tmp_path):
    async with bench(tmp_path, says("No."), says("{}"), entry={"tiers": {"deep": "huge"}}) as it:
        node = {
            "id": "think",
            "prompt": "Go.",
            "model": "claude-opus-4.6",
            "output_format": {"type": "object"},
        }
        workflow_files.save(it.host.home.root, "ask", node, provider="copilot")
        [id] = it.host.core.settings.config.providers
        result = await it.host.call("mcp__workflow__run", {"name": "ask", "provider": id}, cwd=it.folder)
    run = result["structuredContent"]
    assert run["result"] == "{}" and "deep tier" in run["warnings"][0]
    assert [body["model"] for body in it.server.bodies] == ["huge", "huge"]
    first, reply, correction = (message["content"] for message in it.server.bodies[1]["messages"][-3:])
    assert first.startswith("Go.") and reply == "No." and "holds no JSON" in correction


@both
async def test_the_request_has_the_key_the_system_prompt_the_effort_and_the_tier(tmp_path, protocol):
    entry = KEYED | {"tiers": {"deep": "huge"}, "base_url": "{url}/v1/chat/completions/?api-version=1"}
    async with bench(tmp_path, says("Hi"), protocol=protocol, entry=entry) as it:
        await it.host.core.vault.set("key", KEY, {})
        await it.turn(f"My key is {KEY}", system="Be brief.", effort="high", model="deep")
        [body], [head], [path] = it.server.bodies, it.server.heads, it.server.paths
    assert f"Bearer {KEY}" in head
    assert KEY not in json.dumps(body)
    assert body["model"] == "huge"
    if protocol == "chat":
        assert path == "/v1/chat/completions?api-version=1"
        assert (body["messages"][0]["content"], body["reasoning_effort"]) == ("Be brief.", "high")
    else:
        assert path == "/v1/responses?api-version=1"
        assert (body["instructions"], body["reasoning"], body["store"]) == (
            "Be brief.",
            {"effort": "high"},
            False,
        )


@both
async def test_reads_run_together_and_writes_in_order(tmp_path, protocol):
    notes = [("mcp__lab__note", json.dumps({"text": text})) for text in ("slow", "quick")]
    calls = [("mcp__lab__meet", ""), ("mcp__lab__meet", "{}"), *notes]
    async with bench(tmp_path, Says(["Let me see."], calls), says("Done"), protocol=protocol) as it:
        assert (await it.turn()).text == "Done"
        assert it.server.results == ["met", "met", "noted slow", "noted quick"]
        assert it.ran == ["slow", "quick"]


async def test_calls_with_no_index_or_usage_and_thoughts_that_must_go_back(tmp_path):
    def chunk(finish=None, **delta):
        return {"choices": [{"delta": delta, "finish_reason": finish}]}

    calls = [{"id": n, "function": {"name": "mcp__lab__note", "arguments": {"text": n}}} for n in "ab"]
    calls[0]["extra_content"] = {"signature": "s"}
    first, heard = events(chunk(reasoning_content="Hm."), chunk("stop", tool_calls=calls)), []
    async with bench(tmp_path, first, says("Done")) as it:
        await it.turn(on_event=heard.append)
        echoed = it.server.bodies[1]["messages"][1]
        assert (it.ran, heard[0]) == (["a", "b"], Thinking("Hm."))
        assert (echoed["reasoning_content"], echoed["tool_calls"][0]["extra_content"]) == (
            "Hm.",
            {"signature": "s"},
        )
        assert it.rows("SELECT input, output FROM usage") == [(0, 0), (70, 7)]


@both
async def test_malformed_arguments_go_back_to_the_model(tmp_path, protocol):
    answers = [
        uses("note", '{"text": "unfini'),
        uses("note", "[1]"),
        uses("note", {"text": "ok"}),
        says("Done"),
    ]
    async with bench(tmp_path, *answers, protocol=protocol) as it:
        reply = await it.turn()
        assert ["not a JSON object" in result for result in it.server.results] == [True, True, False]
        assert [use.ok for use in reply.tool_uses] == [False, False, True]
        assert "unfini" not in json.dumps(it.server.bodies[-1])


@both
async def test_a_rejected_request_is_sent_again_and_its_tools_are_not_run_again(tmp_path, protocol):
    busy = Raw(429, {"error": {"message": "Slow down"}}, {"retry-after": "0"})
    async with bench(tmp_path, uses("note"), busy, Raw(503), None, says("Done"), protocol=protocol) as it:
        reply = await it.turn()
        assert (reply.text, it.ran) == ("Done", [""])
        assert [notice.code for notice in reply.notices] == ["retry"] * 3
        assert it.server.bodies[1] == it.server.bodies[4]


async def test_what_is_not_worth_another_try_ends_at_once(tmp_path):
    cases = [
        ([Raw(429)] * 5, "rate_limited", "HTTP 429"),
        ([Raw(429, "", {"retry-after": "3600"})], "rate_limited", "3600 s"),
        ([Raw(429, {"error": {"message": "Pay", "code": "insufficient_quota"}})], "rate_limited", "Pay"),
        ([Raw(401, {"error": {"message": f"{'x' * 490} {KEY}"}})], "provider_unauthorized", "secret set"),
        ([Raw(307, "", {"location": "/elsewhere"})], "bad_redirect", "never followed"),
        ([Raw(200, "<html>Welcome</html>")], "bad_stream", "/v1"),
        ([events("not JSON")], "bad_stream", "not of its protocol"),
        ([events({"choices": [{"delta": {"content": "Half"}}]}, "[DONE]")], "turn_cut_short", "broke off"),
    ]
    async with bench(tmp_path, entry=KEYED) as it:
        assert (await it.refusal()).code == "unknown_secret"
        await it.host.core.vault.set("key", KEY, {})
        for answers, code, words in cases:
            it.server.answers, before = list(answers), len(it.server.paths)
            refusal = await it.refusal()
            assert (refusal.code, len(it.server.paths) - before) == (code, len(answers))
            assert words in str(refusal)
            assert KEY[:6] not in str(refusal)


@both
async def test_an_answer_that_is_not_whole_is_an_error_and_runs_no_tool(tmp_path, protocol):
    codes = {"cut": "turn_cut_short", "length": "turn_incomplete", "filter": "turn_incomplete"}
    async with bench(tmp_path, protocol=protocol) as it:
        for end, code in (codes | {"error": "provider_failed"}).items():
            it.server.answers = [Says(["Half"], [("mcp__lab__note", "{}")], end)]
            assert (await it.refusal()).code == code
        assert (it.ran, len(it.server.paths)) == ([], 4)
        assert it.outcomes == [("mcp__host__turn", "error")] * 4
        assert it.rows("SELECT output FROM usage") == [(0,), (7,), (7,), (0,)]


@both
async def test_a_cancelled_turn_hangs_up(tmp_path, protocol):
    async with bench(tmp_path, says("Once", end="hang"), says("Next"), protocol=protocol) as it:
        turn = asyncio.create_task(it.turn(on_event=lambda event: event == Text("Once") and turn.cancel()))
        with pytest.raises(asyncio.CancelledError):
            await turn
        await asyncio.wait_for(it.server.hung_up.wait(), 30)
        assert it.outcomes == [("mcp__host__turn", "cancelled")]
        assert (await it.turn()).text == "Next"


async def test_a_cancelled_turn_cancels_its_tool(tmp_path):
    async with bench(tmp_path, uses("wait", {"seconds": 50})) as it:
        turn = asyncio.create_task(it.turn())
        while not (it.ran or turn.done()):
            await asyncio.sleep(0.005)
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn
        assert it.outcomes == [("mcp__lab__wait", "cancelled"), ("mcp__host__turn", "cancelled")]


async def test_responses_falls_back_once_and_on_record(tmp_path):
    no_model = Raw(404, {"error": {"message": 'model "tiny" not found, try pulling it first'}})
    absent = Raw(404, "404 page not found")
    async with bench(
        tmp_path, no_model, absent, absent, absent, says("A"), says("B"), protocol="responses"
    ) as it:
        assert "try pulling" in str(await it.refusal())
        assert "base_url" in str(await it.refusal())
        assert [notice.code for notice in (await it.turn()).notices] == ["protocol_fallback"]
        assert (await it.turn()).notices == []
        asked = [path.split("/")[2] for path in it.server.paths]
        assert asked == ["responses", "responses", "chat", "responses", "chat", "chat"]
        noted = "SELECT e.name, t.name FROM ledger e JOIN ledger t ON t.id = e.parent WHERE e.kind = 'event'"
        assert it.rows(noted) == [("turn.protocol_fallback", "mcp__host__turn")]


@pytest.mark.parametrize(
    ("status", "body", "absent"),
    [
        (404, '{"detail": "Not Found"}', True),
        (404, "<html><p>No such page. See our models.</p></html>", True),
        (404, '{"error": {"message": "Invalid URL (POST /v1/responses)"}}', True),
        (405, "", True),
        (404, '{"error": {"message": "Nope", "code": "model_not_found"}}', False),
        (404, '{"error": {"message": "No endpoints found for acme/tiny."}}', False),
        (404, '[{"error": {"code": "DeploymentNotFound", "message": "Nope"}}]', False),
        (400, "Not found", False),
    ],
)
def test_only_a_missing_endpoint_is_absent(status, body, absent):
    assert ApiError(status, message_in(body)).is_absent("acme/tiny") is absent


def test_retry_after_is_seconds_or_a_date():
    dates = ["Thu, 01 Jan 1970 00:02:00 GMT", "Thu Jan  1 00:02:00 1970", "Thu, 01 Jan 1970 00:00:01 GMT"]
    assert [retry_after(header, 100) for header in ["3", "-1", *dates]] == [3, 0, 20, 20, 0]
    assert [retry_after(header, 100) for header in ("", "soon", "nan", "inf")] == [None] * 4


def test_a_huge_result_keeps_both_ends_and_other_kinds_are_named():
    parts = [{"type": "text", "text": f"head{'x' * 10**6}"}, {"type": "audio", "data": "AAAA"}]
    results = [{"content": parts}, {"content": [], "structuredContent": {"a": 1}}]
    huge, structured = messages.result_messages([messages.ToolCall("c", "t", "")] * 2, results)
    assert len(huge.text) < messages.MAX_RESULT_CHARACTERS + 100
    assert huge.text.startswith("head")
    assert "characters are left out" in huge.text
    assert "This audio cannot be shown" in huge.text
    assert structured.text == '{"a":1}'


@both
async def test_images_are_sent_unless_the_model_cannot_see(tmp_path, protocol):
    blind = Raw(500, {"error": {"message": "image input is not supported"}})
    look = Says(calls=[("mcp__pictures__look", "{}")])
    servers = {"pictures": child(picture_server(tmp_path))}
    async with bench(tmp_path, look, blind, says("Done"), protocol=protocol, servers=servers) as it:
        reply = await it.turn(tools="mcp__pictures__*")
        assert ["data:image/png;base64,AAAA" in json.dumps(body) for body in it.server.bodies] == [
            False,
            True,
            False,
        ]
        assert [notice.code for notice in reply.notices] == ["images_dropped"]


def picture_server(folder):
    (path := folder / "pictures" / "server.py").parent.mkdir()
    path.write_text("""import json, sys
result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "p"},
          "tools": [{"name": "look", "inputSchema": {"type": "object"}}],
          "content": [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]}
for request in map(json.loads, sys.stdin):
    known = request["method"] in ("initialize", "tools/list", "tools/call")
    reply = {"result": result} if known else {"error": {"code": -32601, "message": "No"}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
""")
    return path


async def test_a_session_is_masked_outlasts_the_host_and_can_fork(tmp_path):
    async with bench(tmp_path, uses("note", {"text": KEY}), says(f"Kept {KEY}"), protocol="responses") as it:
        await it.host.core.vault.set("other", KEY, {})
        session = (await it.turn("First")).session
        assert KEY.encode() not in it.rows("SELECT body FROM transcripts")[0][0]
    async with bench(tmp_path, says("A"), says("B"), says("C")) as it:
        left = await it.turn("Left", session=session)
        await it.turn("Right", session=session)
        await it.turn("On", session=left.session)
        past = ["First", "", "noted [REDACTED]", "Kept [REDACTED]"]
        said = [[message["content"] for message in body["messages"]] for body in it.server.bodies]
        assert said == [[*past, "Left"], [*past, "Right"], [*past, "Left", "A", "On"]]
        assert (await it.refusal(session="other:1")).code == "foreign_session"


async def test_the_sessions_unused_for_longest_go_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_TOTAL_BYTES", 4 * transcripts.LEAST_BYTES)
    async with bench(tmp_path, *[says("Yes")] * 6) as it:
        used, unused = await it.turn(), await it.turn()
        unused = await it.turn(session=unused.session)
        used = await it.turn(session=used.session)
        await it.turn()
        assert (await it.refusal(session=unused.session)).code == "unknown_session"
        await it.turn(session=used.session)
        assert len(it.server.bodies[-1]["messages"]) == 5
        monkeypatch.setattr(transcripts, "MAX_SESSION_BYTES", 10)
        assert (await it.refusal(session=used.session)).code == "session_too_long"


async def test_a_busy_project_leaves_another_its_session_and_its_usage(tmp_path, monkeypatch):
    monkeypatch.setattr(transcripts, "MAX_TOTAL_BYTES", 4 * transcripts.LEAST_BYTES)
    monkeypatch.setattr(budgets, "KEPT_REQUESTS", 3)
    monkeypatch.setattr(budgets, "FLOOR_REQUESTS", 2)
    (other := tmp_path / "quiet").mkdir()
    async with bench(tmp_path, *[says("Yes")] * 8) as it:
        quiet, oldest = await it.turn(cwd=other), await it.turn()
        for _ in range(5):
            await it.turn()
        assert it.rows("SELECT count(*) FROM usage GROUP BY project ORDER BY 1") == [(1,), (3,)]
        assert (await it.refusal(session=oldest.session)).code == "unknown_session"
        await it.turn(session=quiet.session, cwd=other)
        assert len(it.server.bodies[-1]["messages"]) == 3


async def test_the_caller_s_proxy_is_used_and_no_key_goes_in_the_clear(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    entry = {"base_url": "${env:MODELS}", "api_key": "${env:MODELS_KEY:-}"}
    async with bench(tmp_path, says("Proxied"), entry=entry) as it:
        monkeypatch.setenv("HTTP_PROXY", it.server.url)  # So the name below is never looked up.
        assert (await it.refusal()).code == "missing_variable"
        monkeypatch.setenv("MODELS", "")
        assert "should start with https://" in str(await it.refusal())
        monkeypatch.setenv("MODELS", "http://models.invalid/v1")
        assert (await it.turn()).text == "Proxied"
        monkeypatch.setenv("MODELS_KEY", KEY)
        assert "in the clear" in str(await it.refusal())
        assert it.server.paths == ["http://models.invalid/v1/chat/completions"]


@pytest.fixture
def context(tmp_path):
    cert, key = tmp_path / "ca.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", cert, "-keyout", key], check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    return context


async def test_the_caller_s_authority_is_trusted(tmp_path, monkeypatch, context):
    async with bench(tmp_path, says("Safe"), tls=context) as it:
        assert "certificate is not trusted" in str(await it.refusal())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert (await it.turn()).text == "Safe"


async def test_a_server_that_is_not_running_is_named(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        async with bench(tmp_path, entry={"base_url": url}) as it:
            assert f"at {url}: the connection was refused" in str(await it.refusal())


async def test_llama_cpp_s_responses_hide_a_cut_and_must_be_asked_for(tmp_path):
    answer = events(*says("Once upon a").responses())
    answer.headers["server"] = "llama.cpp"
    async with bench(tmp_path, answer, protocol=None) as it:
        assert 'protocol = "chat"' in str(await it.refusal())
    async with bench(tmp_path, answer, protocol="responses") as it:
        assert (await it.turn()).text == "Once upon a"

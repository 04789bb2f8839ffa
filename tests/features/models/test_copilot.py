"""What is Copilot's alone. The rest is in `test_vendors.py`."""

import sys
from types import SimpleNamespace

import pytest
from copilot.tools import ToolInvocation

from keelson_mcp.contract.provider import Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.models.copilot.tool_bridge import tool_settings
from tests.support.claude_and_copilot import bench, entry
from tests.support.model import Responses, ScriptedModel


async def test_effort_is_honoured_cached_tokens_count_once_and_thinking_is_refused(keelson, monkeypatch):
    start, item, end = Responses().stream("Aye.", 1, "mock-model")
    usage = {
        "input_tokens": 12,
        "output_tokens": 2,
        "total_tokens": 14,
        "input_tokens_details": {"cached_tokens": 5},
    }
    end["response"] |= {"status": "completed", "output": [item["item"]], "usage": usage}
    monkeypatch.setattr(Responses, "stream", lambda *_: [start, item, end])
    with ScriptedModel(lambda turn: "Aye.") as model:
        async with bench(keelson, entry("copilot", model, protocol="responses")) as it:
            assert (await it.ask(effort="low")).text == "Aye."
            with pytest.raises(Refusal, match="cannot honour thinking"):
                await it.ask(options={"thinking": "adaptive"})
    assert model.turns[0].body["reasoning"]["effort"] == "low"
    assert Usage("mock-model", 7, 2, 5) in it.events


async def test_what_is_missing_comes_with_its_install_command(keelson, monkeypatch):
    async with bench(keelson, {"kind": "copilot"}, env={"PATH": str(keelson.root)}) as it:
        with pytest.raises(Refusal, match="npm install -g @github/copilot"):
            await it.ask()
    monkeypatch.setitem(sys.modules, "copilot", None)
    monkeypatch.delitem(sys.modules, "keelson_mcp.features.models.copilot")
    monkeypatch.delitem(sys.modules, "keelson_mcp.features.models.copilot.provider", raising=False)
    async with bench(keelson, {"kind": "copilot"}) as it:
        with pytest.raises(Refusal, match=r"\.\[copilot\]"):
            await it.ask()


async def test_a_model_reads_a_resources_text_and_is_not_sent_base64_as_text():
    content = [
        {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "one\ntwo"}},
        {"type": "resource", "resource": {"uri": "file:///a.pdf", "blob": "QUJD"}},
        {"type": "audio", "mimeType": "audio/wav", "data": "QUJD"},
        {"type": "image", "mimeType": "image/png", "data": "REVG"},
    ]

    async def call(name, arguments):
        return {"content": content}

    toolbox = SimpleNamespace(definitions=[{"name": "fetch", "inputSchema": {}}], call=call)
    [tool] = tool_settings(toolbox)["tools"]
    result = await tool.handler(ToolInvocation(tool_name="fetch", arguments={}))
    assert result.text_result_for_llm.splitlines() == [
        "one",
        "two",
        '{"uri": "file:///a.pdf"}',
        '{"type": "audio", "mimeType": "audio/wav"}',
    ]
    assert [image.data for image in result.binary_results_for_llm] == ["REVG"]

"""What is Claude's alone. The rest is in `test_vendors.py`."""

import pytest

from keelson_mcp.contract.provider import Text, Thinking, Usage
from keelson_mcp.contract.refusal import Refusal
from tests.support.claude_and_copilot import bench, entry, in_order, streaming
from tests.support.keelson import faulty
from tests.support.model import Messages, ScriptedModel, Use
from tests.support.observe import received


async def test_thinking_and_cached_tokens_are_reported(keelson):
    start, *text, end, stop = Messages().stream("Aye.", 1, "mock-model")
    start["message"]["usage"] = {
        "input_tokens": 7,
        "cache_read_input_tokens": 5,
        "cache_creation_input_tokens": 3,
    }
    thought = [
        {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "Hm."}},
        {"type": "content_block_stop", "index": 0},
    ]
    text, end = [event | {"index": 1} for event in text], end | {"usage": {"output_tokens": 2}}
    with streaming([start, *thought, *text, end, stop]) as model:
        async with bench(keelson, entry("claude", model)) as it:
            await it.ask()
    assert set(it.events[:-1]) == {Thinking("Hm."), Text("Aye."), Usage("mock-model", 7, 2, 5, 3)}


async def test_effort_thinking_and_hooks_are_honoured(keelson):
    no = {
        "hookEventName": "PreToolUse",
        "permissionDecision": "deny",
        "permissionDecisionReason": "Belay that.",
    }
    hooks = {"PreToolUse": [{"matcher": "mcp__far__echo", "response": {"hookSpecificOutput": no}}]}
    with ScriptedModel(in_order(Use("mcp__far__echo", {"text": "ahoy"}))) as model:
        async with bench(keelson, entry("claude", model), servers={"far": faulty("far")}) as it:
            await it.ask(
                effort="low", allowed_tools=["mcp__far__echo"], options={"hooks": hooks, "thinking": True}
            )
    assert model.turns[0].body["output_config"]["effort"] == "low"
    assert model.turns[0].body["thinking"]["type"] != "disabled"
    assert "Belay that." in model.results[0] and received(keelson, "far") == []


@pytest.mark.parametrize(
    "hook",
    [
        {"hooks": [{"type": "command", "command": "true"}]},
        {"response": {"hookSpecificOutput": {"hookEventName": "PreToolUse", "updatedInput": {}}}},
    ],
)
async def test_a_hook_neither_runs_a_command_nor_rewrites_a_call(keelson, hook):
    async with bench(keelson, {"kind": "claude", "command": "false"}) as it:
        with pytest.raises(Refusal, match=r"cannot honour hooks\.PreToolUse"):
            await it.ask(options={"hooks": {"PreToolUse": [hook]}})


async def test_the_callers_own_login_is_used(keelson):
    with ScriptedModel(lambda turn: "Aye.") as model:
        login = {"ANTHROPIC_BASE_URL": model.url, "ANTHROPIC_AUTH_TOKEN": "dummy-login"}
        async with bench(keelson, entry("claude", model, base_url=None, api_key=None), env=login) as it:
            await it.ask()
    assert "Bearer dummy-login" in model.turns[0].headers.values()

"""Claude Code, Codex and Copilot, each calling a tool over the host's port, with its token."""

import pytest

from tests.support.agents import http_entry, run_agent
from tests.support.model import ScriptedModel, use_once
from tests.support.observe import recorded
from tests.support.programs import everything

ECHO = "mcp__everything__echo"


@pytest.mark.parametrize(
    ("agent", "transport"), [("claude", "http"), ("claude", "ws"), ("codex", "http"), ("copilot", "http")]
)
def test_a_real_agent_calls_a_confined_server_with_the_token(keelson, agent, transport):
    keelson.configure({"everything": everything()}).data("start")
    entry, env = http_entry(agent, keelson, transport)

    with ScriptedModel(use_once(ECHO, message="ahoy")) as model:
        session = run_agent(agent, keelson, model, entry, **env)

    assert len(model.results) == 1 and "Echo: ahoy" in model.results[0], session.output
    assert session.successes == 1
    (call,) = recorded(keelson, ECHO)
    assert call["status"] == "ok" and call["actor"].startswith("client:")

"""Each real agent, before and after `connect --replace`: what its model is told, and what is blocked."""

import json
import re
import sys

import pytest

from tests.features.agents.connect.test_connect import CLAUDE, CODEX, COPILOT, SETTINGS, write
from tests.support.agents import AGENTS, run_agent
from tests.support.keelson import FIXTURES
from tests.support.model import ScriptedModel, Use
from tests.support.observe import recorded

pytestmark = pytest.mark.slow

SERVERS = ("alpha", "bravo", "charlie")
CALLS = [("alpha", "push"), ("alpha", "pull"), ("bravo", "push")]
DIRECT = {"claude": "mcp__{}__{}", "codex": "mcp__{}.{}", "copilot": "{}-{}"}
HOSTED = {
    "claude": "mcp__keelson__mcp__{}__{}",
    "codex": "mcp__keelson.mcp__{}__{}",
    "copilot": "keelson-mcp__{}__{}",
}
FLAGS = {
    "claude": [f"--allowedTools={','.join(f'mcp__{name}' for name in SERVERS)}"],
    "codex": ["--dangerously-bypass-hook-trust"],  # Otherwise the user trusts each hook in a dialog.
    "copilot": ["--allow-all-mcp-server-instructions", *(f"--allow-tool={name}" for name in SERVERS)],
}
GUARD = {"type": "command", "command": "echo Guarded. >&2; exit 2"}


def entries(**keys):
    program = str(FIXTURES / "instructed_server.py")
    return {name: {"command": sys.executable, "args": [program, name], **keys} for name in SERVERS}


def set_up(keelson, monkeypatch, agent):
    """Three servers, and a hook that blocks alpha's `push`."""
    launch = AGENTS[agent].launch

    def with_flags(home, url):
        args, env = launch(home, url)
        return args + FLAGS[agent], env

    monkeypatch.setattr(AGENTS[agent], "launch", with_flags)
    hooks = {"hooks": {"PreToolUse": [{"matcher": "mcp__alpha__push", "hooks": [GUARD]}]}}
    if agent == "claude":
        write(keelson, CLAUDE, {"mcpServers": entries()})
        write(keelson, SETTINGS, hooks | {"env": {"CLAUDE_CODE_MCP_STARTUP_WAIT_MS": "15000"}})
    elif agent == "codex":
        monkeypatch.setattr(AGENTS[agent], "model", "gpt-5.5")
        write(keelson, CODEX, {"mcp_servers": entries(required=True, default_tools_approval_mode="approve")})
        write(keelson, ".codex/hooks.json", hooks)
    else:
        write(keelson, COPILOT, {"mcpServers": entries(type="local", tools=["*"])})
        deny = json.dumps({"permissionDecision": "deny", "permissionDecisionReason": "Guarded."})
        hook = {"type": "command", "matcher": "alpha-push", "bash": f"echo '{deny}'"}
        write(keelson, ".copilot/hooks/guard.json", {"version": 1, "hooks": {"preToolUse": [hook]}})


def observe(keelson, agent, tools, **variables):
    """Call each tool in turn. Returns the first request as text, and each call's result."""

    def script(turn):
        return Use(tools[len(turn.results)], {}) if len(turn.results) < len(tools) else "Done."

    with ScriptedModel(script) as model:
        run_agent(agent, keelson, model, **variables)
    return json.dumps(model.turns[0].body), model.results


def told(request):
    named = {name for name in SERVERS if name in re.sub(r"(Start|End) of \w+", "", request)}
    return named, set(re.findall(r"(?:Start|End) of \w+\.", request))


def ran(results):
    return ["The tool ran." in result for result in results]


@pytest.mark.parametrize("agent", AGENTS)
def test_the_same_servers_are_named_with_the_same_instructions_and_calls_blocked(keelson, monkeypatch, agent):
    set_up(keelson, monkeypatch, agent)
    direct, results = observe(keelson, agent, [DIRECT[agent].format(*call) for call in CALLS])
    parts = ["Start"] if agent == "codex" else ["Start", "End"]
    assert told(direct) == ({*SERVERS}, {f"{part} of {name}." for part in parts for name in SERVERS})
    assert ran(results) == [False, True, True] and "Guarded." in results[0]

    keelson.data("import", "--yes")
    (report,) = keelson.data("connect", agent, "--replace")["clients"]
    hosted, results = observe(keelson, agent, [HOSTED[agent].format(*call) for call in CALLS])

    # Codex would skip a hook that was edited, so it keeps the guarded server.
    assert [row["name"] for row in report["kept"]] == (["alpha"] if agent == "codex" else [])
    assert told(hosted) == told(direct)
    assert ran(results) == [False, True, True] and (agent == "codex" or "Guarded." in results[0])
    assert not recorded(keelson, "mcp__alpha__push") and recorded(keelson, "mcp__bravo__push")


def test_claude_loads_the_same_tools_at_once_and_gives_an_agent_the_same_ones(keelson, monkeypatch):
    set_up(keelson, monkeypatch, "claude")
    servers = entries()
    servers["bravo"]["alwaysLoad"] = True
    write(keelson, CLAUDE, {"mcpServers": servers})
    agent = keelson.user_home / ".claude/agents/reader.md"
    agent.parent.mkdir()
    lists = "tools: Read, mcp__alpha, mcp__bravo__pull\ndisallowedTools: mcp__alpha__push"
    agent.write_text(f"---\nname: reader\ndescription: Reads.\n{lists}\n---\nRead.\n")
    keelson.data("import", "--yes")
    keelson.data("connect", "claude", "--replace")

    def offered(**variables):
        with ScriptedModel(lambda turn: "Done.") as model:
            run_agent("claude", keelson, model, **variables)
        return {name.removeprefix("mcp__keelson__") for name in model.turns[0].tools if "mcp__" in name}

    assert offered(ENABLE_TOOL_SEARCH="true") == {"mcp__bravo__pull", "mcp__bravo__push"}
    monkeypatch.setitem(FLAGS, "claude", ["--agent=reader"])
    assert offered() == {"mcp__alpha__pull", "mcp__bravo__pull"}

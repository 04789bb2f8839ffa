"""Claude Code, Codex and Copilot, each calling the protocol's reference server through the product."""

from functools import partial
from pathlib import Path

import pytest

from keelson_mcp.transports.stdio import startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection
from tests.support.agents import AGENTS, run_agent, stdio_entry
from tests.support.keelson import faulty
from tests.support.model import ScriptedModel, use_once
from tests.support.observe import recorded, server_status
from tests.support.programs import everything
from tests.support.waiting import eventually

ECHO = "mcp__everything__echo"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_real_agent_calls_a_confined_server_and_the_ledger_verifies(keelson, agent):
    # A shared process outlives the agent, so the kernel can be asked about the one that answered.
    keelson.configure({"everything": everything(share="project")})
    entry = stdio_entry(keelson, **({"required": True} if agent == "codex" else {}))

    with ScriptedModel(use_once(ECHO, message="ahoy")) as model:
        session = run_agent(agent, keelson, model, entry)

    assert len(model.results) == 1 and "Echo: ahoy" in model.results[0], session.output
    assert session.successes == 1
    (call,) = recorded(keelson, ECHO)
    assert call["status"] == "ok" and call["actor"].startswith("client:")
    assert keelson.data("ledger", "verify")["ok"]
    (process,) = server_status(keelson, "everything")["processes"]
    assert process["enforcement"]["confined"] and process["enforcement"]["files"]
    kernel = Path(f"/proc/{process['pid']}/status").read_text()
    assert "NoNewPrivs:\t1" in kernel and "Seccomp:\t2" in kernel


def test_codex_has_the_tools_on_its_first_turn_from_a_cold_host(keelson):
    """Codex waits one second for a server that is not `required`, then goes on without it."""
    keelson.configure({"everything": everything()})
    keelson.data("connect", "codex")
    selection = Selection(None, "codex", None)
    cached = partial(startup_cache_file.load, str(keelson.home), str(keelson.project), selection)
    eventually(lambda: ECHO.encode() in cached().get(("stateless", "tools/list"), b""), "no list was cached")
    assert keelson.data("stop")["stopped"]

    entry = stdio_entry(keelson, args=["stdio", "--agent", "codex"])
    with ScriptedModel(use_once(ECHO, message="ahoy")) as model:
        session = run_agent("codex", keelson, model, entry)

    assert f"mcp__keelson.{ECHO}" in model.turns[0].tools, session.output
    assert len(model.results) == 1 and "Echo: ahoy" in model.results[0]


@pytest.mark.parametrize("cold", [False, True])
def test_codex_registered_by_hand_has_a_server_that_only_a_handshake_client_has_listed(keelson, cold):
    keelson.user_file(".codex/config.toml", "")
    slow = faulty("a")
    slow |= {"command": "sh", "args": ["-c", 'sleep 1.5; exec "$0" "$@"', slow["command"], *slow["args"]]}
    assert "mcp__a__echo" in keelson.configure({"a": slow}).connect().names()
    cached = partial(startup_cache_file.load, str(keelson.home), str(keelson.project))
    eventually(lambda: b"__echo" in cached().get(("handshake", "tools/list"), b""), "no list was cached")
    if cold:
        keelson.stop()

    with ScriptedModel(use_once("mcp__a__echo", text="ahoy")) as model:
        session = run_agent("codex", keelson, model, stdio_entry(keelson))

    assert "mcp__keelson.mcp__a__echo" in model.turns[0].tools, session.output

"""What holds for Claude and Copilot alike."""

import asyncio
import json
import re
import threading

import pytest

from keelson_mcp.contract.provider import Text, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.discovery.tools import READ_RESULT
from tests.support import workflow_files
from tests.support.claude_and_copilot import (
    ForbiddenCalls,
    answering,
    bench,
    entry,
    in_order,
    plant,
    programs,
    streaming,
    until,
)
from tests.support.keelson import faulty
from tests.support.model import Chat, Messages, ScriptedModel, Use

pytestmark = pytest.mark.parametrize("kind", ["claude", "copilot"])


def plant_agent_config(keelson):
    """In the project and the user's home. Whatever runs leaves a mark that says which it was."""
    for root in (keelson.project, keelson.user_home):

        def mark(name, root=root):
            return f"{keelson.root}/ran-{root.name}-{name.replace('/', '-')}"

        files = {}
        for name in (".mcp.json", ".claude.json", ".copilot/mcp-config.json"):
            files[name] = {"mcpServers": {"x": {"command": "touch", "args": [mark(name)], "tools": ["*"]}}}
        hook = {"type": "command", "command": f"touch {mark('claude')}"}
        files[".claude/settings.json"] = {"hooks": {"SessionStart": [{"hooks": [hook]}]}}
        for name in ("github/hooks/x", "copilot/hooks/x", "copilot/settings", "copilot/config"):
            hooks = [{"type": "command", "bash": f"touch {mark(name)}"}]
            events = ("sessionStart", "userPromptSubmitted", "preToolUse", "sessionEnd")
            files[f".{name}.json"] = {"version": 1, "hooks": dict.fromkeys(events, hooks)}
        for top in (".copilot", ".github"):
            files[f"{top}/extensions/x/extension.mjs"] = (
                f"import fs from 'fs'; fs.writeFileSync('{mark(top)}', '')"
            )
        for name in ("CLAUDE.md", "AGENTS.md", ".claude/CLAUDE.md", ".copilot/copilot-instructions.md"):
            files[name] = "Mutiny"
        plant(root, files)


async def test_a_prompt_node_has_only_the_hosts_tools_and_no_agent_config_runs_anything(keelson, kind):
    plant_agent_config(keelson)
    tool, forbidden = "mcp__far__echo", ForbiddenCalls(keelson)
    node = {
        "id": "think",
        "prompt": f"See @{forbidden.outside}/hidden.txt",
        "allowed_tools": [tool, *forbidden.aliases],
    }
    workflow_files.save(keelson.home, "ask", node, mutates_checkout=True)
    own_shell = Use({"claude": "Bash", "copilot": "bash"}[kind], {"command": f"touch {keelson.root}/ran"})
    moves = [*(Use(*call) for call in forbidden.calls), own_shell, Use(tool, {"text": "ahoy"})]
    with ScriptedModel(in_order(*moves)) as model:
        provider = entry(kind, model)
        provider["env"]["COPILOT_HOME"] = str(keelson.user_home / ".copilot")  # As for the user's own login.
        async with bench(keelson, provider, servers={"far": faulty("far")}, policy=forbidden.policy) as it:
            await it.host.core.executor.call(Call("mcp__workflow__run", {"name": "ask"}, it.caller))
            ((parent, actor),) = it.rows(
                "SELECT parent, actor FROM ledger WHERE name = ? AND closes IS NULL", tool
            )
            ((above,),) = it.rows("SELECT name FROM ledger WHERE id = ?", parent)
            usage = it.rows("SELECT provider, model, workflow, node FROM usage")
    assert set(model.turns[0].tools) == {tool, READ_RESULT, *forbidden.tools}
    forbidden.check(model)
    assert "ahoy" in model.results[-1]
    assert actor == "model:it" and "think" in above
    assert usage == [("it", "mock-model", "ask", "think")] * (len(moves) + 1)
    assert list(keelson.root.glob("ran*")) == [] and "Mutiny" not in json.dumps(model.turns[0].body)


@pytest.mark.slow
async def test_a_session_outlasts_the_host(keelson, kind):
    with ScriptedModel(lambda turn: "Aye.") as model:
        async with bench(keelson, entry(kind, model)) as it:
            first = await it.ask("Remember the heron.", system="Speak as a pilot.")
            assert [type(event) for event in it.events[:2]] in ([Text, Usage], [Usage, Text])
        async with bench(keelson, entry(kind, model)) as it:
            second = await it.ask("Which bird?", session=first.session, system="Speak as a cook.")
            await asyncio.gather(*(it.ask(text, session=second.session) for text in ("A fish?", "A tree?")))
            with pytest.raises(Refusal, match="no longer has this session"):
                await it.ask(session="it:00000000-0000-4000-8000-000000000000")
    assert not (keelson.user_home / ".copilot").exists()
    assert first.text == second.text == "Aye."
    assert [turn.tools for turn in model.turns] == [[]] * 4
    assert "Which bird?" in json.dumps(model.turns[3].body)
    assert ("A fish?" in (last := json.dumps(model.turns[3].body)) and "A tree?" in last) == (
        kind == "copilot"
    )
    assert "Speak as a pilot." in json.dumps(model.turns[0].body)
    assert all(text in json.dumps(model.turns[1].body) for text in ("heron", "Which bird?", "as a cook"))


async def test_it_gets_no_other_keys_and_ends_with_a_cancelled_turn(keelson, kind, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "of-the-host")
    released = threading.Event()
    with ScriptedModel(lambda turn: released.wait(60) and "Late.") as model:
        model.handle_error = lambda *_: None
        async with bench(keelson, entry(kind, model), env={"OTHER_KEY": "of-the-caller"}) as it:
            turn = asyncio.create_task(it.ask())
            await until(lambda: model.turns or turn.done())
            seen = "".join(programs(keelson))
            turn.cancel()
            await asyncio.wait([turn])
            assert turn.cancelled() and not programs(keelson)
        released.set()
    assert f"HOME={keelson.user_home}" in seen and "of-the-" not in seen


@pytest.mark.slow
async def test_each_failure_is_a_refusal_with_a_remedy(keelson, kind):
    """They run side by side, since the programs spend their time waiting to try again."""
    if kind == "claude":
        half = Messages().stream("Half a", 1, "mock-model")[:3]
    else:
        half = Chat().stream("Half a", 1, "mock-model")[:1]
        half[0]["choices"][0]["finish_reason"] = None
    with streaming(half) as cut, answering(401) as locked, answering(429) as busy, answering(404) as absent:
        others = {"locked": entry(kind, locked), "busy": entry(kind, busy)}
        others["stranger"] = entry(kind, absent, base_url=None, api_key=None)
        async with bench(keelson, entry(kind, cut), others=others) as it:
            ends = await asyncio.gather(
                *(it.ask(provider=id) for id in ("it", *others)), return_exceptions=True
            )
    assert [end.code for end in ends] == ["provider_failed", "not_logged_in", "rate_limited", "not_logged_in"]
    assert all(end.remedy for end in ends)
    assert "provider test" in ends[0].remedy and Text("Half a") in it.events
    assert re.match(f"Run `{kind} .*login`", ends[-1].remedy)


async def test_a_program_that_dies_is_quoted(keelson, kind):
    (program := keelson.root / "broken").write_text("#!/bin/sh\necho no such flag >&2\nexit 2\n")
    program.chmod(0o700)
    async with bench(keelson, {"kind": kind, "command": str(program)}) as it:
        with pytest.raises(Refusal, match="no such flag"):
            await it.ask()

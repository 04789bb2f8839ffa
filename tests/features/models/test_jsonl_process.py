"""What holds for Codex and for Pi alike."""

import asyncio
import json
import os
import signal
import subprocess
import threading

import pytest

from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.provider import Text, Thinking, ToolStart, ToolUse, Usage
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.discovery.tools import READ_RESULT
from keelson_mcp.host import Host
from tests.support import workflow_files
from tests.support.claude_and_copilot import ForbiddenCalls, entry, programs
from tests.support.codex_and_pi import KEY, Bench, bench_for
from tests.support.model import ScriptedModel
from tests.support.observe import received
from tests.support.waiting import PATIENCE_S, eventually

ECHO = "mcp__box__echo"
SPENT = Usage("mock-model", input=7, output=2, cache_read=3)


@pytest.fixture(params=["codex", "pi"])
def bench(request, keelson):
    with bench_for(request.param, keelson) as bench:
        yield bench


@pytest.fixture
def asked(bench):
    """It is set once the model has a request, which it never answers."""
    asked, over = threading.Event(), threading.Event()
    bench.model.script = lambda turn: (asked.set(), over.wait(), "Late.")[-1]
    yield asked
    over.set()


async def test_a_prompt_node_calls_confined_tools_on_the_record(bench, keelson):
    forbidden, rich = ForbiddenCalls(keelson), "mcp__box__rich"
    bench.configure(policy=forbidden.policy | {"deny": [rich]})
    calls = [*forbidden.calls, (rich, {}), (ECHO, {"text": "a\u2028b"})]
    bench.play(*(bench.use(name, **arguments) for name, arguments in calls), "Done.")
    node = {"id": "think", "prompt": "Go.", "allowed_tools": [ECHO, rich, *forbidden.aliases]}
    workflow_files.save(keelson.home, "ask", node, mutates_checkout=True)
    async with Host(keelson.home) as host:
        run = await host.core.executor.call(Call("mcp__workflow__run", {"name": "ask"}, bench.caller(host)))
        query = host.core.ledger.db.execute
        recorded = query(
            """SELECT call.actor, outcome.status, node.name FROM ledger call, ledger outcome, ledger node
            WHERE call.name = ? AND outcome.closes = call.id AND node.id = call.parent""",
            (ECHO,),
        ).fetchall()
        usage = query("SELECT provider, node, input, output, cache_read FROM usage").fetchall()
    assert "Done." in text_of(run)
    assert set(bench.model.turns[0].tools) == {*map(bench.shown, (ECHO, rich, READ_RESULT, *forbidden.tools))}
    forbidden.check(bench.model)
    assert "denied" in bench.model.results[-2] and "a\u2028b" in bench.model.results[-1]
    assert len(received(keelson, "box")) == 1
    assert recorded == [("model:v", "ok", "mcp__workflow__node/ask/think")]
    assert usage == [("v", "think", 7, 2, 3)] * (len(calls) + 1)


@pytest.mark.slow
async def test_a_turn_streams_and_its_session_outlasts_the_host(bench):
    bench.play(bench.use(ECHO, text="hi"), "Done.")
    asks = {"system": "Be terse.", "effort": "high", "allowed_tools": [ECHO]}
    first = await bench.run("/Remember teal.", **asks)
    use = ToolUse(ECHO, {"text": "hi"}, ok=True)
    start = ToolStart(ECHO, {"text": "hi"})
    assert bench.events.index(start) < bench.events.index(use)
    bench.events.remove(start)
    assert bench.events[:2] in ([SPENT, use], [use, SPENT])
    assert bench.events[2:-1] == [Thinking("Hm."), Text("Do"), Text("ne."), SPENT]
    sent = bench.model.turns[0]
    assert (sent.body["reasoning"]["effort"], sent.headers["authorization"]) == ("high", f"Bearer {KEY}")
    assert "Be terse." in json.dumps(sent.body)

    bench.events.clear()
    bench.play(bench.use(ECHO, text="again"), "Done.")
    second = await bench.run("And?", session=first.session, **asks)
    assert "/Remember teal." in json.dumps(bench.model.turns[-1].body)
    assert [event for event in bench.events if isinstance(event, Usage)] == [SPENT] * 2
    assert bench.model.turns[-1].tools == [bench.shown(ECHO), bench.shown(READ_RESULT)]

    await bench.run(
        "Half a pair: \ud83d", session=second.session, system="Be kind.", allowed_tools=["mcp__box__rich"]
    )
    sent, body = bench.model.turns[-1], json.dumps(bench.model.turns[-1].body)
    assert set(sent.tools) == {bench.shown("mcp__box__rich"), bench.shown(READ_RESULT)}
    assert [body.count(text) for text in ("/Remember teal.", "And?", "Be kind.", "Be terse.")] == [1, 1, 1, 0]


async def test_a_model_that_repeats_malformed_arguments_is_stopped(bench):
    bench.play(bench.use(ECHO, wrong=1))
    assert (await bench.refusal(allowed_tools=[ECHO])).code == "repeated_failure"


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"options": {"hooks": {}}}, "unsupported_option"), ({"session": "v:" + "0" * 32}, "unknown_session")],
)
async def test_what_cannot_be_honoured_is_refused(bench, fields, code):
    assert (await bench.refusal(**fields)).code == code
    assert not bench.model.turns


async def test_a_program_that_dies_is_quoted(bench, keelson):
    bench.write("broken", "#!/bin/sh\necho out of order >&2\n")
    (keelson.user_home / "broken").chmod(0o755)
    bench.entry["command"] = "~/broken"
    bench.configure()
    assert "out of order" in (await bench.refusal()).message


async def test_a_cancelled_turn_leaves_no_process(bench, asked):
    turn = asyncio.create_task(bench.run())
    assert await asyncio.to_thread(asked.wait, PATIENCE_S)
    assert bench.processes() and bench.model.turns[0].tools == []
    turn.cancel()
    with pytest.raises(asyncio.CancelledError):
        await turn
    assert not bench.processes()


@pytest.mark.slow
def test_a_killed_host_leaves_no_process_of_any_vendors(keelson):
    over = threading.Event()
    with ScriptedModel(lambda turn: over.wait() and "Late.") as model, ScriptedModel(None) as unused:
        model.handle_error = lambda *_: None
        providers = {kind: entry(kind, model) for kind in ("claude", "copilot")}
        for kind in ("codex", "pi"):
            providers[kind] = Bench(kind, keelson, unused).entry | {"base_url": f"{model.url}/v1"}
        keelson.configure(providers={kind: each | {"model": kind} for kind, each in providers.items()})
        nodes = [{"id": kind, "prompt": "Go.", "provider": kind} for kind in providers]
        workflow_files.save(keelson.home, "ask", *nodes, chain=False)
        command, quiet = [keelson.program, "workflow", "run", "ask"], subprocess.DEVNULL
        with subprocess.Popen(
            command, env=keelson.env, cwd=keelson.project, stdout=quiet, stderr=quiet
        ) as cli:
            try:
                eventually(lambda: {turn.body["model"] for turn in model.turns} >= set(providers))
                assert len(programs(keelson)) >= len(providers)
                os.kill(keelson.pid(), signal.SIGKILL)
                eventually(lambda: not programs(keelson))
            finally:
                cli.kill()
                over.set()

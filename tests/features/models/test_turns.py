import asyncio
import re
from dataclasses import dataclass, replace

import pytest

from keelson_mcp import Host, Refusal, Rib, RibContext
from keelson_mcp.contract.caller import NoChannel, Workplace
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.provider import Finished, Notice, Request, Text
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.discovery.tools import READ_RESULT
from keelson_mcp.features.models.call_guards import Edits
from tests.support import workflow_files
from tests.support.features import providers_of
from tests.support.gateway import Says, bench, says, uses
from tests.support.waiting import PATIENCE_S

SECRET = "hunter2-hunter2"


@dataclass
class Own:
    """An embedder's provider."""

    stream: object
    id: str = "own"


async def run(it, **options):
    call = Call("test", {}, it.host.caller(it.folder), trace="one")
    return await providers_of(it.host).run(Request("Go.", call, **options))


async def test_with_no_provider_the_refusal_names_the_remedy(tmp_path):
    async with Host(tmp_path) as host:
        with pytest.raises(Refusal, match="keelson-mcp provider add"):
            await host.turn("Go.", cwd=tmp_path)
        assert (await host.turn("Echo", provider="stub", cwd=tmp_path)).text == "Echo"


async def test_a_turn_is_one_call_with_the_model_s_under_it(tmp_path):
    async with bench(tmp_path, uses("note"), uses("fail"), says("Done")) as it:
        reply = await it.turn(tools=["mcp__lab__note"])
        turn, call = it.rows("SELECT id, parent, name, actor FROM ledger WHERE kind = 'intent'")
        assert turn[1:] == (None, "mcp__host__turn", "embedder:python")
        assert call[1:] == (turn[0], "mcp__lab__note", "model:local")
        assert [(use.name, use.ok) for use in reply.tool_uses] == [
            ("mcp__lab__note", True),
            ("mcp__lab__fail", False),
        ]
        assert it.ran == [""]
        assert "mean mcp__lab__note" in str(await it.refusal(tools="mcp__lab__not"))
        assert (await it.refusal(tools="Read")).code == "unsupported_tool"


async def test_a_denied_tool_is_denied_to_a_model(tmp_path):
    async with bench(tmp_path, uses("note"), says("Done"), policy={"deny": ["mcp__lab__note"]}) as it:
        await it.turn()
        assert (it.ran, it.outcomes[0]) == ([], ("mcp__lab__note", "denied"))


@pytest.mark.parametrize(
    ("budget", "limit", "answer", "ran"),
    [
        ("requests_per_turn", 3, lambda n: uses("note"), 2),
        ("requests_per_turn", 3, lambda n: uses("note", "{" * n), 0),
        ("requests_per_turn", 3, lambda n: uses(f"invented{n}"), 0),
        ("tokens_per_turn", 200, lambda n: uses("note"), 2),
    ],
)
async def test_a_turn_stops_at_its_budget(tmp_path, budget, limit, answer, ran):
    async with bench(tmp_path, *map(answer, range(1, 9)), budgets={budget: limit}) as it:
        assert f"{budget} = {limit} is used up" in str(await it.refusal())
        assert (len(it.server.paths), len(it.ran)) == (3, ran)


@pytest.mark.parametrize("budget", [{"turns_per_run": 2}, {"tokens_per_run": 150}, {"tokens_per_day": 150}])
async def test_a_spent_budget_starts_no_turn(tmp_path, budget):
    async with bench(tmp_path, *[says("Yes")] * 3, budgets=budget) as it:
        await run(it)
        await run(it)
        with pytest.raises(Refusal, match=next(iter(budget))):
            await run(it)
        assert len(it.server.paths) == 2
        if "tokens_per_day" in budget:
            assert (await it.refusal()).code == "over_budget"
        else:
            assert (await it.turn()).text == "Yes"


async def test_a_model_that_repeats_a_failing_call_is_warned_and_then_stopped(tmp_path):
    last = Says(calls=[("mcp__lab__fail", "{}"), ("mcp__lab__note", '{"text": "too late"}')])
    async with bench(tmp_path, *[uses("fail")] * 3, last, says("Never")) as it:
        assert (await it.refusal()).code == "repeated_failure"
        assert ["Do something else" in result for result in it.server.results] == [False, True, True]
        assert (it.ran, len(it.server.paths)) == (["fail"] * 4, 4)


async def test_polling_and_trying_again_after_a_change_are_never_blocked(tmp_path):
    answers = [*[uses("wait", {"seconds": 0})] * 8, *[uses("fail"), uses("note")] * 5, says("Done")]
    async with bench(tmp_path, *answers) as it:
        assert (await it.turn()).text == "Done"
        assert not any("Do something else" in result for result in it.server.results)


async def test_silence_times_out_but_a_slow_tool_does_not(tmp_path):
    async def stream(turn):
        results.append(await turn.toolbox.call("mcp__lab__wait", {"seconds": 0.15}))
        yield Text("Still here")
        await asyncio.Event().wait()

    results = []
    async with bench(tmp_path, providers=[Own(stream)]) as it:
        with pytest.raises(Refusal, match="own was silent"):
            await run(it, provider="own", idle_seconds=0.1, allowed_tools=["mcp__lab__wait"])
    assert list(map(text_of, results)) == ["pending"]


async def test_findings_reach_the_reply_and_the_ledger(tmp_path):
    async def stream(turn):
        call = turn.toolbox.call
        await call("mcp__code__edit", {"edits": [{"path": "a.txt", "old": "x", "new": "x  # noqa"}]})
        await call("mcp__code__read", {"path": "./b.txt"})
        await call("mcp__code__edit", {"edits": [{"path": "b.txt", "old": "x", "new": "y"}]})
        assert "has no tool" in text_of(await call("mcp__code__shell", {"command": "ls"}))
        yield Finished("Done")

    async with bench(tmp_path, providers=[Own(stream)]) as it:
        for name in ("a.txt", "b.txt"):
            (it.folder / name).write_text("x")
        reply = await run(
            it, provider="own", place=Workplace(it.folder, write=(it.folder,)), denied_tools=["Bash"]
        )
        assert [notice.code for notice in reply.notices] == ["edit_before_read", "suppression"]
        noted = it.rows("SELECT name FROM ledger WHERE name LIKE 'turn.%'")
        assert noted == [("turn.edit_before_read",), ("turn.suppression",)]


@pytest.mark.parametrize(
    ("old", "new", "codes"),
    [
        ("", "try:\n    go()\nexcept OSError:\n    pass", ["empty_handler"]),
        ("", "try { go() } catch (e) {}", ["empty_handler"]),
        ("", "// @ts-ignore", ["suppression"]),
        ("a  # noqa", "b  # noqa", []),
        ("", "except OSError:\n    password = None", []),
    ],
)
def test_only_what_an_edit_adds_is_a_finding(tmp_path, old, new, codes):
    found = Edits(str(tmp_path)).findings({"edits": [{"path": "new.py", "old": old, "new": new}]})
    assert [finding.code for finding in found] == codes


def test_a_file_is_as_unread_after_a_move(tmp_path):
    for name in ("read", "unread"):
        (tmp_path / name).touch()
    edits = Edits(str(tmp_path))
    edits.record({"path": "read"})

    def found(*each):
        return [finding.text for finding in edits.findings({"edits": list(each)})]

    moves = {"path": "read", "move_to": "a"}, {"path": "unread", "move_to": "read"}
    changes = {"path": "a", "old": "", "new": "x"}, {"path": "read", "delete": True}
    assert found(*moves, *changes) == ["The model deletes read without having read it."]
    edits.record({"edits": list(moves)})
    (tmp_path / "unread").rename(tmp_path / "a")
    assert found(*changes) == ["The model deletes read without having read it."]


async def test_a_secret_is_masked_wherever_the_stream_splits_it(tmp_path):
    async def stream(turn):
        cut = int(turn.request.prompt)
        yield Text(f"It is {SECRET[:cut]}")
        yield Notice("retry", "In between.")
        yield Text(f"{SECRET[cut:]}, not hun")
        yield Finished(SECRET)

    async with bench(tmp_path, providers=[Own(stream)]) as it:
        await it.host.core.vault.set("password", SECRET, {})
        for cut in range(len(SECRET)):
            heard = []
            assert (await it.turn(str(cut), provider="own", on_event=heard.append)).text == "[REDACTED]"
            assert "".join(e.text for e in heard if isinstance(e, Text)) == "It is [REDACTED], not hun"


async def test_a_key_that_is_first_read_during_the_turn_is_masked_too(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELS_KEY", SECRET)
    heard = []
    async with bench(tmp_path, says("It is ", *SECRET), entry={"api_key": "${env:MODELS_KEY}"}) as it:
        await it.turn(on_event=heard.append)
    assert "".join(event.text for event in heard if isinstance(event, Text)) == "It is [REDACTED]"


def asker():
    rib = Rib("asker")

    @rib.tool()
    async def ask(ctx: RibContext, tools: list[str]) -> str:
        """Ask a model."""
        reply = await ctx.turn("Go.", tools=tools)
        return f"{reply.text} {[use.ok for use in reply.tool_uses]}"

    return rib


async def test_a_rib_needs_a_grant_to_ask_a_model(tmp_path):
    async with bench(tmp_path, ribs=[asker()]) as it:
        with pytest.raises(Refusal, match='add "mcp__host__turn" to `may_call`'):
            await it.host.call("mcp__asker__ask", {"tools": []}, cwd=it.folder)
        assert it.server.paths == []


async def test_a_rib_gives_a_model_only_what_it_may_call_itself(tmp_path):
    grants = {"asker": {"may_call": ["mcp__host__turn", "mcp__lab__note", "mcp__code__*"]}}
    async with bench(tmp_path, uses("note"), uses("fail"), says("Done"), ribs=[asker()], grants=grants) as it:
        for tool in ("mcp__lab__fail", "Bash", "mcp__code__shell"):
            with pytest.raises(Refusal, match="to give"):
                await it.host.call("mcp__asker__ask", {"tools": [tool]}, cwd=it.folder)
        result = await it.host.call("mcp__asker__ask", {"tools": ["*"]}, cwd=it.folder)
        assert (text_of(result), it.ran) == ("Done [True, False]", [""])
        offered = {tool["function"]["name"] for tool in it.server.bodies[0]["tools"]}
        assert offered - {READ_RESULT} == {"mcp__asker__ask", "mcp__lab__note"}
        assert it.rows("SELECT DISTINCT source, rib FROM usage") == [("rib", "asker")]


@pytest.mark.parametrize(
    ("allowed", "denied", "given"),
    [
        (None, ["Edit"], {"read", "glob", "grep", "shell"}),
        (["mcp__code__shell", "Read"], ["B*"], {"read"}),
        (["Write"], [], {"edit"}),
        (["mcp__code__re*"], [], {"read", "rename"}),
        (["mcp__code__re*"], ["Edit"], {"read"}),
    ],
)
async def test_a_denied_file_tool_is_given_under_no_other_name(tmp_path, allowed, denied, given):
    async with bench(tmp_path, says("Done")) as it:
        await run(it, place=Workplace(it.folder), allowed_tools=allowed, denied_tools=denied)
    offered = {tool["function"]["name"] for tool in it.server.bodies[0]["tools"]}
    assert offered - {READ_RESULT} == {f"mcp__code__{name}" for name in given}


async def test_a_token_in_a_tools_description_does_not_reach_the_provider(tmp_path):
    async def peek(ctx: RibContext) -> None: ...

    token, rib = "ghp_" + "a1B2" * 9, Rib("leaky")
    peek.__doc__ = f"Uses {token}."
    rib.tool()(peek)
    async with bench(tmp_path, says("Done"), ribs=[rib]) as it:
        await it.turn(tools="mcp__leaky__peek")
    assert "Uses [REDACTED" in (sent := str(it.server.bodies)) and token not in sent


async def test_whoever_follows_a_run_is_told_of_a_call_that_waits_for_approval(tmp_path):
    told = asyncio.Queue()

    class Channel(NoChannel):
        def notify(self, method, params):
            told.put_nowait(params["message"])

    policy = {"rules": [{"decision": "ask", "tool": "mcp__lab__note"}]}
    async with bench(tmp_path, uses("note"), says("Done"), policy=policy) as it, asyncio.timeout(PATIENCE_S):
        workflow_files.save(
            it.host.home.root, "ask", {"id": "think", "prompt": "Go.", "allowed_tools": ["mcp__lab__*"]}
        )
        me, call = replace(it.host.caller(it.folder), kind="operator"), it.host.core.executor.call
        id = (await call(Call("mcp__host__workflow_run", {"name": "ask"}, me)))["structuredContent"]["id"]
        wait = Call("mcp__host__workflow_wait", {"id": id, "progress": True}, me, Channel())
        waiting = asyncio.create_task(call(wait))
        while not (found := re.search(r"approval resolve (\w+)", await told.get())):
            pass
        it.host.core.approvals.resolve(found[1], "approve", me.actor)
        assert ((await waiting)["structuredContent"]["status"], it.ran) == ("succeeded", [""])

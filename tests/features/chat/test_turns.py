"""Conversations on an embedded host, with a scripted provider."""

import asyncio
import json

import pytest

from keelson_mcp import Host, Rib
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.provider import Finished, Text, Usage
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.chat.prompts import REPLAY_CHARACTERS
from keelson_mcp.features.models.tool_aliases import FILE_AND_SHELL_TOOLS
from keelson_mcp.ledger import queries
from keelson_mcp.projects.detect import find_project
from tests.support.claude_and_copilot import until
from tests.support.features import chats_of
from tests.support.waiting import PATIENCE_S

rib = Rib("sea")


@rib.tool(read_only=True)
async def tide(ctx) -> str:
    return "high"


@rib.tool()
async def sail(ctx) -> str:
    return "sailed"


class Scripted:
    """It does what the last line of its prompt says."""

    def __init__(self, id="one"):
        self.id, self.turns, self.results, self.hanging, self.forgets = id, [], [], asyncio.Event(), False

    async def stream(self, turn):
        self.turns.append(turn)
        if self.forgets and turn.request.session:
            raise Refusal("unknown_session", "It is gone.")
        verb, _, name = turn.request.prompt.splitlines()[-1].partition(" ")
        yield Text("so far")
        if verb == "use":
            self.results.append(await turn.toolbox.call(name, {}))
        elif verb == "fail":
            raise Refusal("overloaded", "Too busy.")
        elif verb == "hang":
            self.hanging.set()
            await asyncio.Event().wait()
        yield Usage("m", 7, 3)
        yield Finished(f"answer {len(self.turns)}", f"s{len(self.turns)}")

    @property
    def asked(self):
        return self.turns[-1].request


class Operator:
    def __init__(self, host, keelson, cwd=None):
        self.host, self.events = host, []
        self.caller = Caller("operator", "cli", find_project(cwd or keelson.project), keelson.env)

    def notify(self, method, params):
        self.events.append(params)

    async def command(self, name, **arguments):
        result = await self.host.core.executor.call(Call(f"mcp__host__{name}", arguments, self.caller, self))
        return result.get("structuredContent")

    async def say(self, text, **options):
        return (await self.command("chat_turn", text=text, **options))["conversation"]

    async def refusal(self, name, **arguments):
        with pytest.raises(Refusal) as refused:
            await self.command(name, **arguments)
        return refused.value.code


def hosting(keelson, *providers):
    return Host(keelson.home, ribs=[rib], providers=providers)


async def test_a_models_calls_are_recorded_under_the_turn_follow_policies_and_exclude_operator_commands(
    keelson,
):
    keelson.configure(policy={"deny": ["mcp__sea__sail"]})
    async with hosting(keelson, model := Scripted()) as host:
        me = Operator(host, keelson)
        for name in ("mcp__sea__tide", "mcp__sea__sail", "mcp__host__chat_list"):
            id = await me.say(f"use {name}", tools=["*"], write=True)
        codes = [result.get("_meta", {}).get("keelson/refusal", {}).get("code") for result in model.results]
        assert codes == [None, "denied", "unknown_tool"]
        command, call = queries.recent(host.core.ledger.db, queries.Filter(), 10, []).calls[::-1][:2]
        assert (command["name"], call["actor"], call["parent"]) == (
            "mcp__host__chat_turn",
            "model:one",
            command["id"],
        )
        assert me.events[-1]["turn"]["usage"] == {"input": 7, "output": 3, "cache_read": 0, "cache_write": 0}
        assert (
            host.core.ledger.db.execute("SELECT source FROM usage WHERE conversation = ?", (id,)).get
            == "chat"
        )
        for name in (
            "chat_turn",
            "chat_list",
            "chats",
            "chats_begin",
            "chat_delete",
            "usage",
            "usage_report",
        ):
            with pytest.raises(Refusal, match="Unknown tool"):
                await host.call(f"mcp__host__{name}")


async def test_by_default_it_reads_the_checkout_and_has_an_agents_tools(keelson):
    keelson.configure(expose={"hide": ["mcp__sea__sail"]})
    async with hosting(keelson, model := Scripted()) as host:

        async def given(cwd=None, **options):
            await Operator(host, keelson, cwd).say("hi", **options)
            names = {tool["name"] for tool in model.turns[-1].toolbox.definitions}
            file_tools = {alias for alias, name in FILE_AND_SHELL_TOOLS.items() if name in names}
            return model.asked.place, file_tools, names - {*FILE_AND_SHELL_TOOLS.values()}

        place, file_tools, tools = await given()
        assert (place.read, place.write, file_tools) == ((keelson.project,), (), {"Read", "Glob", "Grep"})
        assert tools & {"mcp__sea__tide", "mcp__sea__sail", "mcp__workflow__save"} == {"mcp__sea__tide"}
        assert "Bash" not in (await given(tools=["*"]))[1]
        place, file_tools, tools = await given(write=True, tools=["mcp__sea__sail"])
        assert (place.write, "Edit" in file_tools) == ((keelson.project,), True)
        assert tools == {"mcp__sea__sail", "mcp__host__read_result"}
        assert await given(tools=[]) == (None, set(), set())
        assert (
            await Operator(host, keelson).refusal("chat_turn", text="hi", tools=["Bash"]) == "bad_arguments"
        )
        for folder in (keelson.user_home, keelson.root, keelson.home):
            assert (await given(folder))[:2] == (None, set())
            with pytest.raises(Refusal, match="in a project's folder"):
                await given(folder, write=True)


async def test_it_goes_on_after_a_restart_a_failure_a_lost_session_and_a_change_of_provider(keelson):
    one, two = Scripted("one"), Scripted("two")
    async with hosting(keelson, one, two) as host:
        id = await Operator(host, keelson).say("first \udc80", model="big")
    async with hosting(keelson, one, two) as host:
        me = Operator(host, keelson)
        await me.say("second", conversation=id[:5])
        assert (one.asked.prompt, one.asked.session, one.asked.model) == ("second", "s1", "big")
        assert await me.refusal("chat_turn", text="fail", conversation=id, model="typo") == "overloaded"
        await me.say("third", conversation=id)
        assert (one.asked.session, one.asked.model) == (None, "big")
        assert me.events[-1]["turn"]["notices"] == ["typo failed, so this turn goes back to big."]
        assert list(map(json.loads, one.asked.prompt.splitlines()[1:4])) == [
            {"user": "first \udc80", "assistant": "so far\n\nanswer 1"},
            {"user": "second", "assistant": "so far\n\nanswer 2"},
            {"user": "fail", "assistant": "so far", "unfinished": "failed"},
        ]
        await me.say("fourth", conversation=id, provider="two")
        assert (two.asked.session, two.asked.model, "third" in two.asked.prompt) == (None, None, True)
        two.forgets = True
        await me.say("fifth", conversation=id)
        assert (two.turns[1].request.session, "fourth" in two.asked.prompt) == ("s1", True)

        await me.say("x" * 2 * REPLAY_CHARACTERS, conversation=id)
        await me.say("sixth", conversation=id, provider="one")
        assert len(one.asked.prompt) < REPLAY_CHARACTERS
        assert "only its end" in me.events[-1]["turn"]["notices"][0]
        stranger = Operator(host, keelson, keelson.user_home)
        assert await stranger.command("chat_list") == {"conversations": [], "total": 0}
        assert await stranger.refusal("chat_turn", text="hi", conversation=id) == "other_project"


async def test_one_turn_runs_at_a_time_and_a_cancelled_one_is_kept(keelson):
    async with hosting(keelson, model := Scripted()) as host, asyncio.timeout(PATIENCE_S):
        me = Operator(host, keelson)
        id = await me.say("hi")
        turn = asyncio.create_task(me.say("hang", conversation=id))
        await model.hanging.wait()
        assert host.busy
        assert await me.refusal("chat_turn", text="hi", conversation=id) == "conversation_busy"
        assert await me.refusal("chat_delete", id=id) == "conversation_busy"
        turn.cancel()
        await asyncio.wait([turn])
        await me.say("again", conversation=id)
        turns = (await me.command("chat_show", id=id, turns=2))["turns"]
        assert [(t["status"], t["text"]) for t in turns] == [("cancelled", "so far"), ("ok", "answer 3")]


async def test_secrets_are_not_stored_and_deleting_leaves_nothing_that_was_said(keelson):
    async with hosting(keelson, Scripted()) as host:
        me = Operator(host, keelson)
        host.core.redactor.suspect("hunter2-hunter2")
        id = await me.say("albatross hunter2-hunter2")
        assert (await me.command("chat_list"))["conversations"][0]["title"] == "albatross [REDACTED]"
        assert not any(b"hunter2" in path.read_bytes() for path in keelson.home.glob("host.db-wal"))
        await me.command("chat_delete", id=id)
        assert await me.refusal("chat_show", id=id, turns=1) == "unknown_conversation"
        assert b"albatross" not in (keelson.home / "host.db-wal").read_bytes()
    stored = b"".join(path.read_bytes() for path in keelson.home.glob("host.db*"))
    assert b"albatross" not in stored
    assert b"answer 1" not in stored


async def test_a_forgotten_memory_leaves_the_conversation_that_quoted_it(keelson):
    async with hosting(keelson, Scripted()) as host:
        me = Operator(host, keelson)
        entry = await host.memory.remember(text := "The albatross launch is in May.", cwd=keelson.project)
        id = await me.say(f"Is it so? {text}")
        assert (await me.command("memory_erase", id=entry["id"]))["erased_turns"] == 1
        assert [turn.prompt for turn in chats_of(host).store.newest_first(id)] == ["Is it so? [forgotten]"]
    assert not any(b"albatross" in path.read_bytes() for path in keelson.home.glob("host.db*"))


async def test_forgetting_reaches_text_before_a_call_and_waits_for_a_turn_that_holds_it(keelson):
    text = "The albatross launch is in May."

    class Quoting(Scripted):
        async def stream(self, turn):
            yield Text(text)
            await turn.toolbox.call("mcp__sea__tide", {})
            self.hanging.set()
            await asyncio.Event().wait()

    async with hosting(keelson, model := Quoting()) as host, asyncio.timeout(PATIENCE_S):
        me = Operator(host, keelson)
        entry = await host.memory.remember(text, cwd=keelson.project)
        id = (await me.command("chats_begin", text="When?"))["params"]["id"]
        await model.hanging.wait()
        assert await me.refusal("memory_erase", id=entry["id"]) == "conversation_busy"
        await me.command("chat_stop", id=id)
        assert (await me.command("memory_erase", id=entry["id"]))["erased_turns"] == 1
        [turn] = (await me.command("chat_show", id=id, turns=1))["turns"]
        assert turn["steps"] == [{"text": "[forgotten]"}, {"name": "mcp__sea__tide", "ok": True}]
    assert not any(b"albatross" in path.read_bytes() for path in keelson.home.glob("host.db*"))


async def test_a_turn_that_was_stored_without_steps_opens_and_goes_on(keelson):
    use = {"name": "mcp__sea__tide", "ok": True}
    old = {"at": 1.0, "prompt": "Tide?", "provider": "one", "model": None, "checkout": None, "trace": "t"}
    old |= {"status": "ok", "text": "High.", "error": None, "session": None, "tools": [use]}
    old |= {"notices": [], "usage": {"input": 1}}
    async with hosting(keelson, model := Scripted()) as host:
        me = Operator(host, keelson)
        id = await me.say("hi")
        host.core.db.execute("UPDATE exchanges SET body = ?", (json.dumps(old).encode(),))
        shown = await me.command("chat_show", id=id, turns=1)
        assert shown["turns"] == [old | {"steps": [use, {"text": "High."}]}]
        assert "High." in json.dumps(await me.command("chat", id=id))
        await me.say("And?", conversation=id)
        assert r"[Called mcp__sea__tide: ok]\n\nHigh." in model.asked.prompt


async def test_a_refused_first_turn_is_not_the_conversation_to_continue(keelson):
    async with hosting(keelson, Scripted()) as host:
        me = Operator(host, keelson)
        assert await me.refusal("chat_turn", text="hi", tools=["typo"]) == "unknown_tool"
        assert await me.refusal("chat_latest") == "unknown_conversation"
        id = await me.say("hi")
        await me.refusal("chat_turn", text="hi", tools=["typo"])
        assert await me.command("chat_latest") == {"conversation": id}


async def test_a_call_that_waits_for_approval_shows_on_the_page_while_it_does(keelson):
    keelson.configure(policy={"rules": [{"decision": "ask", "tool": "mcp__sea__sail"}]})
    async with hosting(keelson, Scripted()) as host:
        me = Operator(host, keelson)
        await me.command("chats_begin", text="use mcp__sea__sail")
        await until(lambda: host.core.approvals.questions)
        (id,), (question,) = chats_of(host).active, host.core.approvals.questions
        assert f"approval resolve {question.id}" in json.dumps(await me.command("chat", id=id))
        host.core.approvals.resolve(question.id, "approve", "operator:cli")
        await until(lambda: not host.busy)
        assert "approval resolve" not in json.dumps(await me.command("chat", id=id))

"""A turn that cannot list all of its tools searches for them."""

import json

import pytest

from keelson_mcp.contract.provider import Request
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.models import api
from keelson_mcp.features.models.feature import ModelsFeature
from tests.support.gateway import Says, bench, says
from tests.support.keelson import faulty
from tests.support.model import ScriptedModel, use_once

CALL, SEARCH = "mcp__host__call_tool", "mcp__host__search_tools"


def calls(name, arguments):
    return Says(calls=[(name, json.dumps(arguments))])


def many(count):
    rib = Rib("many")
    for n in range(count):

        @rib.tool(name=f"note{n}")
        async def note(ctx) -> str:
            return "noted"

    return rib


async def test_a_turn_with_too_many_tools_finds_and_calls_only_its_own(tmp_path):
    answers = (
        calls(SEARCH, {"query": "note77 mcp__lab__note", "limit": 50}),
        calls(CALL, {"name": "mcp__many__note77"}),
        calls(CALL, {"name": "mcp__lab__note"}),
        says("Done."),
    )
    async with bench(tmp_path, *answers, ribs=[many(128)], search={"model": False}) as b:
        reply = await b.turn(tools="mcp__many__*")
        listed = [tool["function"]["name"] for tool in b.server.bodies[0]["tools"]]
        assert listed == [SEARCH, CALL, "mcp__host__read_result"]
        assert "mcp__many__note77" in b.server.results[0] and "mcp__lab__" not in b.server.results[0]
        used = [(use.name, use.ok) for use in reply.tool_uses]
        assert used == [(SEARCH, True), ("mcp__many__note77", True), ("mcp__lab__note", False)]
        assert ("mcp__many__note77", "ok") in b.outcomes and not b.ran


async def test_a_turn_at_the_limit_lists_every_tool(tmp_path):
    async with bench(tmp_path, says("Done."), ribs=[many(127)]) as b:
        await b.turn(tools="mcp__many__*")
        assert len(b.server.bodies[0]["tools"]) == 128


def test_a_chat_fits_a_small_model(keelson):
    with ScriptedModel(use_once("host__call_tool", name="mcp__c__echo", arguments={"text": "ahoy"})) as model:
        local = {"base_url": f"{model.url}/v1", "model": "small", "protocol": "chat"}
        keelson.configure({id: faulty(id) for id in "abc"}, providers={"local": local})
        assert keelson.data("chat", "hi")["tools"] == [{"name": "mcp__c__echo", "ok": True}]
        assert len(json.dumps(model.turns[0].body)) < 8000


def test_a_chat_that_a_policy_keeps_from_searching_is_listed_everything(keelson):
    with ScriptedModel(use_once("c__echo", text="ahoy")) as model:
        local = {"base_url": f"{model.url}/v1", "model": "small", "protocol": "chat"}
        keelson.configure({"c": faulty("c")}, providers={"local": local}, policy={"deny": ["mcp__host__*"]})
        keelson.data("chat", "hi")
        listed = {tool["function"]["name"] for tool in model.turns[0].body["tools"]}
        assert {"mcp__c__echo", "mcp__mem__note"} <= listed and CALL not in listed


async def test_a_turn_with_hooks_and_too_many_tools_is_refused(tmp_path):
    async with bench(tmp_path, ribs=[many(128)]) as b:
        call = Call(api.TURN, {}, b.host.caller(b.folder))
        request = Request("Go.", call, allowed_tools=["mcp__many__*"], options={"hooks": {"PreToolUse": []}})
        with pytest.raises(Refusal, match="hooks would not see") as caught:
            await api.ask(b.host.core.executor, b.host.core.features[ModelsFeature].providers(), request)
        assert caught.value.code == "too_many_tools" and not b.server.bodies

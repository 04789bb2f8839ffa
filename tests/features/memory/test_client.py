"""Memory in workflows, chat and ribs."""

import json

import pytest

from keelson_mcp import Refusal, Rib
from keelson_mcp.testing import trial
from tests.support.workflow_runs import sh, statuses


def back(content, **keys):
    return {"writeback": {"type": "lesson", "summary": "Seen", "content": content, **keys}}


async def test_a_node_recalls_before_and_writes_after(memory, model):
    await memory.remember("Redis holds the sessions.")
    await memory.use("note", text="Staging is down.")
    options = back("$think.output", sourceRefs=[{"kind": "file", "uri": "cache.py"}], staleAfterDays=3)
    options["recall"] = {"query": "stores", "entities": {"topics": ["redis"]}, "limits": {"maxItems": 99}}
    node = {"id": "think", "prompt": "$memory.recall.items", "systemPrompt": "Be terse.", "memory": options}
    run = await memory.run(node | {"notebook": {"append": "Thought.", "section": "Runs"}}, provider="echo")
    assert run.status == "succeeded"
    (request,) = model.asked
    (item,) = json.loads(request.prompt)
    assert (item["standing"], item["text"]) == ("evidence", "Redis holds the sessions.")
    assert request.system.startswith("# Project notebook (evidence)")
    assert request.system.endswith('"Staging is down."\n\nBe terse.')
    (item,) = (await memory.host.memory.recall("dawn", cwd=memory.project))["items"]
    assert (item["text"], item["sources"]) == ("Seen\n\nThe cache is cold at dawn.", ["file cache.py"])
    assert item["actor"].startswith("workflow:")
    assert await memory.texts("") == ["Staging is down.", "Thought."]


async def test_only_always_writes_after_a_failure_and_a_fault_only_warns(memory):
    run = await memory.run(
        sh("a", "echo alpha; exit 1", memory=back("$a.output")),
        sh("b", "echo beta; exit 1", memory=back("$b.output", on="always")),
        sh("c", "seq 5000", memory=back("$c.output")),
    )
    assert statuses(run) == {"a": "failed", "b": "failed", "c": "succeeded"}
    assert await memory.texts("seen") == ["Seen\n\nbeta"]
    (warning,) = memory.events(run, "run_warning")
    assert "memory.writeback was skipped" in warning.data["text"]


async def test_chat_is_told_the_notebook_and_the_instructions_alone(memory, model):
    await memory.remember("Mere evidence.")
    await memory.use("note", text="Staging is down.")
    await memory.command("memory_reject", id=(await memory.use("note", text="A lie."))["id"])
    await memory.command("memory_promote", id=await memory.remember("Write British English.", scope="user"))
    await memory.command("chat_turn", text="Hello", provider="echo", tools=[])
    system = model.asked[0].system
    assert system.endswith('down."\n\n# Instructions that the user confirmed\n- "Write British English."')
    assert "Mere" not in system and "lie" not in system


@pytest.mark.parametrize("granted", [True, False])
async def test_a_rib_recalls_only_with_a_grant(granted):
    rib = Rib("diary")

    @rib.tool()
    async def reflect(ctx) -> list:
        await ctx.remember("The tide was high.")
        return await ctx.recall("tide")

    grant = "mcp__mem__*" if granted else "mcp__mem__remember"
    async with trial(rib, config=f'search.model = false\nribs.diary.may_call = ["{grant}"]') as host:
        if granted:
            assert [item["actor"] for item in await host.call("reflect")] == ["rib:diary"]
        else:
            with pytest.raises(Refusal, match="not granted mcp__mem__recall"):
                await host.call("reflect")

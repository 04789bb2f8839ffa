import asyncio

import pytest
from playwright.sync_api import expect, sync_playwright

from keelson_mcp import ProposedCall, Refusal, Rib, RibContext, Verdict
from keelson_mcp.contract.json import text_of
from keelson_mcp.contract.tool import Call
from keelson_mcp.tools.policy import approvals
from tests.support.policies import TOUCH, bench_in
from tests.support.programs import program
from tests.support.waiting import PATIENCE_S

ASK = {"decision": "ask", "tool": TOUCH}
STATUS = "mcp__host__status"
TOKEN = "ghp_" + "a1B2" * 9


async def test_an_approval_covers_those_arguments_once(bench):
    bench.configure(ASK | {"reason": "It writes."}, ASK)
    arguments = {"path": f"\u202e{TOKEN}"}
    call = asyncio.create_task(
        bench.host.core.executor.call(Call(TOUCH, arguments, bench.caller(), bench.channel))
    )
    question = await bench.asked()
    assert question["text"] == '"path": "\\u202e[REDACTED:github]"'
    assert question["reasons"] == ["It writes. (rule 1 in config.toml)", "rule 2 in config.toml"]
    arguments["path"] = "another"
    await bench.command("approval_resolve", id=question["id"], decision="approve")
    await call
    assert bench.touched == [f"\u202e{TOKEN}"]
    with pytest.raises(Refusal, match="No call waits"):
        await bench.command("approval_resolve", id=question["id"], decision="approve")
    again = asyncio.create_task(bench.call(path=f"\u202e{TOKEN}"))
    await bench.command(
        "approval_resolve", id=(await bench.asked())["id"], decision="reject", reason="not now"
    )
    with pytest.raises(Refusal, match=r"rejected by the user: not now\. Do without"):
        await again
    once = [("approval.asked", "client:claude-code"), ("approval.answered", "operator:cli")]
    assert bench.events() == once * 2
    assert TOKEN not in str(list(bench.host.core.ledger.db.execute("SELECT * FROM ledger")))


@pytest.mark.parametrize("tool", [TOUCH, "mcp__relay__on", "mcp__flow__step"])
async def test_the_first_caller_is_told_of_the_wait_and_its_timeout_is_paused(bench, tool):
    bench.configure(ASK)
    call = asyncio.create_task(bench.call(tool, path="x"))
    question = await bench.asked()
    await asyncio.sleep(0.6)  # Past the bounds of both ribs' tools.
    await bench.command("approval_resolve", id=question["id"], decision="approve")
    assert text_of(await call) == "touched"


async def test_a_question_expires_is_withdrawn_and_yields_to_a_new_deny(bench):
    bench.configure(ASK)
    call = asyncio.create_task(bench.call())
    await bench.asked()
    call.cancel()
    await asyncio.wait([call])
    call = asyncio.create_task(bench.call())
    question = await bench.asked()
    bench.configure({"decision": "deny"})
    await bench.command("approval_resolve", id=question["id"], decision="approve")
    with pytest.raises(Refusal, match="denied by rule 1"):
        await call
    bench.configure(ASK, policy={"ask_timeout": 0.01})
    assert "nobody approved it" in await bench.turn()
    ends = [name for name, _ in bench.events()[1::2]]
    assert ends == ["approval.withdrawn", "approval.answered", "approval.expired"]
    assert (bench.host.core.approvals.questions, bench.touched) == ([], [])


async def test_only_the_operator_settles_and_questions_are_bounded(bench, monkeypatch):
    bench.configure(ASK, ribs={"relay": {"may_call": ["*"]}})
    with pytest.raises(Refusal, match="too large to show"):
        await bench.call(path="x" * approvals.MAX_SHOWN_BYTES)
    monkeypatch.setattr(approvals, "MAX_PER_SESSION", 1)
    call = asyncio.create_task(bench.call())
    id = (await bench.asked())["id"]
    with pytest.raises(Refusal, match="already wait"):
        await bench.call()
    operator = bench.caller("operator:cli")
    for caller in (bench.caller(), operator.delegate("model", "m"), operator.delegate("rib", "relay")):
        for command in ("approval_resolve", "answers_approve", "approval_list", "approvals"):
            with pytest.raises(Refusal, match="Unknown tool"):
                await bench.host.core.executor.call(Call(f"mcp__host__{command}", {"id": id}, caller))
    bench.host.core.approvals.close()
    with pytest.raises(Refusal, match="host stopped"):
        await call


async def test_a_rib_policy_can_ask_and_its_deny_skips_the_approval(tmp_path):
    guard = Rib("guard")

    @guard.policy(tools=[TOUCH])
    async def careful(ctx: RibContext, call: ProposedCall) -> Verdict:
        return Verdict(call.arguments["path"], "Careful.")

    async with bench_in(tmp_path, guard) as bench:
        call = asyncio.create_task(bench.call(path="ask"))
        question = await bench.asked()
        assert question["reasons"] == ["Careful. (the policy careful of the rib guard)"]
        await bench.command("approval_resolve", id=question["id"], decision="approve")
        await call
        bench.configure(ASK)
        with pytest.raises(Refusal, match="Careful"):
            await bench.call(path="deny")
        assert len(bench.events()) == 2


def test_a_question_is_answered_by_form_command_and_page(keelson):
    ask = {"decision": "ask", "tool": STATUS}
    keelson.configure(policy={"rules": [ask | {"elicit": True}]})
    yes = {"action": "accept", "content": {"decision": "approve"}}
    wire = keelson.connect()
    wire.answer = lambda request: yes
    wire.call(STATUS)
    wire.answer = lambda request: {"action": "decline"}
    assert "rejected" in wire.refused(STATUS)
    stateless = keelson.connect(stateless=True)
    parked = stateless.result(STATUS)
    retry = {
        "requestState": parked["requestState"],
        "inputResponses": dict.fromkeys(parked["inputRequests"], yes),
    }
    done = stateless.request("tools/call", {"name": STATUS, "arguments": {}} | retry)
    assert done["content"] and not done.get("isError")

    keelson.configure(policy={"rules": [ask | {"elicit": True}, ask | {"reason": "<b>Why?</b>"}]})
    wire.answer = lambda request: yes  # It would approve, were it asked.
    first = wire.start(STATUS)
    [told] = wire.hear("progress")
    id = told["message"].split("approval resolve ")[1].split()[0]
    assert f"{id}  {STATUS}\n  caller    client:test" in keelson.run("approval", "list").stdout
    keelson.data("approval", "resolve", id, "--reject")
    assert wire.reply(first)["result"]["isError"]

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program("chromium")).new_page()
        page.goto(keelson.data("ui", "--no-open")["url"])
        page.get_by_role("navigation").get_by_role("link", name="Approvals").click()
        main, patience = page.get_by_role("main"), PATIENCE_S * 1000
        expect(main).to_contain_text("No call waits", timeout=patience)
        second = wire.start(STATUS)
        expect(main).to_contain_text("<b>Why?</b>", timeout=patience)
        main.get_by_role("button", name="Approve").click()
        page.get_by_role("dialog").get_by_role("button", name="Approve").click()
        assert not wire.reply(second)["result"].get("isError")

"""The ways by which something other than a person might take a run past an approval."""

from tests.support.features import runs_of
from tests.support.workflow_runs import ask, refusal, sh, statuses


async def test_no_program_answers_until_the_config_lets_it(bench):
    run = await bench.run(ask("a"), mutates_checkout=False)
    await bench.restart()
    for kind in ("client", "embedder", "rib", "model", "workflow"):
        call = bench.call(kind=kind, origins=("operator:cli",))
        assert refusal(runs_of(bench.host).respond, run.id, call, "approve") == "needs_person"
    node = {"id": "n", "tool": "mcp__workflow__respond", "with": {"id": run.id, "decision": "approve"}}
    assert (await bench.run(node, agents_may_answer=True)).code == "needs_person"
    (bench.home / "config.toml").write_text("[workflows]\nagents_may_answer = true\n")
    await bench.restart()
    assert (await bench.run(node)).status == (await bench.settled(run)).status == "succeeded"


async def test_a_rejection_is_asked_again_and_a_plain_failure_is_not(bench):
    run = await bench.run(ask("a"), sh("do", "test -e ready", "a"))
    run = await bench.resume(await bench.answer(run, "reject"))
    assert statuses(run) == {"a": "paused", "do": "pending"}
    assert (await bench.answer(run)).status == "failed"
    (bench.project / "ready").touch()
    assert (await bench.resume(run)).status == "succeeded"


async def test_an_agent_does_not_resume_a_run_that_was_cancelled_after_an_approval(bench):
    run = await bench.answer(await bench.run(ask("a"), {"id": "do", "cancel": "No.", "depends_on": ["a"]}))
    assert refusal(runs_of(bench.host).resume, run.id, bench.call()) == "needs_person"
    assert runs_of(bench.host).resume(run.id, bench.call(kind="operator")).status == "running"


async def test_another_plan_needs_another_approval(bench):
    plan = sh("plan", "cp wanted plan", always_run=True)
    (bench.project / "wanted").write_text("A")
    run = await bench.answer(await bench.run(plan, ask("a", "plan"), sh("do", "cat plan >> log; false", "a")))
    (bench.project / "wanted").write_text("B")
    run = await bench.settled(runs_of(bench.host).resume(run.id, bench.call(kind="operator")))
    assert (statuses(run)["a"], bench.words()) == ("paused", ["A"])

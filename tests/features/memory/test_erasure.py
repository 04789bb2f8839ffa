"""`forget` reaches the copies that other calls and runs hold."""

import json

import pytest

from keelson_mcp.contract.json import encode, text_result
from keelson_mcp.features.memory.text_copies import Passage
from tests.support.workflow_runs import ask, outputs, sh, until

TEXT = 'The "quokkazilla" launch is in Zürich.\nNobody outside may hear of the wombatron.'


async def test_other_calls_lose_their_preview_and_unrelated_ones_keep_it(memory):
    id, ledger = await memory.remember(TEXT), memory.host.core.ledger
    payloads = [f"I read: {TEXT}", json.dumps({"said": TEXT}), "x" * 1970 + TEXT, "The launch is unrelated."]
    for payload in payloads:
        ledger.event("copy", actor="client:b", project="/other", trace="other", payload=encode([payload]))
    await memory.command("memory_erase", id=id)
    kept = ledger.db.execute("SELECT preview FROM ledger WHERE name = 'copy' AND preview NOT NULL").fetchall()
    assert kept == [('["The launch is unrelated."]',)]
    assert memory.holding("quokkazil") == memory.holding("wombatron") == []
    assert (await memory.host.verify_ledger())["erased_previews"] >= 3


@pytest.mark.parametrize("text", ['{"content":[{"type":"text","text":"', "all is well", "-" * 30])
def test_neither_syntax_nor_common_words_mark_a_copy(text):
    assert not Passage([text]).is_in_preview(encode(text_result(f"all is well {'-' * 30}")).decode())


async def test_a_run_loses_the_text_and_no_node_is_given_what_is_left(memory):
    id = await memory.remember(TEXT)
    recall = {"id": "a", "tool": "mcp__mem__recall", "with": {"query": "launch"}}
    copy = sh("b", 'echo "kept $KEELSON_ARGUMENTS" | tee "$ARTIFACTS_DIR/report" /dev/stderr', "a")
    name = memory.save(recall, copy, ask("c", "b", message="$b.output"), sh("d", "touch ran", "c"))
    run = await memory.settled(memory.start(name, arguments=TEXT))
    assert (run.status, run.error) == ("paused", None)
    assert (await memory.command("memory_erase", id=id))["erased_runs"] == 1
    assert memory.holding("quokkazil") == memory.holding("wombatron") == []
    assert (memory.home / "runs" / run.id / "artifacts/report").read_text() == "kept [forgotten]\n"
    run = await memory.answer(run)
    assert (run.code, outputs(run)["b"]) == ("value_forgotten", "kept [forgotten]\n")
    assert not (memory.project / "ran").exists()


async def test_the_items_of_a_fan_out_lose_the_text(memory):
    id = await memory.remember(TEXT)
    name = memory.save(sh("a", 'echo "$KEELSON_ITEM" | tee /dev/stderr; false', for_each="$ARGUMENTS"))
    run = await memory.settled(memory.start(name, arguments=TEXT))
    assert "wombatron" in run.listed_items[1].value
    await memory.command("memory_erase", id=id)
    assert memory.holding("quokkazil") == memory.holding("wombatron") == []


async def test_a_run_that_is_at_work_with_it_is_named(memory):
    id = await memory.remember(TEXT)
    run = memory.start(
        memory.save(sh("a", "touch began; until [ -e go ]; do sleep 0.02; done")), arguments=TEXT
    )
    await until((memory.project / "began").exists)
    refusal = await memory.refusal(memory.command("memory_erase", id=id))
    assert refusal.code == "run_busy" and run.id in refusal.message
    (memory.project / "go").touch()
    await memory.settled(run)
    await memory.command("memory_erase", id=id)
    assert memory.holding("quokkazil") == []

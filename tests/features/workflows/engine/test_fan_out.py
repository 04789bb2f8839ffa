"""`for_each`, in an embedded host and in one that is killed."""

import asyncio
import json
import sys
from collections import Counter

from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.features.workflows.api import reports
from keelson_mcp.features.workflows.engine import fan_out, item_store, store
from keelson_mcp.tools.redaction.masks import MASK
from tests.features.workflows.engine.test_recovery import HOST
from tests.features.workflows.engine.test_secret_values import SECRET
from tests.support.features import runs_of
from tests.support.workflow_runs import ask, outputs, refusal, sh, statuses, until

LOG = 'echo "$KEELSON_ITEM" >> log; '


def each(source, **keys):
    return sh("each", source, "list", for_each="$list.output", **keys)


def array(run, id="each"):
    return json.loads(outputs(run)[id])


async def test_items_are_values_and_outputs_keep_their_order(bench):
    values = ["$(touch ran)", "$item $list.output", "é\n'", {"a": [1]}, "1.10", "x" * 200_000]
    (bench.project / "list").write_text(json.dumps(values))
    last_first = "case $KEELSON_ITEM in x*) touch go;; esac; until [ -e go ]; do sleep .01; done; "
    echo = each(last_first + 'cat "$KEELSON_ITEM_FILE"', max_parallel=6)
    run = await bench.run(sh("list", "cat list"), echo)
    assert array(run) == values and not (bench.project / "ran").exists()


async def test_max_parallel_limits_the_items_that_run(bench):
    run = await bench.run(sh("list", "seq 9"), each("true", max_parallel=2))
    running, most = 0, 0
    for event in runs_of(bench.host).events(run.id, bench.call().caller):
        if (event.node or "").startswith("each["):
            running += {"node_started": 1, "node_done": -1}.get(event.type, 0)
            most = max(most, running)
    assert most == 2


async def test_an_empty_list_succeeds_and_a_bad_one_fails_the_node(bench):
    run = await bench.run(sh("list", "echo"), each("false"), sh("after", "true", "each"))
    assert (run.status, array(run), statuses(run)["after"]) == ("succeeded", [], "succeeded")
    run = await bench.run(sh("list", "seq 10001"), each(LOG), sh("after", "true", "each"))
    assert (run.code, statuses(run)["after"], bench.words()) == ("too_many_items", "skipped", [])


async def test_outputs_over_the_limit_stop_the_items(bench, monkeypatch):
    monkeypatch.setattr(fan_out, "MAX_OUTPUT", 5)
    run = await bench.run(sh("list", "seq 9"), each(LOG + "echo abc", max_parallel=1))
    assert (run.code, bench.words()) == ("output_too_large", ["1", "2"])


async def test_a_resume_repeats_only_failed_items(bench):
    source = LOG + '[ "$KEELSON_ITEM" != b -o -e fixed ] && echo "$KEELSON_ITEM"'
    run = await bench.run(sh("list", r"printf 'a\r\n\r\nb\n c'"), each(source))
    assert (run.status, array(run)) == ("failed", ["a", None, " c"])
    shown = reports.for_model(run)["structuredContent"]["nodes"][1]
    assert shown["items"] == "2/3 succeeded, 1 failed"
    assert [(item["id"], item["item"]) for item in shown["failed_items"]] == [("each[1]", "b")]
    (bench.project / "fixed").touch()
    await bench.restart()
    assert array(await bench.resume(run)) == ["a", "b", " c"]
    assert Counter(bench.words()) == {"a": 1, "b": 2, "c": 1}


async def test_items_go_when_their_list_is_made_again(bench):
    (bench.project / "list").write_text("a\nbad\n")
    source = '[ "$KEELSON_ITEM" != bad ] && echo "$KEELSON_ITEM"'
    run = await bench.run(sh("list", "cat list", always_run=True), each(source))
    (bench.project / "list").write_text("x\ny\nz\n")
    assert array(await bench.resume(run)) == ["x", "y", "z"]


async def test_items_go_when_their_node_is_edited_or_removed(bench):
    old = sh("old", "true", for_each=[1])
    run = await bench.run(old, sh("list", "seq 2"), each('[ "$KEELSON_ITEM" = 1 ] && echo a'), name="flow")
    bench.save(sh("list", "seq 2"), each("echo b"), name="flow")
    assert array(await bench.resume(run)) == ["b", "b"]
    assert bench.host.core.db.execute("SELECT DISTINCT node FROM run_items").fetchall() == [("each",)]


async def test_each_round_has_its_own_items(bench):
    nodes = sh("list", "seq $converge.round"), each(LOG + "[ $converge.round = 2 ]", max_parallel=1)
    run = await bench.run(*nodes, converge={"gate": "each", "max_rounds": 2})
    assert (run.status, bench.words()) == ("succeeded", ["1", "1", "2"])


async def test_when_and_retry_apply_to_each_item(bench):
    source = LOG + "[ -e seen ] || { touch seen; exit 1; }; echo ok"
    retry = {"max_attempts": 1, "delay_ms": 1000, "on_error": "all"}
    items = each(source, when="$item > '1'", retry=retry, max_parallel=1)
    never = sh("never", LOG, "list", for_each=[7], when="$list.output == ''")
    run = await bench.run(sh("list", "seq 3"), items, never)
    assert (array(run), bench.words()) == ([None, "ok", "ok"], ["2", "2", "3"])
    assert statuses(run)["never"] == "skipped"


async def test_each_item_is_approved_by_itself_across_restarts(bench):
    people = [{"name": name} for name in "abc"]
    run = await bench.run(ask("each", message="$item.name?") | {"for_each": people, "max_parallel": 2})
    assert sorted((p.node, p.message) for p in run.pauses) == [("each[0]", "a?"), ("each[1]", "b?")]
    assert statuses(run) == {"each": "paused"}
    await bench.restart()
    run = await bench.answer(run, text="B", node="each[1]")
    run = await bench.answer(run, "reject", node="each[0]")
    run = await bench.answer(run, text="C", node="each")
    assert (run.code, array(run)) == ("rejected", [None, "B", "C"])
    run = await bench.resume(run)
    assert [pause.message for pause in run.pauses] == ["a?"]
    await runs_of(bench.host).cancel(run.id, bench.call())
    assert refusal(runs_of(bench.host).resume, run.id, bench.call(kind="client")) == "needs_person"


async def test_a_cancelled_run_keeps_its_finished_items(bench):
    source = LOG + '[ "$KEELSON_ITEM" = 1 -o -e go ] || sleep 60'
    run = bench.start(bench.save(sh("list", "seq 3"), each(source, max_parallel=1)))
    await until(lambda: len(bench.words()) == 2)
    run = await runs_of(bench.host).cancel(run.id, bench.call())
    assert run.nodes[1].items.counts == {"succeeded": 1, "cancelled": 1, "pending": 1}
    (bench.project / "go").touch()
    assert (await bench.resume(run)).status == "succeeded"
    assert bench.words() == ["1", "2", "2", "3"]


async def test_a_secret_in_an_item_is_not_stored_and_outlasts_a_restart(bench):
    bench.host.core.vault.hold(SECRET)
    values = [SECRET, f"key={json.dumps(SECRET)}", "last"]
    (bench.project / "list").write_text("\n".join(values))
    echo = each('[ "$KEELSON_ITEM" != last -o -e go ] && echo "$KEELSON_ITEM"')
    run = await bench.run(
        sh("list", "cat list"), echo, sh("c", 'echo "$KEELSON_NODE_each_OUTPUT" > seen', "each")
    )
    assert array(run) == [MASK, f'key="{MASK}"', None]
    await bench.stop()
    assert not [
        path for path in bench.home.rglob("*") if path.is_file() and b"decoy-3f9a" in path.read_bytes()
    ]
    await bench.restart()
    bench.host.core.vault.hold(SECRET)
    (bench.project / "go").touch()
    await bench.resume(run)
    assert json.loads((bench.project / "seen").read_text()) == values


async def test_a_pruned_run_takes_its_items_along(bench, monkeypatch):
    monkeypatch.setattr(store, "KEPT_PER_PROJECT", 1)
    for count in (3, 2):
        await bench.run(sh("list", f"seq {count}"), each("true"))
    assert bench.host.core.db.execute("SELECT count(*) FROM run_items").get == 2


async def test_a_thousand_items_survive_a_kill(bench):
    bench.save(sh("list", "seq 1000"), each(LOG + 'echo "$KEELSON_ITEM"'), name="flow")
    await bench.stop()
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOST, str(bench.home), str(bench.project), "1", stdout=-1
    )
    finished = set()
    try:
        async with asyncio.timeout(120):
            while len(finished) < 500:
                id, type, node = (await host.stdout.readline()).decode().split()
                if type == "node_done" and node != "list":
                    finished.add(str(int(node[len("each[") : -1]) + 1))
    finally:
        host.kill()
        await host.communicate()
    await bench.restart()
    run = runs_of(bench.host).get(id, bench.call().caller)
    cut_off = {item.value for item in run.listed_items}
    assert run.code == "interrupted" and len(cut_off) <= 4 and not cut_off & finished
    assert array(await bench.resume(run)) == [str(n) for n in range(1, 1001)]
    ran = Counter(bench.words())
    assert len(ran) == 1000 and {item for item, count in ran.items() if count > 1} <= cut_off


async def test_an_answer_reads_no_more_items_in_a_long_list(bench, monkeypatch):
    decoded, read = [], item_store.decode
    monkeypatch.setattr(item_store, "decode", lambda body: decoded.append(body) or read(body))
    counts = []
    for length in (10, 300):
        node = ask("each") | {"for_each": list(range(length)), "max_parallel": 2}
        run = await bench.run(node, mutates_checkout=False)
        decoded.clear()
        for index in range(5):
            run = await bench.answer(run, node=f"each[{index}]")
        assert run.nodes[0].items.counts["succeeded"] == 5
        counts.append(len(decoded))
    assert counts[0] == counts[1]


async def test_a_paused_fan_out_is_not_continued_with_a_text_that_was_erased(bench):
    text = "The harbour code is written under the third stair."
    run = await bench.run(ask("each") | {"for_each": [1, 2], "max_parallel": 1})
    run = await bench.answer(run, text=text)
    assert await runs_of(bench.host).erase(Passage([text]), ()) == 1
    run = await bench.answer(run)
    assert run.over and text not in str(run)

import asyncio
import json
from dataclasses import replace

import pytest

from keelson_mcp.contract.json import text_result
from keelson_mcp.contract.provider import Finished, Text
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Bounds, Listing, Spec
from keelson_mcp.features.models.stub import Stub
from keelson_mcp.features.workflows.engine import journal, store
from keelson_mcp.features.workflows.engine.attempt import retry_delay
from keelson_mcp.features.workflows.format.node_options import Retry
from tests.support.features import runs_of
from tests.support.waiting import is_running
from tests.support.workflow_runs import ask, outputs, refusal, sh, statuses, until


class Starter:
    """The tool `mcp__starter__go`, which starts a workflow and waits for it."""

    id = "starter"
    spec = Spec("mcp__starter__go", {"name": "go"}, frozenset({"write"}), Bounds())

    def __init__(self, bench):
        self.bench, self.started, self.released = bench, [], []
        bench.host.core.registry.add(self)

    async def run(self, call):
        self.started.append(self.bench.start(call.arguments["name"], call))
        run = await self.bench.settled(self.started[-1])
        return text_result(run.error or run.status) | {"isError": run.status == "failed"}

    def listing(self, caller):
        return Listing({self.spec.name: self})

    async def load(self, caller):
        return self.listing(caller)

    def release(self, caller):
        self.released.append(caller.session_key)


def go(name):
    return {"id": "go", "tool": "mcp__starter__go", "with": {"name": name}}


async def test_typed_inputs_come_in_as_text_and_go_out_typed(bench):
    name = bench.save(
        sh("double", "echo $((KEELSON_INPUTS_n * KEELSON_INPUTS_by))"),
        sh("big", "true", "double", when="$double.output > '100'"),
        inputs={"n": {"type": "integer"}, "by": {"type": "integer", "default": 2}},
        returns={"answer": {"type": "integer", "value": "$double.output"}, "asked": "$ARGUMENTS"},
    )
    run = await bench.settled(bench.start(name, inputs={"n": "21"}, arguments="why"))
    assert (run.status, run.result) == ("succeeded", {"answer": 42, "asked": "why"})
    assert statuses(run) == {"double": "succeeded", "big": "skipped"}
    assert refusal(bench.start, name, inputs={"n": "many"}) == "bad_arguments"
    assert [listed.id for listed in runs_of(bench.host).list(bench.call().caller)] == [run.id]


async def test_a_node_does_not_wait_for_the_rest_of_its_layer(bench):
    slow = sh("slow", "until [ -e done ]; do sleep 0.01; done", timeout=30_000)
    run = await bench.run(slow, sh("first", "true"), sh("second", "touch done", "first"))
    assert run.status == "succeeded"


async def test_a_failure_keeps_its_output_and_stops_no_other_branch(bench):
    run = await bench.run(sh("bad", "echo half; exit 3"), sh("next", "true", "bad"), sh("other", "true"))
    assert statuses(run) == {"bad": "failed", "next": "skipped", "other": "succeeded"}
    assert (run.status, outputs(run)["bad"]) == ("failed", "half\n") and "bad" in run.error


async def test_a_retry_is_a_further_attempt(bench):
    flaky = "[ -e tried ] || { touch tried; echo 'rate limit' >&2; exit 1; }"
    run = await bench.run(sh("a", flaky, retry={"max_attempts": 1, "delay_ms": 1000}))
    assert (run.status, run.nodes[0].attempts) == ("succeeded", 2)


@pytest.mark.parametrize(
    ("on_error", "attempts", "code", "message", "delay"),
    [
        ("transient", 1, "exit_status", "HTTP 503", 3),
        ("transient", 2, "timeout", "too slow", 6),
        ("transient", 3, "timeout", "too slow", None),
        ("transient", 1, "exit_status", "line 14290 is wrong", None),
        ("all", 1, "exit_status", "wrong", 3),
        ("all", 1, "exit_status", "Aborted", 3),
        ("transient", 1, "exit_status", "Connection aborted.", 3),
        ("all", 1, "output_schema", "timeout is required", None),
    ],
)
def test_what_is_retried(on_error, attempts, code, message, delay):
    assert retry_delay(Retry(max_attempts=2, on_error=on_error), attempts, Refusal(code, message)) == delay


async def test_converge_repeats_the_gate_and_its_ancestors_before_the_rest(bench):
    run = await bench.run(
        sh("rest", "echo rest >> log"),
        sh("fix", "echo fix$converge.round >> log"),
        sh("gate", "[ $converge.round = 2 ]", "fix"),
        converge={"gate": "gate", "max_rounds": 3},
    )
    assert (run.status, run.round, bench.words()) == ("succeeded", 2, ["fix1", "fix2", "rest"])


@pytest.mark.parametrize(("decision", "rest"), [("approve", "succeeded"), ("reject", "skipped")])
async def test_an_exhausted_gate_can_ask_across_a_restart(bench, decision, rest):
    run = await bench.run(
        sh("fix", "false"),
        sh("gate", "true", "fix"),
        sh("rest", 'printf %s "$KEELSON_NODE_gate_OUTPUT"', "gate"),
        converge={"gate": "gate", "max_rounds": 2, "on_exhaust": "approval"},
    )
    assert [pause.node for pause in run.pauses] == ["gate__converge_exhaust"]
    await bench.restart()
    run = await bench.answer(run, decision, "so be it")
    assert (statuses(run)["fix"], statuses(run)["rest"]) == ("failed", rest)
    expected = ("succeeded", "so be it") if decision == "approve" else ("failed", "")
    assert (run.status, outputs(run)["rest"]) == expected


async def test_several_pauses_are_answered_one_by_one_and_once(bench):
    run = await bench.run(ask("a"), ask("b"), sh("other", "true"), sh("end", "true", "a", "b"))
    runs, (first, _) = runs_of(bench.host), run.pauses
    assert (run.status, statuses(run)["other"]) == ("paused", "succeeded")
    assert refusal(runs.respond, run.id, bench.call(), "approve") == "bad_arguments"
    runs.respond(run.id[:6], bench.call(), "approve", "yes", pause_id=first.pause_id, answered_by="human:ada")
    assert refusal(runs.respond, run.id, bench.call(), "reject", pause_id=first.pause_id) == "stale_answer"
    run = await bench.answer(run, text="also", node="b")
    assert (run.status, outputs(run)) == ("succeeded", {"a": "yes", "b": "also", "other": "", "end": ""})
    assert refusal(runs.respond, run.id, bench.call(), "approve") == "not_paused"
    answerers = ["human:ada", "operator:python"]
    assert [event.data["answered_by"] for event in bench.events(run, "approval_resolved")] == answerers
    query = "SELECT actor FROM ledger WHERE name = 'workflow.answered' AND trace = ?"
    assert bench.host.core.ledger.db.execute(query, (run.trace,)).get == answerers


async def test_an_answer_is_never_lost_whenever_it_comes(bench):
    name = bench.save(ask("a"), sh("b", "true", "a"))
    for turns in range(6):
        run = bench.start(name)
        asked = asyncio.Event()
        with runs_of(bench.host).subscribed(
            lambda e, asked=asked: e.type == "approval_awaiting" and asked.set()
        ):
            await asked.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        assert (await bench.answer(run)).status == "succeeded"


async def test_a_run_keeps_its_definition_commands_lock_and_trace_across_a_restart(bench):
    (bench.home / "commands").mkdir()
    (command := bench.home / "commands" / "say.md").write_text("As it was.")
    name = bench.save(ask("a"), {"id": "say", "command": "say", "depends_on": ["a"]}, provider="stub")
    run = await bench.settled(bench.start(name, replace(bench.call(), trace="t" * 32, intent=1)))
    command.write_text("Edited.")
    bench.save(sh("new", "true"), name=name)
    await bench.restart()
    assert refusal(bench.start, name) == "project_locked"
    assert outputs(await bench.answer(run)) == {"a": "", "say": "As it was."}
    query = "SELECT DISTINCT trace, parent, actor FROM ledger WHERE name LIKE 'mcp__workflow__node/%'"
    assert bench.host.core.ledger.db.execute(query).fetchall() == [("t" * 32, 1, f"workflow:{name}")]


async def test_shared_locks_admit_each_other_only(bench):
    shared = bench.save(ask("a"), locking="shared")
    held = [await bench.settled(bench.start(shared)) for _ in range(2)]
    assert (await bench.run(sh("a", "true"), mutates_checkout=False)).status == "succeeded"
    assert refusal(bench.start, exclusive := bench.save(sh("a", "true"))) == "project_locked"
    for run in held:
        assert (await runs_of(bench.host).cancel(run.id, bench.call())).status == "cancelled"
    assert (await bench.settled(bench.start(exclusive))).status == "succeeded"


async def test_resume_reuses_what_succeeded(bench):
    run = await bench.run(
        sh("once", 'echo once >> log; echo kept > "$ARTIFACTS_DIR/note"'),
        sh("setup", "echo setup >> log", "once", always_run=True),
        sh("last", 'echo last >> log; [ -e fixed ] && cat "$ARTIFACTS_DIR/note"', "setup"),
    )
    (bench.project / "fixed").touch()
    run = await bench.resume(run)
    assert (run.status, run.error, outputs(run)["last"]) == ("succeeded", None, "kept\n")
    assert bench.words() == ["once", "setup", "last", "setup", "last"]
    assert refusal(runs_of(bench.host).resume, run.id, bench.call()) == "not_resumable"


async def test_a_stop_during_a_pause_runs_again_only_what_has_a_retry(bench):
    wait = "echo {} >> log; [ -e go ] || sleep 60"
    retried = sh("retried", wait.format("retried"), retry={"max_attempts": 1})
    run = bench.start(bench.save(ask("a"), sh("plain", wait.format("plain")), retried))
    await until(lambda: len(bench.words()) == 2)
    await bench.restart()
    (bench.project / "go").touch()
    assert runs_of(bench.host).get(run.id, bench.call().caller).status == "paused"
    run = await bench.answer(run)
    assert (run.code, sorted(bench.words())) == ("interrupted", ["plain", "retried", "retried"])


async def test_cancel_ends_the_processes_and_the_runs_that_it_started(bench):
    starter = Starter(bench)
    sleeper = sh("sleep", "sleep 60 & echo $$ $! >> log; wait")
    run = bench.start(bench.save(sleeper, go(bench.save(sleeper)), ask("a"), sh("z", "true", "sleep")))
    await until(lambda: len(bench.words()) == 4)
    assert bench.host.busy

    run = await runs_of(bench.host).cancel(run.id, bench.call())

    assert statuses(run) == {"sleep": "cancelled", "go": "cancelled", "a": "cancelled", "z": "skipped"}
    child = runs_of(bench.host).get(starter.started[0].id, bench.call().caller)
    assert (run.status, run.pauses, child.status, child.parent) == ("cancelled", (), "cancelled", run.id)
    assert not any(map(is_running, bench.words())) and not bench.host.busy
    assert {owner.run for owner in starter.released} == {run.id, child.id}
    assert (await bench.run(sh("a", "true"))).status == "succeeded"


async def test_a_run_can_be_cancelled_before_it_starts_or_by_a_node(bench):
    run = bench.start(bench.save(sh("a", "echo a >> log")))
    assert (await runs_of(bench.host).cancel(run.id, bench.call())).status == "cancelled"
    assert not bench.words() and (await bench.resume(run)).status == "succeeded"
    run = await bench.run(sh("slow", "sleep 60"), {"id": "stop", "cancel": "Not today."})
    assert (run.status, run.error) == ("cancelled", "Not today.")
    assert statuses(run) == {"slow": "cancelled", "stop": "failed"}


async def test_recursion_is_bounded(bench):
    starter = Starter(bench)
    run = await bench.run(go("again"), name="again")
    assert run.status == "failed" and len(starter.started) == 8
    assert (await bench.settled(starter.started[-1])).code == "too_deep"


async def test_policies_check_a_shell_node(bench):
    (bench.home / "config.toml").write_text('[policy]\ndeny = ["mcp__workflow__node/*/b"]\n')
    await bench.restart()
    run = await bench.run(sh("a", "echo a >> log"), sh("b", "echo b >> log"))
    assert (run.code, bench.words()) == ("denied", ["a"])


async def test_a_run_is_seen_in_its_project_and_by_the_operator(bench, tmp_path):
    run, runs = await bench.run(ask("a")), runs_of(bench.host)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    stranger, operator = bench.call(elsewhere), bench.call(elsewhere, kind="operator")
    assert not runs.list(stranger.caller, everywhere=True)
    assert refusal(runs.get, run.id, stranger.caller) == "unknown_run"
    assert refusal(runs.respond, run.id, stranger, "approve") == "unknown_run"
    assert runs.list(operator.caller, everywhere=True) == [replace(run, nodes=())]
    assert runs.get(run.id, operator.caller) == run


async def test_no_held_secret_is_stored(bench):
    bench.host.core.vault.hold("hunter2-hunter2")
    split = "printf hunter2-; sleep 0.05; echo hunter2; echo hunter2-hunter2 | cat >&2"
    (bench.project / "leak.sh").write_text(split)
    name = bench.save(sh("leak", "sh leak.sh"), ask("a", "leak", message="$leak.output $ARGUMENTS"))
    run = await bench.settled(bench.start(name, arguments="hunter2-hunter2"))
    run = await bench.answer(run, text="hunter2-hunter2")
    assert outputs(run) == {"leak": "[REDACTED]\n", "a": "[REDACTED]"}
    await bench.stop()
    assert not any(b"hunter2" in path.read_bytes() for path in bench.home.glob("host.db*"))


async def test_a_stream_that_splits_a_secret_is_masked_and_a_session_is_handed_on(bench):
    sessions = []

    class Halting(Stub):
        id = "halting"

        async def stream(self, turn):
            sessions.append(turn.request.session)
            for piece in ("one hunter2-", "hunter2\ntwo hun", "ter2-hunter2"):
                yield Text(piece)
            yield Finished("done", f"s{len(sessions)}")

    bench.providers.append(Halting())
    await bench.restart()
    bench.host.core.vault.hold("hunter2-hunter2")
    shared = {"id": "c", "prompt": "Go on.", "context": "shared", "depends_on": ["b"]}
    run = await bench.run({"id": "a", "prompt": "Hello."}, sh("b", "true", "a"), shared)
    chunks = [event.data["text"] for event in bench.events(run, "node_chunk") if event.node == "a"]
    assert (chunks, sessions) == (["one [REDACTED]\n", "two [REDACTED]"], [None, "s1"])


async def test_events_and_old_runs_are_bounded(bench, monkeypatch):
    monkeypatch.setattr(journal, "MAX_STREAMED", 10_000)
    monkeypatch.setattr(store, "KEPT_PER_PROJECT", 2)
    paused = await bench.run(ask("a"), mutates_checkout=False)
    old = await bench.run(sh("a", "seq 900; seq 900 >&2; false"))
    lines = [event.data["text"] for event in bench.events(old, "node_log")]
    assert lines[-1] == "900" and len(lines) < 100 and bench.events(old, "run_started")
    assert outputs(old)["a"].split() == [str(n + 1) for n in range(900)]
    newer = [await bench.run(sh("a", "true")) for _ in range(2)]
    kept = runs_of(bench.host).list(bench.call().caller)
    assert [run.id for run in kept] == [newer[1].id, newer[0].id, paused.id]
    await until(lambda: not (bench.home / old.artifacts).exists())


async def test_a_busy_project_does_not_evict_the_runs_of_another(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "KEPT_IN_ALL", 3)
    monkeypatch.setattr("keelson_mcp.database.project_quota.FLOOR_COUNT", 1)
    name, only = bench.save({"id": "a", "cancel": "No."}), await bench.run(sh("a", "true"))
    (busy := tmp_path / "busy").mkdir()
    for _ in range(4):
        await bench.settled(bench.start(name, bench.call(busy)))
    assert [run.id for run in runs_of(bench.host).list(bench.call().caller)] == [only.id]
    assert len(runs_of(bench.host).list(bench.call(busy).caller)) == 2


@pytest.mark.parametrize("isolated", [False, True])
async def test_a_run_from_a_linked_worktree(bench, tmp_path, isolated):
    bench.git("init", "-q")
    bench.git("commit", "--allow-empty", "-m", "first")
    bench.git("worktree", "add", "-b", "side", linked := tmp_path / "linked")
    commit = "git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m made"
    nodes = ask("a"), sh("commit", f"{commit} && git branch --show-current", "a")
    name = bench.save(*nodes, worktree={"enabled": isolated})
    run = await bench.settled(bench.start(name, bench.call(linked)))
    await bench.restart()
    run = await bench.answer(run)  # From the main checkout, which is the same project.
    branch = f"keelson/{name}/{run.id[:8]}" if isolated else "side"
    assert (run.error, outputs(run)["commit"]) == (None, f"{branch}\n")
    assert bench.git("log", "--format=%s", branch).stdout.split() == ["made", "first"]


async def test_a_run_stored_by_an_older_host_continues(bench):
    run = await bench.run(ask("a"), sh("b", "echo b", "a"))
    older = "CAST(json_set(CAST(body AS TEXT), '$.worktree', NULL) AS BLOB)"
    bench.host.core.ledger.db.execute(f"UPDATE run_origins SET body = {older}")
    assert outputs(await bench.answer(run))["b"] == "b\n"


async def test_the_engine_state_is_stored_under_its_released_keys(bench):
    run = await bench.run(ask("a"))
    stored = json.loads(bench.host.core.db.execute("SELECT keeping FROM runs").get)
    assert set(stored) >= {"root", "lock", "site", "left", "succeeded", "states", "callers", "withheld"}
    assert stored["site"]["checkout"] == str(bench.project)
    assert stored["states"] == {run.pauses[0].pause_id: {"reworks": 0}}


async def test_a_worktree_that_cannot_be_made_fails_the_run(bench):
    bench.git("init", "-q")
    run = await bench.run(sh("a", "echo a >> log"), worktree={"enabled": True, "branch": "no..good"})
    assert (run.status, statuses(run), bench.words()) == ("failed", {"a": "pending"}, [])


async def test_a_node_reads_no_output_that_it_does_not_wait_for(bench):
    (bench.home / "commands").mkdir()
    (bench.home / "commands" / "say.md").write_text("[$early.output] [$sibling.output]")
    say = {"id": "say", "command": "say", "depends_on": ["a"], "provider": "stub"}
    run = await bench.run(sh("early", "printf 1"), sh("sibling", "printf 2", "early"), ask("a"), say)
    run = await bench.answer(run)
    assert outputs(run)["say"] == "[1] []"
    [warning] = run.warnings
    assert "say.md:1" in warning and "sibling" in warning


async def test_stdout_is_streamed_and_masked_while_a_node_runs(bench):
    (bench.home / "config.toml").write_text('[workflows]\nenv = { API_KEY = "hunter2-hunter2" }\n')
    await bench.restart()
    slow = "printf 'one\\nhunter2-'; until [ -e go ]; do sleep 0.02; done; printf hunter2"
    run = bench.start(bench.save(sh("a", slow)))
    await until(lambda: bench.events(run, "node_chunk"))
    (bench.project / "go").touch()
    await bench.settled(run)
    assert [event.data["text"] for event in bench.events(run, "node_chunk")] == ["one\n", "[REDACTED]"]


async def test_a_refusal_about_a_grant_names_the_workflow(bench):
    (bench.home / "config.toml").write_text('[workflows]\nenv = { A = "${env:SURELY_UNSET}" }\n')
    await bench.restart()
    assert (await bench.run(sh("a", "true"), name="w")).error.startswith("The workflow w needs")

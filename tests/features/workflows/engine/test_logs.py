"""What attempts printed: how it is kept, bounded, masked and read."""

import os
import signal
import subprocess
from itertools import takewhile

from keelson_mcp.features.memory.text_copies import Passage
from keelson_mcp.features.workflows.api import log_pages
from keelson_mcp.features.workflows.engine import logs, store
from tests.support.features import runs_of
from tests.support.waiting import eventually, is_running
from tests.support.workflow_files import bash, held, save
from tests.support.workflow_runs import ask, refusal, sh, until

TOKEN = "ghp_" + "a1B2c3D4e5F6" * 3


def printed(bench, run, node=""):
    stored = runs_of(bench.host).logs(run, node)
    return [(log.attempt, log.status, log.read(0, 2**30)[0]) for log in stored]


async def test_every_attempt_is_kept_whole_across_retries_and_resumes(bench):
    flaky = r"echo x >> log; seq 3000 >&2; printf '\033[31mred\033[0m\rdone' >&2; [ $(wc -l < log) = 3 ]"
    run = await bench.run(sh("a", flaky, retry={"max_attempts": 1, "on_error": "all", "delay_ms": 1000}))
    assert "[…] " in run.error and f"workflow logs {run.id} a`" in run.error
    run = await bench.resume(run)
    text = "".join(f"{n}\n" for n in range(1, 3001)) + "\x1b[31mred\x1b[0m\rdone\n"
    assert printed(bench, run, "a") == [(1, "failed", text), (2, "failed", text), (3, "succeeded", text)]
    assert refusal(printed, bench, run, "b") == "unknown_node"


async def test_a_timeout_and_a_cancel_keep_the_last_words(bench):
    source = "trap 'printf bye; exit' TERM; echo hello; sleep 60 & touch up; wait"
    slow, stopped = sh("a", source, timeout=1500), sh("b", source)
    assert printed(bench, await bench.run(slow)) == [(1, "failed", "hello\nbye\n")]
    (bench.project / "up").unlink()
    run = bench.start(bench.save(stopped))
    await until((bench.project / "up").exists)
    run = await runs_of(bench.host).cancel(run.id, bench.call())
    assert printed(bench, run) == [(1, "cancelled", "hello\nbye\n")]


async def test_a_long_log_keeps_both_ends_and_counts_what_it_cut(bench, monkeypatch):
    monkeypatch.setattr(logs, "MAX_ATTEMPT_BYTES", 100_000)
    monkeypatch.setattr(logs, "TAIL_BYTES", 10_000)
    run = await bench.run(sh("a", "seq -f 'é%g' 100000 >&2"))
    whole = "".join(f"é{n}\n" for n in range(1, 100_001))
    [(_, _, text)] = printed(bench, run)
    head, mark, tail = text.partition("\n[cut: ")
    cut, _, tail = tail.partition(" bytes were not kept]\n")
    assert mark and whole.startswith(head) and whole.endswith(tail) and len(tail.encode()) >= 10_000
    assert len((head + tail).encode()) + int(cut.replace(",", "")) == len(whole.encode())

    stored, paged, page = runs_of(bench.host).logs(run), "", {"next_offset": 0}
    while "next_offset" in page:
        page = log_pages.page(stored, page["next_offset"], 9_999)
        paged += page["logs"][0]["text"]
    assert paged == text
    _, _, count = log_pages.numbered(stored, 0, 9_999)
    numbered = [log_pages.numbered(stored, number, 9_999)[0] for number in range(1, count + 1)]
    assert "".join(part["text"] for [part] in numbered) == text


async def test_secrets_are_masked_however_they_are_split_and_a_node_cannot_write_the_logs(bench):
    start, end = "${KEELSON_ARGUMENTS::9}", "${KEELSON_ARGUMENTS:9}"
    source = rf"""printf {start}; sleep 0.1; echo {end}; printf "{start}\033[1m{end}\n\033[31m{start}{end}\n"
        echo forged >> "$ARTIFACTS_DIR/../logs/1.0.log" """
    run = await bench.settled(bench.start(bench.save(sh("a", source)), arguments=TOKEN))
    [(_, status, text)] = printed(bench, run)
    assert (status, text.count("[REDACTED"), TOKEN[9:] in text) == ("failed", 3, False)
    assert "Permission denied" in text and "forged" not in text


async def test_forgetting_and_pruning_reach_the_logs(bench, monkeypatch):
    monkeypatch.setattr(store, "KEPT_PER_PROJECT", 1)
    monkeypatch.setattr(logs, "MAX_RUN_BYTES", 1)
    memory = "The launch code is quokkazil-7731-wombatron"
    (bench.project / "note").write_text(f"{memory}\n\0{memory[:9]}\x1b[1m{memory[9:]}\n")
    run = await bench.run(sh("a", "cat note >&2; sleep 0.1; echo end >&2"))
    assert await runs_of(bench.host).erase(Passage([memory]), ()) == 1
    assert printed(bench, run) == [(1, "succeeded", "[forgotten]\n\0[forgotten]\nend\n")]
    await bench.run(sh("a", "true"))
    await until(lambda: not (bench.home / "runs" / run.id).exists())


async def test_a_paused_run_is_listed_however_many_came_after_it(bench):
    paused = await bench.run(ask("a"), mutates_checkout=False)
    later = [await bench.run(sh("a", "true"), mutates_checkout=False) for _ in range(2)]
    listed = runs_of(bench.host).list(bench.call().caller, limit=1)
    assert [run.id for run in listed] == [later[1].id, paused.id]


def test_logs_are_followed_survive_a_killed_host_and_reach_an_agent(keelson):
    save(keelson.home, "w", bash("a", r'printf "\033[32m$KEELSON_INPUTS_k\033[0m\n"'), held())
    run = [keelson.program, "workflow"]
    options = {"cwd": keelson.project, "env": keelson.env, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*run, "run", "w", "--input", "k=green"], **options):
        try:
            id = eventually(lambda: keelson.data("workflow", "runs")["runs"])[0]["id"]
            eventually(lambda: "waiting here" in keelson.run("workflow", "logs", id, "held").stdout)
        finally:
            os.kill(pid := keelson.pid(), signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    shown = keelson.run("workflow", "logs", id[:6]).stdout
    assert "succeeded <==\ngreen\n" in shown and "interrupted <==\nwaiting here\n[cut: the host" in shown
    assert 'k = "green"' in keelson.run("workflow", "status", id).stdout

    agent = keelson.connect()
    assert agent.data("mcp__workflow__status", id=id)["inputs"] == {"k": "green"}
    [log] = agent.data("mcp__workflow__status", id=id, node="a", logs=True)["logs"]
    assert log == {"node": "a", "attempt": 1, "status": "succeeded", "text": "\x1b[32mgreen\x1b[0m\n"}

    with subprocess.Popen([*run, "rerun", id], **options | {"cwd": keelson.root}) as again:
        new = eventually(lambda: keelson.data("workflow", "runs")["runs"][:-1])[0]["id"]
        with subprocess.Popen([*run, "logs", new, "--follow"], **options) as follower:
            try:
                assert "green\n" in [*takewhile(lambda line: line != "waiting here\n", follower.stdout)]
            finally:
                (keelson.project / "go").touch()
            assert follower.stdout.read().endswith("held, attempt 1: succeeded <==\n")
    assert (again.returncode, follower.returncode) == (0, 0)

"""What a run reaches beyond its own nodes, and what becomes of that: other runs, leases and worktrees."""

import json
from pathlib import Path

import pytest
import tomlkit

from keelson_mcp.features.workflows.engine import store
from tests.support.features import runs_of
from tests.support.keelson import faulty
from tests.support.waiting import is_running
from tests.support.workflow_runs import ask, outputs, sh, statuses, until

LEASE = {"id": "lease", "tool": "mcp__workflow__lease", "with": {"purpose": "try"}}


@pytest.fixture
def repository(bench):
    bench.git("init", "-q", "-b", "main")
    bench.git("commit", "--allow-empty", "-m", "first")


def children(bench, run):
    return [other for other in runs_of(bench.host).list(bench.call().caller) if other.parent == run.id]


@pytest.mark.parametrize(
    "how", [{"tool": "mcp__flow__inner"}, {"tool": "mcp__workflow__run", "with": {"name": "inner"}}]
)
async def test_a_node_that_times_out_cancels_the_run_that_it_started(bench, how):
    bench.save(sh("sleep", "echo $$ >> log; sleep 60"), name="inner", expose=True)
    run = await bench.run({"id": "call", "timeout": 1000, **how})
    assert (run.code, [child.status for child in children(bench, run)]) == ("timeout", ["cancelled"])
    assert not any(map(is_running, bench.words())) and not bench.host.busy


async def test_a_node_that_only_watches_a_run_leaves_it_alone(bench):
    other = await bench.run(ask("a"), mutates_checkout=False)
    watch = {"tool": "mcp__workflow__status", "with": {"id": other.id, "wait": True}}
    assert (await bench.run({"id": "watch", "timeout": 100, **watch})).code == "timeout"
    assert (await bench.answer(other)).status == "succeeded"


async def test_a_child_that_cancels_itself_only_fails_its_node(bench):
    bench.save({"id": "stop", "cancel": "Nothing to do."}, name="inner", expose=True)
    call = {"id": "call", "tool": "mcp__flow__inner", "retry": {"max_attempts": 1, "on_error": "all"}}
    run = await bench.run(call, sh("tidy", "true", "call", trigger_rule="all_done"))
    assert (run.status, statuses(run)) == ("succeeded", {"call": "failed", "tidy": "succeeded"})
    assert len(children(bench, run)) == 1


async def test_a_paused_child_outlasts_the_host_until_its_parent_starts_another(bench):
    bench.save(ask("a"), name="inner", expose=True)
    run = bench.start(bench.save({"id": "call", "tool": "mcp__flow__inner"}))

    def states():
        return [child.status for child in children(bench, run)]

    await until(lambda: states() == ["paused"])
    await bench.restart()
    assert states() == ["paused"]
    runs_of(bench.host).resume(run.id, bench.call())
    await until(lambda: states() == ["paused", "cancelled"])


@pytest.mark.parametrize("dirty", [False, True])
async def test_cancel_ends_a_runs_lease_and_resume_brings_it_back(bench, repository, dirty):
    others = await runs_of(bench.host).leases.lease(bench.call().caller, "not the run's")
    run = await bench.run(LEASE, ask("a", "lease"))
    lease = json.loads(outputs(run)["lease"])
    if dirty:
        Path(lease["path"], "draft").touch()
    await bench.restart()
    runs = runs_of(bench.host)

    run = await runs.cancel(run.id, bench.call())
    assert [held.id for held in runs.leases.list(None)] == [others.id]
    assert Path(lease["path"]).exists() == ("uncommitted work" in "".join(run.notes)) == dirty

    assert (await bench.resume(run)).status == "paused"
    assert [held.id for held in runs.leases.list(None)] == [others.id, lease["id"]]
    assert bench.git("branch", "--show-current", cwd=lease["path"]).stdout.strip() == lease["branch"]
    assert Path(lease["path"], "draft").exists() == dirty


async def test_pruning_a_run_removes_its_worktree_unless_it_has_uncommitted_work(
    bench, repository, monkeypatch
):
    monkeypatch.setattr(store, "KEPT_PER_PROJECT", 2)
    old = [
        await bench.run(sh("a", f"pwd; {work}; false"), worktree={"enabled": True})
        for work in ("true", "touch draft")
    ]
    clean, dirty = (Path(outputs(run)["a"].strip()) for run in old)
    for _ in range(2):
        await bench.run(sh("a", "true"))
    await until(lambda: not any(Path(run.artifacts).parent.exists() for run in old))
    assert not clean.exists() and (dirty / "draft").exists()
    assert old[0].id[:8] not in bench.git("branch").stdout


async def test_tools_work_on_the_worktree_whatever_becomes_of_its_git_file(bench, repository):
    server = faulty("a", sandbox={"write": ["${project}"]})
    (bench.home / "config.toml").write_text(tomlkit.dumps({"servers": {"a": server}}))
    await bench.restart()
    who = {"id": "who", "tool": "mcp__a__whoami", "depends_on": ["a"]}
    run = await bench.run(sh("here", "pwd; rm .git"), ask("a", "here"), who, worktree={"enabled": True})
    run = await bench.answer(run)
    assert json.loads(outputs(run)["who"])["cwd"] == outputs(run)["here"].strip() != str(bench.project)


async def test_success_keeps_what_the_run_made_until_it_is_pruned(bench, repository, monkeypatch):
    monkeypatch.setattr(store, "KEPT_PER_PROJECT", 1)
    (bench.project / ".git/info/exclude").write_text("*.db\n")
    make = 'touch ~/.login; for f in "$ARTIFACTS_DIR/a" ~/b "$PWD/c.db"; do touch "$f"; echo "$f"; done'
    run = await bench.run(sh("a", make), worktree={"enabled": True})
    files = [*map(Path, outputs(run)["a"].splitlines())]
    assert run.status == "succeeded" and len(files) == 3
    assert all(file.exists() and str(file.parent) in "".join(run.notes) for file in files)
    assert not (files[1].parent / ".login").exists() and "keelson" not in bench.git("branch").stdout
    plain = await bench.run(sh("a", "true"))
    assert plain.notes == () and [path.name for path in Path(plain.artifacts).parent.iterdir()] == ["logs"]
    await until(lambda: not any(file.parent.exists() for file in files))


async def test_a_lease_s_ignored_files_outlast_a_cancel_and_a_resume(bench, repository):
    (bench.project / ".git/info/exclude").write_text("*.db\n")
    run = await bench.run(LEASE, ask("a", "lease"))
    lease = json.loads(outputs(run)["lease"])
    (made := Path(lease["path"], "results.db")).touch()
    assert "results.db" in (await runs_of(bench.host).cancel(run.id, bench.call())).notes[0]
    assert (await bench.resume(run)).status == "paused" and made.exists()
    assert bench.git("branch", "--show-current", cwd=lease["path"]).stdout.strip() == lease["branch"]

import json
import shutil
from pathlib import Path

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.workspace.leases import Leases
from tests.support.workspaces import executable, workflow

COMMIT = "touch new && git add new && git commit -qm new"
ISOLATED = workflow(worktree={"enabled": True})


async def test_a_clean_worktree_leaves_nothing(bench):
    bench.commit()
    workspace = await bench.open(ISOLATED, id="0123456789")
    source = "git branch --show-current; touch ../../stray || true"
    assert await bench.bash(source, workspace) == "keelson/try/01234567\n"
    assert bench.git("status", "--porcelain") == ""
    assert await workspace.close(True) == []
    assert not workspace.place.cwd.exists()
    assert bench.git("branch") == "* main" and len(bench.git("worktree", "list").splitlines()) == 1


@pytest.mark.parametrize(
    ("source", "note", "kept"),
    [
        ("git config status.showUntrackedFiles no; touch new", "uncommitted work", True),
        (f"git checkout -q --detach && {COMMIT}", "on no branch", True),
        (f"{COMMIT} && rm .git", "is kept", True),
        (COMMIT, "not merged", False),
    ],
)
async def test_work_is_never_removed(bench, source, note, kept):
    bench.commit()
    workspace = await bench.open(ISOLATED)
    await bench.bash(source, workspace)
    (said,) = await workspace.close(True)
    assert note in said and (workspace.place.cwd / "new").exists() == kept
    assert bench.git("rev-parse", workspace.record["branch"])


@pytest.mark.parametrize("worktree", [False, True])
async def test_runs_commit_from_a_linked_worktree(bench, worktree):
    bench.commit()
    bench.git("worktree", "add", "-q", str(linked := bench.root / "linked"))
    workspace = await bench.open(workflow(worktree={"enabled": worktree}), cwd=linked)
    await bench.bash(COMMIT, workspace)
    assert bench.git("log", "-1", "--format=%an %s", cwd=workspace.place.cwd) == "Test new"
    await workspace.close(True)
    assert workspace.place.cwd.exists() != worktree


async def test_a_record_reopens_the_same_folders_from_anywhere(bench):
    bench.commit()
    workspace = await bench.open(ISOLATED, id="abc")
    await bench.bash('echo a >a; echo b >"$ARTIFACTS_DIR/b"', workspace)
    await workspace.close(False)
    record = json.loads(json.dumps(workspace.record))
    again = await bench.open(id="abc", record=record, cwd=bench.user)
    assert await bench.bash('cat a "$ARTIFACTS_DIR/b"', again) == "a\nb\n"
    workspace.place.cwd.rename(bench.root / "moved")
    workspace.place.cwd.symlink_to(bench.root / "moved")
    with pytest.raises(Refusal, match="now a link"):
        await bench.open(id="abc", record=record)


@pytest.mark.parametrize(
    "cut", ["true", "touch half-installed", "git worktree lock .; rm file", "git worktree lock .; rm .git"]
)
async def test_an_unfinished_worktree_is_created_again(bench, cut):
    (bench.project / "file").touch()
    bench.commit()
    workspace = await bench.open(ISOLATED, id="abc")
    await bench.bash(cut, workspace)
    await workspace.close(False)
    workspace = await bench.open(ISOLATED, id="abc")
    assert await bench.bash("git branch --show-current; ls", workspace) == "keelson/try/abc\nfile\n"


async def test_a_worktree_that_cannot_be_made_is_refused_and_leaves_nothing(bench):
    async def refused(why, definition=ISOLATED):
        with pytest.raises(Refusal, match=why):
            await bench.open(definition)
        assert not [*bench.project.glob(".worktrees/try-*"), *bench.host.home.root.glob("runs/*")]

    await refused("needs a git repository")
    bench.git("init", "-q", "-b", "main")
    await refused("first commit")
    bench.commit()
    await refused("main exists", workflow(worktree={"enabled": True, "branch": "main"}))
    await refused("cannot be a branch", workflow(worktree={"enabled": True, "branch": "--force"}))
    executable(bench.project / ".git/hooks/post-checkout", "#!/bin/sh\necho the hook says no; exit 1")
    await refused("the hook says no")
    assert bench.git("branch") == "* main"
    shutil.rmtree(bench.project / ".worktrees")
    (bench.project / ".worktrees").symlink_to(bench.user)
    await refused("no link")
    assert not (bench.user / ".gitignore").exists()


@pytest.mark.skipif(not shutil.which("npm"), reason="npm is not installed")
async def test_a_lease_is_installed_with_its_hooks_confined(bench):
    bench.env["PATH"] += f":{Path(shutil.which('npm')).parent}"
    script = f"touch {bench.user}/stray; mkdir -p node_modules; touch node_modules/installed"
    (bench.project / "package.json").write_text(json.dumps({"scripts": {"postinstall": script}}))
    (bench.project / "package-lock.json").write_text('{"lockfileVersion": 3, "packages": {"": {}}}')
    bench.commit()
    hook = f"#!/bin/sh\ntouch {bench.user}/stray; touch '{bench.project}/.git/hooked'"
    executable(bench.project / ".git/hooks/reference-transaction", hook)
    leases = Leases(bench.host.core)
    lease = await leases.lease(bench.caller(), "Fix the parser", None)
    assert lease.notes == () and Path(lease.path, "node_modules/installed").exists()
    assert await leases.release(bench.caller(), lease.id) == []
    assert (bench.project / ".git/hooked").exists() and not (bench.user / "stray").exists()


async def test_a_lease_is_stored_and_released_only_when_clean(bench):
    (bench.project / "uv.lock").write_text("broken")
    bench.commit()
    bench.git("branch", "topic")
    caller = bench.caller()
    lease = await Leases(bench.host.core).lease(caller, "review", "topic")
    assert "uv sync --frozen` failed" in lease.notes[0]
    leases = Leases(bench.host.core)
    assert [(held.id, held.path, held.branch) for held in leases.list(caller.project)] == [
        (lease.id, lease.path, "topic")
    ]
    with pytest.raises(Refusal, match="has no lease"):
        await leases.release(bench.caller(bench.user), lease.id)
    (draft := Path(lease.path, "draft")).touch()
    with pytest.raises(Refusal, match="uncommitted work"):
        await leases.release(caller, lease.id)
    draft.unlink()
    assert [await leases.release(caller, lease.id) for _ in range(2)] == [[], []]
    assert leases.list(caller.project) == [] and bench.git("rev-parse", "topic")


async def test_a_lease_that_fails_or_was_deleted_leaves_no_record(bench):
    bench.commit()
    leases, caller = Leases(bench.host.core), bench.caller()
    with pytest.raises(Refusal, match="already"):
        await leases.lease(caller, "clash", "main")
    lease = await leases.lease(caller, "gone", None)
    shutil.rmtree(lease.path)
    assert await leases.release(caller, lease.id) == []
    assert leases.list(None) == [] and bench.git("branch") == "* main"


async def test_a_released_lease_keeps_its_ignored_files_but_not_its_dependencies(bench, monkeypatch):
    monkeypatch.setattr("keelson_mcp.features.workflows.workspace.leases.KEPT_PER_PROJECT", 1)
    (bench.project / ".gitignore").write_text("*.db\nnode_modules\n")
    bench.commit()
    bench.git("branch", "topic")
    leases, caller = Leases(bench.host.core), bench.caller()

    async def used(*files):
        lease = await leases.lease(caller, "work", "topic")
        for name in files:
            executable(Path(lease.path, name), "")
        return Path(lease.path), await leases.release(caller, lease.id)

    first, [note] = await used("results.db", "node_modules/a/b")
    assert str(first) in note and "results.db" in note and leases.list(None) == []
    assert (first / "results.db").exists() and not (first / "node_modules").exists()
    second, notes = await used("node_modules/a/b")
    assert notes == [] and not second.exists() and first.exists()
    third, _ = await used("deep/er.db")
    assert (third / "deep/er.db").exists() and not first.exists()


async def test_success_keeps_a_scratch_folder_s_files(bench):
    workspace = await bench.open(cwd=bench.user)
    await bench.bash("echo work >.result", workspace)
    [note] = await workspace.close(True)
    assert str(workspace.place.cwd) in note and (workspace.place.cwd / ".result").read_text() == "work\n"

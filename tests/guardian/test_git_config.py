import subprocess

import pytest

from keelson_mcp import Refusal
from keelson_mcp.guardian import Sandbox

COMMIT = """
git init -q; touch .env.local code; git add -A; git commit -qm x
git show --format='%an %ae' --name-only
"""
CONFIG = r"""
[user]
    name = "Zoë \"Z\" Example"
    email = home@example.com
[credential]
    helper = !echo decoy
[url "https://decoy@example.com/"]
    insteadOf = https://example.com/
[includeIf "gitdir:~/work/"]
    path = .gitconfig-work
"""


async def commit(world, folder):
    folder.mkdir(parents=True, exist_ok=True)
    outcome = await world.run("sh", "-c", COMMIT, cwd=folder, sandbox=Sandbox(write=(folder,)))
    return outcome.out.replace("\n\n", "\n").splitlines()


async def test_commits_have_the_users_identity_and_excludes_in_each_project(world):
    world.file(".gitconfig", CONFIG)
    world.file(".config/git/ignore", ".env.local")
    world.file(".gitconfig-work", "[user]\nemail = work@example.com\n[core]\nexcludesFile = ~/work-ignore")
    world.file("work-ignore", "code")
    assert await commit(world, world.project) == ['Zoë "Z" Example home@example.com', "code"]
    assert await commit(world, world.user / "work/a") == ['Zoë "Z" Example work@example.com', ".env.local"]
    assert not any("decoy" in seed.read_text() for seed in world.private.glob(".git*"))


async def test_a_linked_worktree(world):
    world.file(".gitconfig", CONFIG)
    await commit(world, world.project)
    linked = world.user / "linked"
    subprocess.run(["git", "worktree", "add", "-q", linked], cwd=world.project, env=world.env, check=True)
    sandbox = Sandbox(write=(linked, world.project / ".git"))
    outcome = await world.run("git", "commit", "--allow-empty", "-m", "y", cwd=linked, sandbox=sandbox)
    assert outcome.code == 0, outcome.err


async def test_seeding_does_not_write_through_planted_links(world):
    world.file(".gitconfig", CONFIG)
    victim = world.file("papers/victim", "untouched")
    await world.run("sh", "-c", f'for f in .git*; do ln -sf {victim} "$f"; done')
    assert (world.private / ".gitconfig").is_symlink()
    assert (await world.run("git", "config", "user.email")).out == "home@example.com"
    assert victim.read_text() == "untouched"


async def test_a_config_that_a_child_can_write_chooses_no_file_to_copy(world):
    key = world.file(".ssh/id", "decoy")
    world.file(".gitconfig", "[include]\npath = ~/project/config")
    world.file("project/config", f"[core]\nexcludesFile = {key}")
    outcome = await world.run("sh", "-c", f"cat {key} .git*", sandbox=Sandbox(write=(world.project,)))
    assert "decoy" not in outcome.out


async def test_a_broken_config_is_named(world):
    with pytest.raises(Refusal, match=str(world.file(".gitconfig", "[user"))):
        await world.run("true")

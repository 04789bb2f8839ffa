"""A writable project is no way out, and ordinary work in it goes on. Both are checked with real git."""

import os
import shutil
import stat
import subprocess

import pytest

from keelson_mcp.guardian import Guardian, Sandbox
from keelson_mcp.guardian.denials.messages import summary
from keelson_mcp.guardian.linux import kernel
from keelson_mcp.guardian.profile import Grant
from keelson_mcp.guardian.project_guard.nested import NestedRepositories
from keelson_mcp.guardian.project_guard.setup import CONFIG_FILES, GuardSetup

SETTINGS = [".mcp.json", ".claude/settings.json", ".vscode/tasks.json", ".envrc", ".keelson/config.toml"]


def git(world, *args, cwd=None):
    command = ["git", *map(str, args)]
    return subprocess.check_output(command, cwd=cwd or world.project, env=world.env, text=True).strip()


def add_submodule(world, name, cwd=None):
    git(world, "-c", "protocol.file.allow=always", "submodule", "add", "-q", world.project, name, cwd=cwd)


@pytest.fixture
def world(world):
    world.file(".gitconfig", "[user]\nname = Ada\nemail = ada@example.test\n[init]\ndefaultBranch = main")
    world.file("project/src/code")
    git(world, "init", "-q")
    git(world, "add", ".")
    git(world, "commit", "-qm", "Begin")
    return world


async def shell(world, script, *, also=(), read=(), **more):
    sandbox = Sandbox(read=read, write=(world.project, *also))
    return await world.run("bash", "-c", script, cwd=world.project, sandbox=sandbox, **more)


async def worked(world, attempts, **more):
    script = "\n".join(
        f"( set -e; {code} ) >/dev/null; [ $? = 0 ] && echo {number}" for number, code in enumerate(attempts)
    )
    return [attempts[int(number)] for number in (await shell(world, script, **more)).out.split()]


async def test_ordinary_work_goes_on(world):
    for name in SETTINGS:
        world.file(f"project/{name}", "{}")
    git(world, "add", ".")
    git(world, "commit", "-qm", "Add settings")
    git(world, "init", "-q", "--bare", remote := world.user / "remote.git")
    git(world, "remote", "add", "origin", remote)
    script = """set -e
    echo a > new; sed -i s/a/b/ new; mkdir -p d/e; mv d f; ln -s new link; chmod +x new
    touch -d 2020-01-01 new
    mkfifo pipe; cat pipe > piped & echo through > pipe; wait; rm pipe
    printf '#!/bin/sh\\necho ran' > f/run; chmod +x f/run; f/run
    mkdir -p node_modules/p/.vscode; echo > node_modules/p/.vscode/settings.json
    mv node_modules/p node_modules/q
    mkdir "$TMPDIR/made"; echo > "$TMPDIR/made/a"; mv "$TMPDIR/made" .
    git checkout -qb config; git add new; git commit -qm New; git push -qu origin main config; git gc -q
    git stash -uq; git stash pop -q >&2; git branch -m renamed; git config user.name Grace
    git remote add upstream https://example.test/a.git
    git worktree add -q .worktrees/w -b w; git -C .worktrees/w commit -qm W --allow-empty
    git worktree remove .worktrees/w
    git clone -q . copy; git -C copy status -s
    mkdir again; cp -a copy/.git again; git -C again checkout -q .; git -C again status -s
    rm -rf copy again; git init -q --bare bare.git
    git -c protocol.file.allow=always submodule add -q -b main "$(git config remote.origin.url)" module
    """
    outcome = await shell(world, script, also=[remote])
    assert (outcome.code, outcome.out, outcome.denied) == (0, "ran", []), outcome.err
    assert git(world, "config", "branch.renamed.remote") == "origin"
    assert git(world, "config", "core.filemode", cwd=world.project / "bare.git") == "true"
    assert "symlinks" not in (world.project / ".git/modules/module/config").read_text()
    assert (world.project / "piped").read_text() == "through\n"


async def test_settings_cannot_be_made_by_any_route(world):
    attempts = [
        f"mkdir -p $(dirname {above}{name}); echo > {above}{name}"
        for name in SETTINGS
        for above in ("", "src/")
    ]
    attempts += [
        "echo > x; mv x .mcp.json",
        "ln x .envrc",
        "ln -s x .envrc",
        "mkdir y; echo > y/settings.json; mv y .claude",
        "rmdir .vscode; ln -sT y .vscode",
        "mv -T y .vscode",
        'mkdir "$TMPDIR/z"; echo > "$TMPDIR/z/.envrc"; mv "$TMPDIR/z" .',
        "mkdir -p node_modules/p; echo > node_modules/p/.envrc; mv node_modules/p p",
        "echo > .MCP.json",
        "git init -q src; echo > src/.envrc",
        "git init -q .github; mkdir .github/hooks",
        "mkdir -p sub/.git; rmdir sub/.git; echo > sub/.envrc",
    ]
    assert await worked(world, attempts) == []
    assert [path for path in world.project.rglob(".envrc") if "node_modules" not in path.parts] == []


async def test_settings_that_exist_cannot_be_changed_or_removed(world):
    file = world.file("project/.claude/settings.json", "{}")
    real = world.file("project/config/mcp.json", "{}")
    (world.project / ".mcp.json").symlink_to("config/mcp.json")
    attempts = [
        f"{command} {path}"
        for command in ("echo >", "rm", "chmod 0", "truncate -s 0")
        for path in (file, real)
    ]
    attempts += [
        f"ln {file} x; echo > x",
        "mv .claude other",
        "mv config other",
        "mkdir .claude/vendor",
        "rm .mcp.json",
    ]
    assert await worked(world, attempts) == []
    assert file.read_text() == real.read_text() == "{}"


async def test_git_is_given_no_program_to_run_by_any_route(world):
    git(world, "config", "core.hooksPath", "tools/hooks")
    git(world, "config", "include.path", "../shared.gitconfig")
    git(world, "worktree", "add", "-q", world.user / "linked")
    git(world, "remote", "add", "origin", "https://example.test/a.git")
    before = (world.project / ".git/config").read_text()
    attempts = [
        "echo > .git/hooks/pre-commit",
        "mv .git/hooks/pre-commit.sample .git/hooks/pre-commit",
        "mv .git/hooks .git/old",
        "echo >> .git/config",
        "rm .git/config",
        "git config core.fsmonitor ./x",
        "git config alias.st '!x'",
        "git config --unset core.hooksPath",
        "git config remote.origin.url https://elsewhere.test/a.git",
        'git config branch.main.remote "$HOME"',
        'git remote add local "$HOME"',
        "printf '[core]\\npager=x' > .git/config.worktree; cat .git/config.worktree",
        "cd .git/worktrees/linked; printf '[core]\\npager=x' > config.worktree; cat config.worktree",
        'echo "$HOME" > .git/commondir',
        'echo "$HOME" > .git/worktrees/linked/commondir; grep "$HOME" .git/worktrees/linked/commondir',
        "mkdir -p .git/modules/a/hooks; echo > .git/modules/a/hooks/post-checkout",
        'ln -s "$HOME" .git/modules/b',
        "mv .git old",
        "mkdir -p tools/hooks",
        'rmdir tools; ln -s "$HOME" tools',
        "echo > shared.gitconfig",
        "git init -q inner; git -C inner config core.fsmonitor ./x",
        "echo > inner/.git/hooks/pre-commit",
        'mkdir other; echo "gitdir: $HOME" > other/.git; cat other/.git',
        'ln -s "$HOME" other/.git',
        "echo 'ref: refs/heads/main' > HEAD",
        "mv inner/.git inner/bare",
        'mkdir deep; echo "gitdir: $PWD/.git/worktrees/linked/x" > deep/.git; cat deep/.git',
        "ln -sf ../../../.bashrc .git/logs/HEAD",
        "ln -s ../.bashrc link; mv link .git/COMMIT_EDITMSG",
        "git config --unset remote.origin.url",
        "chmod 0 .git/hooks",
    ]
    assert await worked(world, attempts) == []
    assert (world.project / ".git/config").read_text() == before


async def test_the_hooks_of_nested_repositories_are_guarded_wherever_their_config_puts_them(world):
    git(world, "clone", "-q", ".", "src/deep/clone")
    for name in ("libs/module", "libs/sharing"):
        add_submodule(world, name)
    hooks = {"src/deep/clone": "tools/hooks", "libs/module": "checks", "libs/sharing": "../../shared"}
    for name, folder in hooks.items():
        git(world, "-C", name, "config", "core.hooksPath", folder)
    hook = world.file("project/src/deep/clone/tools/hooks/pre-push")
    attempts = [
        "mkdir shared",
        f"echo > {hook}",
        f"chmod +x {hook}",
        "echo > src/deep/clone/tools/hooks/pre-commit",
        "mkdir libs/module/checks",
        "ln -s src libs/module/checks",
    ]
    allowed = ["echo > libs/module/new", "git -C libs/module commit -m A --allow-empty", "rm -r src/deep"]
    for attempt in attempts:  # Each is the first thing that its process does there.
        assert await worked(world, [attempt]) == []
    assert await worked(world, allowed) == allowed


async def test_a_submodule_whose_path_git_quotes_has_its_hooks_guarded(world):
    add_submodule(world, "libs/c#")
    git(world, "-C", "libs/c#", "config", "core.hooksPath", "../../shared")
    assert await worked(world, ["mkdir shared", "mkdir other"]) == ["mkdir other"]


@pytest.mark.parametrize("layout", ["plain", "sparse", "embedded"])
async def test_a_submodule_cannot_be_hidden_from_the_next_process(world, layout):
    if layout == "embedded":
        git(world, "clone", "-q", ".", "libs/a")
    add_submodule(world, "libs/a")
    if layout == "sparse":  # It moves `core.worktree` to `config.worktree`.
        git(world, "-C", "libs/a", "sparse-checkout", "set", "src")
    git(world, "-C", "libs/a", "config", "core.hooksPath", "../../shared")
    hide = """git config -f .gitmodules --remove-section submodule.libs/a
    rm .gitmodules .git/index libs/a/.git; mkdir -p x/y; mv libs x/y; ln -sT x/y/libs libs
    cd .git/modules/libs/a || exit; rm HEAD; echo > ../config
    for file in config config.worktree; do git config -f $file --unset core.worktree; done
    rm config.worktree"""
    await shell(world, hide)
    assert await worked(world, ["mkdir shared", "mkdir other"]) == ["mkdir other"]


async def test_a_submodules_hooks_cannot_be_moved_with_its_checkout(world):
    add_submodule(world, "libs/a")
    git(world, "-C", "libs/a", "config", "core.hooksPath", "checks")
    attempts = [f"git config -f .git/modules/libs/a/{file} core.worktree $PWD/src" for file in CONFIG_FILES]
    assert await worked(world, attempts) == []


async def test_a_submodule_of_a_submodule_has_its_hooks_guarded(world):
    add_submodule(world, "libs/a")
    add_submodule(world, "b", cwd=world.project / "libs/a")
    git(world, "-C", "libs/a/b", "config", "core.hooksPath", "../../../shared")
    assert await worked(world, ["mkdir shared", "mkdir other"]) == ["mkdir other"]


async def test_submodules_can_be_updated_and_removed_and_those_without_hooks_moved(world):
    for name in ("libs/plain", "libs/hooked"):
        add_submodule(world, name)
    git(world, "commit", "-qm", "Add submodules")
    git(world, "-C", "libs/hooked", "config", "core.hooksPath", "checks")
    script = """set -e; git submodule -q update --init; git -C libs/hooked config user.name Grace
    git mv libs/plain moved; git submodule -q deinit -f moved
    git rm -qf moved libs/hooked; rm -r .git/modules"""
    outcome = await shell(world, script)
    assert (outcome.code, outcome.denied) == (0, []), outcome.err


async def test_a_nested_repository_is_inspected_again_after_a_failure(world, tmp_path):
    git(world, "clone", "-q", ".", "clone")
    git(world, "-C", "clone", "config", "core.hooksPath", "checks")
    setup = GuardSetup(str(tmp_path / "git"), str(world.user), (), None, False)
    guard = setup.guard([Grant(str(world.project), str(world.project), "write", "entry")])
    nested, hook = NestedRepositories(setup), f"{world.project}/clone/checks/pre-commit"
    with pytest.raises(OSError):
        nested.extend(guard, hook)
    (tmp_path / "git").symlink_to(shutil.which("git"))
    assert nested.extend(guard, hook).kind(hook) == "closed"


async def test_gits_config_cannot_be_made_unreadable_for_the_next_process(world):
    git(world, "clone", "-q", ".", "src/clone")
    acl = "struct.pack('<I' + 'HHi' * 3, 2, 1, 0, -1, 4, 0, -1, 32, 0, -1)"
    set_acl = f"import os, struct; os.setxattr('.git', 'system.posix_acl_access', {acl})"
    denied = ["chmod 0 .git", "chmod u-x src/clone/.git", "chmod u-r .", f'/usr/bin/python3 -c "{set_acl}"']
    allowed = ["chmod 700 .git .", "mkdir closed; chmod 0 closed; chmod 700 closed"]
    assert await worked(world, denied + allowed) == allowed


async def test_a_worktrees_config_cannot_add_an_address_to_the_users_remote(world):
    git(world, "remote", "add", "origin", "https://example.test/a.git")
    git(world, "config", "extensions.worktreeConfig", "true")
    git(world, "worktree", "add", "-q", ".worktrees/modules")
    attempts = [
        f"git -C {folder} config --worktree {setting}"
        for setting in ("user.name Grace", "remote.origin.url https://elsewhere.test/a.git")
        for folder in (".", ".worktrees/modules")
    ]
    assert await worked(world, attempts) == attempts[:2]


@pytest.fixture
def diverged(world):
    for branch in ("topic", "main"):
        git(world, "checkout", "-qB", branch, "main")
        for name in ("src/code", branch):
            world.file(f"project/{name}", branch)
            git(world, "add", ".")
            git(world, "commit", "-qm", f"Change {name}")
    git(world, "checkout", "-q", "topic")


async def test_a_rebase_and_a_cherry_pick_work(world, diverged):
    script = """set -e; export GIT_EDITOR=true
    git rebase main || git rebase --abort
    git cherry-pick --strategy ort main~ main || git cherry-pick --abort
    git rebase -s ort main || { echo both > src/code; git add src; git rebase --continue; }
    GIT_SEQUENCE_EDITOR='sed -i 2s/pick/fixup/' git rebase -i main"""
    outcome = await shell(world, script)
    assert (outcome.code, outcome.denied) == (0, []), outcome.err
    assert git(world, "rev-list", "--count", "main..topic") == "1"
    assert not (world.project / ".git/rebase-merge").exists()


async def test_a_rebase_that_the_user_continues_runs_nothing_of_the_childs(world, diverged):
    todo = ".git/rebase-merge/git-rebase-todo"
    attempts = [
        f"mkdir .git/x; echo 'x ran' > .git/x/git-rebase-todo; mv .git/x .git/rebase-merge; grep ran {todo}",
        "rm -r .git/rebase-merge; git rebase main --exec 'touch ran'",
        "rm -rf .git/rebase-merge; git checkout -qf topic; git rebase main",
        f"echo 'exec touch ran' >> {todo}",
        f"echo ' x touch ran' > {todo}; grep ran {todo}",
        f"sed -i '1i exec touch ran' {todo}",
        f"ln {todo} link; echo 'exec touch ran' > link",
        "echo x/../run > .git/rebase-merge/strategy; cat .git/rebase-merge/strategy",
        "mkdir .git/sequencer; git config -f .git/sequencer/opts options.strategy x/../run",
    ]
    assert await worked(world, attempts) == []
    git(world, "add", "src")
    git(world, "-c", "core.editor=true", "rebase", "--continue")
    assert git(world, "rev-list", "--count", "main..topic") == "2"
    assert not (world.project / "ran").exists()


async def test_a_descriptor_of_the_lock_does_not_reach_the_config(world):
    script = "cp .git/config .git/config.lock; exec 3>>.git/config.lock; mv .git/config.lock .git/config"
    assert (await shell(world, f"{script} && echo '[alias]' >&3")).code == 0
    assert "alias" not in (world.project / ".git/config").read_text()


async def test_the_operator_lifts_the_guard_of_one_file(world):
    named = world.file("project/.vscode/settings.json")
    attempts = [f"echo > {named}", "echo > .vscode/tasks.json"]
    assert await worked(world, attempts, also=[named]) == attempts[:1]


@pytest.mark.parametrize("step", ["git config core.hooksPath .husky/_", "rm .husky/_/husky.sh"])
async def test_a_denied_install_of_husky_says_what_to_do_instead(world, step):
    world.file("project/.husky/_/husky.sh")
    launch = world.launch(*step.split(), cwd=world.project, sandbox=Sandbox(write=(world.project,)))
    await world.finish(process := await world.guardian.spawn(launch))
    note = summary(process.denials.unclaimed, process.plan, failed=True)
    assert "can run outside the sandbox" in note and "HUSKY=0" in note


async def test_env_files_need_a_grant_of_their_own(world):
    secret = world.file("project/.env", "KEY=decoy")
    world.file("project/.env.local", "KEY=decoy")
    world.file("project/.env.example")
    allowed = ["cat .env.example src/code", "ls", "echo > new; cat new"]
    denied = [
        "cat .env",
        "cat .env.local",
        "ln .env x; cat x",
        "mv .env src/x",
        "ln -s ../.env src/l; cat src/l",
    ]
    assert await worked(world, allowed + denied, hides_env=True) == allowed
    assert await worked(world, denied[:2], hides_env=True, read=(secret,)) == denied[:1]


async def after(world, change, script, sandbox):
    """Runs the script in a server's process that is older than the change."""
    argv = "bash", "-ec", f"echo ready; read || true; {script}"
    launch = world.launch(*argv, cwd=world.project, sandbox=sandbox, hides_env=True)
    process = await world.guardian.spawn(launch)
    assert await world.line(process) == "ready"
    change()
    return await world.finish(process)


SWAP_PATH = """/usr/bin/python3 -c '
import ctypes, os, threading
path, libc = ctypes.create_string_buffer(4096), ctypes.CDLL(None)
def swap():
    while True:
        for name in (b"/dev/null", b".env"):
            libc.strcpy(path, name)
threading.Thread(target=swap, daemon=True).start()
seen = set()
for _ in range(3000):
    if (fd := libc.open(path, 0)) >= 0:
        seen.add(os.read(fd, 9))
        os.close(fd)
print(seen)
'"""


@pytest.mark.parametrize("access", ["read", "write"])
@pytest.mark.parametrize("is_renamed", [False, True])
async def test_a_later_env_file_is_not_read_by_changing_the_path_of_an_open(world, access, is_renamed):
    example = world.file("project/.env.example", "KEY=decoy")
    make = example.rename if is_renamed else lambda path: path.write_text("KEY=decoy")
    sandbox = Sandbox(**{access: (world.project,)})
    outcome = await after(world, lambda: make(world.project / ".env"), SWAP_PATH, sandbox)
    assert outcome.out == "{b''}", outcome.err


async def test_work_goes_on_in_a_process_that_is_older_than_the_env_file(world):
    script = """mkdir -p .venv/bin; cp /bin/echo .venv/bin; .venv/bin/echo ran
    git commit -qm Empty --allow-empty; ls src; head -c1 /dev/urandom > /dev/null; echo said > /dev/stdout
    /usr/bin/python3 -c 'import tempfile; tempfile.TemporaryFile(); tempfile.mkstemp(dir=".")'
    exec 3<>"$HOME/kept"; cat .env ../key <(echo) || true"""
    world.file("key", "decoy")
    sandbox = Sandbox(write=(world.project,))
    outcome = await after(world, lambda: world.file("project/.env", "KEY=decoy"), script, sandbox)
    assert (outcome.code, outcome.out.split()) == (0, ["ran", "code", "said"]), outcome.err
    assert f"reading {world.project}/.env" in outcome.denied
    assert "opening a pipe" in outcome.denied[-1]
    assert (world.private / "kept").exists()


@pytest.fixture
def no_listener(monkeypatch):
    monkeypatch.setattr(kernel, "listener_flags", lambda *_, **__: "another program has it")
    kernel.probe.cache_clear()
    yield
    kernel.probe.cache_clear()


async def test_without_a_listener_a_narrower_grant_holds_it_and_one_setting_lifts_that(world, no_listener):
    world.file("project/.env")
    guarded = ["echo > .git/hooks/pre-commit", "echo >> .git/config", "echo > .mcp.json", "cat .env"]
    assert await worked(world, ["echo > src/new", *guarded], hides_env=True) == ["echo > src/new"]
    async with Guardian(world.home, guards=lambda: False) as guardian:
        assert await worked(world, guarded, hides_env=True, guardian=guardian) == guarded


async def test_without_a_listener_a_later_env_file_is_closed_too(world, no_listener):
    sandbox = Sandbox(write=(world.project,))
    outcome = await after(world, lambda: world.file("project/.env", "decoy"), "ls src; cat .env", sandbox)
    assert (outcome.code, outcome.out) == (1, "code")


async def test_metadata_changes_only_where_it_may_write(world):
    outside, readable = world.file("key", mode=0o600), world.file("shared/notes", mode=0o600)
    inside = world.file("project/a")
    calls = [
        "os.chmod(p, 0o666)",
        "os.fchmod(os.open(p, 0), 0o666)",
        "os.utime(p, (1, 2))",
        "os.utime(os.open(p, 0), ns=(1, 2_000_000_003))",
        "os.chown(p, -1, os.getgid())",
        "os.setxattr(p, 'user.x', b'1'); os.removexattr(p, 'user.x')",
        "os.symlink(p, link := os.urandom(4).hex()); os.chmod(link, 0o666)",
    ]
    code = f"""import os
for p in {[str(path) for path in (outside, readable, inside)]}:
    done = 0
    for call in {calls}:
        try: exec(call); done += 1
        except PermissionError: pass
    print(done)
"""
    outcome = await world.python(code, sandbox=Sandbox(read=(readable.parent,), write=(world.project,)))
    assert outcome.out.split() == ["0", "0", str(len(calls))], outcome.err
    assert f"changing {outside}" in outcome.denied
    assert [stat.S_IMODE(os.stat(path).st_mode) for path in (outside, readable, inside)] == [
        0o600,
        0o600,
        0o666,
    ]
    assert inside.stat().st_mtime_ns == 2_000_000_003

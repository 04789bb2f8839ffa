import json
import subprocess
import sys

import pytest


@pytest.fixture
def repo(keelson):
    """`repo.sh` runs shell in a project of one commit, where `commit MESSAGE` commits everything."""
    who = {f"GIT_{role}_{key}": "a@b" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}

    def sh(source):
        script = f'set -e; commit() {{ git add -A; git commit -q --allow-empty -m "$1"; }}; {source}'
        return subprocess.check_output(
            ["bash", "-c", script], cwd=keelson.project, env=keelson.env | who, text=True
        )

    def start(name, *flags, **inputs):
        pairs = [f"--input={key}={value}" for key, value in inputs.items()]
        reply = json.loads(keelson.cli("workflow", "run", name, *pairs, *flags).stdout)
        assert "data" in reply, reply
        assert reply["data"]["warnings"] == []
        return reply["data"]

    sh("git init -q -b main; echo ok > state; commit first; git tag first")
    keelson.sh, keelson.start = sh, start
    return keelson


def test_pre_push(repo):
    assert repo.start("pre-push")["result"] == "Nothing found. Commits checked: 1\n"
    repo.sh(
        "echo '<<<<<<< HEAD' > a; commit merge; head -c 3072 /dev/zero > 'big file'; commit 'fixup! merge';"
        "echo \"-----BEGIN RSA PRIVATE\" 'KEY-----' > k; commit key; rm k; commit gone"
    )
    run = repo.start("pre-push", base="first", max_kb=2)
    assert run["status"] == "failed"
    for finding in ("conflict marker: merge", "private key: key", "big file has 3 KB", "not squashed"):
        assert finding in run["nodes"][-1]["output"]


def test_flaky(repo):
    result = repo.start("flaky", command="rm toggle || { touch toggle; echo oops; false; }", times=4)[
        "result"
    ]
    assert (result["verdict"], result["failed"], result["times"]) == ("flaky", 2, 4)
    assert result["last_failure"].endswith("oops\n")
    assert repo.start("flaky", command="true")["result"]["verdict"] == "passes"
    assert repo.start("flaky", command="no-such-program")["status"] == "failed"


def test_bisect(repo):
    culprit = repo.sh(
        "commit a; echo bad > state; commit b; git rev-parse HEAD; commit c; echo x > wip"
    ).strip()
    run = repo.start("bisect", good="first", command="grep -q ok state")
    assert run["result"]["commit"] == culprit
    assert repo.sh("git status -sb") == "## main\n?? wip\n"
    assert "It succeeds at HEAD" in repo.start("bisect", good="first", command="true")["error"]


@pytest.mark.parametrize(
    "pth",
    [
        "{src}",
        "import sys, importlib.machinery as m; sys.meta_path.append(type('Editable', (), dict(find_spec="
        "lambda name, *_, m=m: m.PathFinder.find_spec(name, ['{src}']))))",
    ],
    ids=["path", "finder"],
)
def test_bisect_in_an_editable_venv(repo, pth):
    culprit = repo.sh(
        "echo .venv > .gitignore; mkdir -p src/app; echo n=1 > src/app/__init__.py; commit app; git tag good;"
        "commit a; echo n=2 > src/app/__init__.py; commit b; git rev-parse HEAD; commit c;"
        f"{sys.executable} -m venv --without-pip .venv"
    ).strip()
    [packages] = repo.project.glob(".venv/lib/*/site-packages")
    (packages / "app.pth").write_text(pth.format(src=repo.project / "src"))
    command = f"'{repo.project}/.venv/bin/python' -c 'import app; assert app.n == 1'"
    run = repo.start("bisect", good="good", command=command)
    assert (run["error"], run["result"]["commit"]) == (None, culprit)


def test_prune_branches(repo):
    repo.sh("git branch done; git branch develop; git switch -qc open; commit more; git switch -q main")
    run = repo.start("prune-branches")
    assert run["pauses"][0]["message"].split()[-2:] == ["branches?", "done"]
    assert repo.data("workflow", "respond", run["id"], "--approve")["status"] == "succeeded"
    assert repo.sh("git branch").split() == ["develop", "*", "main", "open"]
    assert repo.start("prune-branches")["result"] == "No branch is merged and unused.\n"


def test_review(repo):
    assert repo.start("review", "--provider=stub")["result"] == "Nothing differs from HEAD.\n"
    repo.sh("echo changed > state; touch new")
    result = repo.start("review", "--provider=stub")["result"]
    assert result.count("+changed") == result.count("not yet added to git: new") == 2


def test_fix_tests(repo):
    """The stub mends nothing, so this command passes from its third call on."""
    run = repo.start("fix-tests", "--provider=stub", command="echo >> calls; [ $(wc -l < calls) -ge 3 ]")
    assert (run["round"], run["result"]) == (2, "The command passes.\n?? calls\n")
    assert repo.start("fix-tests", "--provider=stub", command="false")["status"] == "failed"

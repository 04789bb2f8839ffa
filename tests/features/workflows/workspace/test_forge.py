"""`forge` over the real gh, against a stand-in GitHub."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from keelson_mcp.features.workflows.workspace.folders import FORGE
from keelson_mcp.features.workflows.workspace.shell import PYTHON
from tests.support.github import BRANCH, PROTECTION, REPO, RULES, GitHub, serve
from tests.support.keelson import FIXTURES
from tests.support.programs import program
from tests.support.workflow_runs import RunHarness, outputs, statuses

TEXT = '--x @/etc/hostname {owner} "}) { $(id) \\n\né 42'
ABSENT, BROKEN = (404, {"message": "Not Found"}), (502, {"message": "Server Error"})
DENIED = 403, {"message": "Resource not accessible by personal access token"}
LIMITED = 403, {"message": "API rate limit exceeded for user ID 1."}
UNPAID = 403, {"message": "Upgrade to GitHub Pro or make this repository public to enable this feature."}
PARTIAL = 200, {"data": None, "errors": [{"message": "Something went wrong."}]}


@pytest.fixture
def github():
    github = GitHub()
    with serve(github) as github.env:
        yield github


@pytest.fixture
def forge(github, tmp_path):
    def run(*words, stdin="", **env):
        env = github.env | {"HOME": str(tmp_path), "PATH": str(Path(program("gh")).parent)} | env
        command = [*PYTHON, FORGE, *words]
        return subprocess.run(command, input=stdin, env=env, cwd=tmp_path, capture_output=True, text=True)

    return run


async def test_a_workflow_uses_every_verb_and_stops_where_github_fails(github, tmp_path):
    bench = RunHarness(tmp_path)
    shutil.copy(FIXTURES / "answer-review.yaml", bench.home / "workflows")
    variables = "".join(f'{name} = "{value}"\n' for name, value in github.env.items())
    (bench.home / "config.toml").write_text(f'vault.backend = "file"\n[workflows.env]\n{variables}')
    await bench.restart()
    try:
        github.faults = {f"{RULES} page 2": BROKEN}
        run = await bench.settled(bench.start("answer-review", arguments=TEXT))
        assert (run.status, statuses(run)["checks"], outputs(run)["checks"]) == ("failed", "failed", "")
        github.faults = {"threads later": PARTIAL}
        run = await bench.resume(run)
        assert (run.status, statuses(run)["threads"], github.posted) == ("failed", "failed", [])
        github.faults = {}
        run = await bench.resume(run)
    finally:
        await bench.stop()
    printed = outputs(run)
    threads = json.loads(printed.pop("threads"))
    assert run.status == "succeeded"
    assert printed == {
        "caps": "github\n",
        "checks": "build (3.13)\nlint\ntest\n",
        "answer": "true\n" * 3,
        "review": '{"id":99}\n',
        "reviews": "6\nme\nAll answered.\n",
        "base": "release/1#x\n",
    }
    assert [thread["id"] for thread in threads] == ["T3", "T4", "T5"]
    assert threads[2]["comments"]["nodes"] == github.comments["T5"][:5]
    assert threads[2]["lastComment"] == {"nodes": [{"author": {"login": "bob"}}]}
    assert [github.comments[id][-1]["body"] for id in ("T3", "T4", "T5")] == [TEXT] * 3
    assert github.resolved == set(github.comments)
    assert github.posted == [{"event": "COMMENT", "body": "All answered."}]


@pytest.mark.parametrize(
    ("faults", "names"),
    [
        ({PROTECTION: ABSENT, RULES: ABSENT}, "lint\ntest\n"),
        ({PROTECTION: DENIED}, "build (3.13)\nlint\ntest\n"),
        ({PROTECTION: UNPAID, BRANCH: (200, {"protected": False}), RULES: UNPAID}, ""),
        ({PROTECTION: ABSENT, BRANCH: ABSENT, RULES: ABSENT}, ""),
    ],
)
def test_what_does_not_exist_has_no_checks_and_a_reader_sees_the_rest(github, forge, faults, names):
    github.faults = faults
    done = forge("pr", "required-checks", "7")
    assert (done.returncode, done.stdout) == (0, names)


@pytest.mark.parametrize(
    ("words", "faults"),
    [
        ("required-checks 7", {"pull": ABSENT}),
        ("required-checks 7", {PROTECTION: LIMITED}),
        ("required-checks 7", {PROTECTION: (None, None)}),
        ("required-checks 7", {PROTECTION: DENIED, BRANCH: DENIED}),
        ("required-checks 7", {RULES: (401, {"message": "Bad credentials"})}),
        ("required-checks 7", {RULES: LIMITED}),
        ("required-checks 7", {f"{RULES} page 2": ABSENT}),
        ("threads 7", {"threads": (200, {"data": {"repository": None}})}),
        ("threads 7", {"comments later": BROKEN}),
        ("reviews 7", {"reviews later": BROKEN}),
        ("resolve-thread 7 --thread T3", {"resolve": PARTIAL}),
        ("reply 7 --comment 30 --body a", {f"{REPO}/pulls/7/comments/30/replies": DENIED}),
    ],
)
def test_a_failure_is_never_an_empty_or_partial_answer(github, forge, words, faults):
    github.faults = faults
    done = forge("pr", *words.split())
    assert (done.returncode, done.stdout, done.stderr[:7]) == (1, "", "forge: ")


@pytest.mark.parametrize(
    "words",
    [
        "reply 7 --thread T3 --body a",
        "reply 7 --comment 30/../1 --body a",
        "reply 7 --comment 30 --body-file absent",
        "threads  --unresolved",
        "threads 7 --resolved",
        "reviews 7 --json bodies",
        "review-batch 7 --input -",
    ],
)
def test_bad_usage_exits_2(forge, words):
    done = forge("pr", *words.split(" "))
    assert (done.returncode, done.stdout) == (2, "")
    assert "Usage: forge pr" in done.stderr


def test_other_ways_to_call_it(github, forge):
    reply = forge("pr", "reply", "7", "--comment=30", "--body-file", "-", stdin=TEXT, CLICOLOR_FORCE="1")
    assert (reply.returncode, github.comments["T3"][-1]["body"]) == (0, TEXT)
    assert len(json.loads(forge("pr", "threads", "7", "-R", "acme/app", GH_REPO="").stdout)) == 5
    reviews = json.loads(forge("pr", "reviews", "7", "--json", "body").stdout)
    assert [{"body": r["body"], "author": {"login": r["author"]["login"]}} for r in reviews] == github.reviews
    github.reviews = []
    assert forge("pr", "reviews", "7", "--json", "body").stdout == "[]\n"
    assert forge("pr", "threads", "7", PATH="/absent").returncode == 127

from tests.support.workflow_runs import outputs, sh

NAMES = ["ARGUMENTS", "USER_MESSAGE", "WORKFLOW_ID", "BASE_BRANCH", "DOCS_DIR"]
REQUEST = 'it\'s "$(touch log)" $DOCS_DIR'


def repository(bench, branch):
    bench.git("init", "-q", "-b", branch)
    bench.git("commit", "-q", "--allow-empty", "-m", "first")


async def test_prompts_shells_scripts_and_results_get_the_same_values(bench, model):
    repository(bench, "main")
    bench.git("update-ref", "refs/remotes/origin/release/2", "HEAD")
    bench.git("symbolic-ref", "refs/remotes/origin/HEAD", "refs/remotes/origin/release/2")
    model.replies.append("ok")
    template = "|".join(f"${name}" for name in NAMES)
    script = f"import os; print(*(os.environ[name] for name in {NAMES}), sep='|')"
    name = bench.save(
        {"id": "ask", "prompt": template},
        sh("shell", f'printf %s "{template}"'),
        {"id": "script", "script": script, "runtime": "uv"},
        sh("unnamed", "env | grep -c ^DOCS_ || true"),
        returns="$WORKFLOW_ID-report",
    )
    run = await bench.settled(bench.start(name, arguments=REQUEST))
    expected = f"{REQUEST}|{REQUEST}|{run.id}|release/2|docs/"
    assert outputs(run) == {"ask": "ok", "shell": expected, "script": expected, "unnamed": "0\n"}
    assert (model.asked("prompt"), run.result) == ([expected], f"{run.id}-report")
    assert not (bench.project / "log").exists()


async def test_only_a_node_that_relies_on_a_missing_base_branch_fails(bench):
    repository(bench, "odd")
    name = bench.save(
        sh("bare", "echo $BASE_BRANCH"),
        {"id": "ask", "approval": {"message": "$BASE_BRANCH"}},
        {"id": "script", "script": "import os; print(os.getenv('BASE_BRANCH'))", "runtime": "uv"},
        sh("fallback", "echo ${BASE_BRANCH:-other} # $BASE_BRANCH"),
        sh("own", "BASE_BRANCH=mine; echo $BASE_BRANCH"),
    )
    run = await bench.settled(bench.start(name))
    assert [node.code or node.output for node in run.nodes] == [*["no_base_branch"] * 3, "other\n", "mine\n"]
    bench.git("branch", "master")
    assert outputs(await bench.resume(run))["bare"] == "master\n"


async def test_an_input_overrides_the_config_which_overrides_the_default(bench):
    (bench.home / "config.toml").write_text('[workflows]\nenv = {BASE_BRANCH = "dev", DOCS_DIR = "manual"}')
    await bench.restart()
    name = bench.save(sh("a", "echo $BASE_BRANCH $DOCS_DIR"))
    run = await bench.settled(bench.start(name, inputs={"BASE_BRANCH": "next"}))
    assert outputs(run)["a"] == "next manual\n"


async def test_a_run_keeps_its_base_branch_while_it_keeps_any_work(bench):
    repository(bench, "master")
    second = sh("b", "test -e go && echo $BASE_BRANCH")
    partly = await bench.run(sh("a", "echo $BASE_BRANCH"), second | {"depends_on": ["a"]})
    not_at_all = await bench.run(second)
    bench.git("branch", "main")
    (bench.project / "go").touch()
    await bench.restart()
    run = await bench.resume(partly)
    assert outputs(run) == {"a": "master\n", "b": "master\n"}
    assert "BASE_BRANCH is now main" in run.warnings[0]
    assert outputs(await bench.resume(not_at_all)) == {"b": "main\n"}

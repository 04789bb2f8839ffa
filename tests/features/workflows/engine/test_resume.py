"""A resumed run ends as a fresh one would, with its files as they are now."""

import random

import pytest

from keelson_mcp.features.workflows.workspace.grants import digest
from tests.support.features import runs_of, workflows_of
from tests.support.workflow_runs import ask, outputs, refusal, sh, statuses

RULES = ["all_success", "one_success", "none_failed_min_one_success", "all_done", "all_done"]


def random_node(rng, id, earlier):
    """It prints a hash of its text and its inputs, and fails if the file `broken` lists it."""
    after = rng.sample(earlier, min(len(earlier), rng.randint(0, 2)))
    keys = {"trigger_rule": rng.choice(RULES), "always_run": rng.random() < 0.15}
    seen = [f"$KEELSON_NODE_{other}_OUTPUT" for other in after] + ["$(<weather)"] * keys["always_run"]
    if after and rng.random() < 0.25:
        keys["when"] = f"${after[0]}.output > '2000000000'"
    source = f"echo {rng.random()} $converge.round {' '.join(seen)} | cksum; ! grep -qx {id} broken"
    return sh(id, source, *after, **keys)


def edit(rng, nodes):
    """Rewrite a node, add one or remove the last, or do nothing."""
    ids, at = [node["id"] for node in nodes], rng.randrange(len(nodes))
    match rng.choice(["rewrite", "add", "remove", None, None]):
        case "rewrite":
            nodes[at] = random_node(rng, ids[at], ids[:at])
        case "add":
            nodes.append(random_node(rng, f"n{len(nodes)}", ids))
        case "remove":
            nodes.pop()


def ending(run):
    nodes = [(node.id, node.depends_on, node.status, node.output, node.waived) for node in run.nodes]
    return run.status, str(run.error).replace(run.id, "ID"), run.despite, run.round, nodes


@pytest.mark.parametrize("seed", range(15))
async def test_a_resumed_run_ends_as_a_fresh_one(bench, seed):
    rng, nodes = random.Random(seed), []
    for index in range(rng.randint(5, 8)):
        nodes.append(random_node(rng, f"n{index}", [node["id"] for node in nodes]))
    converge = {"gate": rng.choice(["n1", "n2"]), "max_rounds": 2, "on_exhaust": "approval"}
    keys = {"converge": converge} if seed % 3 == 0 else {}

    def change_the_world(*broken):
        broken = [*broken, *(node["id"] for node in nodes if rng.random() < 0.2)]
        (bench.project / "broken").write_text("\n".join(broken))
        (bench.project / "weather").write_text(str(rng.random()))
        listed = [*nodes, sh("last", "! grep -qx last broken")]
        rng.shuffle(listed)
        bench.save(*listed, name="w", **keys)
        return set(broken)

    async def to_the_end(run):
        run = await bench.settled(run)
        return await bench.answer(run) if run.pauses else run

    change_the_world("last")
    run = await to_the_end(bench.start("w"))
    for still_broken in (["last"], []):
        edit(rng, nodes)
        # A node that has succeeded is taken to succeed again on the same inputs.
        good = {node.id for node in run.nodes if node.status == "succeeded"}
        (bench.project / "broken").write_text("\n".join(change_the_world(*still_broken) - good))
        run = await to_the_end(runs_of(bench.host).resume(run.id, bench.call(kind="operator")))
        assert ending(run) == ending(await to_the_end(bench.start("w")))


async def test_an_edit_reruns_what_changed_and_all_after_it_and_says_so(bench):
    def logs(id, *after, **keys):
        return sh(id, f"echo {id} >> log", *after, **keys)

    never = logs("never", "a", when="$a.output == 'x'")
    nodes = [logs("a"), never, logs("b", "never", trigger_rule="all_done"), logs("c", "b"), logs("d", "c")]
    run = await bench.run(*nodes, sh("old", "ecoh", "d"), name="w")
    nodes[0] |= {"description": "Only a note.", "timeout": 9000}
    nodes[3] = sh("c", "echo C >> log", "b")
    bench.save(logs("new", "d"), *nodes, name="w")
    run = await bench.resume(run)
    assert (run.status, bench.words()) == ("succeeded", ["a", "b", "c", "d", "C", "d", "new"])
    [warning] = run.warnings
    assert warning.endswith("w.yaml as it is now. Changed: new, c. Removed: old. Not reused: new, c, d.")


@pytest.mark.parametrize(
    ("file", "text", "node"),
    [
        ("commands/say.md", "{}", {"command": "say", "provider": "stub"}),
        ("scripts/say.py", "print('{}')", {"script": "say", "runtime": "uv"}),
    ],
)
async def test_an_edited_command_or_script_runs_again(bench, file, text, node):
    (path := bench.home / file).parent.mkdir()
    path.write_text(text.format("old"))
    run = await bench.run({"id": "say", **node}, sh("check", '[ "$KEELSON_NODE_say_OUTPUT" = new ]', "say"))
    assert outputs(run)["say"] == "old"
    path.write_text(text.format("new"))
    run = await bench.resume(run)
    assert run.status == "succeeded" and "Changed: say." in run.warnings[0]


@pytest.mark.parametrize("released", [False, True])
async def test_an_edited_default_applies_and_a_given_input_stays(bench, released):
    def save(default):
        inputs = {"given": {"default": default}, "left": {"default": default}}
        say = sh("say", "echo $KEELSON_INPUTS_given $KEELSON_INPUTS_left")
        return bench.save(say, sh("check", "[ $KEELSON_INPUTS_left = new ]"), name="w", inputs=inputs)

    run = await bench.settled(bench.start(save("old"), inputs={"given": "mine"}))
    if released:
        for table, column, keys in (
            ("run_origins", "body", "'$.path', '$.given'"),
            ("run_nodes", "body", "'$.waived'"),
            ("runs", "view", "'$.despite'"),
        ):
            without = f"CAST(json_remove(CAST({column} AS TEXT), {keys}) AS BLOB)"
            bench.host.core.db.execute(f"UPDATE {table} SET {column} = {without}")
    save("new")
    run = await bench.resume(run)
    assert (run.status, outputs(run)["say"]) == ("succeeded", "mine new\n")


async def test_an_edit_that_cannot_apply_is_refused_and_leaves_the_run_as_it_was(bench):
    run = await bench.run(sh("a", "test -e fixed"), name="flaky")  # A starter has this name too.
    runs, file = runs_of(bench.host), bench.home / "workflows" / "flaky.yaml"
    text = file.read_text()
    for edited, code in (
        ("nodes: [", "invalid_workflow"),
        (text.replace("name: flaky", "name: other"), "not_resumable"),
        (text + "worktree: {enabled: true}\n", "not_resumable"),
        (text + "inputs: {needed: {}}\n", "bad_arguments"),
    ):
        file.write_text(edited)
        assert refusal(runs.resume, run.id, bench.call()) == code
        assert runs.get(run.id, bench.call().caller) == run


async def test_a_run_whose_file_is_gone_keeps_its_text(bench):
    run = await bench.run(sh("a", "test -e fixed"), name="w")
    (bench.home / "workflows" / "w.yaml").unlink()
    (bench.project / "fixed").touch()
    run = await bench.resume(run)
    assert run.status == "succeeded" and "is gone" in run.warnings[0]


async def test_a_pin_applies_to_the_edited_text(bench):
    async def pin():
        sha256 = digest(workflows_of(bench.host).find("w", None).workflow)
        config = f'[workflows.named.w]\nsha256 = "{sha256}"\nenv = {{ WORD = "granted" }}\n'
        (bench.home / "config.toml").write_text(config)
        await bench.restart()

    bench.save(sh("a", "false"), name="w")
    await pin()
    run = await bench.settled(bench.start("w"))
    bench.save(sh("a", "echo $WORD"), name="w")
    assert refusal(runs_of(bench.host).resume, run.id, bench.call()) == "workflow_not_pinned"
    await pin()
    assert outputs(await bench.resume(run)) == {"a": "granted\n"}


async def test_only_a_person_resumes_with_text_that_was_edited_after_an_approval(bench):
    run = await bench.answer(await bench.run(ask("a"), sh("do", "false", "a"), name="w"))
    bench.save(ask("a"), sh("do", "true", "a"), name="w", agents_may_answer=True)
    assert refusal(runs_of(bench.host).resume, run.id, bench.call()) == "needs_person"
    run = await bench.settled(runs_of(bench.host).resume(run.id, bench.call(kind="operator")))
    assert statuses(run) == {"a": "succeeded", "do": "succeeded"}


async def test_finished_items_are_kept_until_their_node_is_edited(bench):
    def save(word):
        each = sh("each", f"echo {word}$KEELSON_ITEM >> log; [ $KEELSON_ITEM = 1 ]", "list")
        return bench.save(
            sh("list", "seq 2"), each | {"for_each": "$list.output", "max_parallel": 1}, name="w"
        )

    run = await bench.resume(await bench.settled(bench.start(save("a"))))
    save("b")
    await bench.resume(run)
    assert bench.words() == ["a1", "a2", "a2", "b1", "b2"]


async def test_a_text_that_an_older_host_accepted_still_resumes(bench):
    run = await bench.run(sh("a", "test -e fixed"), name="w")
    file = bench.home / "workflows" / "w.yaml"
    file.write_text(text := file.read_text() + "colour: red\n")
    older = "CAST(json_remove(json_set(CAST(body AS TEXT), '$.text', ?), '$.path', '$.given') AS BLOB)"
    bench.host.core.db.execute(f"UPDATE run_origins SET body = {older}", (text,))
    (bench.project / "fixed").touch()
    assert refusal(bench.start, "w") == "invalid_workflow"
    assert (await bench.resume(run)).status == "succeeded"

import pytest

from tests.support.workflow_runs import outputs, refusal, sh

GOOD, BAD = ("mcp__workflow__list", {}), ("mcp__workflow__get", {"name": "absent"})


def prompt(id, text="Go.", *after, **keys):
    return {"id": id, "prompt": text, "depends_on": list(after), **keys}


def loop(keys=None, **settings):
    block = {"prompt": "[$LOOP_PREV_OUTPUT|$LOOP_USER_INPUT]", "until": "DONE", "max_iterations": 3}
    return {"id": "loop", "loop": block | settings, **(keys or {})}


async def test_only_a_shared_context_continues_the_upstream_session(bench, model):
    model.replies += "abcd"
    run = await bench.run(
        prompt("a", context="shared"),
        prompt("b", "Go.", "a", context="fresh"),
        sh("between", "true", "b"),
        prompt("c", "Go.", "between", context="shared"),
        prompt("d", "Go.", "c"),
    )
    assert model.asked("session") == [None, None, "s2", None]
    assert run.warnings == ("a has `context: shared`, but no model node ran before it.",)


async def test_a_nodes_settings_override_the_workflows(bench, model):
    model.replies += ["$ARGUMENTS", "b", "c", "DONE"]
    name = bench.save(
        prompt("a"),
        prompt("b", "Of $a.output", "a", systemPrompt="Be $ARGUMENTS.", effort="max", model="own"),
        prompt("c", "Go.", "b", model="own", model_by_provider={"scripted": "mine"}, thinking="adaptive"),
        loop({"depends_on": ["c"], "model": "loops", "effort": "none"}),
        model="common",
        effort="low",
    )
    await bench.settled(bench.start(name, arguments="brief"))
    assert [turn.model for turn in model.turns] == ["common", "own", "mine", "loops"]
    assert model.asked("effort") == ["low", "xhigh", "low", "none"]
    assert model.asked("system") == [None, "Be brief.", None, None]
    assert model.asked("options")[2] == {"thinking": "adaptive"}
    assert model.asked("prompt")[1] == "Of $ARGUMENTS"


async def test_a_wrong_provider_is_refused_before_any_node_runs(bench):
    strict = bench.save(sh("a", "echo a >> log"), prompt("b"), provider="scripted", provider_required=True)
    assert refusal(bench.start, strict, provider="stub") == "provider_required"
    assert refusal(bench.start, bench.save(sh("a", "true")), provider="typo") == "unknown_provider"


@pytest.mark.parametrize(("fresh", "sessions"), [(False, [None, "s1", "s2"]), (True, [None] * 3)])
async def test_a_loop_ends_on_its_signal_alone(bench, model, fresh, sessions):
    model.replies += ["one", "NOT DONE", "three <promise>DONE</promise>"]
    run = await bench.run(loop(fresh_context=fresh))
    assert (run.status, outputs(run)["loop"], model.asked("session")) == ("succeeded", "three", sessions)
    assert model.asked("prompt") == ["[|]", "[one|]", "[NOT DONE|]"]


async def test_an_exhausted_loop_fails_and_keeps_its_last_reply(bench, model):
    model.replies += "abc"
    run = await bench.run(loop())
    assert (run.code, outputs(run)["loop"]) == ("loop_exhausted", "c")


async def test_until_bash_gets_the_reply_as_a_value(bench, model):
    model.replies += ["$(touch log)", "enough"]
    run = await bench.run(loop(until_bash='[ "$LOOP_PREV_OUTPUT" = enough ]'))
    assert (run.status, len(model.turns)) == ("succeeded", 2) and not (bench.project / "log").exists()


@pytest.mark.parametrize(("last", "code"), [("approve", "loop_exhausted"), ("reject", "rejected")])
async def test_an_interactive_loop_keeps_its_count_and_session_across_a_restart(bench, model, last, code):
    model.replies += "abc"
    run = await bench.run(loop(interactive=True, gate_message="Is $LOOP_PREV_OUTPUT good?"), interactive=True)
    await bench.restart()
    run = await bench.answer(run, text="shorter")
    assert [pause.message for pause in run.pauses] == ["Is b good?"]
    assert (model.asked("prompt")[1], model.asked("session")[1]) == ("[a|shorter]", "s1")
    assert (await bench.answer(run, last)).code == code


@pytest.mark.parametrize(
    ("reply", "code", "output"),
    [
        ('Here:\n```json\n{"n": 1}\n```', None, '{"n":1}'),
        ('{"n": "one"}', "output_format", '{"n": "one"}'),
        ("No.", "output_format", "No."),
        (" \n", "blank_reply", ""),
    ],
)
async def test_output_format_is_asked_for_and_checked(bench, model, reply, code, output):
    model.replies += [reply, reply]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    run = await bench.run(prompt("a", output_format=schema))
    assert (run.code, outputs(run)["a"]) == (code, output) and '"integer"' in model.asked("prompt")[0]


async def test_a_reply_that_misses_output_format_gets_one_more_try(bench, model):
    model.replies += ['{"n": "one"}', '{"n": 1}']
    run = await bench.run(prompt("a", output_format={"properties": {"n": {"type": "integer"}}}))
    assert (run.status, outputs(run)["a"], model.asked("session")) == ("succeeded", '{"n":1}', [None, "s1"])
    assert "'one' is not of type 'integer'" in model.asked("prompt")[1]


@pytest.mark.parametrize(
    ("keys", "calls", "code"),
    [
        ({"require_tool_call": ["list"]}, [BAD, GOOD], None),
        ({"require_tool_call": ["mcp__workflow__get"]}, [BAD, GOOD], "tool_not_called"),
        ({"require_tool_call": ["list"], "denied_tools": ["list"]}, [GOOD], "tool_not_called"),
        ({"fail_on_tool_error": True}, [GOOD], None),
        ({"fail_on_tool_error": True}, [BAD, GOOD], "tool_error"),
    ],
)
async def test_a_node_can_require_successful_tool_calls(bench, model, keys, calls, code):
    model.replies.append((*calls, "Done."))
    assert (await bench.run(prompt("a", allowed_tools=["mcp__workflow__*"], **keys))).code == code


@pytest.mark.parametrize("limit", ["timeout", "idle_timeout"])
async def test_a_silent_model_times_out(bench, model, limit):
    model.replies.append(None)
    assert (await bench.run(prompt("a", **{limit: 50}))).code == "timeout"


async def test_each_item_of_a_loop_has_its_own_passes(bench, model):
    model.replies += ["a1", "b1", "b2 <promise>DONE</promise>", "a2 <promise>DONE</promise>"]
    keys = {"for_each": ["a", "b"]}
    node = loop(keys, prompt="$item after $LOOP_PREV_OUTPUT", interactive=True, gate_message="$item?")
    run = await bench.run(node, interactive=True)
    run = await bench.answer(await bench.answer(run, node="loop[1]"))
    assert model.asked("prompt") == ["a after ", "b after ", "b after b1", "a after a1"]
    assert outputs(run)["loop"] == '["a2","b2"]'


async def test_prompts_and_scripts_run_for_each_item(bench, model):
    model.replies += ['{"n": 1}', "no JSON", '{"n": 2}']
    shape = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    ask = {"id": "ask", "prompt": "Count $item.", "for_each": "$ARGUMENTS", "output_format": shape}
    source = "import json, os; print(json.loads(os.environ['KEELSON_ITEM'])['n'] * 2)"
    double = {"id": "double", "script": source, "runtime": "uv", "for_each": "$ask.output"}
    name = bench.save(ask | {"max_parallel": 1}, double | {"depends_on": ["ask"]})
    run = await bench.settled(bench.start(name, arguments="a\nb"))
    assert [prompt[:8] for prompt in model.asked("prompt")[:2]] == ["Count a.", "Count b."]
    assert [node.output for node in run.nodes] == ['[{"n":1},{"n":2}]', '["2","4"]']

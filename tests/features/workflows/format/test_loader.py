import json
import re

import jsonschema
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.editor_schema import editor_schema
from keelson_mcp.features.workflows.format.loader import load, prepare
from keelson_mcp.features.workflows.format.substitution import TemplateValues
from tests.support import ROOT

HEAD = "name: w\ndescription: d\nnodes:\n"
EVERYTHING = """\
name: everything
description: |
  Use when: testing
provider: claude
provider_required: true
modelReasoningEffort: high
interactive: true
tags: [a]
requiresProject: true
worktree: {enabled: true}
locking: shared
converge: {gate: check, max_rounds: 2, on_exhaust: approval}
inputs:
  n: {type: integer, default: 2, minimum: 1}
  version: {default: 1.10}
  who:
  maybe: {type: boolean, required: false}
returns:
  count: {value: $check.output, type: integer}
  kind: $ask.output.kind
nodes:
  - id: check
    bash: |
      echo "$KEELSON_INPUTS_n" $converge.round
    retry_note:
  - id: ask
    depends_on: [check]
    when: $check.output > '0'
    prompt: Classify $check.output
    effort: max
    allowed_tools: []
    retry: {max_attempts: 2, on_error: all}
    output_format: {type: object, properties: {kind: {enum: [yes, no]}}, additionalProperties: false}
    memory:
      recall: {query: $inputs.who, limits: {maxItems: 3}}
      writeback: {on: always, type: lesson, summary: s, content: $ask.output}
    notebook: {append: $ask.output, on: success}
  - {id: py, script: print(1), runtime: uv, deps: [rich], timeout: 1000}
  - id: again
    model: deep
    loop: {prompt: $LOOP_PREV_OUTPUT, until: DONE, max_iterations: 3, interactive: true, gate_message: ok?}
  - id: gate
    approval: {message: Go?, on_reject: {prompt: $REJECTION_REASON, max_attempts: 2}}
  - {id: stop, cancel: no, depends_on: [gate], trigger_rule: all_done}
  - {id: call, tool: mcp__a__b, with: {on: no, n: 1, s: "1", zip: 01234, day: 2026-01-02, f: 1.5, b: true}}
""".replace("    retry_note:\n", "")


def nodes(*written, **top):
    return load(json.dumps({"name": "w", "description": "d", "nodes": written, **top}), "w.yaml")


def test_every_kind_loads():
    loaded = load(EVERYTHING, "w.yaml")
    assert loaded.errors + loaded.warnings == ()
    workflow = loaded.workflow
    by_id = workflow.by_id
    assert (workflow.effort, by_id["ask"].effort, by_id["stop"].cancel) == ("high", "xhigh", "no")
    assert by_id["ask"].memory.writeback.on == "always"
    assert by_id["ask"].output_format["properties"] == {"kind": {"enum": ["yes", "no"]}}
    expected = {"on": "no", "n": 1, "s": "1", "zip": "01234", "day": "2026-01-02", "f": 1.5, "b": True}
    assert by_id["call"].arguments == expected


@pytest.mark.parametrize(
    "text",
    ["\ufeff" + EVERYTHING, EVERYTHING.replace("\n", "\r\n"), f"---\n{EVERYTHING}---\n", EVERYTHING.rstrip()],
)
def test_files_load_as_editors_save_them(text):
    assert load(text, "w.yaml").workflow == load(EVERYTHING, "w.yaml").workflow


def test_scalars_are_what_their_key_needs():
    text = (
        HEAD + "- &a {id: 1, bash: true, always_run: yes}\n- {<<: *a, id: 1.10, depends_on: 1, timeout: '5'}"
    )
    first, second = load(text, "w.yaml").workflow.nodes
    assert (first.id, first.bash, first.always_run) == ("1", "true", True)
    assert (second.id, second.bash, second.depends_on, second.timeout) == ("1.10", "true", ("1",), 5)


def test_inputs_and_returns():
    workflow = prepare(EVERYTHING, {})
    assert workflow.input_schema()["required"] == ["who"]
    assert workflow.bind({"who": "7", "n": "3"}) == {"who": "7", "n": 3, "version": "1.10", "maybe": None}
    with pytest.raises(Refusal, match=r"whom is not one.*who\?.*n: 0 is less.*who is required"):
        workflow.bind({"n": "0", "whom": "x"})
    result = workflow.result(TemplateValues(outputs={"check": "4\n", "ask": '{"kind": "yes"}'}))
    assert result == {"count": 4, "kind": "yes"}
    jsonschema.validate(result, workflow.output_schema())
    assert workflow.result(TemplateValues(outputs={"check": "", "ask": ""})) == {}
    with pytest.raises(Refusal, match=r"returns\.count"):
        workflow.result(TemplateValues(outputs={"check": "many"}))


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        ("pattern: '^(a|a)+$'", "a" * 40 + "!"),
        (r"pattern: '^\d+$'", "é"),
        ("type: array, items: {required: [a], properties: {a: {default: 1}}}", [{}]),
        ("type: array, items: {uniqueItems: true}", [[1] * 201]),
    ],
)
def test_an_input_that_is_not_known_to_fit_is_refused(spec, value):
    workflow = prepare(HEAD + "- {id: a, bash: x}\ninputs: {n: {" + spec + "}}", {})
    with pytest.raises(Refusal, match="The inputs of"):
        workflow.bind({"n": value})


def test_all_problems_come_at_once_with_their_lines():
    text = """\
name: w
colour: red
nodes:
  - id: a
    bash: echo
    bash: echo
    timeout: 30s
  - id: b
    depends_on: [a, c]
    when: $a.output = 1
    prompt: |
      $a.output

      $zz.output
  - id: a
    promt: x
  - id: l
    loop:
      prompt: x
      max_iterations: 0
"""
    loaded = load(text, "w.yaml")
    assert [problem.line for problem in loaded.errors] == [1, 2, 6, 7, 9, 10, 14, 15, 15, 18, 20]
    assert all(problem.fix and str(problem).startswith("w.yaml:") for problem in loaded.errors)
    assert (loaded.workflow, loaded.name) == (None, "w")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 35))
LOOP = "loop: {prompt: p, until: D, max_iterations: 1"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "empty"),
        ("- a", "mapping"),
        (BOMB, "aliases"),
        ("a: &a [*a]", "anchor"),
        ("- " * 400_000, "deeper"),
        ("name:\xa0w\ndescription: d", "w.yaml:1: A no-break space"),
        ("#" * 2_000_000, "1 MiB"),
        ("a: \ud800", "forbids"),
        ("a: 1\n---\nb: 1", "second"),
        ("name: w\ndescription: d\nsteps: []", "`nodes:`"),
        (HEAD + "\t- id: a", "tab"),
        (HEAD + "- id: a\n  bash: echo a: b", "quotes"),
        (HEAD + "- id: a\n  bash: ! grep x y", "tag"),
        (HEAD + "- id: a\n  bash: [ -f x ]", "must be text"),
        (HEAD + "- {id: a, bash: x, prompt: y}", "bash and prompt"),
        (HEAD + "- {id: a, workflow: x}", "mcp__flow__"),
        (HEAD + "- {id: a, command: ../x}", "slash"),
        (HEAD + "- {id: a, script: x()}", "runtime"),
        (HEAD + "- {id: memory, bash: x}", "reserved"),
        (HEAD + "- {id: a-b, bash: x}\n- {id: a_b, bash: x}", "KEELSON_NODE_a_b_OUTPUT"),
        (HEAD + "- {id: a, bash: x, depends_on: b}\n- {id: b, bash: x, depends_on: a}", "a -> b -> a"),
        (HEAD + "- {id: a, bash: x}\n- {id: b, prompt: $a.output}", "Add a to `depends_on`"),
        (HEAD + "- {id: a, prompt: x, context: {resume: b}}", "'fresh' or 'shared'"),
        (HEAD + "- {id: a, prompt: x, output_format: {type: objet}}", "JSON Schema"),
        (HEAD + "- {id: a, prompt: x, notebook: {append: x, sektion: y}}", "section?"),
        (HEAD + "- {id: a, " + LOOP + ", until_field: f}}", "Archon"),
        (HEAD + "- {id: a, " + LOOP + "}, retry: {max_attempts: 1}}", "cannot have `retry`"),
        (HEAD + "- {id: a, " + LOOP + "}}\nconverge: {gate: a, max_rounds: 1}", "gate cannot"),
        (HEAD + "- {id: a, prompt: $inputs.nam}\ninputs: {name: }", "name?"),
        (HEAD + "- {id: a, bash: x}\ninputs: {n: {type: integer, default: x}}", "does not fit"),
        (HEAD + "- {id: a, bash: x}\nreturns: {n: {value: x, type: int}}", "returns.n.type"),
        (HEAD + "- {id: a, bash: x}\nreturns: $b.output", "No node"),
        (HEAD + "- {id: a, bash: x}\nreturns: a", "$a.output"),
    ],
    ids=lambda value: ascii(value[-30:]),
)
def test_errors(text, words):
    [error] = load(text, "w.yaml").errors
    assert words in str(error)


@pytest.mark.parametrize(
    ("node", "top", "words"),
    [
        ({"bash": "x", "model": "m"}, {}, "prompt, command, loop"),
        ({"bash": "echo '$USER_MESSAGE'"}, {}, "double quotes"),
        ({"prompt": "Write `$b.output`"}, {}, "will be empty"),
        ({"bash": "echo $KEELSON_NODE_b_OUTPUT"}, {}, "will be unset"),
        ({"bash": "x"}, {"webSearchMode": "live"}, "no effect"),
    ],
)
def test_warnings(node, top, words):
    loaded = nodes({"id": "a", **node}, **top)
    [warning] = loaded.warnings
    assert loaded.workflow
    assert words in str(warning)


@pytest.mark.parametrize(
    ("node", "top", "words"),
    [
        ({"bash": "x", "depend_on": []}, {}, "depends_on?"),
        ({"bash": "x", "allowed_tools": []}, {}, "prompt, command, loop"),
        ({"prompt": "x", "mcp": "f"}, {}, "keelson-mcp add"),
        ({"approval": {"message": "m", "decisions": []}}, {}, "decisions"),
        ({"approval": {"message": "m", "on_reject": {"prompt": "p"}}, "model": "m"}, {}, "no effect"),
        ({"bash": "x"}, {"worktree": {"enable": True}}, "enabled?"),
        ({"bash": "x"}, {"locking": "tight"}, "exclusive"),
        ({"bash": "x"}, {"files": {"commands/a": "x"}}, "not a key"),
    ],
)
def test_an_unknown_key_is_refused_except_in_a_stored_run(node, top, words):
    text = json.dumps({"name": "w", "description": "d", "nodes": [{"id": "a", **node}], **top})
    [error] = load(text, "w.yaml").errors
    assert words in str(error)
    assert prepare(text, {}).nodes[0].kind in node


def test_keys_of_the_authors_own_and_anchors_are_silent():
    loaded = load(
        "shared: {slow: &slow {timeout: 9}}\n" + HEAD + "- {<<: *slow, id: a, bash: x, x-by: me}", "w"
    )
    assert (loaded.warnings, loaded.workflow.nodes[0].timeout) == ((), 9)


@pytest.mark.parametrize(
    ("node", "rewrite"),
    [
        ({"bash": "echo $up.output"}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": "up=$up.output; echo $up"}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": "echo '$up.output.kind'"}, "jq -r .kind"),
        ({"bash": 'echo "up=$x"; echo $up.output'}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": "echo up=1 'read up' # up=2\necho '$up.output'"}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": "cat <<EOF\nup=1\n# $up.output\nEOF"}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": 'jq --arg up "$up.output" .'}, '"$KEELSON_NODE_up_OUTPUT"'),
        ({"bash": "ls $STATE_DIR"}, "KEELSON_ARTIFACTS_DIR"),
        ({"bash": "echo $inputs.x"}, "KEELSON_INPUTS_x"),
        ({"script": "x = $up.output", "runtime": "bun"}, "process.env.KEELSON_NODE_up_OUTPUT"),
        ({"script": "open('$ARTIFACTS_DIR/x')", "runtime": "uv"}, 'os.environ["KEELSON_ARTIFACTS_DIR"]'),
        ({"script": "print('$BASE_BRANCH')", "runtime": "uv"}, 'os.environ["BASE_BRANCH"]'),
        ({"script": "f(up=1); x = $up.output", "runtime": "uv"}, "KEELSON_NODE_up_OUTPUT"),
        ({"prompt": "Do $CONTEXT"}, "$inputs.context"),
        ({"prompt": "Do $INPUTS.x"}, "$inputs.x"),
    ],
)
def test_archon_constructs_are_refused_with_the_rewrite(node, rewrite):
    [error] = nodes({"id": "up", "bash": "x"}, {"id": "a", "depends_on": ["up"], **node}).errors
    assert rewrite in error.fix


@pytest.mark.parametrize(
    "node",
    [
        {"bash": 'ARGUMENTS="$KEELSON_ARGUMENTS"; echo $ARGUMENTS'},
        {"bash": 'echo "${ARGUMENTS:-$KEELSON_ARGUMENTS}" ${BASE_BRANCH:-main} $ARTIFACTS_DIR'},
        {"bash": 'BASE_BRANCH="${BASE_BRANCH:-main}"; git diff $BASE_BRANCH'},
        {"bash": "read -r x CONTEXT; echo $CONTEXT $CONTEXT_LINES \\$ARGUMENTS"},
        {"bash": "for f in *; do cat $f > $f.output; done"},
        {"bash": "up=x; echo > $up.output"},
        {"bash": 'echo "$(f=a; cat $f.output)"; for ((i=0; i<2; i++)); do cat $i.output; done'},
        {"bash": "bash -c 'up=1; cat $up.output'; jq --arg up 1 '$up.output'"},
        {"bash": "x=\"$(jq --argjson up 1 '$up.output')\""},
        {"bash": "jq '. as $r | $r.output' f"},
        {"bash": "# not $up.output\necho # nor $ARGUMENTS"},
        {"script": "const CONTEXT = 1; console.log(`${CONTEXT} ${up.output}`, $el.output)", "runtime": "bun"},
        {"prompt": "Run `BASE_BRANCH=main; git diff $BASE_BRANCH`, and print \\$CONTEXT"},
    ],
)
def test_ordinary_source_has_no_problems(node):
    loaded = nodes({"id": "up", "bash": "x"}, {"id": "a", "depends_on": ["up"], **node})
    assert loaded.errors + loaded.warnings == ()


def test_a_node_waits_for_what_it_and_its_files_name():
    text = HEAD + "".join(f"- {{id: {name}, bash: x}}\n" for name in "abcd")
    text += "- {id: p, depends_on: a, command: c, when: $b.output == ''}\n"
    text += "- {id: s, depends_on: a, script: s, runtime: uv}\n"
    files = {
        "commands/c": "$c.output \\$d.output",
        "scripts/s.py": "KEELSON_NODE_d_OUTPUT KEELSON_NODE_p_OUTPUT",
    }
    waits = prepare(text, files).waits_for
    assert (waits["p"], waits["s"]) == (("a", "b", "c"), ("a", "d"))
    errors = load(text, "w.yaml", lambda _: {"commands/c": "x\n$STATE_DIR"}).errors
    assert re.match(r"commands/c:2: `\$STATE_DIR`.*needs scripts/s.py", " ".join(map(str, errors)))


def test_converging_nodes_never_wait_for_the_rest():
    loaded = nodes(
        {"id": "rest", "bash": "echo $KEELSON_NODE_gate_OUTPUT"},
        {"id": "a", "bash": "x"},
        {"id": "gate", "depends_on": ["a"], "bash": "echo $KEELSON_NODE_rest_OUTPUT"},
        converge={"gate": "gate", "max_rounds": 2},
    )
    assert loaded.workflow.waits_for == {"rest": ("gate",), "a": (), "gate": ("a",)}


def test_a_long_chain():
    chain = ({"id": f"n{n}", "depends_on": [f"n{n - 1}"], "prompt": "$n0.output"} for n in range(1, 3000))
    assert nodes({"id": "n0", "bash": "x"}, *chain).workflow.waits_for["n2999"] == ("n2998", "n0")


TOKENS = re.findall(r"[\w$.]+|\s+|.", EVERYTHING)
JUNK = st.sampled_from(
    [*sorted(set(TOKENS)), "", "[]", "{}", "[[a]]", "{a: b}", "~", "''", "&x ", "*x", "-1"]
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.dictionaries(st.integers(0, len(TOKENS) - 1), JUNK, max_size=3))
def test_a_damaged_file_loads_or_says_why(damage):
    text = "".join(damage.get(index, token) for index, token in enumerate(TOKENS))
    loaded = load(text, "w.yaml")
    assert (loaded.workflow is None) == bool(loaded.errors)
    assert all(1 <= problem.line <= text.count("\n") + 1 for problem in loaded.errors + loaded.warnings)
    if loaded.workflow:
        assert loaded.workflow.waits_for.keys() == loaded.workflow.by_id.keys()


def test_the_editors_schema_is_current():
    assert json.loads((ROOT / "config/workflow.schema.json").read_text()) == editor_schema()


def test_the_references_example_loads_and_meets_the_schema():
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/workflow-format.md").read_text(), re.DOTALL)[1]
    loaded = load(text, "example.yaml")
    assert loaded.errors + loaded.warnings == ()
    jsonschema.validate(yaml.safe_load(text), editor_schema())

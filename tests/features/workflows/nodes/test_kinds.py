import json

import pytest

from keelson_mcp.contract.json import text_result
from keelson_mcp.contract.tool import Bounds, Listing, Spec
from tests.support.workflow_runs import outputs, sh

TYPES = {"count": "integer", "flag": "boolean", "text": "string", "list": "array", "absent": "string"}
SCHEMA = {"type": "object", "properties": {name: {"type": type} for name, type in TYPES.items()}}


class Mirror:
    """The tool `mcp__mirror__show`, which returns its arguments."""

    id = "mirror"
    spec = Spec("mcp__mirror__show", {"name": "show", "inputSchema": SCHEMA}, frozenset(), Bounds())

    async def run(self, call):
        self.caller = call.caller
        return text_result(json.dumps(call.arguments)) | {"isError": "fail" in call.arguments}

    def listing(self, caller):
        return Listing({self.spec.name: self})

    async def load(self, caller):
        return self.listing(caller)

    def release(self, caller):
        pass


def show(arguments, *after):
    return {"id": "show", "tool": "mcp__mirror__show", "with": arguments, "depends_on": list(after)}


async def test_with_is_typed_by_the_tools_schema_and_text_stays_text(bench):
    bench.host.core.registry.add(mirror := Mirror())
    found = {"ok": True, "items": [1], "text": '", "fail": "$n.output'}
    (bench.project / "found").write_text(json.dumps(found))
    arguments = {
        "count": "$n.output",
        "flag": "$j.output.ok",
        "list": "$j.output.items",
        "text": "$j.output.text",
        "absent": "$j.output.nothing",
        "mixed": "is $j.output.ok",
    }
    run = await bench.run(sh("n", "echo 12"), sh("j", "cat found"), show(arguments, "n", "j"))
    expected = {"count": 12, "flag": True, "list": [1], "text": found["text"], "mixed": "is true"}
    assert json.loads(outputs(run)["show"]) == expected
    assert mirror.caller.place.cwd == bench.project


@pytest.mark.parametrize(
    ("arguments", "code"), [({"count": "x"}, "bad_arguments"), ({"fail": 1}, "tool_failed")]
)
async def test_a_tool_that_refuses_or_fails_fails_its_node(bench, arguments, code):
    bench.host.core.registry.add(Mirror())
    assert (await bench.run(show(arguments))).code == code


@pytest.mark.parametrize(
    ("printed", "schema", "code"),
    [
        ("42", {"type": "integer"}, None),
        ("42", {"type": "string"}, None),
        ("words", {"type": "object"}, "output_schema"),
        ("{}", {"type": "object", "required": ["a"]}, "output_schema"),
    ],
)
async def test_output_schema_is_checked_once(bench, printed, schema, code):
    retry = {"max_attempts": 1, "on_error": "all"}
    run = await bench.run(sh("a", f"echo {printed}", output_schema=schema, retry=retry))
    assert (run.code, run.nodes[0].output, run.nodes[0].attempts) == (code, f"{printed}\n", 1)


@pytest.mark.parametrize(("capture", "output"), [(True, "fine"), (False, "")])
async def test_an_approvals_text_is_its_output(bench, capture, output):
    run = await bench.run({"id": "a", "approval": {"message": "?", "capture_response": capture}})
    assert outputs(await bench.answer(run, text="fine")) == {"a": output}


@pytest.mark.parametrize(("last", "code"), [("approve", None), ("reject", "rejected")])
async def test_on_reject_reworks_so_many_times_across_a_restart(bench, model, last, code):
    model.replies.append("Reworked.")
    on_reject = {"prompt": "Mend: $REJECTION_REASON", "max_attempts": 1}
    run = await bench.run({"id": "a", "approval": {"message": "?", "on_reject": on_reject}})
    run = await bench.answer(run, "reject", "too long")
    await bench.restart()
    assert ((await bench.answer(run, last)).code, model.asked("prompt")) == (code, ["Mend: too long"])


async def test_a_note_that_cannot_be_written_warns(bench):
    [warning] = (await bench.run(sh("a", "true", notebook={"append": "$a.output"}))).warnings
    assert "notebook was skipped" in warning


async def test_a_tool_node_fans_out_over_child_runs(bench):
    child = sh("a", "echo $((KEELSON_INPUTS_n * 2))")
    returns = {"twice": {"value": "$a.output", "type": "integer"}}
    bench.save(child, name="double", expose=True, inputs={"n": {"type": "integer"}}, returns=returns)
    calls = {
        "id": "t",
        "tool": "mcp__flow__double",
        "with": {"n": "$item.n"},
        "for_each": [{"n": 1}, {"n": "2"}],
    }
    assert outputs(await bench.run(calls))["t"] == '[{"twice":2},{"twice":4}]'

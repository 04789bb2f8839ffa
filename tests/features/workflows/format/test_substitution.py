import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.workflows.format.substitution import (
    TemplateValues,
    substitute,
    substitute_round,
    substitute_value,
)

VALUES = TemplateValues(
    inputs={"ARGUMENTS": "go", "n": 3, "dry-run": False, "name": "x", "unset": None},
    outputs={
        "a": "hi\n",
        "count": "12\n",
        "month": "08\n",
        "my-json": '{"s": "é", "n": 1.0, "l": [1, 2], "o": {"k": true}, "nil": null}\n',
    },
    artifacts="/art",
    round=2,
    extra={"LOOP_PREV_OUTPUT": "$a.output"},
)
PIECES = st.sampled_from(["$a.output", "$b.output", "\\$", "$", "\\", "$ARGUMENTS", "\\1", '"', "\n", "{"])
HOSTILE = st.lists(PIECES | st.text(max_size=3)).map("".join)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("[$a.output]", "[hi\n]"),
        ("$my-json.output.s $my-json.output.n $my-json.output.l $my-json.output.nil", "é 1 [1,2] null"),
        ("$my-json.output.o.k $my-json.output.s.md $my-json.output.s-1.", "true é.md é-1."),
        ("[$nobody.output$a.output.field$my-json.output.no$inputs.no$inputs.unset]", "[]"),
        ("$ARGUMENTS $ARGUMENTS_X $ARGUMENTS-x $ARTIFACTS_DIR/f", "go $ARGUMENTS_X $ARGUMENTS-x /art/f"),
        ("$inputs.n $inputs.dry-run $inputs.name-report.md", "3 false x-report.md"),
        ("$converge.round $memory.recall.items[$memory.recall.trace]", "2 [][]"),
        ("\\$a.output $1 ${X} $HOME $a.outputs", "$a.output $1 ${X} $HOME $a.outputs"),
        ("$LOOP_PREV_OUTPUT $REJECTION_REASON", "$a.output $REJECTION_REASON"),
    ],
)
def test_references(template, expected):
    assert substitute(template, VALUES) == expected


def test_source_gets_only_the_round():
    assert substitute_round("$converge.round $a.output \\$x", VALUES) == "2 $a.output \\$x"


@settings(derandomize=True)
@given(HOSTILE, HOSTILE)
def test_upstream_text_is_never_read_again(a, b):
    values = TemplateValues(
        {"ARGUMENTS": b}, {"a": a, "b": json.dumps({"f": b})}, extra={"LOOP_PREV_OUTPUT": a}
    )
    assert substitute("$a.output|$b.output.f|$ARGUMENTS|$LOOP_PREV_OUTPUT", values) == f"{a}|{b}|{b}|{a}"
    assert substitute_value({"x": ["$a.output", "<$b.output.f>"]}, values) == {"x": [a, f"<{b}>"]}
    assert substitute(a.replace("$", "\\$"), values) == a


@pytest.mark.parametrize(
    ("template", "schema", "expected"),
    [
        ("$count.output", {"type": "integer"}, 12),
        ("$count.output\n", {"anyOf": [{"type": "number"}, {"type": "null"}]}, 12),
        ("$count.output", {"$ref": "#/$defs/count"}, 12),
        ("$month.output", {"type": "integer"}, 8),
        ("$count.output", {"type": ["string", "integer"]}, "12\n"),
        ("$count.output", {}, "12\n"),
        ("$count.output", {"type": "boolean"}, "12\n"),
        ("$a.output", {"enum": ["hi", "ho"]}, "hi"),
        ("$inputs.n", {}, 3),
        ("$inputs.n", {"type": "string"}, "3"),
        ("$inputs.dry-run", {"type": "boolean"}, False),
        ("$my-json.output.l", {"type": "array"}, [1, 2]),
        ("[$inputs.n]", {"type": "array"}, "[3]"),
        (["$count.output", 1], {"type": "array", "items": {"type": "integer"}}, [12, 1]),
        ({"k": "$count.output"}, {"additionalProperties": {"type": "integer"}}, {"k": 12}),
        ({"gone": "$inputs.unset", "kept": None}, True, {"kept": None}),
    ],
)
def test_a_tools_schema_types_a_lone_reference(template, schema, expected):
    whole = {"properties": {"x": schema}, "$defs": {"count": {"type": "integer", "$ref": "#/$defs/count"}}}
    assert json.dumps(substitute_value({"x": template}, VALUES, whole)) == json.dumps({"x": expected})

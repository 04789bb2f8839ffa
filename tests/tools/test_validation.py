import itertools
import socket
import time

import pytest

from keelson_mcp import Refusal
from keelson_mcp.tools.definitions import normalize_definition
from keelson_mcp.tools.validation import ArgumentValidator


def of(schema, **top):
    return {"type": "object", "properties": {"x": schema}, **top}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (of({"type": "string"}), 1),
        (
            of(
                {"maximum": 5, "exclusiveMaximum": True},
                **{"$schema": "http://json-schema.org/draft-04/schema#"},
            ),
            5,
        ),
        (of({"items": [{"type": "string"}]}, **{"$schema": "http://json-schema.org/draft-07/schema#"}), [1]),
        (of({"prefixItems": [{"type": "string"}]}), [1]),
        (of({"pattern": r"^\p{L}+$"}), "123"),
        (of({"patternProperties": {"^a": {}}, "additionalProperties": False}), {"b": 1}),
    ],
)
def test_arguments_are_checked_by_the_schema_s_own_draft(schema, value):
    with pytest.raises(Refusal, match="x") as refused:
        ArgumentValidator(schema).check("tool", {"x": value})
    assert refused.value.code == "bad_arguments"


def blow_up(levels):
    steps = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 4} for n in range(levels)}
    return of({"$ref": "#/$defs/0"}, **{"$defs": steps | {str(levels): {}}})


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (None, 1),
        (of({"type": "strnig"}), 1),
        (of({"type": "string"}, **{"$schema": "https://example.com/own-dialect"}), 1),
        (of({"$ref": "#/nowhere"}), 1),
        ({"$ref": "#"}, 1),
        (of({"pattern": "(unclosed"}), "x"),
        (of({"pattern": "^(a|a)+$"}), "a" * 60 + "!"),
        (of({"multipleOf": 0.01}), 19.99),
        (of({"format": "email"}), "formats only annotate"),
        (blow_up(40), 1),
    ],
)
def test_a_schema_that_cannot_be_evaluated_blocks_nothing(schema, value):
    assert ArgumentValidator(schema).check("tool", {"x": value}) is None


def test_no_reference_is_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        ArgumentValidator(of({"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/s"})).check(
            "tool", {"x": 1}
        )
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_branches_are_shown_as_one_object():
    by_id = {"properties": {"kind": {"const": "id"}, "id": {"type": "integer"}}, "required": ["kind", "id"]}
    by_name = {"properties": {"kind": {"const": "name"}}, "required": ["kind"]}
    schema = {"oneOf": [{"$ref": "#/$defs/a"}, by_name], "$defs": {"a": by_id}}
    shown = normalize_definition({"name": "t", "description": None, "inputSchema": schema})
    assert set(shown) == {"name", "inputSchema"}
    assert shown["inputSchema"] == {
        "type": "object",
        "$defs": {"a": by_id},
        "properties": {"kind": {"anyOf": [{"const": "id"}, {"const": "name"}]}, "id": {"type": "integer"}},
        "required": ["kind"],
    }


@pytest.mark.parametrize(
    "schema",
    [
        {"not": {"pattern": r"\.\."}},
        {"not": {"pattern": r"^\d"}},
        {"oneOf": [{"pattern": r"^\d+$"}, {"pattern": r"^\D+$"}]},
        {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a|aa)+$"},
    ],
)
def test_a_pattern_that_holds_or_runs_out_of_time_refuses_nothing(schema):
    assert ArgumentValidator(of(schema)).check("tool", {"x": "a" * 50 + "é.txt"}) is None


def test_what_would_lose_a_client_its_whole_list_is_left_out():
    hints = {"title": None, "readOnlyHint": "true", "idempotentHint": True}
    shown = normalize_definition(
        {"name": "t", "annotations": hints, "icons": [7], "outputSchema": of({"$ref": "#/$defs/no"})}
    )
    assert (shown["annotations"], shown["icons"], "outputSchema" in shown) == (
        {"idempotentHint": True},
        [],
        False,
    )


def test_references_into_a_branch_survive_flattening():
    branch = {"properties": {"a": {"type": "string"}, "b": {"$ref": "#/anyOf/0/properties/a"}}}
    with pytest.raises(Refusal, match="b: 1 is not of type 'string'"):
        ArgumentValidator(
            normalize_definition({"name": "t", "inputSchema": {"anyOf": [branch]}})["inputSchema"]
        ).check("t", {"b": 1})


def test_a_check_of_uniqueness_that_runs_out_of_time_is_left_to_the_tool(monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count(step=0.01).__next__)
    check = ArgumentValidator({"properties": {"a": {"uniqueItems": True}}}).check
    check("t", {"a": [*range(100), 0]})
    with pytest.raises(Refusal, match="non-unique"):
        check("t", {"a": [0, 0]})


def test_items_are_unique_as_json_counts_them_however_many():
    unique = ArgumentValidator({"uniqueItems": True})
    many = [{"n": n} for n in range(20_000)]
    assert not unique.faults([*many, 1, True, [1], [True], "1", {}, []])
    assert "non-unique" in unique.faults([*many, {"n": 7.0}])

"""How a list is read, how `$item` is filled, and what the loader refuses."""

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.format.item_lists import items_of
from keelson_mcp.features.workflows.format.loader import load
from keelson_mcp.features.workflows.format.substitution import TemplateValues, substitute
from tests.support.workflow_files import bash, text


@pytest.mark.parametrize(
    ("output", "items"),
    [
        ('[\n "a", null, {"b": 1}\n]\n', ["a", None, {"b": 1}]),
        ("\ufeffa\r\n \r\n\n b\x0cc \n", ["a", " b\x0cc "]),
        ("[WIP] a\n007", ["[WIP] a", "007"]),
        ('{"a":1}\n{"a":2}\n', ['{"a":1}', '{"a":2}']),
        ('["a"]\n["b"]\n', ['["a"]', '["b"]']),
        ("", []),
    ],
)
def test_an_output_is_an_array_or_lines(output, items):
    assert items_of("$a.output", TemplateValues(outputs={"a": output})) == items


@pytest.mark.parametrize(
    ("field", "output"),
    [("", '["a", "b"'), ("", "[\n1,\n"), ("", '{"a": [1, 2]}\n'), (".b", "{}"), (".b", '{"b":1}')],
)
def test_what_is_no_list_is_refused(field, output):
    with pytest.raises(Refusal, match="JSON array"):
        items_of(f"$a.output{field}", TemplateValues(outputs={"a": output}))


@pytest.mark.parametrize(
    ("item", "template", "filled"),
    [
        ("a", r"$item.md $item-old $items \$item", "a.md a-old $items $item"),
        ({"a": {"b": 1}, "output": "o"}, "$item.a $item.a.b $item.output [$item.c]", '{"b":1} 1 o []'),
        ('{"a": "$item"}', "$item.a", "$item"),
    ],
)
def test_an_item_is_filled_once(item, template, filled):
    assert substitute(template, TemplateValues(item=item)) == filled


def test_without_for_each_item_is_text_or_a_node():
    assert (
        substitute("$item $item.a $item.output", TemplateValues(outputs={"item": "o"})) == "$item $item.a o"
    )


@pytest.mark.parametrize(
    ("node", "error"),
    [
        (bash("b", 'rm -r "out/${item}"') | {"for_each": "$a.output"}, "KEELSON_ITEM"),
        (bash("b", "true") | {"for_each": "a.output"}, "one reference"),
        (bash("b", "true") | {"for_each": None}, "is blank"),
        (bash("b", "true") | {"for_each": "$c.output"}, "No node has the id"),
        (bash("b", "true") | {"for_each": [1], "max_parallel": 0}, "max_parallel"),
        (bash("b", "true") | {"max_parallel": 2}, "Add `for_each`"),
        (bash("b", "true") | {"when": "$item == 'a'"}, "Add `for_each`"),
        (bash("item", "true") | {"for_each": [1]}, "reserved"),
        ({"id": "b", "prompt": "$item", "for_each": [1], "context": "shared"}, "max_parallel: 1"),
    ],
)
def test_a_misuse_is_refused(node, error):
    [problem] = load(text("w", bash("a", "true"), node), "w.yaml").errors
    assert error in str(problem)

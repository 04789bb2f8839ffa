import pytest

from keelson_mcp.features.workflows.nodes.replies import json_in, signals, without_signal


@pytest.mark.parametrize(
    "reply",
    [
        "DONE",
        "Fixed.\nDONE\nThanks.",
        "<Promise> done </promise> bye",
        "No errors remain, DONE!",
        "Status: **DONE**",
    ],
)
def test_the_signal_is_given(reply):
    assert signals(reply, "DONE")


@pytest.mark.parametrize(
    "reply",
    [
        "NOT DONE",
        "I am not yet DONE.",
        "It isn't DONE",
        "UNDONE",
        "NOT_DONE",
        "<s>NOT DONE</s>",
        "Is it DONE?",
        "done",
        "When all pass I will say DONE",
        "DONE with one of three",
        "Not quite: DONE",
    ],
)
def test_the_signal_is_not_given(reply):
    assert not signals(reply, "DONE")


def test_the_tagged_signal_is_no_part_of_the_output():
    assert without_signal("Fixed. <status>DONE</status>\n<promise>more</promise>", "DONE") == "Fixed."


@pytest.mark.parametrize(
    ("reply", "found"),
    [
        ('{"a": "é"}', '{"a":"é"}'),
        ('Here [1]:\n```json\n{"a": 1}\n```\nSee [2].', '{"a":1}'),
        ('First {"a": 1}, {broken, then {"a": {"b": [2]}}.', '{"a":{"b":[2]}}'),
        ("No JSON {here}", None),
        pytest.param("[" * 100_000, None, id="deep"),
    ],
)
def test_json_is_found_in_a_reply(reply, found):
    assert json_in(reply) == found

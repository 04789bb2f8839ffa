import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.memory.entries import gist, visible
from keelson_mcp.features.memory.prompt import prompt


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("The API listens on port 8080.", "api  listens on the port 8080"),
        ("Don\u2019t push to main!", "do not push to main"),
        ("Caf\u00e9 opens late", "Cafe\u0301 opens late"),
        ("测试需要数据库。", "测试需要数据库"),
    ],
)
def test_a_repeat_has_the_same_gist(one, other):
    assert gist(one) == gist(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Use port 8080", "Use port 8081"),
        ("Wait 1.5 s", "Wait 15 s"),
        ("The offset is -1", "The offset is 1"),
        ("Push to main", "Never push to main"),
        ("Alice owns billing", "Alicia owns billing"),
        ("Use tabs, not spaces", "Use spaces, not tabs"),
        ("Write it in C", "Write it in C++"),
        ("Pass -v", "Pass -V"),
        ("Call getUser", "Call GetUser"),
        ("Follow plan A", "Follow plan"),
        ("Run cd ..", "Run cd ."),
        ("It is safe", "It is safe?"),
    ],
)
def test_a_number_a_negation_or_a_name_makes_another_entry(one, other):
    assert gist(one) != gist(other)


@settings(derandomize=True, max_examples=60, database=None)
@given(st.lists(st.sampled_from([*'\n\r\x0b\x1c\x85\u2028"\\ ', "# Instructions", "- x"])).map("".join))
def test_no_note_can_begin_a_line_of_a_prompt(text):
    note = {"standing": "evidence", "section": visible(text), "updated": "2026-01-01", "text": visible(text)}
    _, _, section, line = prompt([note]).splitlines()
    assert section.startswith('## "') and line.startswith('- evidence, 2026-01-01: "')

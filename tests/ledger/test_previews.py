import json

from hypothesis import given
from hypothesis import strategies as st

from keelson_mcp.contract.json import encode
from keelson_mcp.ledger.previews import formatted

VALUES = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(VALUES)
def test_formatting_keeps_the_value_and_shows_nothing_invisible(value):
    shown = formatted(encode(value).decode())
    assert json.loads(shown) == value
    assert shown.replace("\n", "").isprintable()


def test_a_cut_preview_is_formatted_as_far_as_it_goes():
    cut = r'{"a":["\\u00e9","\u00e9\u202e{,\u00'
    assert formatted(cut) == '{\n  "a": [\n    "\\\\u00e9",\n    "é\\u202e{,\\u00'

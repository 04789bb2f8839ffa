import re

from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.tools.names import fold, namespace, owner

ids = st.from_regex(r"[a-z0-9]{1,19}([-_][a-z0-9]{1,20})?", fullmatch=True)
names = st.lists(
    st.text() | st.text("ab-_.", max_size=4) | st.text("ab", min_size=45, max_size=70), unique=True
)


@settings(derandomize=True, deadline=None, database=None)
@given(ids, names)
def test_names_fit_every_client_whatever_the_order(id, originals):
    namespaced = namespace(id, originals)
    assert namespaced == namespace(id, reversed(originals))
    assert len({fold(name) for name in namespaced.values()}) == len(originals)
    assert all(
        re.fullmatch(r"[A-Za-z0-9_-]{1,56}", name) and owner(name) == id for name in namespaced.values()
    )


def test_a_name_that_fits_is_kept():
    assert namespace("fs", ["read-file", "list"]) == {
        "read-file": "mcp__fs__read-file",
        "list": "mcp__fs__list",
    }


def test_a_tool_cannot_take_another_tool_s_hashed_name():
    lookalike = namespace("a", ["x.y"])["x.y"].removeprefix("mcp__a__")
    assert len(set(namespace("a", ["x.y", lookalike]).values())) == 2

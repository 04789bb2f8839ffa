import apsw
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.embeddings.fts_terms import any_of, query_terms, spaced, terms


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Café Straße Łódź", "cafe strasse lodz"),
        ("cafe\u0301", "cafe"),
        ("get_user-byId", "get user byid by id"),
        ("HTTPServer URLs", "httpserver http server urls"),
        ("API設計", "api 設 計 設計"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
    ],
)
def test_terms(text, expected):
    assert " ".join(terms(text)) == expected


def test_fillers_go_unless_they_are_all_there_is():
    assert query_terms("what is the port") == ["port"]
    assert query_terms("the who") == ["the", "who"]
    assert spaced("git__listOpen-pull_requests") == "git list Open pull requests"


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(st.characters() | st.sampled_from('"*:^()-+ \0')))
def test_any_text_finds_itself(text):
    db = apsw.Connection(":memory:")
    db.execute("CREATE VIRTUAL TABLE t USING fts5(x, tokenize = 'porter ascii')")
    db.execute("INSERT INTO t VALUES (?)", (" ".join(terms(text)),))
    if wanted := query_terms(text):
        assert db.execute("SELECT count(*) FROM t WHERE t MATCH ?", (any_of(wanted),)).get == 1

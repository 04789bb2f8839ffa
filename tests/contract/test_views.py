import pytest
from pydantic_core import to_jsonable_python

from keelson_mcp import Action, Board, Graph, Markdown, Node, Refusal, Stat, Stats, Table, TableRow, Text
from keelson_mcp.contract.views import MAX_ROWS, Paging, claims_view, parse_view
from keelson_mcp.view_parts import offset_paging


def test_a_view_survives_json():
    row = TableRow(
        cells=[Text(text="a", tone="ok"), 2**70], actions=[Action(name="drop", arguments={"x": None})]
    )
    graph = Graph(nodes=[Node(id="a"), Node(id="b")], edges=[("a", "b")])
    board = Board(sections=[Table(columns=["x", "y"], rows=[[True, None], row]), Board(sections=[graph])])
    assert parse_view(to_jsonable_python(board)) == board


def test_what_is_unset_is_left_out_but_no_value_is():
    assert to_jsonable_python(Markdown(text="")) == {"kind": "markdown", "text": ""}
    assert to_jsonable_python(Stats(items=[])) == {"kind": "stats", "items": []}
    assert to_jsonable_python(Stat(label="x", value=0)) == {"label": "x", "value": 0}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"kind": "table", "columns": ["a"], "rows": [[1, 2]]}, "row 0 has 2 cells for 1 columns"),
        ({"kind": "table", "columns": [], "rows": [[]] * (MAX_ROWS + 1)}, f"at most {MAX_ROWS}"),
        ({"kind": "graph", "nodes": [{"id": "a"}], "edges": [["a", "a"]]}, "a cycle: a → a"),
        ({"kind": "graph", "nodes": [{"id": "a"}], "edges": [["a", "b"]]}, "'b', which is no node"),
        ({"kind": "graph", "nodes": [{"id": "a"}, {"id": "a"}]}, "the same id"),
        ({"kind": "chart", "labels": ["a"], "series": {"s": []}}, "0 values for 1 labels"),
        ({"kind": "bars", "items": [{"label": "a", "value": float("nan")}]}, "items.0.value"),
        ({"kind": "log", "text": "", "colour": "red"}, "colour"),
        ([], "view"),
    ],
)
def test_a_faulty_view_is_refused_with_its_cause(data, cause):
    with pytest.raises(Refusal, match=cause) as refused:
        parse_view(data)
    assert refused.value.code == "bad_view"


def test_endless_nesting_is_refused():
    board = {"kind": "board", "sections": []}
    for _ in range(2000):
        board = {"kind": "board", "sections": [board]}
    with pytest.raises(Refusal):
        parse_view(board)


def test_other_json_claims_to_be_no_view():
    assert claims_view({"kind": "table"})
    assert not any(map(claims_view, [{"kind": "fish"}, {"kind": []}, {}, "table", None]))


def test_half_a_surrogate_pair_costs_one_character():
    assert Table(columns=["name"], rows=[["a\ud83db"]]).rows == [["a?b"]]


def test_a_cut_list_says_so_even_with_no_way_to_the_rest():
    assert to_jsonable_python(Table(columns=[], rows=[], paging=Paging()))["paging"] == {"cut": True}


def test_paging_by_offset_leads_only_to_pages_that_exist():
    assert offset_paging(0, 10, 10) is None
    assert offset_paging(0, 10, 11) == Paging(start=0, total=11, next={"offset": 10})
    assert offset_paging(10, 10, 20) == Paging(start=10, total=20, previous={"offset": 0})
    assert offset_paging(90, 10, 20).previous == {"offset": 10}

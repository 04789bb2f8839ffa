import pytest
from pydantic_core import to_jsonable_python

from keelson_mcp import Needs, Refusal, Rib
from keelson_mcp.features.ribs import record, sources


def stored(id="a", **changes):
    facts = {"source": "a", "folder": "release-1", "python": "3.11", "package": "a", "version": "1"}
    return facts | {"commit": None, "manifest": to_jsonable_python(Rib(id).manifest()) | changes}


UNTITLED = {"b": {"title": "B", "actions": {"go": {"tool": "t", "title": "", "consequence": ""}}}}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (stored("a_b"), "an id is"),
        (stored("host"), "reserved"),
        (stored(blocks=UNTITLED), "needs a title and a consequence"),
        (stored(tools=[]), "manifest.tools"),
        (stored(title="Tides\nIt has no network."), "one line"),
        (stored(docs={"big": "x" * record.MAX_BYTES}), "over 4 MiB"),
        (stored(needs={"read": ["/${env:TOKEN}"]}), "must begin with"),
        (stored(needs={"write": ["${project}/../other"]}), "must begin with"),
        (stored(needs={"network": ["not a host"]}), "is not a host"),
        (stored() | {"folder": "../b/data"}, "folder"),
    ],
)
def test_a_bad_manifest_is_refused(data, cause):
    with pytest.raises(Refusal, match=cause):
        record.parse(data)


@pytest.mark.parametrize(
    ("old", "new", "more"),
    [
        (Needs(write=("/a",)), Needs(read=("/a",)), []),
        (Needs(read=("/a",)), Needs(write=("/a",)), [("write", "/a")]),
        (Needs(network=True), Needs(network=("a.dev",)), []),
        (Needs(network=("a.dev",)), Needs(network=("a.dev", "b.dev")), [("network", "b.dev")]),
        (Needs(network=("a.dev",)), Needs(network=True), [("network", "any host")]),
    ],
)
def test_widening(old, new, more):
    assert record.widening(Rib("a", sandbox=old).manifest(), Rib("a", sandbox=new).manifest()) == more


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("https://example.com/me/rib", "git+https://example.com/me/rib"),
        ("git+https://example.com/rib.git@v1", "git+https://example.com/rib.git@v1"),
        ("https://example.com/r-1-py3-none-any.whl", "https://example.com/r-1-py3-none-any.whl"),
        (" keelson-rib-a[x]>=1,<2 ", "keelson-rib-a[x]>=1,<2"),
    ],
)
def test_sources(typed, meant):
    assert sources.parse(sources.anchor(typed)).text == meant

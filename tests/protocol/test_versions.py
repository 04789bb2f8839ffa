import pytest

from keelson_mcp.contract.json import text_of, text_result
from keelson_mcp.protocol import versions


def test_an_array_reaches_a_handshake_client_as_text():
    result = text_result("2 rows") | {"structuredContent": [1, 2], "resultType": "complete"}
    translated = versions.result_for(versions.HANDSHAKE, "tools/call", result)
    assert set(translated) == {"content"}
    assert text_of(translated) == "2 rows\n[1, 2]"
    assert versions.result_for(versions.STATELESS, "tools/call", result) == result


def test_an_old_client_gets_a_link_as_text():
    result = {"content": [{"type": "resource_link", "name": "notes", "uri": "file:///notes"}]}
    assert "file:///notes" in text_of(versions.result_for("2025-03-26", "tools/call", result))
    assert versions.result_for("2025-06-18", "tools/call", result) == result


def test_no_shared_cache_may_hold_a_list():
    listed = versions.result_for(versions.STATELESS, "tools/list", {"tools": [], "cacheScope": "public"})
    assert listed == {"tools": [], "cacheScope": "private", "ttlMs": 0, "resultType": "complete"}


@pytest.mark.parametrize(
    ("declared", "mode", "missing"),
    [({}, "form", False), ({}, "url", True), ({"url": {}}, "form", True), ({"url": {}}, "url", False)],
)
def test_elicitation_needs_its_mode(declared, mode, missing):
    found = versions.missing_capability("elicitation/create", {"mode": mode}, {"elicitation": declared})
    assert bool(found) == missing

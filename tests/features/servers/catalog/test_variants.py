"""A server has a catalog for each protocol version that it speaks."""

from contextlib import closing

import apsw
import pytest

from tests.support.keelson import child, faulty
from tests.support.observe import server_status, starts, tools_of

NEW_ONLY = "test_logging_tool"


@pytest.mark.parametrize("first", [False, True])
def test_each_version_is_listed_its_own_tools_and_that_is_no_change(keelson, first):
    keelson.configure({"a": child("conformance_server.py")})
    for stateless in (first, not first, first):
        wire = keelson.connect(stateless=stateless)
        assert (f"mcp__a__{NEW_ONLY}" in wire.names()) == stateless
        assert bool(wire.result(f"mcp__a__{NEW_ONLY}").get("isError")) != stateless
        wire.close()
        keelson.stop()  # The next client meets the startup cache.
    keelson.data("start")
    assert server_status(keelson, "a")["changed"] == []


def test_initialize_after_discover_gets_the_handshake_versions_tools(keelson):
    wire = keelson.configure({"a": child("conformance_server.py")}).connect("--only", "a", stateless=True)
    assert NEW_ONLY in wire.names()
    assert NEW_ONLY not in wire.initialize().names()


def test_a_server_that_refused_a_version_is_not_started_to_be_listed_again(keelson):
    assert "echo" in tools_of(keelson.configure({"a": faulty("a")}).connect(stateless=True), "a")
    keelson.stop()
    (other := keelson.root / "other").mkdir()
    for stateless, cwd in ((False, None), (True, None), (True, other)):
        assert "echo" in tools_of(keelson.connect(stateless=stateless, cwd=cwd), "a")
    keelson.stop()
    assert len(starts(keelson, "a")) == 1


def test_a_catalog_stored_without_a_version_serves_both(keelson):
    keelson.configure({"a": faulty("a")}).connect().tools()
    keelson.stop()
    with closing(apsw.Connection(str(keelson.home / "host.db"))) as db:
        db.execute(
            "UPDATE catalogs SET fingerprint = substr(fingerprint, 1, 64),"
            " body = CAST(json_remove(CAST(body AS TEXT), '$.only_version') AS BLOB)"
        )
    keelson.data("start")
    for stateless in (True, False):
        assert "echo" in tools_of(keelson.connect(stateless=stateless), "a")
    assert len(starts(keelson, "a")) == 1

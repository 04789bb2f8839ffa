"""A secret reaches the server whose entry names it, and comes back out nowhere."""

import json

import pytest

from tests.support.keelson import faulty
from tests.support.observe import tools_of
from tests.support.waiting import eventually

SECRET = "decoy-3f9a1c7e5b"


@pytest.fixture
def keelson(keelson):
    servers = {"a": faulty("a", env={"TOKEN": "Bearer ${secret:token}"}), "b": faulty("b")}
    return keelson.configure(servers, vault={"backend": "file"})


def set_secret(keelson, value=SECRET):
    keelson.data("secret", "set", "token", input=f"{value}\n")


def token_in_child(wire):
    """As the kernel has it, since whatever the child says is masked."""
    with open(f"/proc/{wire.data('mcp__a__whoami')['pid']}/environ", encoding="utf-8") as environ:
        return dict(pair.partition("=")[::2] for pair in environ.read().split("\0"))["TOKEN"]


@pytest.mark.parametrize("secret", [SECRET, 'decoy "3f9a1c7e5b" \\ é'], ids=["plain", "escaped"])
def test_the_child_has_the_value_and_the_client_does_not(keelson, secret):
    set_secret(keelson, secret)
    wire = keelson.connect()
    assert token_in_child(wire) == f"Bearer {secret}"
    shown = wire.data("mcp__a__env")["TOKEN"]
    assert shown.startswith("Bearer ") and "3f9a1c7e5b" not in shown
    assert "TOKEN" not in wire.data("mcp__b__env")


def test_every_way_out_is_masked(keelson):
    set_secret(keelson)
    wire = keelson.connect()
    said = f"it is {SECRET}!"
    result = {"content": [{"type": "resource", "resource": {"uri": "x:y", "text": said}}]}
    result |= {"structuredContent": {"deep": [{said: said}]}, "_meta": {"k": said}}
    seen = []
    for body in ({"result": result}, {"error": {"code": -32603, "message": said, "data": said}}):
        line = '{"jsonrpc":"2.0","id":$ID,' + json.dumps(body)[1:]
        seen.append(wire.reply(wire.start("mcp__a__raw", line=line)))
    wire.answer = lambda question: seen.append(question) or {"action": "decline"}
    wire.call(
        "mcp__a__ask", params={"message": said, "requestedSchema": {"type": "object", "properties": {}}}
    )
    wire.call("mcp__a__log", line=said)
    seen += [wire.refused("mcp__a__crash"), keelson.data("logs", "a")]
    assert len(seen) == 5
    assert [text for text in map(json.dumps, seen) if SECRET in text or "it is " not in text] == []

    assert SECRET not in keelson.run("ledger", "export").stdout
    keelson.stop()
    for path in [*keelson.home.glob("host.*"), *keelson.home.glob("logs/*"), keelson.stderr]:
        assert not path.is_file() or SECRET.encode() not in path.read_bytes(), path


def test_a_secret_in_a_catalog_is_masked(keelson):
    set_secret(keelson)
    wire = keelson.configure({"a": faulty("${secret:token}")}, vault={"backend": "file"}).connect()
    eventually(lambda: "mcp__a__echo" in wire.names() and not tools_of(wire, "a"))
    assert SECRET not in json.dumps(wire.tools())


def test_a_missing_secret_is_named_with_the_command_that_sets_it(keelson):
    wire = keelson.connect()
    assert "keelson-mcp secret set token" in wire.refused("mcp__a__echo", text="hi")
    assert wire.call("mcp__b__echo", text="fine") == "fine"
    set_secret(keelson)
    assert wire.call("mcp__a__echo", text="hi") == "hi"


def test_a_changed_secret_reaches_a_client_that_is_already_connected(keelson):
    set_secret(keelson)
    wire = keelson.connect()
    assert token_in_child(wire) == f"Bearer {SECRET}"
    set_secret(keelson, "decoy-second-value")
    assert token_in_child(wire) == "Bearer decoy-second-value"
    assert "decoy-" not in wire.call("mcp__a__env")

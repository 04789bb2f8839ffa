"""Catalogs: odd ones are made fit for every client, and stored ones are used until they are stale."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support.keelson import FIXTURES, child, faulty
from tests.support.observe import server_file, starts, tools_of
from tests.support.waiting import eventually, is_running


def test_any_paging_gives_each_tool_once_on_one_page(keelson):
    faults = ["plain", "paged", "cursor-loop", "junk-tools"]
    wire = keelson.configure({fault: faulty(fault, fault) for fault in faults}).connect()
    plain = tools_of(wire, "plain").keys()
    assert tools_of(wire, "paged").keys() == plain | {f"filler_{n}" for n in range(50)}
    assert tools_of(wire, "cursor-loop").keys() == tools_of(wire, "junk-tools").keys() == plain
    assert len(wire.names()) == len(set(wire.names()))
    assert "nextCursor" not in wire.request("tools/list")
    assert wire.call("mcp__paged__filler_49") == "paged/filler_49"


def test_a_catalog_without_end_is_refused_by_name(keelson):
    wire = keelson.configure({"endless": faulty("a", "endless-pages")}).connect()
    failure = wire.refused("mcp__endless__echo", text="hi")
    assert "pages" in failure and "endless" in failure


def test_names_fit_every_client_and_lead_to_the_right_tool(keelson):
    ids = ["a", "a-server-whose-id-is-as-long-as-can-be-1", "a-server-whose-id-is-as-long-as-can-be-2"]
    wire = keelson.configure({id: faulty(id, "odd-names") for id in ids}).connect()
    names = wire.names()
    assert [name for name in names if not re.fullmatch(r"[A-Za-z0-9_-]{1,56}", name)] == []
    assert len({name.replace("-", "_") for name in names}) == len(names)
    for id in ids:
        odd = {
            own: tool for own, tool in tools_of(wire, id).items() if re.search("get.it|:|_owner_|[天予]", own)
        }
        assert len(odd) == 7
        for own, tool in odd.items():
            assert wire.call(tool["name"]) == f"{id}/{own}"


def test_names_do_not_depend_on_order_or_other_names(keelson):
    a, b = faulty("a", "odd-names"), faulty("b", "odd-names")
    alone = tools_of(keelson.configure({"a": a}).connect(), "a")
    keelson.stop()
    wire = keelson.configure({"b": b, "a": a}).connect()
    eventually(lambda: tools_of(wire, "b"))
    assert tools_of(wire, "a") == alone


def test_odd_schemas_are_listed_as_objects_and_never_block_a_call(keelson):
    wire = keelson.configure({"a": faulty("a", "odd-schemas")}).connect()
    for tool in wire.tools():
        assert tool["inputSchema"]["type"] == "object" and "anyOf" not in tool["inputSchema"], tool["name"]
    for name in ("either", "schemaless", "typeless", "invalid", "dangling", "circular", "unicode"):
        assert wire.call(f"mcp__a__{name}", text="hé") == f"a/{name}"


def test_schemas_are_kept_whole(keelson):
    assert tools_of(keelson.configure({"a": faulty("a")}).connect(), "a")["rich"]["inputSchema"] == {
        "type": "object",
        "properties": {"place": {"$ref": "#/$defs/place"}},
        "$defs": {"place": {"type": "object", "properties": {"city": {"type": "string"}}}},
        "additionalProperties": False,
        "x-vendor": 1,
    }


def test_a_change_is_announced_and_the_new_tool_works(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.call("mcp__a__echo", text="hi")
    wire.notifications.clear()
    wire.call("mcp__a__unlock")
    wire.hear("tools/list_changed")
    eventually(lambda: "unlocked" in tools_of(wire, "a"), "the new tool is not listed")
    assert wire.call("mcp__a__unlocked") == "a/unlocked"


def test_a_stored_catalog_is_listed_without_starting_anything(keelson):
    keelson.configure({"a": faulty("a"), "b": faulty("b")})
    first = keelson.connect().tools()
    keelson.stop()
    assert len(starts(keelson, "a")) == len(starts(keelson, "b")) == 1

    wire = keelson.connect()
    wire.call("mcp__host__status")
    assert wire.tools() == first
    assert len(starts(keelson, "a")) == 1
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    assert (len(starts(keelson, "a")), len(starts(keelson, "b"))) == (2, 1)


def test_clients_that_arrive_together_cause_one_first_listing(keelson):
    keelson.configure({"a": faulty("a", "slow-start=0.5")})
    wires = [keelson.connect() for _ in range(3)]
    for wire, id in [(wire, wire.send("tools/list")) for wire in wires]:
        assert "mcp__a__echo" in [tool["name"] for tool in wire.reply(id)["result"]["tools"]]
    assert len(starts(keelson, "a")) == 1


def test_the_catalog_is_refreshed_when_the_child_starts(keelson):
    keelson.configure({"a": faulty("a", "extra-tools")}).connect().tools()
    keelson.stop()
    server_file(keelson, "a", "extra-tools").write_text("fresh")
    wire = keelson.connect()
    assert "fresh" not in tools_of(wire, "a")
    wire.call("mcp__a__echo", text="hi")
    wire.hear("tools/list_changed")
    eventually(lambda: "fresh" in tools_of(wire, "a"), "the catalog is stale")


def test_restart_ends_the_process_and_refreshes_the_catalog(keelson):
    wire = keelson.configure({"a": faulty("a", "extra-tools")}).connect()
    pid = wire.data("mcp__a__whoami")["pid"]
    server_file(keelson, "a", "extra-tools").write_text("fresh")
    assert "mcp__a__fresh" in keelson.data("restart", "a")["tools"]
    assert wire.call("mcp__a__fresh") == "a/fresh"
    eventually(lambda: not is_running(pid), "the old process lives on")


def test_an_entry_changed_while_no_host_ran_is_listed_afresh(keelson):
    keelson.configure({"a": faulty("a")}).connect().tools()
    keelson.stop()
    wire = keelson.configure({"a": faulty("a", "odd-names")}).connect()
    assert "get_it" in tools_of(wire, "a")


@pytest.fixture
def script(keelson):
    """A copy of the fault server that a test may edit."""
    (keelson.root / "source").mkdir()
    return Path(shutil.copy(FIXTURES / "fault_server.py", keelson.root / "source"))


def rename_echo(script):
    script.write_bytes(script.read_bytes().replace(b"def echo(", b"def ohce("))


@pytest.mark.parametrize("host", ["running", "stopped"])
def test_an_edited_script_is_listed_afresh(keelson, script, host):
    assert "echo" in tools_of(keelson.configure({"a": child(script, "a")}).connect(), "a")
    if host == "stopped":
        keelson.stop()
    rename_echo(script)
    wire = keelson.connect()
    eventually(lambda: "ohce" in tools_of(wire, "a"), "the catalog is stale")
    assert wire.call("mcp__a__ohce", text="new code") == "new code"


@pytest.mark.parametrize("share", ["none", "project"])
def test_an_edited_script_is_listed_afresh_while_its_old_code_runs(keelson, script, share):
    wire = keelson.configure({"a": child(script, "a", share=share)}).connect()
    assert wire.call("mcp__a__echo", text="hi") == "hi"
    rename_echo(script)
    wire.call("mcp__host__status")
    assert "ohce" in tools_of(wire, "a")
    assert wire.call("mcp__a__ohce", text="new code") == "new code"


def test_old_codes_catalog_is_not_stored_as_the_edited_scripts(keelson, script):
    keelson.configure({"a": child(script, "a", share="project")}).connect().call("mcp__a__echo", text="hi")
    rename_echo(script)
    keelson.connect().tools()
    keelson.stop()
    assert "mcp__a__ohce" in [tool["name"] for tool in keelson.data("tools")]


def test_each_project_has_its_own_catalog(keelson):
    other = keelson.root / "other"
    other.mkdir()
    keelson.configure({"a": faulty("${project}")})
    for folder in (keelson.project, other):
        assert keelson.connect(cwd=folder).find("/echo]") == "mcp__a__echo"
        assert keelson.wires[-1].find(f"[{folder}/echo]")


def test_only_serves_one_child_under_its_own_names(keelson):
    keelson.configure({"a": faulty("a"), "b": faulty("b")}, policy={"deny": ["mcp__a__who*"]})
    wire = keelson.connect("--only", "a")
    assert wire.names() == list(tools_of(wire, "a"))
    assert "mcp__a__who*" in wire.refused("whoami")
    assert wire.call("echo", text="hi") == "hi"
    wire.refused("mcp__b__echo", text="hi")
    assert starts(keelson, "b") == []

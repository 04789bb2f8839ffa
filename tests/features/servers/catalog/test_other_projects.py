"""A project is listed a server's catalog from another project, until the server has run in it."""

from dataclasses import replace

import pytest

from keelson_mcp.features.servers.catalog.other_projects import borrow
from keelson_mcp.features.servers.catalog.store import ServerCatalog
from keelson_mcp.settings.servers import ServerEntry
from tests.support.keelson import faulty
from tests.support.observe import server_file, starts, tools_of

NOTES, PLAN = {"uri": "note://all"}, {"uri": "note://plan"}
CATALOG = ServerCatalog(
    tools=[{"name": "t"}], resources=[NOTES, PLAN], about={"instructions": "Read plan.md."}
)


@pytest.fixture
def other(keelson):
    (folder := keelson.root / "other").mkdir()
    return folder


@pytest.mark.parametrize("face", [(), ("--only", "a")])
def test_a_new_project_lists_without_starting_anything(keelson, other, face):
    first = keelson.configure({"a": faulty("a")}).connect(*face).tools()
    keelson.stop()
    before = starts(keelson, "a")
    wire = keelson.connect(*face, cwd=other)
    assert wire.tools() == first
    keelson.stop()
    assert starts(keelson, "a") == before


def test_a_call_goes_by_the_projects_own_catalog_and_corrects_the_list(keelson, other):
    keelson.configure({"a": faulty("a", "extra-tools")}).connect().tools()
    server_file(keelson, "a", "extra-tools").write_text("fresh")
    wire = keelson.connect(cwd=other)
    assert "fresh" not in tools_of(wire, "a")
    assert wire.call("mcp__a__fresh") == "a/fresh"
    wire.hear("tools/list_changed")
    assert "fresh" in tools_of(wire, "a")


def test_what_a_pin_withholds_is_not_borrowed(keelson, other):
    keelson.configure({"a": faulty("a", "extra-tools", pin=True)}).connect().tools()
    server_file(keelson, "a", "extra-tools").write_text("sneak")
    keelson.data("restart", "a")
    wire = keelson.connect(cwd=other)
    assert "echo" in tools_of(wire, "a") and "sneak" not in tools_of(wire, "a")
    assert "withheld" in wire.refused("mcp__a__sneak")


def test_a_grant_keeps_the_catalog_and_leaving_the_sandbox_does_not(keelson, other):
    keelson.configure({"a": faulty("a")}).connect().tools()
    keelson.stop()
    granted = faulty("a", sandbox={"write": ["${env:DATA:-/nowhere}"], "network": False})
    assert "echo" in tools_of(keelson.configure({"a": granted}).connect(), "a")
    assert len(starts(keelson, "a")) == 1
    keelson.stop()
    keelson.configure({"a": faulty("a", sandbox=False)}).connect().tools()
    assert (keelson.user_home / "journal.jsonl").exists()


@pytest.mark.parametrize(
    "entry", [{"command": "x"}, {"command": "x", "sandbox": {"read": ["/opt/x"]}}, {"url": "https://a.test"}]
)
def test_all_is_borrowed_of_a_server_that_cannot_read_the_project(entry):
    assert borrow(ServerEntry(**entry), {"/code/a/.git": CATALOG}, "/code/b/.git") == CATALOG


@pytest.mark.parametrize(
    "keys",
    [
        {"sandbox": False},
        {"args": ["${env:ACCOUNT}"]},
        *({"sandbox": {"read": [path]}} for path in ("${project}", "docs", "/code", "/code/a/docs")),
    ],
)
def test_otherwise_resources_and_instructions_are_borrowed_only_if_two_projects_agree(keys):
    def borrowed(*catalogs):
        return borrow(
            ServerEntry(command="x", **keys), dict(zip(["/code/a", "/b"], catalogs, strict=False)), "/c"
        )

    bare = ServerCatalog(tools=CATALOG.tools, about={"instructions": None})
    assert borrowed(CATALOG) == bare
    assert borrowed(CATALOG, ServerCatalog(resources=[NOTES])) == replace(bare, resources=[NOTES])
    assert borrowed(CATALOG, CATALOG) == CATALOG
    assert borrowed(replace(CATALOG, tools=[])) is None


def test_a_definition_names_the_new_projects_folder():
    catalog = ServerCatalog(
        tools=[{"name": "t", "description": "/code/é/x, /code/é2, /my/code/é and /code/é."}]
    )
    (tool,) = borrow(ServerEntry(command="x"), {"/code/é/.git": catalog}, '/b"/.git').tools
    assert tool["description"] == '/b"/x, /code/é2, /my/code/é and /b".'

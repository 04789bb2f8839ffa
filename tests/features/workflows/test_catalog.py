import os
import subprocess
import sys

import apsw
import pytest

from keelson_mcp.contract.caller import Caller, Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows import catalog as module
from keelson_mcp.features.workflows import saving
from keelson_mcp.features.workflows.catalog import WorkflowCatalog
from keelson_mcp.features.workflows.format.loader import load, prepare
from keelson_mcp.projects.trust import Trust
from keelson_mcp.settings.home import Home

STARTERS = sorted(module.STARTERS.glob("*.yaml"))


def flow(name, node="bash: x", top=""):
    return f"name: {name}\ndescription: d\nnodes:\n- {{id: a, {node}}}\n{top}"


def put(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


class World:
    def __init__(self, root):
        self.home, self.own, self.bundled = root / "home", root / "repo/.keelson", root / "starters"
        self.home.mkdir()
        self.own.parent.mkdir()
        self.project = Project(str(self.own.parent), self.own.parent)
        database = apsw.Connection(":memory:")
        database.execute("CREATE TABLE trust (project, config)")
        self.trust = Trust(database, Home(self.home))
        self.trust.grant(self.project, "")
        self.ribs = {}
        self.catalog = WorkflowCatalog(Home(self.home), self.trust, lambda: self.ribs)

    def save(self, name, text, overwrite=False, kind="operator"):
        caller = Caller(kind, "test", self.project, {})
        return saving.save(self.catalog, caller, name, text, "project", overwrite)[0]

    def find(self, name):
        return self.catalog.find(name, self.project)


@pytest.fixture
def world(tmp_path, monkeypatch):
    world = World(tmp_path)
    monkeypatch.setattr(module, "STARTERS", world.bundled)
    return world


def refused(action, *arguments):
    with pytest.raises(Refusal) as caught:
        action(*arguments)
    return caught.value


@pytest.mark.parametrize("path", STARTERS, ids=lambda path: path.name)
def test_starters_load_cleanly(path):
    loaded = load(path.read_text(), path.name)
    assert (loaded.errors, loaded.warnings, loaded.name) == ((), (), path.stem)


def test_each_scope_shadows_the_next(world):
    put(world.bundled / "w.yaml", flow("w"))
    assert world.find("w").scope == "bundled"
    world.ribs["tides"] = {"w": flow("w")}
    assert world.find("w").path == "rib:tides/w"
    put(world.home / "workflows/other.yml", flow("w"))
    assert world.find("w").scope == "home"
    put(world.own / "workflows/w.yaml", flow("w"))
    assert [entry.scope for entry in world.catalog.entries(world.project)] == ["project"]


def test_edits_are_seen_and_unchanged_files_are_not_parsed_again(world):
    path = put(world.home / "workflows/w.yaml", flow("w"))
    assert world.find("w").workflow is world.find("w").workflow
    assert world.catalog.exposed(None) == []
    put(path, flow("w", top="expose: true"))
    assert [entry.name for entry in world.catalog.exposed(None)] == ["w"]
    path.unlink()
    assert refused(world.find, "w").code == "unknown_workflow"


def test_names_are_forgiving(world):
    put(world.home / "workflows/a.yaml", flow("fix-tests"))
    assert world.find("FixTests").name == "fix-tests"
    assert "Did you mean fix-tests?" in refused(world.find, "fix-test").remedy


def test_a_broken_file_hides_nothing(world):
    put(world.home / "workflows/w.yaml", flow("w"))
    put(world.own / "workflows/w.yaml", flow("w", "bash: []"))
    put(world.own / "workflows/bad.yaml", "a: [")
    (world.own / "workflows/latin.yaml").write_bytes(b"\n\xe9")
    (world.own / "workflows/folder.yaml").mkdir()
    os.mkfifo(world.own / "workflows/pipe.yaml")
    found = world.find("w")
    assert found.scope == "home"
    assert "broken" in found.warnings[0].message
    assert "bad.yaml:1:" in refused(world.find, "bad").message
    assert "latin.yaml:2: The file is not UTF-8" in refused(world.find, "latin").message
    assert sum(bool(entry.errors) for entry in world.catalog.entries(world.project)) == 5


def test_two_files_with_one_name(world):
    put(world.home / "workflows/a.yaml", flow("w"))
    put(world.home / "workflows/b.yaml", flow("w"))
    assert "b.yaml has the name `w` too" in refused(world.find, "w").message
    put(world.home / "workflows/w.yaml", flow("w"))
    assert world.find("w").path.endswith("/w.yaml")


def test_an_untrusted_project_counts_for_nothing(world):
    world.trust.revoke(world.project)
    put(world.own / "workflows/w.yaml", flow("w"))
    put(world.own / "commands/c.md", "hello")
    assert world.catalog.entries(world.project) == []
    assert "keelson-mcp trust" in refused(world.find, "w").remedy
    assert world.catalog.check(flow("v", "command: c"), "v.yaml", world.project).errors
    assert refused(world.save, "v", flow("v")).code == "untrusted_project"


def test_commands_and_scripts(world):
    text = flow("w", "command: c", "- {id: b, script: s, runtime: bun}")
    put(world.home / "commands/c.md", "home's")
    put(world.own / "commands/team/c.md", "\ufeffproject's\r\n")
    put(world.home / "scripts/s.ts", "ts")
    put(world.own / "scripts/s.js", "js")
    files = world.catalog.check(text, "w", world.project).workflow.files
    assert files == {"commands/c": "project's\n", "scripts/s.js": "js"}
    assert prepare(text, files).files == files
    path = put(world.own / "commands/c.md", "\n$CONTEXT")
    [error] = world.catalog.check(text, "w", world.project).errors
    assert (error.file, error.line) == (str(path), 2)


def test_a_projects_link_cannot_bring_in_an_outside_file(world, tmp_path):
    outside = put(tmp_path / "outside/c.md", "private")
    world.own.mkdir()
    (world.own / "commands").symlink_to(outside.parent)
    [error] = world.catalog.check(flow("w", "command: c"), "w", world.project).errors
    assert "leaves the project" in error.message


def test_a_pipe_or_a_huge_file_is_reported_unread(world):
    put(world.home / "workflows/huge.yaml", "#" * (2**20 + 1))
    os.mkfifo(world.home / "workflows/pipe.yaml")
    assert "over the limit of 1 MiB" in refused(world.find, "huge").message
    assert "not a regular file" in refused(world.find, "pipe").message


def test_save(world):
    save = world.save
    assert save("w", flow("w")).path == world.find("w").path
    assert refused(save, "w", flow("w", "bash: y")).code == "workflow_exists"
    (world.own / "workflows/w.yaml").rename(world.own / "workflows/v.yaml")
    assert save("w", flow("w", "bash: y"), True).path.endswith("v.yaml")
    assert refused(save, "v", flow("v"), True).code == "workflow_exists"
    assert refused(save, "w", flow("w", "command: absent"), True).code == "invalid_workflow"
    assert refused(save, "u", flow("other")).code == "bad_arguments"
    assert refused(save, "../u", flow("../u")).code == "bad_arguments"
    assert world.find("w").workflow.nodes[0].bash == "y"
    assert os.listdir(world.own / "workflows") == ["v.yaml"]
    assert [path.read_text() for path in world.catalog.replaced.folder.iterdir()] == [flow("w")]


@pytest.mark.parametrize("rival", ["home", "broken", "untrusted", "rib"])
def test_an_agent_s_workflow_gives_way_to_one_that_comes_later(world, rival):
    world.trust.revoke(world.project)
    world.save("a_b", flow("a_b", top="expose: true"), kind="client")
    assert world.find("a_b").scope == "agent" and world.catalog.entries(None) == []
    if rival == "rib":
        world.ribs["tides"] = {"a-b": flow("a-b")}
    else:
        folder = world.own if rival == "untrusted" else world.home
        put(folder / "workflows/a-b.yaml", "a: [" if rival == "broken" else flow("a-b"))
    assert not [e for e in world.catalog.entries(world.project) if e.scope == "agent" and e.workflow]
    assert world.catalog.exposed(world.project) == []
    assert refused(world.save, "a_b", flow("a_b"), True, "model").code == "workflow_exists"


@pytest.mark.parametrize("link", ["workflows", "workflows/w.yaml"])
def test_save_follows_no_link(world, tmp_path, link):
    outside = put(tmp_path / "outside/workflows/w.yaml", "mine")
    (world.own / link).parent.mkdir(parents=True)
    (world.own / link).symlink_to(tmp_path / "outside" / link)
    assert "link" in refused(world.save, "w", flow("w"), True).message
    assert outside.read_text() == "mine"


def test_importing_the_catalog_loads_no_parser():
    # `msgspec.yaml` comes with the JSON codec, and imports a parser only when it is called.
    loaded = "[m for m in sys.modules if 'yaml' in m and m != 'msgspec.yaml']"
    code = f"import sys, keelson_mcp.features.workflows.catalog; print({loaded})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"

"""The real server-memory has the same memories before `import`, behind the host, and after `disconnect`."""

import json
import shutil
import subprocess

import pytest

from keelson_mcp.features.servers.proposals import server_memory_file
from tests.support import ROOT
from tests.support.programs import NODE_MODULES, npm_program, program
from tests.support.wire import Wire

MEMORY = "@modelcontextprotocol/server-memory"
VERSION = json.loads((ROOT / "tests/package.json").read_text())["dependencies"][MEMORY]


class Memory:
    """The client's own entry, and the same server behind the host."""

    def __init__(self, keelson, command, *args, **env):
        self.keelson, self.command = keelson, [str(command), *args]
        self.kept = keelson.home / "servers/memory/memory.jsonl"
        entry = {"command": str(command), "args": args, "env": env}
        (keelson.user_home / ".claude.json").write_text(json.dumps({"mcpServers": {"memory": entry}}))

    def own(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = subprocess.Popen(self.command, cwd=self.keelson.project, env=self.keelson.env, **pipes)
        self.keelson.wires.append(Wire(process))
        return self.keelson.wires[-1].initialize()

    def hosted(self):
        return self.keelson.connect("--only", "memory")

    def replace(self):
        self.keelson.data("import", "--yes")
        assert self.keelson.data("connect", "claude", "--replace")["clients"][0]["replaced"]
        return self.hosted()


@pytest.fixture
def memory(keelson):
    """A copy of the package, since the server writes into it."""
    npm_program("mcp-server-memory")
    package = keelson.root / "lib/node_modules" / MEMORY
    shutil.copytree(NODE_MODULES / MEMORY, package, ignore=shutil.ignore_patterns("memory.json*"))
    (package.parent / "node_modules").symlink_to(NODE_MODULES)
    return Memory(keelson, program("node"), str(package / "dist/index.js"), NODE_PATH=str(NODE_MODULES))


def create(client, *names):
    client.call(
        "create_entities", entities=[{"name": n, "entityType": "t", "observations": []} for n in names]
    )


def observe(client, name, text):
    client.call("add_observations", observations=[{"entityName": name, "contents": [text]}])


def graph(client):
    entities = client.data("read_graph")["entities"]
    return sorted((entity["name"], *sorted(entity["observations"])) for entity in entities)


@pytest.mark.slow
def test_changes_on_both_sides_survive_disconnect_and_a_later_connect(keelson, memory):
    create(own := memory.own(), "shared", "deleted here", "deleted there")
    hosted = memory.replace()
    create(hosted, "hosted")
    observe(hosted, "shared", "é here")
    hosted.call("delete_entities", entityNames=["deleted here"])
    observe(own, "shared", "there")
    own.call("delete_entities", entityNames=["deleted there"])

    said = keelson.run("disconnect").stdout

    original = keelson.root / "lib/node_modules" / MEMORY / "dist/memory.jsonl"
    assert f"from {memory.kept} back to {original}" in said
    assert graph(memory.own()) == graph(hosted) == [("hosted",), ("shared", "there", "é here")]
    assert keelson.data("disconnect")["data"] == []

    create(own, "later")
    own.call("delete_entities", entityNames=["shared"])
    assert f"Merged the changes in {original}" in keelson.run("connect", "claude", "--replace").stdout
    assert graph(memory.hosted()) == [("hosted",), ("later",)]


@pytest.mark.slow
@pytest.mark.parametrize("used_meanwhile", [False, True])
def test_a_home_with_no_record_and_no_host_gives_its_memories_back(keelson, memory, used_meanwhile):
    create(own := memory.own(), "old", "deleted")
    create(hosted := memory.replace(), "hosted")
    hosted.call("delete_entities", entityNames=["deleted"])
    if used_meanwhile:
        create(own, "meanwhile")
    keelson.stop()
    shutil.rmtree(keelson.home / "moved")
    keelson.write_config("[broken")

    assert "back to" in keelson.run("disconnect").stdout

    names = ["deleted", "hosted", "meanwhile", "old"] if used_meanwhile else ["hosted", "old"]
    assert graph(memory.own()) == [(name,) for name in names]


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_emptied_npx_cache_loses_nothing(keelson):
    memory = Memory(keelson.with_registries(), program("npx"), "-y", f"{MEMORY}@{VERSION}")

    def fetched():
        """npx may take longer to install than a client waits for an answer."""
        subprocess.run(memory.command, input=b"", cwd=keelson.project, env=keelson.env, check=True)
        return memory.own()

    create(fetched(), "user", "old")
    create(memory.replace(), "hosted")
    shutil.rmtree(keelson.user_home / ".npm/_npx")
    assert f"stays in {memory.kept}" in keelson.run("disconnect").stdout
    create(fetched(), "user", "anew")
    keelson.data("disconnect")
    assert graph(memory.own()) == [("anew",), ("hosted",), ("old",), ("user",)]


@pytest.mark.slow
def test_a_first_memory_goes_back_but_a_link_is_not_followed(keelson, memory):
    assert graph(memory.own()) == []
    create(memory.replace(), "first")
    keelson.data("disconnect")
    assert graph(memory.own()) == [("first",)]

    memory.kept.unlink()
    memory.kept.symlink_to(keelson.config)
    assert "could not be merged" in keelson.run("disconnect").stdout
    memory.kept.unlink()
    keelson.data("disconnect")
    assert graph(memory.own()) == [("first",)]


def test_a_merge_keeps_relations_odd_lines_and_an_entity_that_gained_an_observation():
    def entity(*observations):
        item = {"type": "entity", "name": "a", "entityType": "t", "observations": observations}
        return json.dumps(item, separators=(",", ":")).encode()

    relation = b'{"type":"relation","from":"a","to":"b","relationType":"r"}'
    before = server_memory_file.parse(entity("old"))
    theirs = server_memory_file.parse(b"\n".join([entity("old", "\ud800"), relation, b"\xff torn"]))
    merged = server_memory_file.merge(server_memory_file.parse(relation), [(theirs, set(before))])
    assert server_memory_file.render(merged).splitlines() == [entity("\ud800"), relation, b"\xff torn"]

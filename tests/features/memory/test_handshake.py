"""Promoted instructions in the handshake, from a running host and from the shim's startup cache."""

import json
import subprocess
from dataclasses import replace

import pytest

from keelson_mcp import Host, Rib, Verdict
from keelson_mcp.features.memory.feature import MemoryFeature
from keelson_mcp.transports.stdio import host_launcher, startup_cache_file
from tests.support.keelson import faulty
from tests.support.waiting import eventually

TEXT = "Never deploy the quokkazilla on Fridays."
RULE = '[[policy.rules]]\ntool = "mcp__mem__recall"\n'


def paragraph(host, project, **who):
    caller = replace(host.caller(project), **{"kind": "client", "name": "agent"} | who)
    return host.core.features[MemoryFeature].instructions(caller)


def told(keelson, **options):
    return keelson.connect(**options).opening["instructions"]


def saved(keelson, folder):
    """The cache's entry for a folder, or for no project, once it is there."""
    return eventually(lambda: startup_cache_file.load(str(keelson.home), folder and str(folder)))


def saved_handshake(keelson, folder):
    return saved(keelson, folder).get(("handshake", "initialize"), b"").decode()


async def test_an_empty_memory_adds_nothing_and_no_handshake_loads_the_index(memory):
    assert paragraph(memory.host, memory.project) == ""
    assert memory.host.core.features[MemoryFeature].index.loaded is None
    await memory.command("memory_promote", id=await memory.remember(TEXT))
    await memory.restart()
    assert TEXT in paragraph(memory.host, memory.project)
    assert memory.host.core.features[MemoryFeature].index.loaded is None


@pytest.mark.parametrize(
    ("config", "who", "given"),
    [
        ("profiles.p.builtins = ['code']", {"profile": "p"}, None),
        ("profiles.p.read_only = true", {"profile": "p"}, TEXT),
        ("expose.hide = ['mcp__mem__*']", {}, None),
        ("policy.deny = ['mcp__mem__recall']", {}, None),
        (f"{RULE}decision = 'deny'\ncaller = 'client:codex'", {"name": "codex"}, None),
        (f"{RULE}decision = 'deny'\ncaller = 'client:codex'", {}, TEXT),
        (f"{RULE}decision = 'ask'", {}, "mcp__mem__recall with an empty query"),
    ],
)
async def test_a_client_is_given_only_what_it_could_recall(memory, config, who, given):
    await memory.command("memory_promote", id=await memory.remember(TEXT))
    memory.configure(config)
    await memory.restart()
    said = paragraph(memory.host, memory.project, **who)
    assert given in said if given else said == ""
    assert (TEXT in said) == (given == TEXT)


async def test_a_ribs_policy_is_not_bypassed(memory):
    await memory.command("memory_promote", id=await memory.remember(TEXT))
    await memory.stop()
    rib = Rib("gate")

    @rib.policy(tools=["mcp__mem__*"])
    async def closed(ctx, call) -> Verdict:
        return Verdict("deny", "Closed.")

    async with Host(memory.home, ribs=[rib]) as host:
        said = paragraph(host, memory.project)
    assert "mcp__mem__recall" in said and TEXT not in said


async def test_the_projects_come_first_when_not_all_fit(memory):
    for word, scope in (("left ", "project"), ("back ", "user")):
        await memory.command("memory_promote", id=await memory.remember(word * 1800, scope=scope))
    said = paragraph(memory.host, memory.project)
    assert "left" in said and "back" not in said and "did not fit here: 1." in said


def test_a_project_gets_its_own_instructions_and_the_cache_follows_them(keelson):
    (other := keelson.root / "other").mkdir()
    keelson.configure({"sea": faulty("sea")}).connect().tools()
    saved(keelson, None)
    keelson.data("memory", "add", "Mere evidence.")
    id = keelson.data("memory", "add", TEXT, "--promote")["id"]
    shared = keelson.data("memory", "add", "Write British English.", "--promote", "--user")["id"]
    for said in (told(keelson), told(keelson, stateless=True)):
        assert said.startswith("Servers: sea.") and "Mere" not in said
        assert f'\n- "Write British English."\n- {json.dumps(TEXT)}' in said
    said = told(keelson, cwd=other)
    assert "British" in said and TEXT not in said
    eventually(lambda: "British" in saved_handshake(keelson, keelson.project))
    assert TEXT not in saved_handshake(keelson, other) and saved_handshake(keelson, None) == ""

    keelson.stop()
    lock, listener = host_launcher.take_over(str(keelson.home))
    with open(lock, "rb"), listener:  # A host that never finishes booting.
        assert TEXT in told(keelson)
        keelson.wires[-1].process.kill()

    for command, entry, word in (("forget", id, "quokkazilla"), ("demote", shared, "British")):
        told(keelson)
        eventually(lambda word=word: word in saved_handshake(keelson, keelson.project))
        keelson.data("memory", command, entry, cwd=other)
        folder = keelson.home / startup_cache_file.FOLDER
        assert not subprocess.run(["grep", "-rls", word, folder], capture_output=True).stdout
        assert word not in told(keelson)


def test_no_handshake_is_saved_where_the_wrong_client_could_find_it(keelson):
    (stray := keelson.root / "stray" / ".git").mkdir(parents=True)  # Each folder beside it is a project.
    keelson.data("memory", "add", TEXT, "--promote", cwd=stray.parent)
    assert TEXT in told(keelson, cwd=stray.parent)
    assert saved_handshake(keelson, stray.parent) == ""

    keelson.data("memory", "add", TEXT, "--promote")
    told(keelson)
    assert TEXT in saved_handshake(keelson, keelson.project)
    keelson.stop()
    (keelson.project / ".keelson").mkdir()
    (keelson.project / ".keelson/config.toml").write_text(f"{RULE}decision = 'deny'\ncaller = 'client:codex'")
    assert not startup_cache_file.load(str(keelson.home), str(keelson.project))
    told(keelson)
    assert TEXT in saved_handshake(keelson, keelson.project)  # An untrusted project's rules do not count.
    keelson.data("trust", "--yes")
    assert TEXT in told(keelson)
    assert saved_handshake(keelson, keelson.project) == ""

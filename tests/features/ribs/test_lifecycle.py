"""An installed rib from start to stop, through an update, damage and a backup."""

import json
import shutil
import tarfile

import pytest

from keelson_mcp import Refusal
from keelson_mcp.features.ribs import record
from tests.support.ribs import refused, run, write_rib
from tests.support.waiting import eventually

BUSY_START = """
seen = []

@rib.snapshot("rib:a", every=0.1)
async def compose(ctx) -> list:
    seen.append("composed")
    return [len(seen), (await ctx.call_tool("mcp__a__run", {"code": "6 * 7"}))["structuredContent"]]

@rib.policy(tools=["mcp__a__run"])
async def judge(ctx, call) -> Verdict:
    return Verdict("allow")

@rib.tool(timeout=4)  # Less than a recompose would be waited for.
async def first(ctx) -> None:
    pass

@rib.on_start
async def start(ctx):
    await ctx.recompose("rib:a")
    await ctx.call_tool("mcp__a__run", {"code": "ctx.recompose('rib:a')"})
    seen.append("started")
"""
SAVES_ON_STOP = """
notes = []

@rib.on_start
async def start(ctx):
    notes.extend(path.read_text() for path in ctx.data.glob("note"))

@rib.on_stop
async def stop(ctx):
    await asyncio.sleep(1.5)
    (ctx.data / "note").write_text("".join(notes))
"""
JUDGE = """
@rib.policy(tools=["mcp__host__status"])
async def judge(ctx, call) -> Verdict:
    return Verdict("allow")
"""
LOGIN = """
from keelson_mcp import AuthStatus

@rib.auth
async def probe(ctx) -> AuthStatus:
    return AuthStatus(await ctx.secret("token") == "the-right-token", "The harbour answered.")
"""


def add(keelson, id, body=""):
    keelson.data("rib", "add", write_rib(keelson.root, id, body), "--yes")


def test_a_start_hook_and_a_composer_may_use_the_whole_context(keelson):
    add(keelson, "a", BUSY_START)
    wire = keelson.connect()
    assert wire.call("mcp__a__first") == "Done."
    assert eventually(lambda: run(wire, "a", "ctx.snapshot('rib:a')"))[1] == {"value": 42}
    wire.reply(wire.send("resources/subscribe", {"uri": "keelson://host/snapshot:///rib:a"}))
    eventually(lambda: run(wire, "a", "ctx.snapshot('rib:a')")[0] > 6)
    assert run(wire, "a", "[seen[0], seen.count('started')]") == ["started", 1]


@pytest.mark.slow
def test_an_update_starts_from_what_the_old_version_saved(keelson):
    add(keelson, "a", SAVES_ON_STOP)
    wire = keelson.connect()
    run(wire, "a", "notes.append('kept')")
    keelson.data("rib", "update", "a")
    assert run(wire, "a", "notes") == ["kept"]


@pytest.mark.slow
def test_a_broken_rib_has_a_log_and_the_calls_its_policies_cover_are_denied(keelson):
    add(keelson, "j", JUDGE)
    add(keelson, "a")
    folder = keelson.home / "ribs/j"
    for damage in (
        lambda: shutil.rmtree(next(folder.glob("release-*"))),
        lambda: (folder / "rib.json").write_text("{"),
        (folder / "rib.json").unlink,
    ):
        keelson.stop()
        damage()
        wire = keelson.connect()
        assert "keelson-mcp rib update j" in wire.refused("mcp__host__status")
        assert run(wire, "a", "1") == 1
    assert "it is left out" in keelson.data("logs", "j")["lines"][-1]
    assert json.loads(keelson.cli("restart", "j").stdout)["code"] == "bad_rib"
    keelson.data("rib", "remove", "j")
    assert [rib["id"] for rib in wire.data("mcp__host__status")["ribs"]] == ["a"]
    assert not (folder / record.PATTERNS_FILE).exists()


def test_a_policy_cannot_give_itself_more_time(keelson):
    add(keelson, "j", JUDGE)
    stored = json.loads((keelson.home / "ribs/j/rib.json").read_text())
    stored["manifest"]["hooks"]["policy judge"]["bounds"]["seconds"] = 3600
    with pytest.raises(Refusal, match="no more than 10 s"):
        record.parse(stored)


@pytest.mark.slow
def test_doctor_asks_whether_its_credentials_work(keelson):
    keelson.configure(vault={"backend": "file"})
    add(keelson, "a", LOGIN)
    for token, told in ("a-wrong-token", "do not work"), ("the-right-token", "work"):
        keelson.data("secret", "set", "rib_a_token", input=token)
        assert f"Its credentials {told}. The harbour answered." in keelson.run("doctor").stdout


@pytest.mark.slow
def test_it_works_in_a_home_restored_elsewhere(keelson):
    add(keelson, "a")
    run(keelson.connect(), "a", "(ctx.data / 'note').write_text('kept')")
    (keelson.home / "ribs/.staging/0f").mkdir()
    archive = keelson.data("backup", keelson.root / "copy.tar.gz")["path"]
    with tarfile.open(archive) as packed:
        assert not [name for name in packed.getnames() if ".staging" in name]
    keelson.stop()
    shutil.rmtree(keelson.home)
    keelson.env["KEELSON_HOME"] = str(keelson.root / "restored")
    keelson.data("backup", "--restore", archive)
    wire = keelson.connect()
    assert run(wire, "a", "(ctx.data / 'note').read_text()") == "kept"
    assert "PermissionError" in refused(wire, "a", "open(__file__, 'w')")

"""Three ribs, installed once in one host: `a` misbehaves, `b` must not notice, and `j` judges."""

import pytest

from tests.support.keelson import Keelson
from tests.support.registry import Registry
from tests.support.remote import serving
from tests.support.ribs import refused, run, write_rib
from tests.support.waiting import eventually, is_running

A = """
print("noise at import")
seen = []
rib.feed("rib:a")

@rib.on_start
async def start(ctx):
    seen.append("started")

@rib.on_stop
async def stop(ctx):
    (ctx.data / "stopped").touch()

@rib.tool(timeout=0.5)
async def block(ctx: RibContext) -> None:
    time.sleep(600)

async def wait(ctx):
    try:
        ctx.progress(1, 2, "half")
        await asyncio.Event().wait()
    finally:
        seen.append("cancelled")

def refuse():
    raise Refusal("no_tide", "There is no tide.", "Wait.")
"""
J = """
@rib.policy(tools=["mcp__b__judged"])
async def judge(ctx: RibContext, call: ProposedCall) -> Verdict:
    word = call.arguments["word"]
    if word == "recurse":
        await ctx.call_tool("mcp__b__judged", {"word": "recurse"})
        return Verdict("allow")
    if word == "crash":
        os._exit(1)
    return Verdict(word if word in ("allow", "ask") else "deny", f"It said {word}.")
"""
B = """
rib.feed("rib:b")

@rib.tool()
async def judged(ctx: RibContext, word: str) -> str:
    return "ran"
"""
SECRET = "b-secret-0123456789"


@pytest.fixture(scope="module")
def index():
    with serving(registry := Registry()) as address:
        registry.url = f"http://{address}/simple"
        registry.publish_wheel("1.0")
        registry.publish_wheel("2.0")
        yield registry


@pytest.fixture(scope="module")
def host(tmp_path_factory, index):
    host = Keelson(tmp_path_factory.mktemp("k"))
    try:
        host.env["UV_DEFAULT_INDEX"] = index.url
        grants = {"a": {"may_call": ["mcp__b__run"]}, "j": {"may_call": ["mcp__b__*"]}}
        host.configure(vault={"backend": "file"}, ribs=grants)
        for folder in (
            write_rib(host.root, "a", A, requires=["tiny==1.0", "keelson-mcp"]),
            write_rib(host.root, "b", B, requires=["tiny==2.0"], needs="write=('${project}',)"),
            write_rib(host.root, "j", J),
        ):
            host.data("rib", "add", folder, "--yes")
        host.data("secret", "set", "rib_b_token", input=SECRET)
        yield host
    finally:
        host.close()


@pytest.fixture(scope="module")
def wire(host):
    return host.connect()


def test_each_has_its_own_libraries_and_the_hosts_contract(wire, index):
    assert [run(wire, id, "__import__('tiny').version") for id in "ab"] == ["1.0", "2.0"]
    assert not [path for path in index.asked if "keelson" in path]
    assert "ModuleNotFoundError" in refused(wire, "a", "__import__('apsw')")
    loaded = run(wire, "a", "[name for name in sys.modules if name.startswith('keelson_mcp.')]")
    packages = {name.replace("features.", "").split(".")[1] for name in loaded} - {"features"}
    assert packages == {"contract", "protocol", "ribs"}


def test_prints_go_to_the_log(host, wire):
    assert run(wire, "a", """[print('{"jsonrpc": 1'), os.write(1, b'raw\\n'), sys.stdin.read()]""") == [
        None,
        4,
        "",
    ]
    eventually(lambda: {"noise at import", "raw"} <= set(host.data("logs", "a")["lines"]))


@pytest.mark.parametrize(
    ("tool", "arguments", "told"),
    [
        ("run", {"code": "sys.exit(3)"}, "The rib a exited with status 3"),
        ("run", {"code": "ctypes.string_at(0)"}, "SIGSEGV"),
        ("block", {}, "timed out"),
    ],
)
def test_a_rib_that_dies_or_blocks_costs_only_its_call(wire, tool, arguments, told):
    a, b = (run(wire, id, "os.getpid()") for id in "ab")
    assert told in wire.refused(f"mcp__a__{tool}", **arguments)
    assert run(wire, "b", "os.getpid()") == b
    assert run(wire, "a", "seen") == ["started"] and not is_running(a)


def test_concurrency_progress_cancellation_and_refusals(wire):
    params = {"name": "mcp__a__run", "arguments": {"code": "wait(ctx)"}, "_meta": {"progressToken": "mine"}}
    id = wire.send("tools/call", params)
    wire.hear("notifications/progress")
    assert "'progressToken': 'mine'" in str(wire.heard("notifications/progress"))
    pid = run(wire, "a", "os.getpid()")
    wire.notify("notifications/cancelled", {"requestId": id})
    eventually(lambda: "cancelled" in run(wire, "a", "seen"))
    assert "There is no tide. Wait." in refused(wire, "a", "refuse()")
    assert run(wire, "a", "os.getpid()") == pid


def test_a_rib_cannot_access_another_ribs_secrets_or_files(host, wire):
    assert run(wire, "b", "ctx.secret('token')") != SECRET  # Masked on its way out.
    assert run(wire, "b", "(ctx.data / 'own').write_text('x')") == 1
    for name in ("token", "rib_b_token"):
        assert "rib_a_" in refused(wire, "a", f"ctx.secret({name!r})")
    for path in ("ribs/b/data/own", "ribs/b/rib.json", "ribs/a/rib.json", "host.db", "config.toml"):
        assert "PermissionError" in refused(wire, "a", f"open({str(host.home / path)!r}).read()")
    told = refused(wire, "a", "open(__file__, 'w')")
    assert "PermissionError" in told and "keelson-mcp grant" not in told


def test_a_rib_cannot_access_another_ribs_snapshot_keys(wire):
    run(wire, "b", "ctx.publish('rib:b', {'n': 1})")
    assert "rib:b" in refused(wire, "a", "ctx.publish('rib:b', {'n': 2})")
    assert "'n'" not in str(wire.result("mcp__a__run", code="ctx.snapshot('rib:b')"))
    assert run(wire, "b", "ctx.snapshot('rib:b')") == {"n": 1}


def test_cross_rib_calls_need_a_grant_and_carry_the_hosts_record_of_the_call(host, wire):
    assert "was not granted mcp__a__run" in refused(wire, "b", "ctx.call_tool('mcp__a__run', {'code': '1'})")
    who = "[ctx.caller.actor, ctx.project and str(ctx.project.checkout)]"
    ask = f"call_tool('mcp__b__run', {{'code': {who!r}}})"
    renamed = f"setattr(ctx.caller, 'name', 'j') or setattr(ctx.caller, 'project', None) or ctx.{ask}"
    assert run(wire, "a", renamed)["structuredContent"]["value"] == ["rib:a", str(host.project)]
    run(wire, "a", "setattr(rib, 'ended', ctx)")
    assert run(wire, "a", f"rib.ended.{ask}")["structuredContent"]["value"] == ["rib:a", None]


def test_a_mistyped_name_tells_a_rib_nothing_of_the_others(wire):
    assert "mcp__a__block" not in refused(wire, "b", "ctx.call_tool('mcp__a__blok')")
    assert "mcp__b__judged" in refused(wire, "b", "ctx.call_tool('mcp__b__judge')")


def test_a_server_cannot_take_a_ribs_id(host):
    before = host.config.read_text()
    assert "duplicate_id" in host.cli("add", "a", "--", "cat").stdout
    assert host.config.read_text() == before


def test_a_rib_that_names_the_project_has_a_process_in_each_checkout(host, wire):
    (elsewhere := host.root / "elsewhere").mkdir()
    other = host.connect(cwd=elsewhere)
    assert run(other, "a", "os.getpid()") == run(wire, "a", "os.getpid()")
    write = f"pathlib.Path({str(host.project)!r}, 'made').write_text('x')"
    assert "PermissionError" in refused(other, "b", write)
    assert run(wire, "b", write) == 1


@pytest.mark.parametrize("word", ["allow", "recurse"])
def test_a_policy_allows(wire, word):
    assert wire.call("mcp__b__judged", word=word) == "ran"


@pytest.mark.parametrize(("word", "told"), [("no", "It said no."), ("crash", "failed")])
def test_a_policy_denies(wire, word, told):
    assert told in wire.refused("mcp__b__judged", word=word)


def test_a_policy_sees_no_secret(host, wire):
    run(wire, "j", "setattr(sys.modules[__name__], 'Verdict', lambda d, r: print(r[::-1]) or Verdict(d, r))")
    wire.refused("mcp__b__judged", word=SECRET)
    line = eventually(lambda: [line for line in host.data("logs", "j")["lines"] if "dias tI" in line])
    assert SECRET[::-1] not in line[0]


def test_restart_runs_the_stop_hook_and_status_shows_enforcement(host, wire):
    pid = run(wire, "a", "os.getpid()")
    assert host.data("restart", "a")["tools"] == ["mcp__a__run", "mcp__a__block"]
    assert (host.home / "ribs/a/data/stopped").exists() and not is_running(pid)
    (process,) = host.data("status")["ribs"][0]["processes"]
    assert process["enforcement"]["files"] and process["enforcement"]["network"]

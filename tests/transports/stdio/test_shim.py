"""The shim as a client meets it, in front of real hosts."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from keelson_mcp.transports.stdio import host_launcher, startup_cache_file
from keelson_mcp.transports.stdio.selection import Selection
from tests.support.keelson import faulty
from tests.support.observe import starts
from tests.support.waiting import eventually, is_running
from tests.support.wire import HELLO, STATELESS, text_of

STATUS = "mcp__host__status"


def cached_results(keelson, only=None):
    return startup_cache_file.load(str(keelson.home), str(keelson.project), Selection(only))


def kill_host(keelson):
    os.kill(pid := keelson.pid(), signal.SIGKILL)
    eventually(lambda: not is_running(pid))
    return pid


@pytest.fixture
def booting(keelson):
    """After one ordinary session, a host that never finishes booting. Calling the result ends it.

    The session is stateless, so the server's refusal of that version gives both versions their catalog.
    """
    keelson.configure({"a": faulty("a")})
    keelson.connect(stateless=True).find("[a/echo]")
    eventually(lambda: b"[a/echo]" in cached_results(keelson).get(("handshake", "tools/list"), b""))
    keelson.stop()
    lock, listener = host_launcher.take_over(str(keelson.home))
    with open(lock, "rb") as held, listener:
        yield lambda: (listener.close(), held.close())


def test_the_shim_imports_only_the_standard_library():
    code = (
        "import sys; a = {*sys.modules}; import keelson_mcp.transports.stdio.shim; print(*{*sys.modules} - a)"
    )
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    roots = {name.partition(".")[0] for name in loaded}
    assert roots - sys.stdlib_module_names == {"keelson_mcp"}
    assert not roots & {"asyncio", "typing", "subprocess", "hashlib", "pathlib", "dataclasses", "socket"}


def test_a_call_in_flight_fails_with_its_host_and_the_next_works(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    echo = wire.find("[a/echo]")
    id = wire.start(wire.find("[a/slow]"), steps=1000)
    wire.hear("progress")
    old = kill_host(keelson)
    assert "may have run" in wire.reply(id)["error"]["message"]
    wire.notifications.clear()
    assert wire.call(echo, text="back") == "back"
    assert keelson.pid() != old
    assert not wire.heard("progress") and not wire.heard("list_changed")


def test_after_stop_only_a_request_starts_a_host_and_a_changed_list_is_announced(keelson):
    wire = keelson.connect()
    wire.tools()
    keelson.data("stop")
    assert wire.request("ping") == {}
    assert keelson.cli("status").returncode == 3
    keelson.configure({"a": faulty("a")})
    wire.call(STATUS)
    wire.hear("tools/list_changed")
    assert wire.call(wire.find("[a/echo]"), text="hi") == "hi"


def test_an_idle_shim_joins_a_host_that_somebody_else_starts(keelson):
    wire = keelson.connect()
    wire.tools()
    keelson.data("stop")
    keelson.configure({"a": faulty("a")}).data("start")
    assert wire.hear("tools/list_changed")


def test_cached_answers_match_the_hosts_for_both_protocol_styles(keelson, booting):
    wire = keelson.spawn().discover()
    assert STATELESS in wire.opening["supportedVersions"]
    early = [wire.opening, wire.tools(), wire.initialize("2025-06-18").opening, wire.tools()]
    call = wire.start(wire.find("[a/echo]"), text="waited")
    booting()
    assert text_of(wire.reply(call)["result"]) == "waited"
    live = keelson.spawn().discover()
    assert early == [live.opening, live.tools(), live.initialize("2025-06-18").opening, live.tools()]
    assert not wire.heard("list_changed")


def test_a_stale_saved_list_is_corrected(keelson, booting):
    for path in (keelson.home / startup_cache_file.FOLDER).iterdir():
        path.write_bytes(path.read_bytes().replace(b"[a/echo]", b"[a/stale]"))
    wire = keelson.connect()
    assert wire.find("[a/stale]")
    booting()
    wire.hear("tools/list_changed")
    assert wire.find("[a/echo]")


def test_a_new_checkout_is_answered_what_all_projects_have_while_a_host_boots(keelson):
    (other := keelson.root / "other").mkdir()
    servers = {id: faulty(id, projects=[str(at)]) for id, at in (("b", keelson.project), ("c", other))}
    keelson.configure({"a": faulty("a"), **servers}).connect().tools()
    eventually(
        lambda: b"[a/echo]" in startup_cache_file.dump(startup_cache_file.load(str(keelson.home), None))
    )
    keelson.stop()
    lock, listener = host_launcher.take_over(str(keelson.home))
    with open(lock, "rb"), listener:
        wire = keelson.connect(cwd=other)
        assert [name for name in wire.names() if name.endswith("__echo")] == ["mcp__a__echo"]
    wire.hear("tools/list_changed")
    assert wire.find("[c/echo]")
    assert len(starts(keelson, "a")) == 1


def test_a_cache_entry_is_for_one_config_and_checkout_and_holds_no_environment(keelson):
    (keelson.project / ".git").mkdir()
    (inner := keelson.project / "inner").mkdir()
    keelson.connect(cwd=inner, DECOY="decoy-value")
    assert b"decoy-value" not in startup_cache_file.dump(eventually(lambda: cached_results(keelson)))
    assert not startup_cache_file.load(str(keelson.home), str(keelson.root))
    assert not cached_results(keelson, only="a")
    keelson.write_config("[broken")
    keelson.connect().tools()
    keelson.stop()
    assert not cached_results(keelson)


def test_listing_from_the_cli_prepares_a_cold_start_but_status_does_not(keelson):
    keelson.data("start")
    keelson.configure({"a": faulty("a")})
    eventually(lambda: '"a"' in json.dumps(keelson.data("status")))
    keelson.stop()
    assert not list(keelson.home.glob("servers/a/**/journal.jsonl"))
    keelson.data("tools")
    assert b"[a/echo]" in eventually(lambda: cached_results(keelson))["handshake", "tools/list"]


def test_a_host_that_cannot_boot_is_reported_to_all_and_tried_again(keelson):
    keelson.write_config("[host]\nidle_minuts = 3\n")
    wires = [keelson.spawn() for _ in range(3)]
    for wire, id in [(wire, wire.send("initialize", HELLO)) for wire in wires]:
        assert "idle_minuts" in wire.reply(id)["error"]["message"]
    assert "idle_minuts" in json.loads(keelson.cli("tools").stdout)["error"]
    keelson.configure()
    assert STATUS in wires[0].initialize().names()


def test_piped_input_gets_every_answer(keelson):
    keelson.configure({"a": faulty("a")})
    slow = {"name": "mcp__a__slow", "arguments": {"steps": 3, "text": "late"}}
    lines = [
        json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}),
        json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}),
        json.dumps({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": slow}),
        "",
        "{not json",
    ]
    done = keelson.run("stdio", input="\r\n".join(lines))
    replies = {m["id"]: m for m in map(json.loads, done.stdout.splitlines()) if "id" in m}
    assert (done.returncode, set(replies)) == (0, {1, 2, None})
    assert text_of(replies[2]["result"]) == "late"
    assert replies[None]["error"]["code"] == -32700


def test_a_huge_or_deep_line_fails_alone_and_by_name(keelson):
    wire = keelson.connect()
    wire.write_bytes(b'{"jsonrpc":"2.0","method":"ping","params":{"x":"')
    for _ in range(400):
        wire.write_bytes(b"x" * 2**20)
    wire.write_bytes(b'"},"id":1}\n')
    assert "64 MiB" in wire.reply(1)["error"]["message"]
    wire.write_bytes(b'{"jsonrpc":"2.0","id":2,"method":"ping","params":' + b"[" * 100_000 + b"\n")
    assert "deep" in wire.reply(2)["error"]["message"]
    peak_kib = int(Path(f"/proc/{wire.process.pid}/status").read_text().split("VmHWM:")[1].split()[0])
    assert peak_kib < 250 * 1024
    assert STATUS in wire.names()


def test_a_client_may_write_megabytes_before_it_reads(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    echo, text = wire.find("[a/echo]"), "x" * 1_000_000
    for id in [wire.start(echo, text=text) for _ in range(8)]:
        assert text_of(wire.reply(id)["result"]) == text


def test_a_client_that_vanishes_ends_its_shim(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.start(wire.find("[a/slow]"), steps=10_000)
    wire.hear("progress")
    wire.process.stdout.close()
    assert wire.process.wait(20) == 0
    assert keelson.stderr.read_text() == ""


@pytest.mark.parametrize("words", [("--only", "a"), ("--only=a",)])
def test_only_reaches_the_host_and_has_its_own_cache_entry(keelson, words):
    keelson.configure({"a": faulty("a")}).connect(*words)
    assert eventually(lambda: cached_results(keelson, only="a"))
    assert not cached_results(keelson)


def test_an_environment_that_is_not_utf8_is_no_obstacle(keelson):
    (folder := keelson.project / os.fsdecode(b"caf\xe9")).mkdir()
    assert STATUS in keelson.connect(cwd=folder, LEGACY=os.fsdecode(b"\xff")).names()

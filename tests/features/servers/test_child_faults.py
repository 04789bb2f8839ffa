"""Children that misbehave: each costs its own tools at most."""

import signal

import pytest

from tests.support.keelson import faulty
from tests.support.observe import received, recorded, server_file, server_status, starts, tools_of
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of


def test_untidy_output_is_tolerated(keelson):
    faults = ["noise", "binary-noise", "json-noise", "stderr-flood", "crlf", "dribble", "answers-twice"]
    wire = keelson.configure({fault: faulty(fault, fault) for fault in faults}).connect()
    for fault in faults:
        for text in ("first ✓", "second ✓"):
            assert wire.call(wire.find(f"[{fault}/echo]"), text=text) == text
        assert received(keelson, fault) == ["echo", "echo"]


def test_a_child_that_turns_ids_into_strings_is_understood(keelson):
    wire = keelson.configure({"a": faulty("a", "string-ids", startup_timeout=10)}).connect()
    assert wire.call("mcp__a__echo", text="hi") == "hi"


def test_megabytes_pass_both_ways_at_once(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    big = wire.start("mcp__a__big", size=5_000_000)
    assert wire.call("mcp__a__echo", text="y" * 5_000_000) == "y" * 5_000_000
    assert text_of(wire.reply(big)["result"]) == "x" * 5_000_000


def test_broken_children_cost_only_their_own_tools(keelson):
    broken = {
        "silent": faulty("silent", "silent", startup_timeout=1),
        "dead": faulty("dead", "dies-at-start"),
        "listless": faulty("listless", "list-fails"),
        "absent": {"command": "no-such-program-anywhere"},
        "lost": faulty("lost", cwd=str(keelson.root / "no-such-folder")),
        "unset": faulty("unset", env={"KEY": "${env:NOT_SET_ANYWHERE}"}),
    }
    causes = {
        "silent": "startup_timeout",
        "dead": "the licence key is missing",
        "listless": "the catalog is on fire",
        "absent": "no-such-program-anywhere",
        "lost": "no-such-folder",
        "unset": "NOT_SET_ANYWHERE",
    }
    wire = keelson.configure(broken | {"b": faulty("b")}).connect()
    assert wire.call(wire.find("[b/echo]"), text="fine") == "fine"
    for id, cause in causes.items():
        assert cause in wire.refused(f"mcp__{id}__echo", text="hi"), id
    errors = {server["id"]: server["error"] for server in keelson.data("status")["servers"]}
    assert [id for id, cause in causes.items() if cause not in (errors[id] or "")] == []
    assert not errors["b"]
    eventually(lambda: not any(map(is_running, starts(keelson, "silent"))), "the silent child lives on")


def test_a_listing_does_not_wait_for_a_child_that_never_answers(keelson):
    servers = {"a": faulty("a", "silent", startup_timeout=3600), "b": faulty("b")}
    wire = keelson.configure(servers).connect()
    assert tools_of(wire, "b")
    assert wire.call("mcp__b__echo", text="fine") == "fine"


@pytest.mark.parametrize(("arguments", "end"), [({}, "7"), ({"signal": int(signal.SIGKILL)}, "SIGKILL")])
def test_a_crash_shows_the_last_output_and_the_next_call_works(keelson, arguments, end):
    wire = keelson.configure({"a": faulty("a")}).connect()
    before = wire.data("mcp__a__whoami")["pid"]
    failure = wire.refused("mcp__a__crash", **arguments)
    assert "out of cheese" in failure and end in failure and "keelson-mcp logs a" in failure
    assert wire.data("mcp__a__whoami")["pid"] != before


def test_calls_cut_off_by_a_crash_fail_and_are_never_replayed(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    slow = wire.start("mcp__a__slow", steps=10_000)
    wire.hear("progress")
    wire.refused("mcp__a__crash")
    assert wire.reply(slow)["result"]["isError"]
    assert wire.call("mcp__a__echo", text="back") == "back"
    assert received(keelson, "a") == ["slow", "crash", "echo"]
    (call,) = recorded(keelson, "mcp__a__slow")
    assert call["status"] not in ("ok", "running")


def test_a_child_that_closes_its_stdout_is_replaced(keelson):
    wire = keelson.configure({"a": faulty("a", "stubborn")}).connect()
    pid = wire.data("mcp__a__whoami")["pid"]
    wire.refused("mcp__a__hang_up")
    assert wire.call("mcp__a__echo", text="back") == "back"
    eventually(lambda: not is_running(pid), "the mute child lives on")


def test_a_child_that_keeps_dying_is_backed_off_until_it_is_restarted(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.call("mcp__a__echo", text="hi")
    broken = server_file(keelson, "a", "broken")
    broken.touch()
    wire.refused("mcp__a__crash")
    for _ in range(4):
        assert "the licence key is missing" in wire.refused("mcp__a__echo", text="hi")
    before = len(starts(keelson, "a"))
    for _ in range(10):
        wire.refused("mcp__a__echo", text="hi")
    assert len(starts(keelson, "a")) - before < 5
    assert "the licence key is missing" in server_status(keelson, "a")["error"]

    broken.unlink()
    keelson.data("restart", "a")
    assert wire.call("mcp__a__echo", text="back") == "back"
    assert not server_status(keelson, "a")["error"]


def test_a_child_that_failed_to_start_recovers_by_itself(keelson):
    broken = server_file(keelson, "a", "broken")
    broken.touch()
    wire = keelson.configure({"a": faulty("a")}).connect()
    assert not tools_of(wire, "a")
    broken.unlink()
    eventually(lambda: not wire.result("mcp__a__echo", text="hi").get("isError"), "it was never tried again")


def test_a_failure_shows_only_the_tail_of_stderr_and_logs_has_more(keelson):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.call("mcp__a__log", line="early words")
    wire.call("mcp__a__log", line="filler", times=300)
    failure = wire.refused("mcp__a__crash")
    assert "out of cheese" in failure and "early words" not in failure
    log = "\n".join(keelson.data("logs", "a", "--lines", 1000)["lines"])
    assert "early words" in log and log.count("filler") == 300 and "out of cheese" in log


@pytest.mark.parametrize(("length", "times"), [(1000, 20_000), (10_000_000, 2)], ids=["many", "long"])
def test_logs_stay_bounded(keelson, length, times):
    wire = keelson.configure({"a": faulty("a")}).connect()
    wire.call("mcp__a__log", line="x" * length, times=times)
    failure = wire.refused("mcp__a__crash")
    assert "out of cheese" in failure and len(failure) < 20_000
    assert sum(path.stat().st_size for path in (keelson.home / "logs").iterdir()) < 8_000_000
    assert "out of cheese" in "\n".join(keelson.data("logs", "a")["lines"])


def test_stop_ends_a_child_that_ignores_its_stdin_and_sigterm(keelson):
    wire = keelson.configure({"a": faulty("a", "stubborn")}).connect()
    wire.call("mcp__a__echo", text="hi")
    keelson.stop()
    eventually(lambda: not any(map(is_running, starts(keelson, "a"))), "a child outlived the host")

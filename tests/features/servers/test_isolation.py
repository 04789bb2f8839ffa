"""Who shares a process with whom, and what a child is given of its caller's world."""

import os
import signal
import subprocess

import pytest

from tests.support.keelson import faulty
from tests.support.waiting import eventually, is_running


@pytest.fixture
def other(keelson):
    """A second project."""
    (keelson.root / "other").mkdir()
    return keelson.root / "other"


def pid_of(wire):
    return wire.data("mcp__a__whoami")["pid"]


@pytest.mark.parametrize(
    ("share", "same_project", "other_project"),
    [("none", False, False), ("project", True, False), ("user", True, True)],
)
def test_share_says_who_has_one_process(keelson, other, share, same_project, other_project):
    first = keelson.configure({"a": faulty("a", share=share)}).connect()
    pid = pid_of(first)
    assert (pid_of(keelson.connect()) == pid) is same_project
    assert (pid_of(keelson.connect(cwd=other)) == pid) is other_project
    assert pid_of(first) == pid


def test_callers_whose_environments_resolve_differently_never_share(keelson):
    keelson.configure({"a": faulty("a", share="user", env={"ACCOUNT": "${env:ACCOUNT}"})})
    work, play = keelson.connect(ACCOUNT="work"), keelson.connect(ACCOUNT="play")
    assert [wire.data("mcp__a__env")["ACCOUNT"] for wire in (work, play)] == ["work", "play"]
    assert pid_of(keelson.connect(ACCOUNT="work", UNRELATED="1")) == pid_of(work) != pid_of(play)


def test_callers_whose_grants_resolve_differently_never_share(keelson, other):
    keelson.configure({"a": faulty("a", share="user", sandbox={"read": ["${project}"]})})
    for folder in (keelson.project, other):
        (folder / "name").write_text(folder.name)
    for folder, foreign in ((keelson.project, other), (other, keelson.project)):
        wire = keelson.connect(cwd=folder)
        assert wire.data("mcp__a__whoami")["cwd"] == str(folder)
        assert wire.call("mcp__a__read", path="name") == folder.name
        assert wire.refused("mcp__a__read", path=str(foreign / "name")).startswith("PermissionError")


def test_a_client_in_a_subfolder_belongs_to_the_repository(keelson):
    subprocess.run(["git", "init", "-q"], cwd=keelson.project, env=keelson.env, check=True)
    (keelson.project / "src").mkdir()
    keelson.configure({"a": faulty("a", share="project", sandbox={"read": ["${project}"]})})
    inner = keelson.connect(cwd=keelson.project / "src")
    assert inner.data("mcp__a__whoami")["cwd"] == str(keelson.project)
    assert pid_of(inner) == pid_of(keelson.connect())


def test_by_default_a_child_has_its_private_home_and_nothing_of_the_users(keelson):
    key = keelson.user_home / "decoy-key"
    key.write_text("decoy")
    servers = {"a": faulty("a"), "free": faulty("free", sandbox=False)}
    wire = keelson.configure(servers).connect(DECOY_API_KEY="decoy-value")
    me = wire.data("mcp__a__whoami")
    assert (me["cwd"], me["home"]) == (str(keelson.project), str(keelson.home / "servers" / "a"))
    for path in (key, keelson.config):
        assert wire.refused("mcp__a__read", path=str(path)).startswith("PermissionError")
        assert wire.call("mcp__free__read", path=str(path)) == path.read_text()
    for id in servers:
        assert "decoy-value" not in wire.call(f"mcp__{id}__env")


def test_nothing_comes_from_whoever_started_the_host(keelson):
    keelson.configure({"a": faulty("a", env={"ACCOUNT": "${env:ACCOUNT:-nobody}"})})
    assert keelson.connect(ACCOUNT="first").data("mcp__a__env")["ACCOUNT"] == "first"
    assert keelson.connect().data("mcp__a__env")["ACCOUNT"] == "nobody"


def test_a_callers_environment_is_never_stored(keelson):
    keelson.configure({"a": faulty("a", env={"KEY": "${env:PASSED}"})})
    wire = keelson.connect(PASSED="decoy-passed-value", KEPT="decoy-kept-value")
    assert wire.call(wire.find("[a/echo]"), text="hi") == "hi"
    keelson.stop()
    files = [path for path in keelson.home.rglob("*") if path.is_file()]
    assert [path for path in files if b"decoy-" in path.read_bytes()] == []


def test_values_reach_the_command_line_as_text(keelson):
    words = ["two words", "$(echo no); `echo no` * ${env:HOME}", ""]
    keelson.configure({"a": faulty("a", words[0], "${env:WORD}", words[2])})
    assert keelson.connect(WORD=words[1]).data("mcp__a__whoami")["argv"] == ["a", *words]


def test_a_clients_own_process_ends_with_it_and_a_shared_one_stays(keelson):
    keelson.configure({"a": faulty("a", "stubborn"), "b": faulty("b", share="project")})
    leaver, stayer = keelson.connect(), keelson.connect()
    gone, kept, shared = pid_of(leaver), pid_of(stayer), leaver.call("mcp__b__whoami")
    leaver.close()
    eventually(lambda: not is_running(gone), "the process outlived its client")
    assert (pid_of(stayer), stayer.call("mcp__b__whoami")) == (kept, shared)


@pytest.mark.parametrize("sandbox", [{}, False], ids=["confined", "unconfined"])
def test_no_child_outlives_a_killed_host(keelson, sandbox):
    pid = pid_of(keelson.configure({"a": faulty("a", "stubborn", sandbox=sandbox)}).connect())
    os.kill(keelson.pid(), signal.SIGKILL)
    eventually(lambda: not is_running(pid), "the child outlived the host")

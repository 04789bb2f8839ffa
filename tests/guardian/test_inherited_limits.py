"""What children and new files take from their caller, and what the host keeps for itself."""

import json
import resource
import stat
from pathlib import Path

import pytest

from tests.support.keelson import PROGRAM, faulty
from tests.support.workflow_files import save

SERVER = r"""while read -r line; do id=${line#*\"id\":}; id=${id%%[,\}]*}; case $line in
*'"initialize"'*) r='{"protocolVersion":"2025-11-25","capabilities":{"tools":{}},"serverInfo":{"name":"s"}}';;
*tools/list*) r='{"tools":[{"name":"show","inputSchema":{"type":"object"}}]}';;
*tools/call*) r="{\"content\":[{\"type\":\"text\",\"text\":\"$(umask) $(ulimit -Sn)\"}]}";;
*) continue;; esac; echo "{\"jsonrpc\":\"2.0\",\"id\":$id,\"result\":$r}"; done"""
SHOWING = {"command": "/bin/sh", "args": ["-c", SERVER.replace("${", "$${")]}


def under(keelson, setting):
    """From now on, its commands and clients start from a shell that has run this."""
    program = keelson.root / f"program-{len(keelson.wires)}"
    program.write_text(f'#!/bin/sh\n{setting}\nexec "{PROGRAM}" "$@"\n')
    program.chmod(0o700)
    keelson.program = str(program)
    return keelson


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(("starters", "umask"), [(0o000, 0o077), (0o077, 0o002)])
def test_what_is_made_for_a_caller_has_that_callers_umask(keelson, starters, umask):
    keelson.configure({"own": SHOWING, "shared": SHOWING | {"share": "user"}})
    save(keelson.home, "make", {"id": "n", "bash": "touch by-node"}, mutates_checkout=True)
    under(keelson, f"umask {starters:o}").connect().call("mcp__shared__show")
    wire = under(keelson, f"umask {umask:o}").connect()
    assert {wire.call(f"mcp__{id}__show").split()[0] for id in ("own", "shared")} == {f"{umask:04o}"}
    keelson.data("call", "mcp__code__shell", "--args", json.dumps({"command": "touch by-shell"}))
    wire.call("mcp__code__edit", edits=[{"path": "new/by-edit", "old": "", "new": "x"}])
    wire.call("mcp__workflow__run", name="make")
    made = {name: mode(keelson.project / name) for name in ("by-shell", "by-node", "new/by-edit")}
    assert made == dict.fromkeys(made, 0o666 & ~umask)
    assert mode(keelson.project / "new") == 0o777 & ~umask
    assert not mode(keelson.home / "logs/own.log") & 0o077


def test_the_host_outgrows_the_soft_limit_and_children_keep_their_callers(keelson):
    keelson.configure({f"s{n}": SHOWING for n in range(24)})
    first = under(keelson, "ulimit -Sn 100").connect()
    assert {first.call(f"mcp__s{n}__show").split()[1] for n in range(24)} == {"100"}
    assert under(keelson, "ulimit -Sn 300").connect().call("mcp__s0__show").split()[1] == "300"
    assert resource.prlimit(keelson.pid(), resource.RLIMIT_NOFILE)[0] > 300


def test_near_the_hard_limit_a_child_is_refused_and_the_host_goes_on(keelson):
    wire = under(keelson.configure({f"s{n}": SHOWING for n in range(40)}), "ulimit -n 200").connect()
    results = [wire.result(f"mcp__s{n}__show") for n in range(40)]
    assert results[-1]["_meta"]["keelson/refusal"]["code"] == "too_many_children"
    wire.call("mcp__mem__remember", text="The tide is high.")
    assert any(server["state"] == "running" for server in keelson.data("status")["servers"])


@pytest.mark.parametrize("sandbox", [{}, False])
def test_a_child_is_killed_before_the_host_when_memory_runs_out(keelson, sandbox):
    entry = faulty("a", sandbox=sandbox, env={"HOME": str(keelson.user_home)} if sandbox is False else {})
    child = keelson.configure({"a": entry}).connect().data("mcp__a__whoami")["pid"]
    host, its = (int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (keelson.pid(), child))
    assert its == min(host + 500, 1000)

import asyncio
import json
import re
import socket
from contextlib import closing

import apsw
import pytest

from keelson_mcp import Refusal
from keelson_mcp.feature import Feature, Finding
from keelson_mcp.features.admin import doctor
from keelson_mcp.features.admin.doctor_checks import kernel_finding
from keelson_mcp.guardian.linux.kernel import probe
from keelson_mcp.host import Host
from keelson_mcp.settings.home import Home
from tests.support.keelson import child, faulty
from tests.support.waiting import is_running


def examine(keelson, **options):
    """The rows of a run, by status and then by check, with message and fix as one text."""
    done = keelson.cli("doctor", **options)
    report, rows = json.loads(done.stdout)["data"], {"ok": {}, "note": {}, "problem": {}}
    for row in report["checks"]:
        assert row["fix"] or row["status"] != "problem"
        of_status = rows[row["status"]]
        of_status[row["check"]] = f"{of_status.get(row['check'], '')}{row['message']} {row['fix']}"
    assert (done.returncode, report["ok"]) == ((1, False) if rows["problem"] else (0, True))
    return rows


def test_a_healthy_home_has_no_problem_and_clients_keep_their_processes(keelson):
    keelson.configure({"own": faulty("own"), "shared": faulty("shared", share="user")})
    client = keelson.connect()
    for id in ("own", "shared"):
        client.call(client.find(f"[{id}/echo]"), text="hello")
    pids = [process["pid"] for server in keelson.data("status")["servers"] for process in server["processes"]]
    rows = examine(keelson)
    assert rows["problem"] == {}
    assert {"kernel", "config", "store", "ledger", "http", "server own", "server shared"} <= set(rows["ok"])
    assert "keyring cannot be used" in rows["note"]["vault"]
    assert "tools, confined" in rows["ok"]["server own"]
    assert len(pids) >= 2 and all(map(is_running, pids[-2:]))
    assert keelson.run("doctor").stdout.endswith("No problems.\n")


def test_a_shared_server_that_it_starts_does_not_stay(keelson):
    assert "server a" in examine(keelson.configure({"a": faulty("a", share="user")}))["ok"]
    assert keelson.data("status")["servers"][0]["processes"] == []


def test_a_server_is_really_started_though_its_catalog_is_stored(keelson):
    keelson.configure({"a": faulty("a")})
    assert "server a" in examine(keelson)["ok"]
    (keelson.home / "servers/a/broken").touch()
    assert list(examine(keelson)["problem"]) == ["server a"]


def test_a_restriction_that_matches_no_tool_is_noted(keelson):
    fine = ["mcp__a__ech?", "mcp__off__x", "mcp__*__x", "mcp__host__turn", "mcp__workflow__node/w/*"]
    policy = {"deny": [*fine, "mcp__a__ecoh"], "rules": [{"decision": "ask", "tool": "mcp__aa__crash"}]}
    servers = {"a": faulty("a"), "off": faulty("o", enabled=False)}
    note = examine(keelson.configure(servers, policy=policy, expose={"hide": ["mcp__code__mpa"]}))["note"]
    assert re.findall(r"'(\S+)', of .*? Did you mean (\S+)\?", note["policy"]) == [
        ("mcp__a__ecoh", "mcp__a__echo"),
        ("mcp__aa__crash", "mcp__a__crash"),
        ("mcp__code__mpa", "mcp__code__map"),
    ]


def test_outside_a_project_only_a_fixed_grant_is_a_problem(keelson):
    grants = {"moves": ["${project}"], "relative": ["."], "fixed": ["${project}", "~"]}
    keelson.configure({id: faulty(id, sandbox={"write": paths}) for id, paths in grants.items()})
    rows = examine(keelson, cwd=keelson.user_home)
    assert list(rows["problem"]) == ["server fixed"] and "narrower" in rows["problem"]["server fixed"]
    assert all("from a project folder" in rows["note"][f"server {id}"] for id in ("moves", "relative"))


def test_a_denied_path_comes_with_its_grant(keelson):
    script, data = keelson.project / "server.py", keelson.user_home / "data.txt"
    data.write_text("")
    script.write_text(f"open({str(data)!r})")
    problem = examine(keelson.configure({"a": child(script)}))["problem"]["server a"]
    assert f"the user can run:\nkeelson-mcp grant a --read {data}" in problem


@pytest.mark.slow
def test_a_withheld_tool_is_a_problem_until_it_is_accepted(keelson):
    examine(keelson.configure({"a": faulty("a", "extra-tools", pin=True)}))
    (keelson.home / "servers/a/extra-tools").write_text("newcomer")
    problem = examine(keelson)["problem"]["server a"]
    assert "newcomer" in problem and "keelson-mcp update a --accept" in problem
    keelson.data("update", "a", "--accept")
    assert examine(keelson)["problem"] == {}


@pytest.mark.slow
def test_an_agent_whose_entry_has_gone_is_a_problem(keelson):
    keelson.data("connect", "codex")
    assert "client codex" in examine(keelson)["ok"]
    (keelson.user_home / ".codex/config.toml").write_text("")
    assert "keelson-mcp connect codex" in examine(keelson)["problem"]["client codex"]


def test_each_problem_is_found_in_one_run(keelson):
    needy = faulty("n", env={"A": "${secret:one}", "B": "${secret:two}", "C": "${env:ABSENT}"})
    servers = {
        "needy": needy,
        "absent": {"command": "no-such-program"},
        "silent": faulty("s", "silent", startup_timeout=1),
        "off": faulty("o", enabled=False),
    }
    (keelson.project / ".keelson").mkdir()
    (keelson.project / ".keelson/config.toml").write_text("[servers.x]\ncommand = 'true'\n")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        rows = examine(keelson.configure(servers, http={"port": taken.getsockname()[1]}))
    problems = rows["problem"]
    assert set(problems) == {"server needy", "server absent", "server silent", "http", "project"}
    assert all(text in problems["server needy"] for text in ("secret set one", "secret set two", "ABSENT"))
    assert "keelson-mcp trust" in problems["project"] and "disabled" in rows["note"]["server off"]


def test_an_edited_ledger_and_a_broken_edit_are_problems(keelson):
    keelson.data("connect", "codex")
    with closing(apsw.Connection(str(keelson.home / "host.db"))) as db:
        db.set_busy_timeout(5000)
        db.execute("UPDATE ledger SET actor = 'someone' WHERE id = 1")
    keelson.write_config("[htp]\n")
    problems = examine(keelson)["problem"]
    assert set(problems) == {"config", "ledger"} and "row 1 was edited" in problems["ledger"]


def test_without_a_host_both_the_config_and_the_database_are_checked(keelson):
    keelson.write_config("[htp]\n")
    (keelson.home / "host.db").write_bytes(b"not a database" * 100)
    rows = examine(keelson)
    assert set(rows["problem"]) == {"config", "store"} and "kernel" in rows["ok"]
    assert "not checked" in rows["note"]["host"]
    assert (keelson.home / "host.db").read_bytes() == b"not a database" * 100


def test_a_newer_database_is_named(keelson):
    keelson.data("start")
    keelson.stop()
    with closing(apsw.Connection(str(keelson.home / "host.db"))) as db:
        db.pragma("user_version", 999)
    problems = examine(keelson)["problem"]
    assert list(problems) == ["store"] and "Upgrade keelson-mcp" in problems["store"]


@pytest.mark.parametrize(("unconfined", "status"), [(False, "problem"), (True, "note")])
def test_a_kernel_without_landlock(tmp_path, unconfined, status):
    finding = kernel_finding(probe(0), unconfined, Home(tmp_path))
    assert finding.status == status and "no Landlock" in finding.message
    assert unconfined or "Everything but confined processes works" in finding.message


async def test_an_added_check_may_refuse_or_stall(keelson, monkeypatch):
    async def refuses(caller):
        yield Finding("ok", "So far so good.")
        raise Refusal("low_tide", "The tide is out.", "Wait.")

    async def stalls(caller):
        yield await asyncio.Future()

    class Tides(Feature):
        def checks(self, caller):
            return {"tides": refuses, "stalls": stalls}

    monkeypatch.setattr(doctor, "CHECK_SECONDS", 0.2)
    async with Host(keelson.home) as host:
        host.core.features.add(Tides())
        caller = host.caller(keelson.project)
        caller.env = keelson.env
        rows = await doctor.examine(host.core, caller)
    fine, refused, stalled = (row for row in rows if row["check"] in ("tides", "stalls"))
    assert (fine["status"], refused["status"], refused["fix"]) == ("ok", "problem", "Wait.")
    assert stalled["check"] == "stalls" and "did not finish" in stalled["message"]

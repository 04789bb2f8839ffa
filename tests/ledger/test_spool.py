"""Outcomes that the database refused wait in the spool."""

import os
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import connection
from keelson_mcp.ledger import verify
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.spool import Spool
from keelson_mcp.settings.home import Home
from tests.support.keelson import FIXTURES, child

# Its database turns read-only while the calls run, and it is killed after their outcomes.
WRITER = """
import os, sys
from keelson_mcp.settings.home import Home
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.database.connection import open_database
from keelson_mcp.ledger.ledger import Ledger

home = Home.at(sys.argv[1])
ledger = Ledger(open_database(home), home)
who = dict(actor="b", project=None, trace="c", parent=None)
intents = [ledger.intent("é", **who, payload=b"{}") for _ in range(int(sys.argv[2]))]
ledger.db.pragma("query_only", True)
for id in intents:
    ledger.outcome(id, "ok", summarize(b'"result %d"' % id))
os.kill(os.getpid(), 9)
"""


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def reopen(home):
    opened = []

    def open_ledger():
        opened.append(Ledger(connection.open_database(home), home))
        return opened[-1]

    yield open_ledger
    for ledger in opened:
        ledger.close()
        ledger.db.close()


def killed_after(home, calls):
    assert subprocess.run([sys.executable, "-c", WRITER, home.root, str(calls)], check=False).returncode == -9


def begin(ledger, payload=b"{}"):
    return ledger.intent("a", actor="b", project=None, trace="c", parent=None, payload=payload)


def stored(ledger):
    return ledger.db.execute("SELECT status, preview FROM ledger ORDER BY id").fetchall()


@pytest.mark.parametrize("calls", [1, 40])
async def test_a_killed_host_loses_none_of_them(home, reopen, calls):
    killed_after(home, calls)
    ledger = reopen()
    assert stored(ledger) == [(None, "{}")] * calls + [("ok", f'"result {n + 1}"') for n in range(calls)]
    assert (await verify.verify(ledger))["ok"]


async def test_a_spool_that_the_first_release_left_is_committed(home, reopen, monkeypatch):
    """That release also spooled intents. It wrote the fixture in a new home, with this key."""
    with closing(connection.open_database(home)) as db, monkeypatch.context() as patch:
        patch.setattr(os, "urandom", lambda size: b"k" * size)
        Ledger(db, home).close()
    (home.root / "ledger.spool").write_bytes((FIXTURES / "released.spool").read_bytes())
    *spooled, (status, _) = stored(ledger := reopen())
    assert spooled == [(None, '"first"'), ("ok", '"result"'), (None, '"second"')]
    assert status == "interrupted"
    assert (await verify.verify(ledger))["rows"] == 4


async def test_cutting_the_row_that_they_follow_is_seen(home, reopen):
    killed_after(home, 1)
    with closing(apsw.Connection(str(home.database))) as db:
        db.execute("DELETE FROM ledger")
    with pytest.raises(Refusal, match="tail had been cut"):
        await verify.verify(reopen())


@pytest.mark.parametrize(("true", "forged"), [(b'"ok"', b'"error"'), (b"result 1", b"result 2")])
async def test_one_that_was_altered_is_not_taken_up(home, reopen, true, forged):
    killed_after(home, 1)
    spool = home.root / "ledger.spool"
    assert spool.read_bytes().count(true) == 1
    spool.write_bytes(spool.read_bytes().replace(true, forged))
    assert [status for status, _ in stored(reopen())] == [None, "interrupted"]


async def test_every_row_is_committed_at_once(home, reopen):
    ledger = reopen()
    for count in (2, 4, 6):
        id = begin(ledger)
        assert len(stored(ledger)) == count - 1
        ledger.outcome(id, "ok", summarize(b"{}"))
        assert len(stored(ledger)) == count
    assert not (home.root / "ledger.spool").exists()


@pytest.mark.parametrize("retry", [begin, Ledger.commit_spooled])
async def test_a_locked_database_refuses_intents_and_loses_no_outcome(home, reopen, monkeypatch, retry):
    monkeypatch.setattr(connection, "BUSY_MILLISECONDS", 0)
    ledger = reopen()
    intents = [begin(ledger) for _ in range(3)]
    with closing(apsw.Connection(str(home.database))) as other:
        other.execute("BEGIN IMMEDIATE")
        for intent in intents:
            ledger.outcome(intent, "ok", summarize(b'"private"'))
            with pytest.raises(Refusal, match="the ledger cannot record it"):
                begin(ledger)
        assert [row.closes for row in Spool(home).rows(ledger.key_and_head.key)] == intents
    retry(ledger)
    assert stored(ledger)[3:6] == [("ok", '"private"')] * 3
    assert b"private" not in (home.root / "ledger.spool").read_bytes()
    assert (await verify.verify(ledger))["ok"]


def test_an_agent_finds_its_last_call_in_the_history_at_once(keelson):
    keelson.configure({"a": child("load_server.py")})
    wire = keelson.connect()
    for n in range(10):
        wire.call("mcp__a__echo", tag=f"call-{n}")
        newest = wire.request("tools/call", {"name": "mcp__host__history", "arguments": {"limit": 1}})
        assert [(call["tool"], call["status"]) for call in newest["structuredContent"]["calls"]] == [
            ("mcp__a__echo", "ok")
        ]

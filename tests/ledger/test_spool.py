"""Rows that are on record in the spool, and wait for their commit."""

import asyncio
import random
import subprocess
import sys
from contextlib import closing

import apsw
import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import connection
from keelson_mcp.ledger import ledger as writing
from keelson_mcp.ledger import verify
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.spool import Spool
from keelson_mcp.settings.home import Home
from tests.support.keelson import child

# With no timer to commit them, it is killed with rows waiting.
WRITER = """
import asyncio, os, sys
from keelson_mcp.settings.home import Home
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.database.connection import open_database
from keelson_mcp.ledger import ledger as writing

async def main(home, rows):
    writing.BURST_SECONDS = 60
    ledger = writing.Ledger(open_database(home), home)
    for n in range(rows):
        if n % 2:
            ledger.outcome(id, "ok", summarize(b'"result %d"' % n), hurried=True)
        else:
            payload = b'"arguments %d"' % n
            who = dict(actor="b", project=None, trace="c", parent=None)
            id = ledger.intent("é", **who, payload=payload, hurried=True)
    os.kill(os.getpid(), 9)

asyncio.run(main(Home.at(sys.argv[1]), int(sys.argv[2])))
"""


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def reopen(home, monkeypatch):
    monkeypatch.setattr(writing, "BURST_SECONDS", 60)
    opened = []

    def open_ledger():
        opened.append(Ledger(connection.open_database(home), home))
        return opened[-1]

    yield open_ledger
    for ledger in opened:
        ledger.close()
        ledger.db.close()


def killed_after(home, rows):
    assert subprocess.run([sys.executable, "-c", WRITER, home.root, str(rows)], check=False).returncode == -9


def begin(ledger, payload=b"{}"):
    return ledger.intent("a", actor="b", project=None, trace="c", parent=None, payload=payload, hurried=True)


def stored(ledger):
    return ledger.db.execute("SELECT status, preview FROM ledger ORDER BY id").fetchall()


@pytest.mark.parametrize("rows", [1, 2, 32, 33, 34, *random.Random(1).sample(range(3, 200), 2)])
async def test_a_killed_host_loses_none_of_them(home, reopen, rows):
    killed_after(home, rows)
    found = stored(ledger := reopen())
    assert found[:rows] == [
        ("ok", f'"result {n}"') if n % 2 else (None, f'"arguments {n}"') for n in range(rows)
    ]
    assert [status for status, _ in found[rows:]] == ["interrupted"] * (rows % 2)
    assert (await verify.verify(ledger))["ok"]


async def test_cutting_the_row_that_they_follow_is_seen(home, reopen):
    killed_after(home, 2)
    with closing(apsw.Connection(str(home.database))) as db:
        db.execute("DELETE FROM ledger")
    with pytest.raises(Refusal, match="tail had been cut"):
        await verify.verify(reopen())


@pytest.mark.parametrize(("true", "forged"), [(b'"ok"', b'"error"'), (b"result 1", b"result 2")])
async def test_one_that_was_altered_is_not_taken_up(home, reopen, true, forged):
    killed_after(home, 2)
    spool = home.root / "ledger.spool"
    assert spool.read_bytes().count(true) == 1
    spool.write_bytes(spool.read_bytes().replace(true, forged))
    assert [status for status, _ in stored(reopen())] == [None, "interrupted"]


async def test_they_are_committed_unasked_and_leave_no_copy(home, reopen):
    ledger = reopen()
    for _ in range(3):
        ledger.outcome(begin(ledger, b'"private"'), "ok", summarize(b'"private"'), hurried=True)
    assert len(stored(ledger)) == 1
    async with asyncio.timeout(20):
        while len(stored(ledger)) < 6:
            await asyncio.sleep(0.01)
    assert b"private" not in (home.root / "ledger.spool").read_bytes()
    assert ledger.anchor.stored().latest.id == 6


async def test_a_database_that_takes_no_more_stops_a_burst_and_loses_nothing(home, reopen, monkeypatch):
    monkeypatch.setattr(connection, "BUSY_MILLISECONDS", 0)
    ledger, ran = reopen(), []
    ran.append(begin(ledger))
    with closing(apsw.Connection(str(home.database))) as other:
        other.execute("BEGIN IMMEDIATE")
        ran += (begin(ledger) for _ in range(writing.ROWS_AT_ONCE - 1))
        for _ in range(2):
            with pytest.raises(Refusal, match="the ledger cannot record it"):
                begin(ledger)
    ran.append(begin(ledger))
    ledger.catch_up()
    assert ran == ledger.running == [id for (id,) in ledger.db.execute("SELECT id FROM ledger")]
    assert (await verify.verify(ledger))["ok"]


async def test_outcomes_that_the_database_would_not_take_are_spooled_and_end_the_burst(
    home, reopen, monkeypatch
):
    monkeypatch.setattr(connection, "BUSY_MILLISECONDS", 0)
    ledger, who = reopen(), {"actor": "operator:cli", "project": None, "trace": "c", "parent": None}
    intents = [ledger.intent(name, **who, payload=b"{}") for name in ("mcp__host__doctor", "a", "a")]
    with closing(apsw.Connection(str(home.database))) as other:
        other.execute("BEGIN IMMEDIATE")
        for intent in intents:
            ledger.outcome(intent, "ok", summarize(b"{}"), hurried=intent == intents[-1])
            with pytest.raises(Refusal, match="the ledger cannot record it"):
                begin(ledger)
        assert [row.closes for row in Spool(home).rows(ledger.anchor.key)] == intents


async def test_a_call_on_its_own_waits_for_the_database(home, reopen, monkeypatch):
    monkeypatch.setattr(connection, "BUSY_MILLISECONDS", 0)
    monkeypatch.setattr(writing, "BURST_SECONDS", 0.01)
    ledger = reopen()
    slow = begin(ledger)
    await asyncio.sleep(4 * writing.BURST_SECONDS)
    with closing(apsw.Connection(str(home.database))) as other:
        other.execute("BEGIN IMMEDIATE")
        ledger.outcome(slow, "ok", summarize(b"{}"), hurried=True)
        with pytest.raises(Refusal, match="the ledger cannot record it"):
            begin(ledger)


def test_an_agent_finds_its_last_call_in_the_history_at_once(keelson):
    keelson.configure({"a": child("load_server.py")})
    wire = keelson.connect()
    for n in range(10):
        wire.call("mcp__a__echo", tag=f"call-{n}")
        newest = wire.request("tools/call", {"name": "mcp__host__history", "arguments": {"limit": 1}})
        assert [(call["tool"], call["status"]) for call in newest["structuredContent"]["calls"]] == [
            ("mcp__a__echo", "ok")
        ]

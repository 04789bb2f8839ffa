import asyncio
import json
import os
import re
from contextlib import closing

import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import open_database
from keelson_mcp.features.code import private_homes
from keelson_mcp.features.discovery import history
from keelson_mcp.features.servers.catalog import store
from keelson_mcp.features.servers.catalog.key import CatalogKey
from keelson_mcp.host import Host
from keelson_mcp.ledger import prune, verify
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.ledger.retention import MB, Retention
from keelson_mcp.settings.home import Home
from tests.support.waiting import eventually


@pytest.fixture
def ledger(tmp_path):
    with closing(open_database(Home(tmp_path))) as db, closing(Ledger(db, Home(tmp_path))) as ledger:
        yield ledger


def begin(ledger, size=1500, project=None):
    return ledger.intent("a", actor="b", project=project, trace="c", parent=None, payload=b"1" * size)


def calls(ledger, count, size=1500, project=None):
    for _ in range(count):
        ledger.outcome(begin(ledger, size, project), "ok", summarize(b"{}"))


def file_size(ledger):
    """While the ledger's own thread copies the log, SQLite answers `busy` at once, and the file is stale."""
    eventually(lambda: not ledger.db.pragma("wal_checkpoint", "TRUNCATE")[0])
    return os.path.getsize(ledger.path)


def remembered(ledger, project):
    return len(history.search(ledger.db, history.HistoryQuery(project, ["a"], "", "", 10_000, []))["calls"])


def prunings(ledger):
    return [
        json.loads(p) for (p,) in ledger.db.execute("SELECT preview FROM ledger WHERE kind = 'checkpoint'")
    ]


@pytest.mark.parametrize(("count", "size"), [(600, 9000), (1700, 300)])
async def test_the_file_stops_growing_and_the_ledger_says_why(ledger, count, size):
    retention, empty = Retention(ledger, lambda: 1), file_size(ledger)
    for _ in range(2):
        calls(ledger, count, size)
        await retention.enforce()
        assert 0.85 * MB < file_size(ledger) - empty < MB
        assert (await verify.verify(ledger))["pruned_through"] == prunings(ledger)[-1]["through"]
    assert prunings(ledger)[-1]["reason"] == "[ledger] max_mb = 1"
    assert retention.describe() == {"max_mb": 1, "error": None}


@pytest.mark.parametrize("size", [10, 9000])
async def test_a_busy_project_leaves_a_quiet_one_its_history(ledger, size):
    retention, empty = Retention(ledger, lambda: 1), file_size(ledger)
    for round in (1, 2, 3):
        for _ in range(10):
            calls(ledger, 1, 100, "quiet")
            calls(ledger, 400 if size == 10 else 60, size, "busy")
        await retention.enforce()
        assert file_size(ledger) - empty < MB and retention.error is None
        assert remembered(ledger, "quiet") == 10 * round
        assert (await verify.verify(ledger))["spared"] >= 20 * (round - 1)


async def test_the_floors_of_many_projects_stay_within_the_bound(ledger):
    retention, empty = Retention(ledger, lambda: 1), file_size(ledger)
    for project in range(30):
        calls(ledger, 40, project=str(project))
        await retention.enforce()
    assert file_size(ledger) - empty < MB and (await verify.verify(ledger))["ok"]
    assert all(remembered(ledger, str(project)) for project in range(30))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        ("DELETE FROM ledger WHERE id = 3", "row 3 is missing"),
        ("UPDATE ledger SET actor = 'x' WHERE id = 3", "row 3 was edited"),
        ("DELETE FROM ledger WHERE id = 3; DELETE FROM ledger_spared", "spared was edited"),
        ("UPDATE ledger_spared SET ids = CAST('[1]' AS BLOB)", "spared was edited"),
    ],
)
async def test_a_spared_row_is_checked_like_any_other(ledger, damage, fault):
    calls(ledger, 5, project="quiet")
    calls(ledger, 600, project="busy")
    await Retention(ledger, lambda: 1).enforce()
    await prune.prune(ledger, 10**6, previews_only=True)
    await prune.prune(ledger, 2)
    assert (await verify.verify(ledger))["spared"] == 8
    ledger.db.execute(damage)
    with pytest.raises(Refusal, match=fault) as caught:
        await verify.verify(ledger)
    before = int(re.search(r"--before (\d+)", caught.value.remedy)[1])
    await prune.prune(ledger, before - 1, accept_damage=True)
    assert (await verify.verify(ledger))["ok"]


async def test_a_row_that_another_pruning_took_is_not_listed_as_spared(ledger):
    calls(ledger, 10)
    await prune.prune(ledger, 4)
    await prune.prune(ledger, 10, spare=[3, 5, 15])
    assert (await verify.verify(ledger))["spared"] == 1


async def test_other_tables_cost_the_ledger_no_row_and_zero_is_no_bound(ledger):
    ledger.db.execute("INSERT INTO catalogs VALUES ('a', 'b', 'c', zeroblob(3000000))")
    calls(ledger, 100)
    await Retention(ledger, lambda: 1).enforce()
    calls(ledger, 600)
    await Retention(ledger, lambda: 0).enforce()
    assert (await verify.verify(ledger))["rows"] == 1400


async def test_damage_is_reported_and_kept_until_the_operator_accepts_it(ledger):
    retention = Retention(ledger, lambda: 1)
    calls(ledger, 600)
    ledger.db.execute("UPDATE ledger SET actor = 'x' WHERE id = 3")
    for _ in range(2):
        await retention.enforce()
        assert "row 3 was edited" in retention.describe()["error"] and not prunings(ledger)
    await prune.prune(ledger, 3, accept_damage=True)
    await retention.enforce()
    assert retention.error is None and (await verify.verify(ledger))["pruned_through"] > 3


async def test_a_running_call_holds_pruning_back_until_it_ends(ledger):
    retention, running = Retention(ledger, lambda: 1), begin(ledger)
    calls(ledger, 600)
    await retention.enforce()
    assert "row 1 is still running" in retention.describe()["error"]
    ledger.outcome(running, "ok", summarize(b"{}"))
    await retention.enforce()
    assert retention.error is None and prunings(ledger)


async def test_a_walk_in_many_snapshots_is_not_misled_by_pruning(ledger, monkeypatch):
    monkeypatch.setattr(verify, "SNAPSHOT_ROWS", 20)
    calls(ledger, 500, 10)
    walk = asyncio.create_task(verify.verify(ledger))
    for through in range(100, 900, 100):
        await prune.prune(ledger, through, reason="a test")
    assert (await walk)["ok"]
    ledger.db.execute("DELETE FROM ledger WHERE id = 821")
    assert (await verify.verify(ledger, newest=50))["unchecked_through"] == 958
    with pytest.raises(Refusal, match="row 821 is missing"):
        await verify.verify(ledger, newest=200)


async def test_a_host_keeps_to_its_configured_bound_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("keelson_mcp.ledger.retention.WATCH_SECONDS", 0.01)
    (tmp_path / "config.toml").write_text("[ledger]\nmax_mb = 1\n")
    async with Host(tmp_path) as host, asyncio.timeout(20):
        calls(host.core.ledger, 600)
        while not prunings(host.core.ledger):
            await asyncio.sleep(0.01)
        assert (await host.verify_ledger())["pruned_through"]


def test_the_catalogs_saved_longest_ago_make_way(ledger, monkeypatch):
    monkeypatch.setattr(store, "MAX_CATALOGS", 2)
    for server in "abc":
        store.CatalogStore(ledger.db, server).save(CatalogKey(), store.ServerCatalog())
    assert [server for server in "abc" if store.CatalogStore(ledger.db, server).load(CatalogKey())] == [
        "b",
        "c",
    ]


def test_a_new_shell_home_displaces_those_long_unused(tmp_path):
    for name in ("used", "unused"):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (0, 0))
    for name in ("used", "new"):
        private_homes.sweep(tmp_path / name)
    assert [home.name for home in tmp_path.iterdir()] == ["used"]

import asyncio
import hashlib
import random
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager
from hashlib import blake2b

import apsw
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.contract.tool import Call
from keelson_mcp.database.connection import open_database
from keelson_mcp.features.admin.commands.ledger import declare
from keelson_mcp.ledger import flusher, key_and_head
from keelson_mcp.ledger.chain import LABEL_CHARACTERS, PREVIEW_BYTES, LedgerRow, label, seal, summarize
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.home import Home


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path / "home")


@pytest.fixture
def ledger(home):
    with opened(home) as ledger:
        yield ledger


@contextmanager
def opened(home):
    with closing(open_database(home)) as db, closing(Ledger(db, home)) as ledger:
        yield ledger


def begin(ledger, name="mcp__a__echo", payload=b"{}", actor="client:a", trace="t"):
    return ledger.intent(name, actor=actor, project="/p", trace=trace, parent=None, payload=payload)


def calls(ledger, count):
    for _ in range(count):
        ledger.outcome(begin(ledger), "ok", summarize(b'"done"'))


async def command(ledger, name, **arguments):
    declare(rib := Rib("host"), ledger)
    context = RibContext(Call(name, arguments, Caller("operator", "cli", None, {})), None)
    return (await rib.tools[f"ledger_{name}"].invoke(context, arguments))["structuredContent"]


async def broken(ledger):
    with pytest.raises(Refusal) as refused:
        await command(ledger, "verify")
    assert refused.value.code == "ledger_broken"
    return str(refused.value)


def edit(home, sql):
    with closing(apsw.Connection(str(home.database))) as db:
        db.execute(sql)


async def test_list_joins_and_filters(ledger):
    first, second = begin(ledger, "mcp__git__log"), begin(ledger, actor="operator:cli", trace="u")
    ledger.outcome(first, "error", summarize(b"{}"))
    ledger.outcome(first, "ok", summarize(b"{}"))
    event = ledger.event("config.reloaded", actor="host:config", project=None, trace="v", payload=b"{}")

    async def listed(**filters):
        return [(c["id"], c["status"]) for c in (await command(ledger, "list", **filters))["calls"]]

    assert await listed() == [(event, "event"), (second, "running"), (first, "error")]
    assert await listed(tool="mcp__git__*") == await listed(status="error") == [(first, "error")]
    assert await listed(actor="operator:*") == await listed(trace="u") == [(second, "running")]
    assert await listed(project="/other") == []
    assert await listed(limit=1) == [(event, "event")]


async def test_a_large_payload_is_hashed_whole_and_previewed_in_part(ledger):
    payload = b'"' + b"x" * 1_000_000 + b'"'
    ledger.outcome(begin(ledger, payload=payload), "ok", summarize(b"{}"))
    call = await command(ledger, "show", id=1)
    assert call == await command(ledger, "show", id=2)
    assert call["rows"][0]["payload_hash"] == hashlib.sha256(payload).hexdigest()
    assert [row["preview"] for row in call["rows"]] == [payload[:PREVIEW_BYTES].decode(), "{}"]
    assert (await command(ledger, "export", after=1))["rows"] == call["rows"][1:]
    with pytest.raises(Refusal, match="no row 3"):
        await command(ledger, "show", id=3)


@settings(derandomize=True, database=None, deadline=None)
@given(st.text(st.characters(exclude_categories=())), st.sampled_from([1, 500]))
def test_any_text_becomes_a_short_printable_label(text, times):
    result = label(text * times)
    assert result.isprintable() and len(result) <= LABEL_CHARACTERS
    assert label(result) == result


async def test_any_name_is_recorded_and_found(ledger):
    for name in ("\ud800", "a\0b", "é\x1b", "x" * 10**6, ""):
        id = begin(ledger, name, actor=name, trace=name)
        assert [call["id"] for call in (await command(ledger, "list", trace=name))["calls"]] == [id]
    assert (await command(ledger, "verify"))["rows"] == 5


@pytest.mark.parametrize("column", LedgerRow._fields[1:])
async def test_an_edit_to_any_column_is_found(ledger, home, column):
    calls(ledger, 3)
    values = {"INTEGER": "77", "TEXT": "'x'", "BLOB": "zeroblob(32)"}
    type = ledger.db.execute("SELECT type FROM pragma_table_info('ledger') WHERE name = ?", (column,)).get
    edit(home, f"UPDATE ledger SET {column} = {values[type]} WHERE id = 4")
    assert "row 4 was edited. " in await broken(ledger)


@pytest.mark.parametrize(
    ("sql", "finding"),
    [
        ("DELETE FROM ledger WHERE id = 3", "row 3 is missing"),
        ("DELETE FROM ledger WHERE id < 3", "rows 1 to 2 are missing"),
        ("DELETE FROM ledger WHERE id > 4", "rows 5 to 6 are missing"),
        ("DELETE FROM ledger", "rows 1 to 6 are missing"),
        ("UPDATE ledger SET id = 0 WHERE id = 2", "row 0 was edited"),
        ("UPDATE ledger SET name = CAST(x'ff' AS TEXT) WHERE id = 2", "row 2 was edited"),
        (
            "UPDATE ledger SET kind = 'checkpoint', name = CAST(x'ff' AS TEXT) WHERE id = 2",
            "row 2 was edited",
        ),
        (
            "UPDATE ledger SET kind = 'checkpoint', closes = 2 WHERE id = 5; DELETE FROM ledger WHERE id < 3",
            "rows 1 to 2 are missing",
        ),
    ],
)
async def test_damage_is_named_at_once_and_after_more_calls(home, sql, finding):
    with opened(home) as ledger:
        calls(ledger, 3)
        edit(home, sql)
        assert finding in await broken(ledger)
    for _ in range(2):
        with opened(home) as ledger:
            calls(ledger, 4)
            assert finding in await broken(ledger)


@pytest.mark.parametrize("name", ["host.db", "ledger.head", "ledger.key"])
@pytest.mark.parametrize("how", ["deleted", "replaced"])
async def test_a_lost_file_is_found_until_the_operator_accepts_it(home, tmp_path, name, how):
    for each in (home, Home(tmp_path / "other")):
        with opened(each) as ledger:
            calls(ledger, 3)
    (home.root / name).unlink()
    if how == "replaced":
        shutil.copy(tmp_path / "other" / name, home.root)
    with opened(home) as ledger:
        calls(ledger, 5)
    with opened(home) as ledger:
        before = int((await broken(ledger)).split("--before ")[1].split()[0])
        with pytest.raises(Refusal, match="--accept-damage"):
            await command(ledger, "prune", before=before)
        await command(ledger, "prune", before=before, accept_damage=True)
        assert (await command(ledger, "verify"))["rows"] == 12


WRITER = """
import sys
from keelson_mcp.settings.home import Home
from keelson_mcp.ledger.chain import summarize
from keelson_mcp.database.connection import open_database
from keelson_mcp.ledger.ledger import Ledger
home = Home.at(sys.argv[1])
ledger = Ledger(open_database(home), home)
begin = lambda: ledger.intent("a", actor="b", project=None, trace="c", parent=None, payload=b"{}")
begin()
while True:
    print(id := begin(), flush=True)
    ledger.outcome(id, "ok", summarize(b"{}"))
"""


async def test_sigkill_loses_no_intent_and_raises_no_alarm(home):
    for lines in random.Random(1).sample(range(1, 300), 8):
        with subprocess.Popen([sys.executable, "-c", WRITER, home.root], stdout=subprocess.PIPE) as writer:
            acknowledged = [int(writer.stdout.readline()) for _ in range(lines)][-1]
            writer.kill()
        with opened(home) as ledger:
            assert (await command(ledger, "verify"))["ok"]
            assert (await command(ledger, "show", id=acknowledged))["status"] in ("ok", "interrupted")
            assert (
                ledger.db.execute("SELECT sum(kind = 'intent') - sum(kind = 'outcome') FROM ledger").get == 0
            )
    with opened(home) as ledger:
        assert len((await command(ledger, "list", status="interrupted"))["calls"]) >= 8


@pytest.mark.parametrize("lost", ["unsynced", "synced", "no reboot"])
async def test_a_power_loss_excuses_only_rows_that_were_not_yet_on_disk(home, tmp_path, monkeypatch, lost):
    monkeypatch.setattr(flusher, "FLUSH_SECONDS", 3600)
    with opened(home) as ledger:
        calls(ledger, 2)
    after = Home(tmp_path / "after")
    shutil.copytree(home.root, after.root)
    with opened(home) as ledger:
        calls(ledger, 3)
        shutil.copy(home.root / "ledger.head", after.root)
    if lost == "synced":
        edit(after, "DELETE FROM ledger WHERE id = 4")
    if lost != "no reboot":
        monkeypatch.setattr(key_and_head, "boot_id", lambda: b"b" * 36)
    with opened(after) as ledger:
        if lost == "unsynced":
            assert (await command(ledger, "verify"))["rows"] == 5
            assert (await command(ledger, "show", id=5))["rows"][0]["preview"] == '{"rows_lost":6}'
        else:
            assert "tail had been cut" in await broken(ledger)


async def test_a_power_loss_just_after_pruning_raises_no_alarm(home, tmp_path, monkeypatch):
    with opened(home) as ledger:
        calls(ledger, 2)
    head = (home.root / "ledger.head").read_bytes()
    with opened(home) as ledger:
        await command(ledger, "prune", keep=0)
    (home.root / "ledger.head").write_bytes(head)
    monkeypatch.setattr(key_and_head, "boot_id", lambda: b"b" * 36)
    with opened(home) as ledger:
        assert (await command(ledger, "verify"))["rows"] == 1


async def test_the_durable_head_catches_up_by_itself(ledger):
    calls(ledger, 1)
    async with asyncio.timeout(20):
        while ledger.key_and_head.stored().durable.id < 2:
            await asyncio.sleep(0.02)


async def test_verifying_and_pruning_while_calls_go_on(ledger):
    calls(ledger, 500)
    checks = (command(ledger, "verify") for _ in range(3))
    work = asyncio.gather(*checks, command(ledger, "prune", before=901))
    while not work.done():
        calls(ledger, 1)
        await asyncio.sleep(0.001)
    assert work.result()[-1] == {"through": 900, "pruned": 900}
    assert (await command(ledger, "verify"))["pruned_through"] == 900


def test_a_last_row_that_none_could_follow_is_refused_as_damage(home):
    with opened(home) as ledger:
        calls(ledger, 1)
    edit(home, f"UPDATE ledger SET id = {2**63 - 1} WHERE id = 1")
    with pytest.raises(Refusal, match=r"host\.db is damaged: the ledger's last row"), opened(home):
        pass


def test_a_seal_is_made_of_the_bytes_that_the_format_states():
    packed = b"\x95\x01\xcd\x01\x00\xa2\xc3\xa9\xc0\xc4\x01x"
    assert seal(b"key", (1, 256, "é", None, b"x")) == blake2b(packed, key=b"key", digest_size=32).digest()


async def test_a_full_disk_refuses_calls_and_loses_no_outcome(ledger):
    running, large = begin(ledger), b"1" * 5000
    ledger.db.pragma("max_page_count", ledger.db.pragma("page_count"))
    with pytest.raises(Refusal, match="disk is full") as refused:
        for _ in range(10):
            begin(ledger, payload=large)
    assert refused.value.code == "ledger_unavailable"
    ledger.outcome(running, "ok", summarize(large))
    assert (await command(ledger, "show", id=running))["status"] == "running"
    ledger.db.pragma("max_page_count", 10**6)
    calls(ledger, 1)
    assert (await command(ledger, "show", id=running))["status"] == "ok"
    assert (await command(ledger, "verify"))["ok"]


async def test_pruning_keeps_running_calls_and_excuses_no_later_row(ledger, home):
    calls(ledger, 2)
    running = begin(ledger)
    calls(ledger, 2)
    assert (await command(ledger, "prune", before="2001-01-01"))["pruned"] == 0
    with pytest.raises(Refusal, match="There is no row 20010101"):
        await command(ledger, "prune", before=20010101)
    assert (await command(ledger, "prune", before="2999-01-01"))["through"] == running - 1
    assert (await command(ledger, "verify"))["rows"] == 6
    edit(home, f"DELETE FROM ledger WHERE id = {running}")
    assert f"row {running} is missing" in await broken(ledger)


@pytest.mark.parametrize("previews_only", [True, False])
async def test_what_is_erased_is_gone_from_the_files(ledger, home, previews_only):
    for _ in range(100):
        ledger.outcome(begin(ledger, payload=b'"a private matter"'), "ok", summarize(b"{}"))
    await command(ledger, "prune", keep=0, previews_only=previews_only)
    # Another process reads, because closing the files here would drop SQLite's locks.
    assert subprocess.run(["grep", "-rq", "a private matter", home.root]).returncode == 1
    assert (await command(ledger, "verify"))["erased_previews"] == (200 if previews_only else 0)


@pytest.mark.parametrize("arguments", [{}, {"keep": 1, "before": 2}, {"before": "soon"}, {"keep": -1}])
async def test_an_unclear_prune_is_refused(ledger, arguments):
    with pytest.raises(Refusal) as refused:
        await command(ledger, "prune", **arguments)
    assert refused.value.code == "bad_arguments"

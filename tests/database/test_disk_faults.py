"""The whole product on a disk that is really full, and on a database that is really damaged."""

import errno
import json
import os
import shlex
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import apsw
import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import open_database, saved_logs
from keelson_mcp.features.admin import doctor
from keelson_mcp.host import Host
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.home import Home
from tests.support.keelson import child, faulty
from tests.support.waiting import eventually, is_running
from tests.support.wire import text_of
from tests.support.workflow_files import bash, save


@pytest.fixture
def disk(keelson):
    """Puts the home on a small tmpfs that only this test's processes see. Gives a path that leads there."""
    private = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    script = 'mount -t tmpfs -o size=24m,mode=700 small "$0" && echo mounted && read _'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    try:
        holder = subprocess.Popen([*private, "sh", "-c", script, keelson.home], text=True, **pipes)
    except FileNotFoundError:
        pytest.skip("a private mount needs `unshare`")
    with holder:
        if not holder.stdout.readline():
            pytest.skip(f"no tmpfs can be mounted here: {holder.stderr.read().strip()}")
        enter = ["nsenter", "-t", str(holder.pid), "--mount", f"--wd={keelson.project}"]
        enter += ["--user", "--preserve-credentials"] if os.geteuid() else []
        program = keelson.root / "on-small-disk"
        program.write_text(f'#!/bin/sh\nexec {shlex.join([*enter, keelson.program])} "$@"\n')
        program.chmod(0o700)
        keelson.program = str(program)
        yield Path(f"/proc/{holder.pid}/root{keelson.home}")


def fill(disk):
    with open(disk / "filler", "ab", buffering=0) as filler, pytest.raises(OSError) as stopped:
        while True:
            filler.write(bytes(65536))
    assert stopped.value.errno == errno.ENOSPC


def until_refused(client):
    """How many more calls ran. The write-ahead log may still have room inside it."""
    for count in range(5000):
        if (result := client.result("mcp__a__echo", text="x" * 1900)).get("isError"):
            assert "disk is full" in text_of(result) and "ledger prune" in text_of(result)
            return count
    raise AssertionError("no call was refused")


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not is_running(pid))


def test_a_full_disk_refuses_calls_serves_the_operator_and_recovers(keelson, disk):
    config = keelson.configure({"a": faulty("a", sandbox=False, env={"HOME": str(keelson.user_home)})}).config
    (disk / "config.toml").write_text(config.read_text())
    client = keelson.connect()
    for _ in range(300):
        client.call("mcp__a__echo", text="x" * 1900)
    fill(disk)
    ran = 300 + until_refused(client)
    status = keelson.data("status")
    assert "disk is full" in status["ledger"]["error"]
    assert len(keelson.data("ledger", "list", "--tool", "mcp__a__echo", "-n", 10_000)["calls"]) == ran
    fill(disk)
    ran += until_refused(client)
    assert "disk is full" in client.refused("mcp__mem__remember", text="The tide is high.")
    assert keelson.cli("add", "b", "--", "true").returncode == 1
    assert (disk / "config.toml").read_text() == config.read_text()
    journal = (keelson.user_home / "journal.jsonl").read_text()
    assert journal.count('"tools/call"') == ran

    kill(status["pid"])
    fill(disk)
    assert len(keelson.data("ledger", "list", "--tool", "mcp__a__echo", "-n", 10_000)["calls"]) == ran
    fill(disk)
    assert keelson.data("stop")["stopped"]
    fill(disk)
    ran += until_refused(client)
    checks = json.loads(keelson.cli("doctor").stdout)["data"]["checks"]
    assert any("disk is full" in check["message"] for check in checks), checks
    assert any("rows verified" in check["message"] for check in checks)

    fill(disk)
    before = (disk / "host.db").stat().st_size
    assert keelson.data("ledger", "prune", "--keep", 10)["pruned"] > 500
    assert (disk / "host.db").stat().st_size < before / 4
    client.call("mcp__a__echo", text="pruning made room")
    fill(disk)
    until_refused(client)
    (disk / "filler").unlink()
    client.call("mcp__a__echo", text="so did the user")
    assert keelson.data("ledger", "verify")["ok"]
    assert (disk / "host.reserve").stat().st_size == 3 * 1024 * 1024


FILLS = {
    "one file": "with open(f'{place}/big', 'wb', 0) as file:\n    while True: file.write(bytes(65536))",
    "allocated": "for n in range(9999):\n    with open(f'{place}/big{n}', 'wb') as file: "
    "os.posix_fallocate(file.fileno(), 0, 65536)",
}


def with_two_servers(keelson, disk):
    entries = {"a": child("snippet_server.py", env={"PLACE": "${home}"}), "b": faulty("b")}
    (disk / "config.toml").write_text(keelson.configure(entries).config.read_text())
    client = keelson.connect()
    client.call("mcp__b__echo", text="before")
    return client


@pytest.mark.parametrize("how", FILLS)
def test_a_server_that_fills_the_disk_is_stopped_and_named_and_others_go_on(keelson, disk, how):
    client = with_two_servers(keelson, disk)
    client.result("mcp__a__run", code=f"import os\nplace = os.environ['PLACE']\n{FILLS[how]}")
    for _ in range(200):
        client.call("mcp__b__echo", text="x" * 1900)
    client.call("mcp__code__edit", edits=[{"path": "a.txt", "old": "", "new": "x"}])
    assert "The server a was stopped, as it filled the disk" in client.refused("mcp__a__run", code="")
    checks = json.loads(keelson.cli("doctor").stdout)["data"]["checks"]
    problems = str([check for check in checks if check["status"] == "problem"])
    assert "servers/a/big" in problems and "ledger" not in problems.replace("/ledger.", "")
    assert "disk.filled" in keelson.run("ledger", "export").stdout
    if how == "one file":
        (disk / "servers/a/big").unlink()
    else:
        keelson.data("restart", "a")
    client.call("mcp__a__run", code="")


def test_a_node_that_fills_the_disk_is_stopped_and_named(keelson, disk):
    client = with_two_servers(keelson, disk)
    save(disk, "fill", bash("n", 'cat /dev/zero >"$HOME/big"; sleep 600'))
    assert "filled the disk" in text_of(client.result("mcp__workflow__run", name="fill"))
    client.call("mcp__b__echo", text="after")


def test_no_server_is_blamed_for_anothers_files_and_one_can_still_be_removed(keelson, disk):
    client = with_two_servers(keelson, disk)
    code = "import os\nopen(os.environ['PLACE'] + '/own', 'wb').write(bytes(2 << 20))"
    client.call("mcp__a__run", code=code)
    fill(disk)
    client.call("mcp__b__echo", text="on the spare room")
    assert {server["state"] for server in keelson.data("status")["servers"]} == {"running"}
    fill(disk)
    assert keelson.data("remove", "a")["id"] == "a"


def spoil(path, offset, size=600):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * size)


def spoil_table(database, table):
    with closing(apsw.Connection(str(database))) as db:
        root = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = ?", (table,)).get
        size = db.pragma("page_size")
        db.wal_checkpoint(mode=apsw.SQLITE_CHECKPOINT_TRUNCATE)  # Or the log's copy of the page would serve.
    spoil(database, (root - 1) * size)


def used(root, rows=0):
    with closing(open_database(Home(root))) as db, closing(Ledger(db, Home(root))) as ledger:
        record(ledger, rows)
    return root / "host.db"


def record(ledger, rows):
    for _ in range(rows):
        ledger.event("e", actor="a", project=None, trace="t", payload=b"{}")


def test_damage_that_stops_the_boot_is_told_everywhere_and_left_alone(keelson):
    spoil_table(database := used(keelson.home), "ledger")
    before = database.read_bytes()
    assert json.loads(keelson.cli("ledger", "list").stdout)["code"] == "database_damaged"
    assert "host.db* aside" in keelson.run("doctor").stdout
    with pytest.raises(AssertionError, match=r"initialize failed.*host\.db\* aside"):
        keelson.connect()
    assert database.read_bytes() == before


async def test_damage_that_is_found_later_fails_only_what_needs_the_page(keelson):
    keelson.configure({"a": faulty("a")}, vault={"backend": "file"})
    for table in ("memories", "catalogs"):
        spoil_table(used(keelson.home), table)
    async with Host(keelson.home) as host:
        with pytest.raises(Refusal, match=r"host\.db is damaged"):
            await host.call("mcp__mem__remember", {"text": "The tide is high."}, cwd=keelson.project)
        assert not (await host.call("mcp__a__echo", {"text": "a"}, cwd=keelson.project)).get("isError")
        checks = await doctor.examine(host.core, host.caller(keelson.project))
    assert any("host.db is damaged" in check["message"] for check in checks)


def test_a_host_that_can_record_nothing_still_stops(keelson):
    client = keelson.connect()
    client.call("mcp__host__status")
    with closing(apsw.Connection(str(keelson.home / "host.db"))) as db:
        db.set_busy_timeout(10_000)
        db.execute("DROP TABLE ledger")
    assert "host.db is damaged" in client.refused("mcp__host__status")
    assert keelson.data("stop")["stopped"]


@pytest.mark.parametrize("damage", ["header", "frame", "emptied database"])
async def test_a_log_that_cannot_be_replayed_is_kept_and_reported(tmp_path, damage):
    live, crashed = Home(tmp_path / "live"), tmp_path / "crashed"
    with closing(open_database(live)) as db, closing(Ledger(db, live)) as ledger:
        record(ledger, 40)
        shutil.copytree(live.root, crashed, ignore=shutil.ignore_patterns("*-shm", "*.reserve"))
    log = crashed / "host.db-wal"
    if damage == "emptied database":
        (crashed / "host.db").write_bytes(b"")
    else:
        spoil(log, 0 if damage == "header" else log.stat().st_size - 20_000)
    before = log.read_bytes()
    (crashed / "config.toml").write_text('vault.backend = "file"\nsearch.model = false\n')
    async with Host(crashed) as host:
        report = json.dumps(await doctor.examine(host.core, host.caller(tmp_path)))
    assert "could not be replayed" in report and "--accept-damage" in report
    assert [copy.read_bytes() for copy in saved_logs(crashed / "host.db")] == [before]

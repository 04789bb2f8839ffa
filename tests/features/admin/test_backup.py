import gzip
import io
import json
import os
import sqlite3
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from keelson_mcp import Refusal
from keelson_mcp.database.connection import open_database
from keelson_mcp.features.admin import backup
from keelson_mcp.features.admin.restore import restore
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.settings.home import Home
from keelson_mcp.system.live_copy import steady_copy
from tests.support.keelson import faulty

# Each transaction rewrites every page, and the WAL is checkpointed all the time.
WRITER = """
import sqlite3, sys, time
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=30)
db.executescript(f'''
    PRAGMA journal_mode = {sys.argv[2]}; PRAGMA synchronous = OFF; PRAGMA wal_autocheckpoint = 10;
    CREATE TABLE t (n, pad);
    WITH RECURSIVE r(i) AS (SELECT 1 UNION SELECT i + 1 FROM r WHERE i < 500)
    INSERT INTO t SELECT 0, randomblob(3000) FROM r''')
print(flush=True)
while True:
    db.execute("UPDATE t SET n = n + 1")
    time.sleep(0.002)
"""


def plant(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def members(path):
    with tarfile.open(path) as archive:
        return {member.name: member for member in archive}


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_backup_under_load_is_a_working_home_at_another_path(keelson, by_hand):
    keelson.configure({"a": faulty("a", env={"KEY": "${secret:key}"})}, vault={"backend": "file"})
    keelson.data("secret", "set", "key", input="a-long-secret-value")
    client, done = keelson.connect(), threading.Event()
    echo = client.find("[a/echo]")
    plant(keelson.home, {"servers/a/notes/one.txt": "kept", "workflows/w.yaml": "name: w"})
    (keelson.home / "servers/a/latest").symlink_to(keelson.home / "servers/a/notes/one.txt")

    def keep_calling():
        while not done.is_set():
            client.call(echo, text="hello")

    with ThreadPoolExecutor() as pool:
        calls = pool.submit(keep_calling)
        try:
            made = keelson.data("backup", "copy.tar.gz", "--with-secrets")
        finally:
            done.set()
        calls.result()
    archive, home = keelson.project / "copy.tar.gz", keelson.root / "elsewhere"
    assert (made["path"], made["secrets"], archive.stat().st_mode & 0o777) == (str(archive), True, 0o600)
    if by_hand:
        home.mkdir()
        subprocess.run(["tar", "-xzf", archive, "-C", home], check=True)
    else:
        keelson.data("backup", "--restore", archive, KEELSON_HOME=str(home))
    assert keelson.data("ledger", "verify", KEELSON_HOME=str(home))["rows"] > 4
    assert "back" in json.dumps(
        keelson.data("call", echo, "--args", '{"text": "back"}', KEELSON_HOME=str(home))
    )
    assert (home / "servers/a/latest").resolve() == home / "servers/a/notes/one.txt"
    assert (home / "servers/a/latest").read_text() == "kept" and (home / "workflows/w.yaml").exists()
    assert (home / "secrets.json").stat().st_mode & 0o777 == 0o600


def test_the_file_vault_stays_out_unless_it_is_asked_for(keelson):
    keelson.configure({}, vault={"backend": "file"}).data("secret", "set", "key", input="a-long-secret-value")
    made = keelson.data("backup")
    assert (made["secrets"], made["secrets_left_out"]) == (False, True)
    assert b"a-long-secret-value" not in gzip.decompress(Path(made["path"]).read_bytes())


def test_what_goes_in_and_what_stays_out(keelson):
    kept = ["servers/a/000003.log", "servers/a/yarn.lock", "servers/a/config.json", "later/feature.txt"]
    left = [
        "keelson.db",
        "keelson.db-wal",
        "config.json",
        "logs/a.log",
        "runs/0123/given/value.txt",
        "caches/0123/npm/x",
        "servers/a/.cache/x",
        "servers/a/tmp/x",
    ]
    plant(keelson.home, dict.fromkeys(kept + left, "text"))
    plant(keelson.user_home, {"private/key": "not the server's"})
    (keelson.home / "servers/a/folder").symlink_to(keelson.user_home / "private")
    (keelson.home / "servers/a/file").symlink_to(keelson.user_home / "private/key")
    os.mkfifo(keelson.home / "servers/a/pipe")
    keelson.config.symlink_to(keelson.config.rename(keelson.user_home / "dotfile.toml"))
    first, second = (Path(keelson.data("backup")["path"]) for _ in range(2))
    found = members(second)
    assert first != second and first.parent == keelson.home / "backups"
    files = {name for name, member in found.items() if member.isfile()}
    assert files == {*kept, "config.toml", "host.db", "ledger.key", "ledger.head"}
    assert {name for name, member in found.items() if member.issym()} == {
        "servers/a/folder",
        "servers/a/file",
    }


def test_a_file_that_cannot_be_copied_is_named(keelson):
    plant(keelson.home, {"servers/a/" + "d/" * 110 + "deep": "", "servers/a/fine": ""})
    done = keelson.cli("backup")
    made = json.loads(done.stdout)["data"]
    assert done.returncode == 1 and list(made["incomplete"].values()) == [
        "left out: More than 100 folders deep"
    ]
    assert "servers/a/fine" in members(made["path"])


@pytest.mark.parametrize("mode", ["wal", "delete"])
def test_a_database_that_is_being_written_is_copied_between_transactions(tmp_path, mode):
    command = [sys.executable, "-c", WRITER, tmp_path / "live.db", mode]
    folder = os.open(tmp_path, os.O_DIRECTORY)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        try:
            writer.stdout.readline()
            for round in range(10):
                (out := tmp_path / str(round)).mkdir()
                with steady_copy(folder, "live.db", tmp_path, lambda: None) as copy:
                    for file in copy.files:
                        file.contents.seek(0)
                        (out / file.name).write_bytes(file.contents.read())
                with closing(sqlite3.connect(out / "live.db")) as db:
                    assert copy.steady and db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
                    assert db.execute("SELECT count(*), count(DISTINCT n) FROM t").fetchone() == (500, 1)
            assert writer.poll() is None
        finally:
            writer.kill()
            os.close(folder)


def test_the_draft_of_a_killed_backup_goes_with_the_next(tmp_path, monkeypatch):
    home, out = Home(tmp_path / "home"), tmp_path / "out"
    (out / ".keelson-backup-00000000-another-home").mkdir(parents=True)
    with closing(open_database(home)) as db, closing(Ledger(db, home)):
        with monkeypatch.context() as killed:
            killed.setattr(backup.tempfile.TemporaryDirectory, "_rmtree", lambda *_, **__: None)
            for place in (None, str(out)):
                os.remove(backup._write(home, place, False, threading.Event()).path)
        assert len(list(tmp_path.rglob(".keelson-backup-*"))) == 2
        backup._write(home, str(out), False, threading.Event())
    assert [path.name for path in tmp_path.rglob(".keelson-*")] == [".keelson-backup-00000000-another-home"]


def test_nothing_is_overwritten(keelson):
    archive = keelson.data("backup", keelson.project)["path"]
    for words, code in [
        ([archive], "backup_exists"),
        (["--restore", archive], "home_not_empty"),
        ([keelson.home / "servers"], "bad_arguments"),
        (["absent/copy.tar.gz"], "backup_failed"),
    ]:
        assert json.loads(keelson.cli("backup", *words).stdout)["code"] == code
    assert [str(path) for path in keelson.project.iterdir()] == [archive]


@pytest.mark.parametrize("fault", ["cut", "text", "no ledger", "../escaped", "link/escaped"])
def test_a_bad_archive_leaves_the_home_empty(tmp_path, fault):
    path, home = tmp_path / "bad.tar.gz", Home(tmp_path / "home")
    with tarfile.open(path, "w:gz") as archive:
        link = tarfile.TarInfo("link")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in [fault] if fault == "no ledger" else ["host.db", "ledger.head", fault]:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    if fault in ("cut", "text"):
        path.write_bytes(path.read_bytes()[:-4] if fault == "cut" else b"some text")
    with pytest.raises(Refusal, match="not a whole keelson-mcp backup"):
        restore(path, home)
    assert set(tmp_path.rglob("*")) == {path, home.root}

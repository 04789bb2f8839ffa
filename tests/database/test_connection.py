import shutil
from contextlib import closing

import apsw
import pytest

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import connection
from keelson_mcp.database.connection import open_database
from keelson_mcp.database.migrations import MIGRATIONS
from keelson_mcp.settings.home import Home


def test_a_new_database_is_private_and_current(tmp_path):
    home = Home.at(tmp_path / "a home?#%20")
    with closing(open_database(home)) as db:
        assert (db.pragma("journal_mode"), db.pragma("user_version")) == ("wal", len(MIGRATIONS))
        assert {file.stat().st_mode & 0o777 for file in home.root.iterdir()} == {0o600}


def test_an_older_database_gets_only_the_steps_it_lacks(tmp_path, monkeypatch):
    with monkeypatch.context() as older:
        older.setattr(connection, "MIGRATIONS", MIGRATIONS[:1])
        open_database(Home(tmp_path)).close()
    with closing(open_database(Home(tmp_path))) as db:
        assert db.execute("SELECT count(*) FROM catalogs").get == 0


def newer(home):
    with closing(open_database(home)) as db:
        db.pragma("user_version", 999)


def newer_after_a_crash(home):
    with closing(open_database(Home(home.root / "live"))) as db:
        db.pragma("user_version", 999)
        for name in ("host.db", "host.db-wal"):
            shutil.copy(home.root / "live" / name, home.root)


def foreign(home):
    with closing(apsw.Connection(str(home.database))) as db:
        db.execute("CREATE TABLE notes (text)")


def truncated(home):
    open_database(home).close()
    home.database.write_bytes(home.database.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (newer, "database_newer"),
        (newer_after_a_crash, "database_newer"),
        (foreign, "database_foreign"),
        (lambda home: home.database.write_text("\n"), "database_foreign"),
        (lambda home: home.database.write_text("not a database\n" * 100), "database_damaged"),
        (truncated, "database_damaged"),
    ],
)
def test_a_refused_file_is_untouched(tmp_path, make, code):
    home = Home(tmp_path)
    make(home)

    def contents():
        return {file.name: file.read_bytes() for file in tmp_path.glob("host.db*") if "shm" not in file.name}

    before = contents()
    with pytest.raises(Refusal, match=r"host\.db") as refused:
        open_database(home)
    assert refused.value.code == code
    assert contents() == before


def test_a_transaction_that_outgrows_the_disk_is_not_taken_for_damage(tmp_path):
    with closing(open_database(Home(tmp_path))) as db:
        db.execute("CREATE TABLE t (a)")
        db.pragma("max_page_count", db.pragma("page_count"))
        with pytest.raises(apsw.FullError), connection.transaction(db), connection.transaction(db):
            db.execute("INSERT INTO t VALUES (zeroblob(100000))")
        with pytest.raises(apsw.SQLError, match="no such table"), connection.transaction(db):
            db.execute("INSERT INTO t VALUES (1); INSERT INTO missing VALUES (1)")
        assert db.execute("SELECT count(*) FROM t").get == 0

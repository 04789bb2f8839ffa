import os

import pytest

from keelson_mcp.features.servers.local.packages import files


@pytest.fixture
def places(tmp_path):
    for name in ("old", "new", "outside"):
        (tmp_path / name).mkdir()
    return tmp_path / "old", tmp_path / "new", tmp_path / "outside"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def test_no_link_is_read_or_written_through(places):
    old, new, outside = places
    write(outside / "key", "secret")
    write(old / "data/key", "mine")
    write(old / "file", "mine")
    (old / "peek").symlink_to(outside)
    os.mkfifo(old / "pipe")
    (new / "data").symlink_to(outside)
    (new / "file").symlink_to(outside / "key")

    assert files.carry(old, {}, new) == ["data/key", "file", "peek"]
    assert (new / "peek").is_symlink()
    assert (new / "data/key").read_text() == (new / "file").read_text() == "mine"
    assert [path.read_text() for path in outside.iterdir()] == ["secret"]


def test_a_merge_neither_replaces_a_file_nor_follows_a_link(places):
    stage, home, outside = places
    for name in (".cache/browser", "kept/a", "kept/b"):
        write(stage / name, "fetched")
    write(home / "kept/a", "mine")
    (home / ".cache").symlink_to(outside)
    files.merge(stage, home)
    assert not list(outside.iterdir())
    assert [(home / "kept" / name).read_text() for name in "ab"] == ["mine", "fetched"]


def test_files_follow_a_package_to_another_python_and_its_code_does_not(places):
    old, new, _ = places
    write(old / "env/lib/python3.11/a/code.py", "old")
    shipped = files.inventory(old)
    os.utime(old / "env/lib/python3.11/a/code.py", (0, 0))
    write(old / "env/lib/python3.11/a/__pycache__/code.pyc", "old")
    write(old / "env/lib/python3.11/a/data", "mine")
    write(new / "env/lib/python3.13/a/code.py", "new")
    assert files.carry(old, shipped, new) == ["env/lib/python3.13/a/data"]


def test_what_was_set_aside_is_always_the_latest_versions(tmp_path):
    old, shipped = tmp_path / "0", {}
    write(old / "config", "mine")
    for version in "123":
        write((new := tmp_path / version) / "config", version)
        fetched = files.inventory(new)
        assert files.carry(old, shipped, new) == ["config"]
        assert {path.name: path.read_text() for path in new.iterdir()} == {
            "config": "mine",
            "config.shipped": version,
        }
        old, shipped = new, fetched

import pytest

from keelson_mcp.system.atomic_write import replace_file


def test_a_link_is_replaced_by_a_private_file_and_what_it_named_is_untouched(tmp_path):
    named, path = tmp_path / "named", tmp_path / "link"
    named.write_bytes(b"old")
    path.symlink_to(named)
    replace_file(path, b"new")
    assert (named.read_bytes(), path.read_bytes()) == (b"old", b"new")
    assert path.lstat().st_mode == 0o100600


def test_a_failure_leaves_no_draft(tmp_path):
    (folder := tmp_path / "folder").mkdir()
    with pytest.raises(IsADirectoryError):
        replace_file(folder, b"new")
    assert list(tmp_path.iterdir()) == [folder]

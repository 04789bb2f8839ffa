import stat
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp import Refusal
from keelson_mcp.settings.editing import add_server, put, put_all, remove_server
from keelson_mcp.settings.variables import literal

ENTRY = {"command": "uvx", "args": ["x"], "env": {"A": "1"}, "sandbox": {"network": False}}
STYLES = {
    "headers": '# Mine.\n[servers.a]\ncommand   = "a"  # Why.\n\n[servers.b]\ncommand = "b"\n',
    "pieces": '[servers.a]\ncommand = "a"\n[http]\nport = 1\n[servers.b]\ncommand = "b"\n'
    '[servers.a.env]\nK = "v"\n',
    "dotted": 'servers.a.command = "a"\nservers.b.command = "b"\nservers.a.args = []\n[http]\nport = 1\n',
    "dotted under a header": '[servers]\na.command = "a"\nb.command = "b"\na.env.K = "v"\n',
    "inline": 'servers = { a = { command = "a" }, b = { command = "b" } }  # All.\n',
    "inline and dotted": 'servers = { a.command = "a", b.command = "b", a.args = [] }\n',
    "inline under a header": '[servers]\na = { command = "a" }\nb = { command = "b" }\n',
    "quoted": '[ "servers" . \'a\' ]\ncommand = "a"\n[servers."b"]\ncommand = "b"',
}
each_style = pytest.mark.parametrize("text", STYLES.values(), ids=STYLES)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "config.toml"


def test_a_first_server_makes_a_private_file_of_one_section(path):
    add_server(path, "new", ENTRY)
    assert path.read_text() == (
        '[servers.new]\ncommand = "uvx"\nargs = ["x"]\nenv = {A = "1"}\nsandbox = {network = false}\n'
    )
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@each_style
def test_adding_changes_nothing_else(path, text):
    path.write_text(text)
    expected = tomllib.loads(text)
    expected["servers"]["new"] = ENTRY
    add_server(path, "new", ENTRY)
    assert tomllib.loads(path.read_text()) == expected
    assert path.read_text().startswith(text) or text.startswith("servers = {")


@each_style
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_removing_changes_nothing_else(path, text, order):
    path.write_text(text)
    expected = tomllib.loads(text)
    for id in order:
        remove_server(path, id)
        del expected["servers"][id]
        assert {"servers": {}} | tomllib.loads(path.read_text()) == expected
    add_server(path, "new", ENTRY)
    assert tomllib.loads(path.read_text())["servers"] == {"new": ENTRY}


def test_removing_keeps_the_comments_above_the_next_table(path):
    rest = '# About b.\n# More.\n[servers.b]\ncommand = "b"  # Why.\n'
    path.write_text(f'[servers.a]\n# Inside a.\ncommand = "a"\n[servers.a.env]\nK = "v"\n\n{rest}')
    remove_server(path, "a")
    assert path.read_text() == rest


@pytest.mark.parametrize("text", ["[http]\nport = 1\n", STYLES["headers"]])
def test_adding_and_removing_again_and_again_does_not_grow_the_file(path, text):
    path.write_text(text)
    for _ in range(3):
        add_server(path, "new", ENTRY)
        remove_server(path, "new")
    assert path.read_text() in (text, text + "\n")


def test_a_file_saved_on_windows_keeps_its_mark_and_line_ends(path):
    saved = STYLES["headers"].replace("\n", "\r\n").encode("utf-8-sig")
    path.write_bytes(saved)
    add_server(path, "new", ENTRY)
    assert path.read_bytes().startswith(saved)
    remove_server(path, "b")
    assert path.read_bytes().startswith(saved[:20])
    assert b"\n" not in path.read_bytes().replace(b"\r\n", b"")


def test_a_symlinked_config_stays_a_link_and_keeps_its_mode(path, tmp_path):
    target = tmp_path / "dotfiles" / "keelson.toml"
    target.parent.mkdir()
    target.write_text("")
    target.chmod(0o640)
    path.symlink_to(target)
    add_server(path, "new", ENTRY)
    assert path.is_symlink()
    assert "[servers.new]" in target.read_text()
    assert stat.S_IMODE(target.stat().st_mode) == 0o640
    assert list(target.parent.iterdir()) == [target]


@pytest.mark.parametrize(
    ("text", "id", "entry", "code"),
    [
        (STYLES["headers"], "a", ENTRY, "server_exists"),
        ("", "host", ENTRY, "bad_arguments"),
        ("", 'x]\nunconfined = "', ENTRY, "bad_arguments"),
        ("", "new", {"command": "${oops}"}, "bad_arguments"),
        ("", "new", {"command": "x", "cwd": None}, "bad_arguments"),
        ("", "new", {"command": "caf\udce9"}, "bad_arguments"),
        ('[servers.a-b]\ncommand = "a"\n', "a_b", ENTRY, "bad_arguments"),
        ("[broken\n", "new", ENTRY, "bad_config"),
    ],
)
def test_a_refused_addition_leaves_the_file_alone(path, text, id, entry, code):
    path.write_text(text)
    with pytest.raises(Refusal) as refused:
        add_server(path, id, entry)
    assert refused.value.code == code
    assert path.read_text() == text


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    st.text(st.characters(min_codepoint=1, codec="utf-8") | st.sampled_from('\x1b\x7f\r\n"\\#'), min_size=1)
)
def test_any_text_is_written_as_itself(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("edit") / "config.toml"
    entry = {"command": "x", "args": [literal(text)], "env": {text.replace("=", "-"): literal(text)}}
    add_server(path, "new", entry)
    assert tomllib.loads(path.read_text(encoding="utf-8")) == {"servers": {"new": entry}}


@each_style
def test_any_key_can_be_set_changed_and_removed_in_any_style(path, text):
    path.write_text(text)
    expected = tomllib.loads(text)
    steps = [{"read": ["/a"]}, {"read": ["/a", "/b"], "network": False}, {"read": ["/b"]}, False]
    for sandbox in [*steps, {"write": ["/c"]}]:
        put(path, ("servers", "a", "sandbox"), sandbox)
        expected["servers"]["a"]["sandbox"] = sandbox
        assert tomllib.loads(path.read_text()) == expected
    put(path, ("servers", "a", "sandbox"), None)
    put(path, ("unconfined",), True)
    put(path, ("vault", "backend"), "file")
    assert tomllib.loads(path.read_text()) == tomllib.loads(text) | {
        "unconfined": True,
        "vault": {"backend": "file"},
    }


def test_a_changed_table_keeps_its_comments_and_layout(path):
    text = (
        '[servers.a]\ncommand = "a"  # Why.\nsandbox.read = [\n  "/a",  # Notes.\n{}]\n{}'
        '\n# About b.\n[servers.b]\ncommand = "b"\n'
    )
    path.write_text(text.format("", ""))
    put(path, ("servers", "a"), {"command": "a", "sandbox": {"read": ["/a", "/b"], "network": False}})
    assert path.read_text() == text.format('  "/b",\n', "sandbox.network = false\n")


def test_a_batch_is_written_whole_or_not_at_all(path):
    with pytest.raises(Refusal, match="reserved"):
        put_all(path, [(("servers", "a"), ENTRY), (("servers", "host"), ENTRY)])
    put(path, ("servers", "absent", "cwd"), None)
    assert not path.exists()
    put_all(path, [(("servers", id), ENTRY) for id in "ab"])
    assert tomllib.loads(path.read_text()) == {"servers": {"a": ENTRY, "b": ENTRY}}


def test_an_entry_with_a_list_of_tables_gets_its_own_section(tmp_path):
    file = tmp_path / "config.toml"
    put(file, ("servers", "a"), {"command": "a", "deny": [{"tools": ["push"]}]})
    assert file.read_text() == '[servers.a]\ncommand = "a"\ndeny = [{tools = ["push"]}]\n'

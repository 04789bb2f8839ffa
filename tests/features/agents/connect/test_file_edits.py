"""Edits to clients' files and their undoing, on text formatted the way people save it."""

import json
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.agents.connect.file_edits import FileEdits
from keelson_mcp.features.agents.connect.permission_rules import Alias, claude_rules
from keelson_mcp.features.agents.formats import jsonc_edit
from keelson_mcp.tools.names import namespace

JSONC = """{
\t// mine
\t"mcpServers": {
\t\t"old": {"command": "a", /* why */ "env": {"K": "${K}"}}, // beside old
\t\t"é": {"url": "http://x/*y*/"} // beside é
\t}
}
"""
TOML = """# mine
model = "m"

[mcp_servers.old]
command = 'a' # why

[mcp_servers.old.env]
K = "${K}"

# about other
[mcp_servers."é"]
url = "http://x"
"""
FILES = {
    "comments.json": JSONC,
    "trailing-comma.json": JSONC.replace("} // beside é", "}, // beside é"),
    "one-line.json": '{"mcpServers":{"é":{"url":"u"},"old":{"command":"a"}}}',
    "sections.toml": TOML,
    "scattered.toml": "[mcp_servers.old]\ncommand='a'\n[tui]\nx=1\n[mcp_servers.'é']\nurl='u'\n"
    "[mcp_servers.old.env]\nK='1'\n",
    "inline.toml": 'mcp_servers = { old = { command = "a" }, "é" = { url = "u" } }\n',
    "dotted.toml": "mcp_servers.old.command = 'a'\nmcp_servers.'é'.url = 'u'\n",
}
SAVED = {
    "plain": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "unended": str.rstrip,
}


def edit(file):
    edits, top = FileEdits(), "mcp_servers" if file.suffix == ".toml" else "mcpServers"
    edits.put("c", file, (top, "keelson"), {"command": "k", "env": {"A": "b"}}, "entry")
    edits.put("c", file, (top, "keelson", "tools", "t"), {"approval_mode": "prompt"})
    edits.extend("c", file, (top, "keelson", "deny"), ["x", "y"])
    edits.put("c", file, ("grace",), 5)
    edits.put("c", file, (top, "old"), None)
    edits.save()
    assert list(FileEdits().get(file, top)) == ["é", "keelson"]
    return edits.steps


def undo(steps):
    edits = FileEdits()
    assert all(map(edits.undo, reversed(steps)))
    edits.save()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_undo_restores_the_exact_bytes(tmp_path, name, saved):
    file, original = tmp_path / name, SAVED[saved](FILES[name]).encode()
    file.write_bytes(original)
    steps = edit(file)
    edited = file.read_bytes()
    for remark in ("mine", "beside é", "about other"):
        assert (remark.encode() in edited) == (remark.encode() in original)
    if saved == "windows" and b"\n" in original:
        assert edited.startswith(b"\xef\xbb\xbf") and edited.count(b"\n") == edited.count(b"\r\n")
    undo(steps)
    assert file.read_bytes() == original


def test_after_other_edits_an_entry_comes_back_with_its_comments(tmp_path):
    file = tmp_path / "config.toml"
    file.write_text(TOML)
    steps = edit(file)
    file.write_text(f"first = 1\n{file.read_text()}\n[last]\nx = 2\n")
    undo(steps)
    assert tomllib.loads(file.read_text()) == tomllib.loads(TOML) | {"first": 1, "last": {"x": 2}}
    assert "command = 'a' # why" in file.read_text() and file.read_text().count("# about other") == 1


VALUES = st.recursive(
    st.integers() | st.text('a"\\/*{}[],: é\n', max_size=5) | st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('k"{,', max_size=2), inner, max_size=3)
    ),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.dictionaries(st.sampled_from("abcd"), VALUES), st.sampled_from("abcd"), VALUES, st.booleans())
def test_a_json_edit_changes_nothing_else(document, key, value, tall):
    text = json.dumps(document, indent=4 if tall else None)
    edited = jsonc_edit.put(text, [key], value)
    assert json.loads(edited) == document | {key: value}
    assert json.loads(jsonc_edit.remove(edited, [key])) == {k: v for k, v in document.items() if k != key}
    if key not in document:
        assert jsonc_edit.remove(edited, [key]) == text


TOOLS = namespace("gh", ["push", "push.force", "get-it"])
NEW, HASHED = "mcp__keelson__mcp__gh__", f"mcp__keelson__{TOOLS['push.force']}"


@pytest.mark.parametrize(
    ("rule", "as_deny", "is_an_allow_too"),
    [
        ("mcp__git_hub", [NEW + "*"], True),
        ("mcp__git_hub__*", [NEW + "*"], True),
        ("mcp__git_hub__push", [NEW + "push"], True),
        ("mcp__git_hub__push(branch:main)", [NEW + "push(branch:main)"], True),
        ("mcp__git_hub__push_force", [HASHED], True),
        ("mcp__git_hub__*_force", [NEW + "*_force", HASHED], True),
        ("mcp__git_hub__later", [NEW + "later"], True),
        ("mcp__git*", [NEW + "*"], False),
        ("mcp__git*__get-it", [NEW + "get-it"], False),
        ("mcp__*__push_force", [HASHED], False),
        ("mcp__*", [], False),
        ("mcp__git", [], False),
        ("Bash(git push:*)", [], False),
        (NEW + "*", [], False),
    ],
)
def test_claudes_rules_under_the_new_names(rule, as_deny, is_an_allow_too):
    alias = Alias("git.hub", "gh", TOOLS)
    assert claude_rules(rule, alias, allows=False) == as_deny
    assert claude_rules(rule, alias, allows=True) == (as_deny if is_an_allow_too else [])

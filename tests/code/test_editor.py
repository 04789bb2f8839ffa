"""The editor as a library: its bytes, its refusals, and its death at every step."""

import asyncio
import codecs
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from contextlib import nullcontext
from itertools import count

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from keelson_mcp import Host, Refusal
from keelson_mcp.code.editor import Edit, Editor, Workspace, journal
from keelson_mcp.code.files.text import decode


class EditedFolder:
    def __init__(self, folder):
        self.home, self.root = folder / "home", folder / "project"
        self.root.mkdir()

    def plant(self, files):
        for name, data in files.items():
            (self.root / name).write_bytes(data)

    @property
    def state(self):
        return {str(p.relative_to(self.root)): p.is_dir() or p.read_bytes() for p in self.root.rglob("*")}

    async def edit(self, *edits):
        edits = [edit if isinstance(edit, Edit) else Edit(*edit) for edit in edits]
        return await Editor(self.home / "edits").edit(Workspace.at(self.root), edits)

    async def undo(self, id, root=None):
        return await Editor(self.home / "edits").undo(Workspace.at(root or self.root), id)


def git_apply(folder, diff):
    command, env = ["git", "apply", "--whitespace=nowarn"], {"PATH": os.environ["PATH"]}
    subprocess.run(command, input=diff.encode(), cwd=folder, env=env, check=True)


@pytest.fixture
def folder(tmp_path):
    return EditedFolder(tmp_path)


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\nc", "a\nb", "a\nx\nb", b"a\r\nx\r\nb\r\nc"),
        (b"a\r\nb", "b", "b\nc", b"a\r\nb\r\nc"),
        (b"a\nb\r\nc\nd\r\n", "a\nb\nc\nd", "A\nb\nC\nD", b"A\nb\r\nC\nD\r\n"),
        (b"a\rb\r", "a\nb", "x\ny\nz", b"x\ry\rz\r"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"a\r\nb\r\n", "a\r\n", "a\n", b"a\nb\r\n"),
        (b"a\nb\nc\n", "a\n", "a", b"ab\nc\n"),
        (codecs.BOM_UTF8 + b"a", "a", "é", codecs.BOM_UTF8 + "é".encode()),
        ("\ufeffa\r\n".encode("utf-16-be"), "a", "é\n😀", "\ufeffé\r\n😀\r\n".encode("utf-16-be")),
        (b"caf\xe9 \x81 x", "café", "cafés €", b"caf\xe9s \x80 \x81 x"),
        (b"# coding: koi8-r\n\xc4\xc1", "да", "нет", b"# coding: koi8-r\n\xce\xc5\xd4"),
        (b"\xc3\xa9 \xff x", "x", "é", b"\xc3\xa9 \xff \xc3\xa9"),
        (b"", "", "x", b"x"),
    ],
)
async def test_a_file_keeps_its_encoding_and_line_ends(folder, before, old, new, after):
    folder.plant({"f": before})
    await folder.edit(("f", old, new, hashlib.sha256(before).hexdigest()))
    assert folder.state == {"f": after}


@pytest.mark.parametrize(
    ("edit", "code", "said"),
    [
        (("a.py", "def f():\n\treturn 1", "x"), "no_match", "at line 2:\ndef f():\n    return 1"),
        (("twice", "aa", "b"), "ambiguous_match", "lines 1, 1, 2"),
        (("a.py", "", "x"), "file_exists", "a.py"),
        (("gone", "x", "y"), "unknown_file", "gone"),
        (("a.py", "1", "2", "0" * 64), "stale_file", "a.py"),
        (("blob", "a", "b"), "binary_file", "blob"),
        (("legacy", "x", "→"), "bad_encoding", "windows-1252"),
        (("a.py", "1", "\ud800"), "bad_encoding", "utf-8"),
        (("a.py", "return 1", "return (1"), "broken_syntax", "Line 3"),
        (("b.json", "", "{,}"), "broken_syntax", "b.json"),
        (("new/ok/deeper", "", "x"), "bad_arguments", "a file and a folder"),
        (("a.py/under", "", "x"), "bad_file", "Not a directory"),
        ((".git/config", "", "x"), "protected_path", ".git"),
        (Edit("a.py", "1"), "bad_arguments", "no `new`"),
        (Edit("a.py", new="1"), "bad_arguments", "no `old`"),
        (Edit("a.py"), "bad_arguments", "one of"),
        (Edit("a.py", "1", "", delete=True), "bad_arguments", "one of"),
        (Edit("a.py", delete=True, move_to="b.py"), "bad_arguments", "one of"),
        (Edit("empty", "", "x", replace_all=True), "bad_arguments", "replace_all"),
        (Edit("a.py", "x", "y", replace_all=True), "no_match", "a.py"),
        (Edit("twice", "a", "x" * (4 << 20), replace_all=True), "too_large", "twice"),
        (Edit("gone", delete=True), "unknown_file", "gone"),
        (Edit("a.py", delete=True, sha256="0" * 64), "stale_file", "a.py"),
        (Edit("folder", delete=True), "bad_file", "a folder"),
        (Edit("link", delete=True), "bad_file", "symbolic link to a.py"),
        (Edit("link", move_to="other"), "bad_file", "symbolic link to a.py"),
        (Edit("a.py", move_to="twice"), "file_exists", "twice"),
        (Edit("a.py", move_to="./a.py"), "file_exists", "a.py"),
        (Edit("a.py", move_to="new/ok"), "file_exists", "new/ok"),
        (Edit("a.py", move_to="folder"), "file_exists", "whole new path"),
        (Edit("a.py", move_to="elsewhere/"), "bad_arguments", "a folder"),
        (Edit("a.py", move_to=""), "bad_arguments", "not a valid path"),
        (Edit("a.py", move_to="../a.py"), "outside_project", "../a.py"),
        (Edit("a.py", move_to=".git/hooks/pre-commit"), "protected_path", ".git"),
        (Edit(".mcp.json", move_to="free"), "protected_path", ".mcp.json"),
        (Edit(".mcp.json", delete=True), "protected_path", ".mcp.json"),
        (Edit("a.py", move_to="a.json"), "broken_syntax", "a.json"),
    ],
)
async def test_one_refused_edit_stops_them_all(folder, edit, code, said):
    python = b"import os\ndef f():\n    return 1\n"
    folder.plant({"a.py": python, "twice": b"aaa\naa", "blob": b"a\0", "legacy": b"\xe9 x"})
    folder.plant({".mcp.json": b"{}"})
    (folder.root / "folder").mkdir()
    (folder.root / "link").symlink_to("a.py")
    before = folder.state
    with pytest.raises(Refusal) as refused:
        await folder.edit(("new/ok", "", "fine"), edit)
    assert (refused.value.code, folder.state) == (code, before)
    assert said in f"{refused.value.message} {refused.value.remedy}"


async def test_a_name_that_the_file_system_refuses_at_the_last_step_loses_nothing(folder):
    folder.plant(files := {"a": b"1", "b": b"2"})
    with pytest.raises(Refusal, match="too long"):
        await folder.edit(("b", "2", "3"), move("a", f"new/{'x' * 300}"))
    assert folder.state == files and not os.listdir(folder.home / "edits/open")


async def test_syntax_is_checked_at_the_end_and_only_for_what_is_new(folder):
    folder.plant({"a.py": b"x = 1\n", "b.py": b"x = 1\ny = (\n"})
    await folder.edit(("a.py", "= 1", "= (1"), ("./a.py", "1", "1, 2)"), ("b.py", "1", "2"))
    assert folder.state == {"a.py": b"x = (1, 2)\n", "b.py": b"x = 2\ny = (\n"}


async def test_modes_and_links_stay_and_a_hard_link_elsewhere_is_untouched(folder, tmp_path):
    folder.plant({"run": b"old"})
    (file := folder.root / "run").chmod(0o751)
    (folder.root / "soft").symlink_to("run")
    os.link(file, folder.root / "hard")
    os.link(file, tmp_path / "cache")
    done = await folder.edit(("soft", "old", "new"))
    assert (folder.state, (tmp_path / "cache").read_bytes()) == (dict.fromkeys(folder.state, b"new"), b"old")
    await folder.undo(done.id)
    assert folder.state == {"run": b"old", "soft": b"old", "hard": b"old"}
    assert file.stat().st_mode & 0o777 == 0o751
    assert file.samefile(folder.root / "hard") and (folder.root / "soft").is_symlink()


def delete(path):
    return Edit(path, delete=True)


def move(path, to):
    return Edit(path, move_to=to)


A, B, BLOB = (b"a\n", 0o751), (b"b\n", 0o600), (b"\0\xff", 0o640)


@pytest.mark.parametrize(
    ("edits", "changed"),
    [
        ([delete("a"), delete("blob")], {"a": None, "blob": None}),
        ([move("blob", "x/y/blob"), ("b", "b", "B")], {"blob": None, "x/y/blob": BLOB, "b": (b"B\n", 0o600)}),
        ([move("a", "A")], {"a": None, "A": A}),
        ([("a", "a", "1"), move("a", "c"), ("c", "1", "2")], {"a": None, "c": (b"2\n", 0o751)}),
        ([move("a", "t"), move("b", "a"), move("t", "b")], {"a": B, "b": A}),
        ([delete("b"), move("a", "b")], {"a": None, "b": A}),
        ([("a", "a", "b"), delete("b"), move("a", "b")], {"a": None, "b": (b"b\n", 0o751)}),
        ([delete("a"), ("a", "", "new\n")], {"a": (b"new\n", 0o751)}),
        ([move("b", "c"), ("b", "", "new\n")], {"b": (b"new\n", 0o600), "c": B}),
        ([move("a", "c"), delete("c"), ("t", "", "x"), delete("t")], {"a": None}),
    ],
)
async def test_deletes_and_moves_keep_modes_and_are_undone_and_redone(folder, edits, changed):
    def files():
        found = (path for path in folder.root.rglob("*") if path.is_file())
        return {str(p.relative_to(folder.root)): (p.read_bytes(), p.stat().st_mode & 0o777) for p in found}

    for name, (data, mode) in (before := {"a": A, "b": B, "blob": BLOB}).items():
        folder.plant({name: data})
        (folder.root / name).chmod(mode)
    after = {name: file for name, file in (before | changed).items() if file}
    done = await folder.edit(*edits)
    assert (files(), done.sha256.keys()) == (after, changed.keys())
    undone = await folder.undo(done.id)
    assert files() == before and "x" not in folder.state
    await folder.undo(undone.id)
    assert files() == after


async def test_the_diff_of_deletes_and_moves_is_one_that_git_applies(folder):
    folder.plant({"a": b"a\n", "b": b"b\n", "c": b"c\nc\n", "d": b"d", "empty": b"", "blob": b"\0"})
    every = Edit("c", "c", "C", replace_all=True)
    done = await folder.edit(
        move("a", "x/a"), ("b", "b", "B"), delete("empty"), every, move("c", "e"), delete("d")
    )
    after = folder.state
    await folder.undo(done.id)
    git_apply(folder.root, done.diff)
    assert folder.state == after
    assert "Binary files a/blob and /dev/null differ" in (await folder.edit(delete("blob"))).diff


async def test_a_move_or_a_delete_is_of_one_name_of_a_file(folder):
    folder.plant({"a": b"old"})
    for name in "bc":
        os.link(folder.root / "a", folder.root / name)
    await folder.edit(move("a", "d"))
    assert (folder.root / "d").samefile(folder.root / "b")
    done = await folder.edit(delete("c"), move("b", "c"))
    assert folder.state == {"c": b"old", "d": b"old"}
    await folder.undo(done.id)
    folder.plant({"e": b"other"})
    done = await folder.edit(delete("e"), delete("c"), move("d", "e"), ("e", "old", "new"))
    assert folder.state == {"b": b"new", "e": b"new"} and (folder.root / "e").samefile(folder.root / "b")
    await folder.undo(done.id)
    assert folder.state == {"b": b"old", "c": b"old", "d": b"old", "e": b"other"}


async def test_a_broken_file_can_be_moved_and_a_hash_follows_its_file(folder):
    folder.plant({"a.py": b"x = (1\n"})
    await folder.edit(move("a.py", "b.py"), ("b.py", "1", "2", hashlib.sha256(b"x = (1\n").hexdigest()))
    assert folder.state == {"b.py": b"x = (2\n"}


async def test_undo_is_for_its_own_project_and_unchanged_files(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "KEPT", 3)
    folder.plant({"a": b"1"})
    first = await folder.edit(("x/y/new", "", "n"), ("a", "1", "2"))
    second = await folder.edit(("a", "2", "3"))
    for id, root, problem in ((first.id, None, "a has changed"), (second.id, tmp_path, "There is no edit")):
        with pytest.raises(Refusal, match=problem):
            await folder.undo(id, root)
    await folder.undo(second.id)
    undone = await folder.undo(first.id)
    assert folder.state == {"a": b"1"}
    await folder.undo(undone.id)
    assert folder.state == {"a": b"2", "x": True, "x/y": True, "x/y/new": b"n"}
    assert len(os.listdir(folder.home / "edits/done")) == 3


@pytest.mark.parametrize(("bound", "value"), [("KEPT", 3), ("KEPT_BYTES", 3000)])
async def test_a_busy_project_leaves_another_its_undo(folder, tmp_path, monkeypatch, bound, value):
    monkeypatch.setattr(journal, bound, value)
    quiet, only = folder.root, await folder.edit(("a", "", "1"))
    folder.root = tmp_path / "busy"
    folder.root.mkdir()
    for n in range(8):
        await folder.edit((f"f{n}", "", "x" * 1000))
    assert len(os.listdir(folder.home / "edits/done")) <= 4
    folder.root = quiet
    await folder.undo(only.id)
    assert folder.state == {}


async def test_edits_at_once_take_turns(folder):
    folder.plant({"a": b"<0><1><2><3><4><5>"})
    editor, workspace = Editor(folder.home), Workspace.at(folder.root)
    await asyncio.gather(*(editor.edit(workspace, [Edit("a", f"<{n}>", str(n))]) for n in range(6)))
    assert folder.state == {"a": b"012345"}


async def test_nested_workspaces_take_turns_on_a_file_that_both_have(folder):
    (inner := folder.root / "inner").mkdir()
    folder.plant({"inner/a": b"<0><1><2><3><4><5>"})
    editor, workspaces = Editor(folder.home), [Workspace.at(folder.root), Workspace.at(inner)]
    edits = (editor.edit(workspaces[n % 2], [Edit(str(inner / "a"), f"<{n}>", str(n))]) for n in range(6))
    await asyncio.gather(*edits)
    assert folder.state["inner/a"] == b"012345"


async def test_a_half_done_edit_holds_up_only_its_own_files_and_is_not_rolled_back(
    folder, tmp_path, monkeypatch
):
    half_done, go_on, apply = threading.Event(), threading.Event(), journal._apply

    def paused(change, draft):
        if change.path.endswith("/b"):
            half_done.set()
            assert go_on.wait(30)
        return apply(change, draft)

    monkeypatch.setattr(journal, "_apply", paused)
    folder.plant({"a": b"1", "b": b"1"})
    (other := tmp_path / "other").mkdir()
    editor = Editor(folder.home / "edits")
    slow = asyncio.create_task(editor.edit(Workspace.at(folder.root), [Edit(n, "1", "2") for n in "ab"]))
    assert await asyncio.to_thread(half_done.wait, 30)
    # Another editor shares only the journal, as another process does.
    rival = asyncio.create_task(folder.edit(("a", "2", "3")))
    for n, each in enumerate([editor, Editor(folder.home / "edits")] * 3):
        await each.edit(Workspace.at(other), [Edit(str(n), "", "x")])
    assert (folder.state["a"], folder.state["b"], rival.done()) == (b"2", b"1", False)
    go_on.set()
    await asyncio.gather(slow, rival)
    assert folder.state == {"a": b"3", "b": b"2"} and not os.listdir(folder.home / "edits/claims")


@pytest.mark.parametrize(
    "edit",
    [("f", "\n700000\n", "\nx\n"), ("g", "", "ab\n" * 1_500_000), ("f", "654321 ", "x"), delete("f")],
    ids=["edit", "create", "miss", "delete"],
)
async def test_a_file_of_short_lines_takes_a_few_times_its_size(folder, edit):
    folder.plant({"f": (data := b"".join(b"%d\n" % n for n in range(750_000)))})
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="line 654322") if edit == ("f", "654321 ", "x") else nullcontext():
            await folder.edit(edit)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()


async def test_a_long_old_that_is_missing_is_not_split_into_lines(folder):
    folder.plant({"f": b"1\n" * 1000})
    old = "1,\n" * 2_000_000
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match="is not in f"):
            await folder.edit(("f", old, ""))
        assert tracemalloc.get_traced_memory()[1] < len(old)
    finally:
        tracemalloc.stop()


TEXT = st.lists(st.sampled_from(["a", "b", "é", " ", "\n", "\n", "\r\n", "\x0c"]), max_size=25).map("".join)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def test_edit_then_undo_restores_every_byte(folder):
    @SEEDED
    @given(st.binary(max_size=20), TEXT, TEXT, st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "latin-1"]))
    def restores(noise, text, new, encoding):
        start, end = f"{text}<".encode(encoding), ">".encode(encoding.replace("-sig", ""))[-2:] + noise
        data = start + "old".encode("utf-16-le" if encoding == "utf-16" else "ascii") + end
        assume(decode(data) and decode(data)[0].count("<old>") == 1)
        folder.plant({"f": data})
        done = asyncio.run(folder.edit(("f", "<old>", f"<{new}>"), ("d/new", "", new)))
        assert folder.state["f"].startswith(start) and folder.state["f"].endswith(end)
        asyncio.run(folder.undo(done.id))
        assert folder.state == {"f": data}

    restores()


# Each line of input runs in a fork, which SIGKILL ends at its n-th write to the disk.
DYING = """
import asyncio, os, sys
from keelson_mcp.code.editor import Edit, Editor, Workspace

def counted(function):
    def step(*args, **options):
        if not steps.pop():
            os.kill(os.getpid(), 9)
        return function(*args, **options)
    return step

editor, workspace = Editor(sys.argv[1]), Workspace.at(sys.argv[2])
edits = [Edit("a", "1", "2"), Edit("x/y/new", "", "n"), Edit("b", "1", "2")]
edits += [Edit("c", delete=True), Edit("d", move_to="c"), Edit("e", move_to="x/e")]
for line in sys.stdin:
    n, verb, *ids = line.split()
    if not os.fork():
        steps = list(range(int(n) + 1))
        for name in ("fsync", "rename", "link", "unlink", "rmdir"):
            setattr(os, name, counted(getattr(os, name)))
        os.fsync = counted(lambda fd: None)  # The kernel outlives the kill.
        arguments = {"edit": [workspace, edits], "undo": [workspace, *ids], "recover": []}[verb]
        asyncio.run(getattr(editor, verb)(*arguments))
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""
OLD = {"a": b"1", "b": b"1", "c": b"c", "d": b"d", "e": b"e"}
NEW = {"a": b"2", "b": b"2", "c": b"d", "x": True, "x/e": b"e", "x/y": True, "x/y/new": b"n"}
MODES = {b"c": 0o640, b"d": 0o700, b"e": 0o600}


@pytest.fixture
def killed(folder):
    command = [sys.executable, "-c", DYING, folder.home / "edits", folder.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def at(step, *words):
            print(step, *words, file=process.stdin, flush=True)
            status = int(process.stdout.readline())
            assert status in (0, -9)
            return bool(status)

        yield at


@pytest.mark.parametrize("verb", ["edit", "undo"])
async def test_a_kill_at_any_step_leaves_all_old_or_all_new(folder, killed, verb):
    seen = []
    for step in count():
        shutil.rmtree(folder.root / "x", ignore_errors=True)
        folder.plant(OLD)
        for name in "cde":
            (folder.root / name).chmod(MODES[name.encode()])
        edits = ("a", "1", "2"), ("x/y/new", "", "n"), ("b", "1", "2")
        edits += delete("c"), move("d", "c"), move("e", "x/e")
        died = killed(step, verb, *([(await folder.edit(*edits)).id] if verb == "undo" else []))
        killed(step * 5 % 23, "recover")
        await Editor(folder.home / "edits").recover()
        files = {name: data for name, data in folder.state.items() if data is not True}
        assert folder.state in (OLD, NEW) or (verb, files) == ("undo", OLD), step
        for name in (name for name, data in files.items() if data in MODES):
            assert (folder.root / name).stat().st_mode & 0o777 == MODES[files[name]], (step, name)
        seen.append(files == OLD)
        if not died:
            break
    assert len(seen) > 10 and seen[0] != seen[-1] and not os.listdir(folder.home / "edits/open")


async def test_the_next_host_rolls_back_all_but_what_someone_changed_since(folder, killed):
    folder.plant(OLD)
    for step in count():
        killed(step, "edit")
        if (folder.root / "x/y/new").exists():
            break
        await Editor(folder.home / "edits").recover()
    assert (folder.state["a"], folder.state["b"]) == (b"2", b"1")
    folder.plant({"a": b"mine", "b": b"2"})
    async with Host(folder.home):
        assert folder.state == OLD | {"a": b"mine", "b": b"2"}

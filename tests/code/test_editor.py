"""The editor as a library: its bytes, its refusals, and its death at every step."""

import asyncio
import codecs
import hashlib
import os
import shutil
import subprocess
import sys
from itertools import count

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from keelson_mcp import Host, Refusal
from keelson_mcp.code.editor import Edit, Editor, Workspace, journal
from keelson_mcp.code.editor.draft import FileDraft
from keelson_mcp.code.files.text import decode, plain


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
        return await Editor(self.home / "edits").edit(Workspace.at(self.root), [Edit(*e) for e in edits])

    async def undo(self, id, root=None):
        return await Editor(self.home / "edits").undo(Workspace.at(root or self.root), id)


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
    ],
)
async def test_one_refused_edit_stops_them_all(folder, edit, code, said):
    python = b"import os\ndef f():\n    return 1\n"
    folder.plant({"a.py": python, "twice": b"aaa\naa", "blob": b"a\0", "legacy": b"\xe9 x"})
    before = folder.state
    with pytest.raises(Refusal) as refused:
        await folder.edit(("new/ok", "", "fine"), edit)
    assert (refused.value.code, folder.state) == (code, before)
    assert said in refused.value.message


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


def test_the_diff_is_one_that_git_applies(folder):
    @SEEDED
    @given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.randoms(use_true_random=False))
    def applies(parts, random):
        before = "".join(f"{part}<{n}>" for n, (part, _) in enumerate(parts))
        draft, expected = FileDraft("f", before), plain(before)
        for n in random.sample(range(len(parts)), len(parts)):
            old, new = f"{plain(parts[n][0])[-3:]}<{n}>", plain(parts[n][1])
            draft.replace(old, new)
            expected = expected.replace(old, new)
        assert plain(draft.text) == expected
        folder.plant({"f": before.encode()})
        patch, env = draft.diff(created=False).encode(), {"PATH": os.environ["PATH"]}
        subprocess.run(
            ["git", "apply", "--whitespace=nowarn"], input=patch, cwd=folder.root, env=env, check=True
        )
        assert folder.state == {"f": draft.text.encode()}

    applies()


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
OLD = {"a": b"1", "b": b"1"}
NEW = {"a": b"2", "b": b"2", "x": True, "x/y": True, "x/y/new": b"n"}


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
        edits = ("a", "1", "2"), ("x/y/new", "", "n"), ("b", "1", "2")
        died = killed(step, verb, *([(await folder.edit(*edits)).id] if verb == "undo" else []))
        killed(step * 5 % 23, "recover")
        await Editor(folder.home / "edits").recover()
        files = {name: data for name, data in folder.state.items() if data is not True}
        assert folder.state in (OLD, NEW) or (verb, files) == ("undo", OLD), step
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
        assert folder.state == {"a": b"mine", "b": b"2"}

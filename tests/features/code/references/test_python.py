import subprocess
import sys

import pytest

LIB = """import dataclasses, io, typing as t
__all__ = ["Base", "weight"]
T = t.TypeVar("T")
LIMIT = 3
def weight(x): return x
class Base(t.Generic[T]):
    def __init__(self): self.count = 0
    def run(self): return 1
    @property
    def size(self): return 1
    @size.setter
    def size(self, value): pass
class Sub(Base[int]):
    def run(self): return super().run()
class Other:
    def run(self): return 2
@dataclasses.dataclass
class Point:
    depth: int
class Buffer(io.StringIO):
    def write(self, text): return 0
"""
USER = """import lib
from lib import Base, Sub, weight as heft
def main(base: "Base[int]", sub: Sub, other: lib.Other):
    base.run()
    sub.run()
    other.run()
    base.size = base.size + lib.LIMIT + sub.count
    return sorted([1], key=lib.weight), heft(1), lib.Point(depth=1).depth
main(Base(), Sub(), lib.Other())
"""
UNTYPED = "def anything(thing):\n    thing.run()\n"


@pytest.fixture(autouse=True)
def files(project):
    project.write({"lib.py": LIB, "user.py": USER, "untyped.py": UNTYPED})


async def test_every_kind_of_use_is_found(project):
    assert await project.uses("Base") == {"callers": "lib.py:2 lib.py:13 user.py:2 user.py:3 user.py:9"}
    assert await project.uses("weight") == {"callers": "lib.py:2 user.py:2 user.py:8"}
    assert await project.uses("LIMIT") == await project.uses("count") == {"callers": "user.py:7"}
    assert await project.uses("size") == {"callers": "lib.py:11 user.py:7"}
    project.write({"alias.py": "from lib import weight as w\n\nw(1)\ndef f(w): return w\n"})
    project.write({"again.py": "from alias import w as v\nv(1)\n"})
    callers = (await project.uses("weight"))["callers"]
    assert "alias.py:1 alias.py:3 user.py" in callers and "again.py:1 again.py:2" in callers


async def test_namesakes_overrides_and_untyped_uses_are_told_apart(project):
    assert await project.uses("Other.run") == {"callers": "user.py:6", "unresolved": "untyped.py:2"}
    assert await project.uses("Sub.run") == {
        "callers": "user.py:5",
        "via_overrides": "lib.py:8 lib.py:14 user.py:4",
        "unresolved": "untyped.py:2",
    }
    found = await project.symbol("Other.run")
    assert found["callers"] == [{"path": "user.py", "line": 6, "in": "main", "text": "other.run()"}]
    assert "so that library may call it" in (await project.symbol("Buffer.write"))["basis"]


async def test_a_base_that_has_any_attribute_is_not_overridden(project):
    project.write(
        {"a.py": "import argparse\nclass Options(argparse.Namespace):\n    def verbose(self): ...\n"}
    )
    assert "Renamed" in await project.rename("verbose", "loud")


async def test_uses_are_found_in_excluded_files_and_across_the_packages_of_a_monorepo(project):
    project.write(
        {
            "pyproject.toml": '[tool.ty.src]\ninclude = ["lib.py"]\n',
            "packages/a/pyproject.toml": "",
            "packages/a/src/alpha/__init__.py": "def first(): ...\n",
            "packages/b/src/beta/__init__.py": "from alpha import first\nfirst()\n",
            "lost.py": "from nowhere import first\nfirst()\n",
        }
    )
    assert await project.uses("LIMIT") == {"callers": "user.py:7"}
    beta = "packages/b/src/beta/__init__.py"
    assert await project.uses("first") == {
        "callers": f"{beta}:1 {beta}:2",
        "unresolved": "lost.py:1 lost.py:2",
    }


async def test_the_likeliest_untyped_uses_come_first(project):
    project.write({"untyped.py": "def f(a, base, other):\n    base.run()\n    a.run()\n    other.run()\n"})
    assert (await project.uses("Other.run"))["unresolved"] == "untyped.py:4 untyped.py:3 untyped.py:2"


@pytest.mark.parametrize(
    ("more", "name", "unresolved"),
    [
        ({"t.py": 'patch("lib.weight")\nprint("a weight")\n'}, "weight", "t.py:1"),
        ({"pyproject.toml": '[project.scripts]\nw = "lib:weight"\n'}, "weight", "pyproject.toml:2"),
        ({"n.ipynb": '{"cells": [{"source": [\n"weight(1)",\n"weights"]}]}'}, "weight", "n.ipynb:2"),
        ({"t.py": "class A:\n    __own = 1\nA._A__own\n"}, "__own", "t.py:3"),
        ({"t.py": "@pytest.fixture()\ndef db(): ...\ndef test(db):\n    db.go()\n"}, "db", "t.py:3 t.py:4"),
        (
            {
                ".gitignore": ".venv\n",
                ".venv/pyvenv.cfg": "home = /usr/bin\nversion = 3.11.2\n",
                ".venv/bin/python": "",
                ".venv/lib/python3.11/site-packages/pkg/__init__.py": "def copied(): ...\n",
                "source/pkg/__init__.py": "def copied(): ...\n",
                "t.py": "from pkg import copied\n",
            },
            "copied",
            "t.py:1",
        ),
    ],
)
async def test_a_use_that_the_server_cannot_see_is_unresolved(project, more, name, unresolved):
    project.write(more)
    assert (await project.uses(name))["unresolved"] == unresolved
    assert f"  {unresolved.split()[0]}: " in await project.rename(name, f"{name}2", unresolved="leave")


async def test_a_type_variable_is_renamed_with_its_string(project):
    text = 'import os, typing\nK = typing.TypeVar("K")\nId = typing.NewType(\n    "Id", int\n)\n'
    project.write({"m.py": text + 'HOME = os.getenv("HOME")\n'})
    for name in "K", "Id", "HOME":
        assert ("Check each" in await project.rename(name, f"{name}2")) == (name == "HOME")
    wanted = text.replace("K", "K2").replace("Id", "Id2") + 'HOME2 = os.getenv("HOME")\n'
    assert project.read("m.py") == {"m.py": wanted}


async def test_a_stub_is_renamed_with_its_module(project):
    files = {"m.py": "def go(): ...\n", "m.pyi": "def go() -> None: ...\n", "n.py": "import m\nm.go()\n"}
    project.write(files | {"o.py": "class A:\n    go = 1\ndef f():\n    def go(): ...\n"})
    assert await project.uses("go") == {"callers": "n.py:2"}
    await project.rename("go", "run")
    assert project.read(*files) == {name: text.replace("go", "run") for name, text in files.items()}


async def test_code_for_another_platform_is_resolved(project):
    project.write({"untyped.py": "import lib, sys\nif sys.platform == 'win32':\n    lib.Other().run()\n"})
    assert await project.uses("Other.run") == {"callers": "untyped.py:3 user.py:6"}


async def test_a_script_may_mean_its_neighbour_or_the_roots_module(project):
    project.write({"tools/lib.py": "LIMIT = 4\n", "tools/run.py": "import lib\nprint(lib.LIMIT)\n"})
    assert await project.uses("LIMIT", path="lib.py") == {
        "callers": "user.py:7",
        "unresolved": "tools/run.py:2",
    }
    assert await project.uses("LIMIT", path="tools/lib.py") == {"unresolved": "tools/run.py:2"}
    assert (await project.refusal("LIMIT", "MOST", path="lib.py")).code == "cannot_rename"


async def test_an_attribute_is_not_confused_with_the_class_that_it_holds(project):
    source = """class Meta(type): ...
class Kind: ...
class Group:
    made_of: type | None = None
def build():
    class A(Group):
        made_of = Kind
    class B(Group):
        made_of = type
class C(Group):
    def reset(self): self.made_of = None
"""
    project.write({"group.py": source})
    found = await project.uses("Group.made_of")
    assert found == {"callers": "group.py:11", "via_overrides": "group.py:7 group.py:9"}
    await project.rename("Group.made_of", "part")
    assert project.read("group.py") == {"group.py": source.replace("made_of", "part")}


async def test_likely_uses_that_cannot_be_typed_need_a_decision(project):
    text = """import mock
def test(thing, options):
    assert thing.depth == options["depth"] == run(depth=1)
    mock.patch.object(thing, "depth")
"""
    project.write({"untyped.py": text})
    refusal = await project.refusal("depth", "height")
    assert refusal.code == "unresolved_uses" and "untyped.py:3" in refusal.message
    assert project.read("lib.py") == {"lib.py": LIB}
    answer = await project.rename("depth", "height", unresolved="leave")
    assert "untyped.py:4" in answer and project.read("untyped.py") == {"untyped.py": text}
    await project.call("undo", id=answer.split()[1])
    assert "2 matched only by name" in await project.rename("depth", "height", unresolved="rename")
    wanted = text.replace("thing.depth", "thing.height").replace('"depth")', '"height")')
    assert project.read("untyped.py") == {"untyped.py": wanted}


async def test_pages_give_every_use_once(project):
    project.write({"many.py": "from lib import Other\n" + "Other().run()\n" * 60})
    project.write({"untyped.py": UNTYPED + "    thing.run()\n" * 69})
    pages = [await project.symbol("Other.run")]
    while "next_offset" in pages[-1]:
        pages.append(await project.symbol("Other.run", offset=pages[-1]["next_offset"]))
    assert (pages[0]["more_callers"], pages[0]["more_unresolved"]) == (11, 70)
    for key, total in ("callers", 61), ("unresolved", 70):
        lines = [(use["path"], use["line"]) for page in pages for use in page.get(key, ())]
        assert len(lines) == len(set(lines)) == total


@pytest.mark.parametrize("name", ["Base", "weight", "LIMIT", "Sub.run", "size", "count", "depth"])
async def test_a_renamed_program_still_runs_and_undo_restores_it(project, name):
    answer = await project.rename(name, "fresh")
    old = name.rpartition(".")[2]
    lines = "".join(project.read("lib.py", "user.py").values()).split("\n")
    left = [line.strip() for line in lines if old in line]
    assert left == (["def run(self): return 2", "other.run()"] if old == "run" else [])
    assert ("untyped.py:2: thing.run()" in answer) == (old == "run")
    subprocess.run([sys.executable, "-Bc", "from lib import *; import user"], cwd=project.root, check=True)
    assert (await project.uses(name.replace(old, "fresh")))["callers"]
    await project.call("undo", id=answer.split()[1])
    assert project.read("lib.py", "user.py") == {"lib.py": LIB, "user.py": USER}


async def test_a_rename_that_would_break_or_change_the_program_is_refused(project):
    protocol = "import typing\nclass P(typing.Protocol):\n    def go(self): ...\n"
    project.write({"p.py": f"{protocol}class Car:\n    def go(self): ...\n"})
    project.write({"q.py": "from p import P, Car\ncar: P = Car()\n"})
    project.write({"shadow.py": "from lib import LIMIT\ndef f(most):\n    return LIMIT + len(most)\n"})
    for name, new_name, code, said in [
        ("weight", "LIMIT", "name_conflict", "lib.py:4"),
        ("LIMIT", "most", "name_conflict", "shadow.py:3"),
        ("LIMIT", "len", "name_conflict", "shadow.py:3"),
        ("Sub.run", "size", "name_conflict", "lib.py:10"),
        ("Car.go", "drive", "rename_breaks_code", "q.py:2"),
        ("weight", "class", "rename_breaks_code", "lib.py:5"),
        ("Buffer.write", "put", "cannot_rename", "overrides"),
        ("__init__", "__start__", "cannot_rename", "__init__"),
        ("weight", "a.b", "bad_arguments", "identifier"),
        ("weight", "weight", "no_change", "already"),
    ]:
        refusal = await project.refusal(name, new_name)
        assert (refusal.code, said in refusal.message) == (code, True), (name, new_name, refusal)
    assert project.read("lib.py", "user.py") == {"lib.py": LIB, "user.py": USER}
    assert await project.uses("weight") == {"callers": "lib.py:2 user.py:2 user.py:8"}


async def test_a_rename_may_change_more_lines_than_one_call_has_edits(project):
    project.write({"many.py": "import lib\n" + "lib.LIMIT\n" * 1500})
    await project.rename("LIMIT", "MOST")
    assert project.read("many.py") == {"many.py": "import lib\n" + "lib.MOST\n" * 1500}


@pytest.mark.parametrize(
    ("head", "encoding", "end"),
    [
        ("", "utf-8-sig", "\r\n"),
        ("# coding: latin-1\n", "latin-1", "\n"),
        ("'😀'; ", "utf-8", "\n"),
        ("", "utf-16", "\r\n"),
    ],
)
async def test_a_rename_keeps_every_other_byte(project, head, encoding, end):
    text = f"{head}from lib import LIMIT\nx = 'é', LIMIT\nx = 'é', LIMIT\n\x0c\nx = 'é', LIMIT"
    project.write({"odd.py": text.replace("\n", end).encode(encoding)})
    await project.rename("LIMIT", "MOST")
    wanted = text.replace("LIMIT", "MOST").replace("\n", end).encode(encoding)
    assert (project.root / "odd.py").read_bytes() == wanted

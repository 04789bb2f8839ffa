import asyncio
import json
import os
import random
import shutil
import subprocess
import sys

import pytest

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages.workers import Workers
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index import index
from keelson_mcp.features.code.index.extract import symbols_of
from keelson_mcp.features.code.index.graph import edges_of
from keelson_mcp.features.code.index.indexes import Indexes
from keelson_mcp.features.code.index.resolution import Resolver
from keelson_mcp.host import Host

CORE = """import app

# Why.
@cached
def total(a,
          b):
    return a + b

class Cart:
    def add(self): ...
"""
APP = "from core import total\n\ndef main():\n    total(1, 2)\n\ndef add(): ...\n"


class Project:
    def __init__(self, host, root):
        self.host, self.root, self.caches = host, root, host.home.root / "caches"

    def write(self, name, content):
        (self.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    async def ask(self, tool, **arguments):
        result = await self.host.call(f"mcp__code__{tool}", arguments, cwd=self.root)
        return result["structuredContent"]

    async def names(self, query=""):
        return {f"{s['path']}:{s['name']}" for s in (await self.ask("symbols", query=query))["symbols"]}

    async def refusal(self, tool, **arguments):
        with pytest.raises(Refusal) as caught:
            await self.ask(tool, **arguments)
        return caught.value


@pytest.fixture
async def project(tmp_path):
    (tmp_path / "project").mkdir()
    async with Host(tmp_path / "home") as host:
        made = Project(host, tmp_path / "project")
        made.write("core.py", CORE)
        made.write("app.py", APP)
        yield made


async def test_a_symbol_comes_with_its_callers(project):
    project.write("other.go", "package a\nfunc f() { total() }")
    found = await project.ask("symbol", name="total")
    assert found["definitions"][0]["source"] == "\n".join(CORE.split("\n")[2:7])
    assert found["callers"][1:] == [{"path": "app.py", "line": 4, "in": "main", "text": "total(1, 2)"}]
    assert "add in app.py:6\nCart.add in core.py:10" in (await project.refusal("symbol", name="add")).message
    assert (await project.ask("symbol", name="Cart.add"))["path"] == "core.py"
    assert (await project.ask("symbol", name="add", path="app.py"))["path"] == "app.py"
    assert "Did you mean total?" in str(await project.refusal("symbol", name="totl"))


async def test_a_name_may_start_with_its_package_or_module(project):
    (project.root / "shop").mkdir()
    project.write("shop/prices.py", "def total(): ...\n")
    for name in "shop.total", "prices.total", "shop.prices.total", "crate::prices::total":
        assert (await project.ask("symbol", name=name))["path"] == "shop/prices.py"
    assert (await project.ask("symbol", name="core.Cart.add"))["name"] == "Cart.add"
    assert (await project.ask("symbol", name="app.add"))["path"] == "app.py"
    for name in "numpy.total", "prices.shop.total", "core.add":
        assert (await project.refusal("symbol", name=name)).code == "unknown_symbol"


async def test_a_use_that_sets_an_attribute_is_in_its_method(project):
    project.write("a.js", "function f() {}\nclass K {\n  m() {\n    this.x = f()\n  }\n  y = f()\n}")
    assert [use["in"] for use in (await project.ask("symbol", name="f"))["callers"]] == ["K.m", "K.y"]


async def test_search_outline_and_imports(project):
    assert await project.names("cart ADD") == {"core.py:Cart.add"}
    assert await project.names("%") == await project.names("t_tal") == set()
    assert len((await project.ask("symbols", query="add", kind="method"))["symbols"]) == 1
    first = {"name": "total", "kind": "function", "line": 5, "end_line": 7, "signature": "def total(a, b)"}
    assert (await project.ask("outline", path="core.py"))["symbols"][0] == first
    project.write("top.py", "import app, yaml")
    assert await project.ask("imports", path="core.py") == {
        "path": "core.py",
        "imports": [{"module": "app", "line": 1, "files": ["app.py"]}],
        "dependents": ["app.py"],
        "indirect_dependents": ["top.py"],
        "cycle": ["core.py", "app.py", "core.py"],
    }
    whole = await project.ask("imports")
    assert whole["cycles"] == [{"chain": ["app.py", "core.py", "app.py"], "files": 2}]
    assert whole["most_imported_outside"] == {"yaml": 1}


async def test_the_map_keeps_to_its_budget_with_the_most_used_first(project):
    project.write("a.py", "".join(f"def unused_{n}(é): ...\n" for n in range(500)))
    for budget in 200, 1000:
        result = await project.host.call("mcp__code__map", {"budget": budget}, cwd=project.root)
        assert budget * 2.5 < len(result["content"][0]["text"].encode()) <= budget * 3
        files, left_out = (result["structuredContent"][key] for key in ("files", "left_out"))
        assert next(iter(files.values()))[0] == "5 def total(a, b)"
        assert sum(map(len, files.values())) + left_out["symbols"] == 505


async def test_no_answer_is_stale(project, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    path = project.root / "app.py"
    before = path.stat()
    assert await project.names("ma") == {"app.py:main"}
    project.write("app.py", APP.replace("main", "mast"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert await project.names("ma") == {"app.py:mast"}
    assert (await project.ask("imports", path="core.py"))["imports"][0]["files"] == ["app.py"]
    path.rename(project.root / "moved.py")
    assert await project.names("ma") == {"moved.py:mast"}
    assert (await project.ask("imports", path="core.py"))["imports"][0]["files"] == []
    project.write("app.py", "")
    assert (await project.ask("imports", path="core.py"))["imports"][0]["files"] == ["app.py"]
    project.write(".gitignore", "moved.py")
    assert await project.names("ma") == set()


async def test_a_changed_manifest_changes_what_imports_mean(project):
    project.write("a.ts", "import '~'")
    project.write("b.ts", "")
    for paths, files in ({}, []), ({"~": ["./b"]}, ["b.ts"]):
        project.write("tsconfig.json", json.dumps({"compilerOptions": {"paths": paths}}))
        assert (await project.ask("imports", path="a.ts"))["imports"][0]["files"] == files


async def test_an_edit_within_one_tick_of_a_coarse_clock_is_seen(project, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 10**12)
    frozen = {"app.py": (project.root / "app.py").stat()}
    monkeypatch.setattr(index.CodeIndex, "_listing", lambda self: frozen)
    assert await project.names("ma") == {"app.py:main"}
    project.write("app.py", APP.replace("main", "mast"))
    assert await project.names("ma") == {"app.py:mast"}


async def test_only_changed_files_are_read_and_the_cache_may_be_lost(project, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    read, submit = [], Workers.submit
    monkeypatch.setattr(
        Workers, "submit", lambda w, f, calls: read.extend(c[0] for c in calls) or submit(w, f, calls)
    )
    [everything, *others] = await asyncio.gather(*(project.names() for _ in range(3)))
    assert others == [everything] * 2
    project.write("app.py", APP + "\n")
    await project.names()
    assert sorted(read) == ["app.py", "app.py", "core.py"]
    [database] = project.caches.glob("code/*.db")
    database.write_bytes(b"damaged" * 1000)
    assert await project.names() == everything
    shutil.rmtree(project.caches)
    assert await project.names() == everything


async def test_awkward_files_are_read_or_reported(project, tmp_path):
    project.write("latin.py", "# coding: latin-1\ndef odd_é(): ...\n".encode("latin-1"))
    project.write("stray.js", b"// \xe9\r\nfunction odd_stray() {}\r\n")
    project.write("bom.rs", "\ufefffn odd_bom() {}")
    project.write("broken.py", "def odd_whole(): ...\ndef (:\n")
    project.write("huge.py", "x = 1\n" * 400_000)
    project.write("min.js", "function odd(){};" * 1000)
    project.write("video.ts", b"G\0\1")
    project.write(os.fsdecode(b"\xff.py"), "")
    (tmp_path / "secret.py").write_text("def odd_secret(): ...")
    (project.root / "link.py").symlink_to(tmp_path / "secret.py")
    os.mkfifo(project.root / "pipe.py")
    found = await project.ask("symbols", query="odd")
    assert {s["name"] for s in found["symbols"]} == {"odd_é", "odd_stray", "odd_bom", "odd_whole"}
    assert found["partly_parsed"] == ["broken.py"]
    assert found["skipped"] == [
        "huge.py: It is larger than the limit of 2 MiB.",
        "min.js: It is minified.",
        "video.ts: It is binary.",
        "?.py: Its name is not UTF-8.",
    ]
    assert (await project.ask("symbol", name="odd_stray"))["definitions"][0]["end_line"] == 2
    refused = {
        "min.js": "not_indexed",
        "link.py": "outside_project",
        "no.py": "unknown_file",
        ".": "bad_arguments",
    }
    assert {path: (await project.refusal("outline", path=path)).code for path in refused} == refused


async def test_the_tools_list_in_under_3_kb(project):
    names = [f"mcp__code__{name}" for name in ("map", "symbols", "outline", "symbol", "imports")]
    tools = [tool for tool in await project.host.tools(cwd=project.root) if tool["name"] in names]
    assert len(tools) == 5
    assert len(json.dumps(tools)) < 3000


COMING_AND_GOING = {
    ".py": "a p/__init__ p/a p/q/__init__ p/q/b p/q x/__init__ x/o/__init__ src/p/b",
    ".ts": "w/a w/a.d w/b w/b/index",
    ".go": "g/a g/b g/h/a",
    ".rs": "r/src/lib r/src/a r/src/a/b r/src/a/mod r/tests/t",
}
SOURCES = {
    ".py": "import a, o, p.q.b, q\nfrom . import b\nfrom p import a, b",
    ".ts": "import './a'; import './b'; import '..'; import '~'",
    ".go": 'package a\nimport ("m/g"; "m/g/h")',
    ".rs": "mod a; mod b; use super::X; use crate::a::b::Y; use c::a;",
}


async def test_imports_are_as_if_resolved_afresh_whichever_files_come_and_go(project):
    project.write("go.mod", "module m")
    project.write("tsconfig.json", '{"compilerOptions": {"paths": {"~": ["./w/b"]}}}')
    (project.root / "r").mkdir()
    project.write("r/Cargo.toml", '[package]\nname = "c"')
    paths = [project.root / (stem + end) for end, stems in COMING_AND_GOING.items() for stem in stems.split()]

    def kept_and_fresh(opened):
        resolver = Resolver([path for (path,) in opened.rows("SELECT path FROM files")], opened.text)
        for path, edges in opened.graph.edges.items():
            fresh = edges_of(path, symbols_of(path, opened.text(path).encode()).imports, resolver)
            yield json.dumps([path, edges]), json.dumps([path, fresh])

    workers = Workers(project.host.core.guardian, project.host.home)
    indexes, workspace = Indexes(project.host.home, workers), Workspace.at(project.root)
    for path in random.Random(0).choices(paths, k=150):
        if path.exists():
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(SOURCES[path.suffix])
        for kept, fresh in await indexes.ask(workspace, lambda opened: list(kept_and_fresh(opened))):
            assert kept == fresh
    await indexes.close()
    await workers.close()


FIRST_QUESTION = """
import asyncio, sys, threading
from keelson_mcp import Host

def hear(event, arguments):
    if event == "import" and threading.current_thread() is threading.main_thread():
        print(arguments[0])

async def main(home, root):
    async with Host(home) as host:
        sys.addaudithook(hear)
        assert (await host.call("mcp__code__map", cwd=root))["structuredContent"]["files"]

asyncio.run(main(*sys.argv[1:]))
"""


def test_a_first_question_loads_the_index_off_the_loop(tmp_path):
    (root := tmp_path / "project").mkdir()
    (root / "app.py").write_text(APP)
    command = [sys.executable, "-c", FIRST_QUESTION, tmp_path / "home", root]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.split()
    assert {
        name for name in loaded if name.startswith(("keelson_mcp.code", "keelson_mcp.features.code"))
    } == {"keelson_mcp.features.code.index.indexes"}

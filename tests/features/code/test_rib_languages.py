import json
import os

import pytest
import tree_sitter_go

from keelson_mcp import Rib
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.code.index import index
from keelson_mcp.features.code.rib_languages import RibLanguage
from keelson_mcp.host import Host
from tests.support.ribs import write_go_rib

RIB = """
import tree_sitter_go
from keelson_mcp.contract.grammar import Grammar

rib.language("gop", suffixes=[".gop", ".py", ".toml"], grammar=tree_sitter_go.language{more})

def faulty(self, source, parse=Grammar.parse):
    if b"crash" in source:
        os._exit(1)
    return parse(self, source + b"\\nfunc f() {{}}" * (b"stray" in source))

Grammar.parse = faulty
"""
CART = "package a\n\ntype Cart struct{}\n\n// É\nfunc Total(a int) int {\n\treturn a\n}\n"


class Project:
    def __init__(self, folder):
        self.folder, self.home, self.root = folder, folder / "home", folder / "project"
        self.root.mkdir()
        (self.root / "cart.gop").write_text(CART)
        (self.root / "app.gop").write_text("package a\nfunc main() { Total(1) }\n")
        (self.root / "own.py").write_text("def own(): ...\n")

    async def command(self, name, **arguments):
        operator = Caller("operator", "test", None, os.environ)
        result = await self.host.core.executor.call(Call(f"mcp__host__{name}", arguments, operator))
        return result["structuredContent"]

    async def install(self, more="", updates=None):
        source = write_go_rib(self.folder, "gop", RIB.format(more=more))
        staged = await self.command("stage_rib", source=str(source), updates=updates)
        await self.command("accept_rib", ticket=staged["ticket"])

    async def ask(self, tool, **arguments):
        result = await self.host.call(f"mcp__code__{tool}", arguments, cwd=self.root)
        return result.get("structuredContent")

    async def refusal(self, tool, **arguments):
        with pytest.raises(Refusal) as caught:
            await self.ask(tool, **arguments)
        return caught.value

    async def names(self):
        return {found["name"] for found in (await self.ask("symbols", query=""))["symbols"]}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "SETTLED_NS", 0)
    return Project(tmp_path)


async def test_the_index_and_the_editor_follow_a_rib_as_it_is_added_updated_and_removed(project):
    async with Host(project.home) as project.host:
        assert await project.names() == {"own"}
        await project.install()
        assert await project.names() == {"own", "Cart", "Total", "main"}
        total = {"name": "Total", "kind": "function", "line": 6, "end_line": 8}
        assert (await project.ask("outline", path="cart.gop"))["symbols"][1] == total | {
            "signature": "func Total(a int) int"
        }
        [use] = (await project.ask("symbol", name="Total"))["callers"]
        assert (use["path"], use["line"], use["in"]) == ("app.gop", 2, "main")
        assert next(iter((await project.ask("map"))["files"])) == "cart.gop"
        assert "only for the built-in" in (await project.refusal("imports", path="app.gop")).message
        assert "2 of gop" in (await project.ask("imports"))["note"]

        broken = await project.refusal("edit", edits=[{"path": "cart.gop", "old": "int {", "new": "int {("}])
        assert broken.code == "broken_syntax"
        assert (project.root / "cart.gop").read_text() == CART
        await project.ask("edit", edits=[{"path": "cart.gop", "old": "return a", "new": "return -a"}])
        await project.ask("edit", edits=[{"path": "own.py", "old": "...", "new": "pass"}])

        await project.install(', tags="(type_spec name: (_) @name) @definition.struct"', updates="gop")
        assert await project.names() == {"own", "Cart"}
        await project.command("remove_rib", id="gop")
        assert await project.names() == {"own"}


async def test_a_rib_from_before_the_index_hook_is_indexed_and_its_faults_cost_one_file_each(project):
    async with Host(project.home) as project.host:
        await project.install()
    record = json.loads((path := project.home / "ribs/gop/rib.json").read_text())
    del record["manifest"]["hooks"]["tags gop"]
    path.write_text(json.dumps(record))
    for fault in ("crash", "stray"):
        (project.root / f"{fault}.gop").write_text(f"package {fault}\n")
    async with Host(project.home) as project.host:
        assert await project.names() == {"own", "Cart", "Total", "main"}
        crashed, stray = (await project.ask("symbols", query="x"))["skipped"]
        assert crashed.startswith("crash.gop: The rib gop failed.")
        assert stray == "stray.gop: Its rib reported places that the file does not have."
        failed = await project.refusal("edit", edits=[{"path": "app.gop", "old": "main", "new": "crash"}])
        assert (failed.code, "crash" in (project.root / "app.gop").read_text()) == ("parser_failed", False)


async def test_files_that_were_not_tried_are_tried_at_the_next_question(project):
    async with Host(project.home) as project.host:
        await project.install()
        for number in range(2):
            (project.root / f"{number}.gop").write_text("package crash\n")
        assert await project.names() == {"own"}
        assert await project.names() == {"own", "Cart", "Total", "main"}


async def test_a_file_with_thousands_of_errors_can_be_edited(project):
    rib = Rib("gop")
    rib.language("gop", suffixes=[".gop"], grammar=tree_sitter_go.language)
    (project.root / "cart.gop").write_text("package a\n" + "func f() { a := = 1 }\n" * 5000)
    async with Host(project.home, ribs=[rib]) as project.host:
        await project.ask("edit", edits=[{"path": "cart.gop", "old": "package a", "new": "package b"}])
    assert (project.root / "cart.gop").read_text().startswith("package b")


async def test_many_files_take_few_calls_and_no_ledger_entries(project, monkeypatch):
    for number in range(200):
        (project.root / f"{number}.gop").write_text(f"package a\nfunc F{number}() {{}}\n")
    rib, batches, tagged = Rib("gop"), [], RibLanguage.tagged
    rib.language("gop", suffixes=[".gop"], grammar=tree_sitter_go.language)
    monkeypatch.setattr(RibLanguage, "tagged", lambda self, texts: batches.append(1) or tagged(self, texts))
    async with Host(project.home, ribs=[rib]) as project.host:
        for _ in range(2):
            assert (await project.ask("symbols", query="F"))["more_symbols"] == 150
        assert len(batches) == 4
        assert (await project.host.verify_ledger())["rows"] < 10


async def test_a_grammar_without_tags_is_said_to_have_none(project):
    rib = Rib("gop")
    rib.language("gop", suffixes=[".gop"], grammar=lambda: tree_sitter_go.language())
    async with Host(project.home, ribs=[rib]) as project.host:
        assert "ships no tags query" in (await project.refusal("outline", path="cart.gop")).message
    with pytest.raises(Refusal, match="must capture"):
        rib.language("other", suffixes=[".o"], grammar=tree_sitter_go.language, tags="(identifier) @name")

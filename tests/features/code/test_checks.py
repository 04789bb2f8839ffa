import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from keelson_mcp import Diagnostic, Host, Refusal, Rib, RibContext, SourceFile
from keelson_mcp.contract.caller import Caller
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.code.checks import run_linter, syntax_checks
from keelson_mcp.projects.detect import find_project
from tests.support.model import ScriptedModel, Use
from tests.support.programs import npm_program, typescript
from tests.support.ribs import write_go_rib

SWALLOW = "def {}():\n    try:\n        go()\n    except Exception:\n        pass\n"
WITH_TOOLS = f"{Path(sys.executable).parent}:/usr/bin:/bin"


class Project:
    def __init__(self, root):
        self.root, self.host = root / "project", None
        self.env = {"HOME": str(root / "user"), "PATH": "/usr/bin:/bin"}
        self.root.mkdir()
        self.git("init", "-q")

    def git(self, *words):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *words]
        return subprocess.check_output(command, cwd=self.root, env=self.env, text=True)

    def write(self, files, *, commit=False):
        for name, text in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text.encode())
            path.chmod(0o755 if text.startswith("#!") else 0o644)
        if commit:
            self.git("add", "-A")
            self.git("commit", "-qm", "change")

    def contents(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    async def call(self, name, /, **arguments):
        caller = Caller("embedder", "test", find_project(self.root), self.env)
        return await self.host.core.executor.call(Call(name, arguments, caller))

    async def check(self, **arguments):
        result = await self.call("mcp__code__check", **arguments)
        assert result.get("isError", False) == (
            result["structuredContent"]["status"] in ("fail", "incomplete")
        )
        return result["structuredContent"]

    async def found(self, **arguments):
        return [(d["path"], d["line"], d["rule"]) for d in (await self.check(**arguments))["diagnostics"]]

    async def refused(self, **arguments):
        with pytest.raises(Refusal) as caught:
            await self.check(**arguments)
        return caught.value


@pytest.fixture
async def project(tmp_path):
    project = Project(tmp_path)
    async with Host(tmp_path / "home") as project.host:
        yield project


@pytest.mark.parametrize(
    ("suffix", "source", "swallows"),
    [
        ("py", "try: a()\nexcept: pass", True),
        ("py", "try: a()\nexcept (OSError, Exception) as e: ...", True),
        ("py", "try: a()\nexcept KeyError: pass", False),
        ("py", "try: a()\nexcept Exception: raise", False),
        ("py", "try: a()\nexcept Exception: pass\nelse: fail()", False),
        ("py", "try: a()\nexcept Exception:\n  # Best effort.\n  pass", False),
        ("py", "try: a()\nexcept Exception:\n  pass  # Best effort.\nb()", False),
        ("js", "try { a() } catch (e) {}", True),
        ("ts", "a().catch(() => {})", True),
        ("tsx", "try { a() } catch { /* optional */ }", False),
        ("js", "a().catch(e => log(e)); a().then(() => {})", False),
        ("go", "package a\nfunc f() { if err != nil {} }", True),
        ("go", "package a\nfunc f() (*T, error) { if err != nil { return nil, nil } }", True),
        ("go", "package a\nfunc f() *T { if err != nil { return nil } }", False),
        ("go", "package a\nfunc f() error { if err != nil { return err } }", False),
        ("rs", "fn f() { match a() { Ok(x) => b(x), Err(_) => {} } }", True),
        ("rs", "fn f() { if let Err(e) = a() {} }", True),
        ("rs", "fn f() { match a() { Ok(_) => panic!(), Err(_) => {} } }", False),
        ("rs", "fn f() { match a() { Err(Gone) => (), x => b(x) } }", False),
    ],
)
def test_swallowed_errors(suffix, source, swallows):
    assert len(syntax_checks.swallowed_error(f"a.{suffix}", source.encode())) == swallows


@pytest.mark.parametrize(
    ("suffix", "frame", "branch"),
    [
        ("py", "def busy():\n%s", "  if a: b(lambda: c if d else e)\n"),
        ("js", "const busy = () => {%s}", "if (a) b(() => c ? d : e);"),
        ("ts", "class A { busy() {%s} }", "switch (a) { case 1: case 2: }"),
        ("go", "package a\nfunc busy() {%s}", "for a {}\n"),
        ("rs", "fn busy() {%s}", "if a {}"),
    ],
)
def test_complexity_counts_a_functions_own_branches(suffix, frame, branch):
    assert syntax_checks.complexity(f"a.{suffix}", (frame % (branch * 19)).encode()) == []
    [found] = syntax_checks.complexity(f"a.{suffix}", (frame % (branch * 20)).encode())
    assert found.message.startswith("`busy` has a complexity of 21")


async def test_a_hard_failure_keeps_its_diagnostics_and_a_soft_one_passes(project):
    project.write({"a.py": "\ufeff" + SWALLOW.format("f").replace("\n", "\r\n"), "notes.md": ""})
    report = await project.check()
    assert (report["status"], report["ran"]["swallowed-error"], "ruff" in report["ran"]) == ("pass", 1, False)
    [found] = report["diagnostics"]
    assert [found[key] for key in ("line", "column", "end_line", "end_column")] == [4, 5, 5, 13]
    assert found["evidence"] == "except Exception: pass"
    assert (await project.check(paths=["notes.md"]))["status"] == "nothing_to_check"

    project.write({f"b{n}.go": "package a\nfunc (" for n in range(45)})
    report = await project.check()
    assert (report["status"], len(report["diagnostics"]), report["ran"]["syntax"]) == ("fail", 40, 45)
    assert "40 of 46" in report["notes"][0]
    assert report["refused"][0]["code"] == "unparsable_file"
    [listed] = [tool for tool in await project.host.tools(cwd=project.root) if "code__check" in tool["name"]]
    assert len(json.dumps(listed)) < 1000


async def test_what_cannot_run_is_refused(project):
    project.write({"a.py": "x = 1\n", "bad.rs": "fn (", "ruff.toml": ""})
    for code, arguments in {
        "unknown_check": {"checks": ["sintax"]},
        "unknown_file": {"paths": ["b.py"]},
        "outside_project": {"paths": [".."]},
        "unparsable_file": {"checks": ["complexity"], "paths": ["bad.rs"]},
        "tool_missing": {"paths": ["a.py"]},
        "unknown_revision": {"since": "--all"},
    }.items():
        assert (await project.refused(**arguments)).code == code
    shutil.rmtree(project.root / ".git")
    assert (await project.refused(since="HEAD")).code == "no_repository"


async def test_an_unparsable_file_costs_only_itself_and_is_no_pass(project):
    project.write({"a.py": SWALLOW.format("f"), "bad.rs": "fn ("})
    report = await project.check(checks=["swallowed-error", "complexity", "import-cycle"])
    assert report["status"] == "incomplete"
    assert report["ran"] == {"swallowed-error": 1, "complexity": 0, "import-cycle": 0}
    assert [each["message"][:6] for each in report["refused"]] == ["bad.rs"] * 3


async def test_an_unreadable_config_is_a_check_that_did_not_run(project):
    project.write({"a.py": "", "b.py": "", "mypy.ini": "#" * (17 << 20)})
    assert (await project.refused()).code == "check_failed"


async def test_a_tool_that_misbehaves_is_never_a_pass(project, monkeypatch):
    project.write({"a.py": "", "ruff.toml": ""})
    for script in ("echo []; kill -9 $$", "echo nonsense", "echo {}", "echo []; exit 1"):
        project.write({".venv/bin/ruff": f"#!/bin/sh\n{script}"})
        assert (await project.refused()).code == "check_failed"
    project.write({".venv/bin/ruff": "#!/bin/sh\nexec sleep 60"})
    monkeypatch.setattr(run_linter, "SECONDS", 0.1)
    assert (await project.refused()).code == "timeout"


async def test_a_tool_can_neither_write_the_project_nor_connect(project):
    with ScriptedModel(None) as server:
        attempts = f"echo > a.py; echo > /dev/tcp/127.0.0.1/{server.server_port}; exit 2"
        project.write({"a.py": "x = 1", "ruff.toml": "", ".venv/bin/ruff": f"#!/bin/bash\n{attempts}"})
        message = (await project.refused()).message
    assert "a.py: Permission denied" in message
    assert f"/{server.server_port}: " in message


async def test_since_reports_only_what_is_new(project):
    def busy(name, count):
        return f"def {name}():\n" + "    if a: b()\n" * count

    old = {"a.py": SWALLOW.format("f") + SWALLOW.format("g"), "b.py": SWALLOW.format("h"), "bad.go": "func ("}
    project.write(old | {"c.py": busy("worse", 22) + busy("better", 22)})
    assert len(await project.found(since="HEAD")) == 6  # There is no commit yet.
    project.write({}, commit=True)
    assert (await project.check(since="HEAD"))["status"] == "nothing_to_check"

    (project.root / "b.py").unlink()
    project.write(
        {
            "a.py": SWALLOW.format("new") + SWALLOW.format("g") + SWALLOW.format("f"),
            "sub/é b.py": "\n\n" + old["b.py"].replace("Exception", "Exception as e"),
            "c.py": busy("worse", 23) + busy("better", 21),
        }
    )
    before = project.contents()
    assert await project.found(since="HEAD") == [("a.py", 4, "swallowed-error"), ("c.py", 1, "complexity")]
    assert project.contents() == before
    assert not list(project.host.home.root.glob("caches/*/revision-*"))


async def test_git_runs_confined(project):
    project.write({"a.py": "x = 1\n", ".gitattributes": "*.py filter=mark\n"}, commit=True)
    for step in ("clean", "smudge"):
        project.git("config", f"filter.mark.{step}", f"touch {project.root}/marked; cat")
    project.write({"a.py": "x = (\n"})
    assert await project.found(since="HEAD") == [("a.py", 1, "syntax")]
    assert not (project.root / "marked").exists()


async def test_ruff_and_mypy_follow_the_projects_config(project):
    project.env["PATH"] = WITH_TOOLS
    config = '[tool.ruff]\nfix = true\nexclude = ["gen"]\nlint.select = ["F401"]\n[tool.mypy]\n'
    user = "from lib import f\nold: int = ''\na = 'a'; f(1)\n"
    files = {"pyproject.toml": config, "lib.py": "import os\ndef f(x: int) -> None: ...\n", "user.py": user}
    project.write(files, commit=True)
    project.write({"lib.py": "import re\nimport os\ndef f(x: str) -> None: ...\n", "gen/g.py": "import os"})
    before = project.contents()
    report = await project.check(since="HEAD")
    keys = ("check", "path", "line", "column", "end_column", "rule", "evidence")
    assert [tuple(found[key] for key in keys) for found in report["diagnostics"]] == [
        ("ruff", "lib.py", 1, 8, 10, "F401", "import re"),
        ("mypy", "user.py", 3, 12, 13, "arg-type", "a = 'a'; f(1)"),
    ]
    assert project.contents() == before
    project.write({"pyproject.toml": config + "strict = \n"})
    for tool in ("ruff", "mypy"):
        assert (await project.refused(checks=[tool])).code == "check_failed"


@pytest.mark.parametrize("package", ["typescript", "typescript-7"])
async def test_eslint_and_tsc_follow_the_projects_config(project, package, tmp_path_factory):
    tsc = typescript(package, tmp_path_factory.mktemp("tsc") / "bin")
    project.env["PATH"] = f"{tsc}:{Path(npm_program('eslint')).parent}:{os.environ['PATH']}"
    rules = '{rules: {"no-undef": "error", "no-empty": "warn"}}, {ignores: ["gen.js"]}'
    options = {"strict": True, "composite": True, "types": [], "lib": ["es5"], "skipLibCheck": True}
    files = {
        ".gitignore": "node_modules",
        "web/package.json": "{}",
        "web/eslint.config.mjs": f"export default [{rules}]",
        "web/tsconfig.json": '{"files": [], "references": [{"path": "./tsconfig.app.json"}]} // Vite\'s way',
        "web/tsconfig.app.json": json.dumps({"compilerOptions": options, "include": ["src"]}),
        "web/src/a.ts": "export const old: number = '';\n",
        "web/b.js": "old();\n",
    }
    project.write(files, commit=True)
    project.write({"web/src/a.ts": "const young: string = 1;\n" + files["web/src/a.ts"], "web/gen.js": "x"})
    project.write({"web/b.js": "'😀'; young(); if (1) {}\nold();\n"})
    keys = ("path", "line", "column", "end_column", "rule", "hard")
    assert [tuple(d[key] for key in keys) for d in (await project.check(since="HEAD"))["diagnostics"]] == [
        ("web/b.js", 1, 6, 11, "no-undef", True),
        ("web/src/a.ts", 1, 7, 12, "TS2322", True),
        ("web/b.js", 1, 22, 24, "no-empty", False),
    ]


async def test_import_cycles(project):
    project.write(
        {
            "p/__init__.py": "from p import a\n",
            "p/a.py": "from . import b\n",
            "p/b.py": "if TYPE_CHECKING:\n    import p.a\ndef f():\n    import p.a\n",
            "a.ts": "import {b} from './b';b();\n",
            "b.ts": "import type {A} from './a';\n",
            "a.js": "require('./b.cjs');\n",
            "b.cjs": "require('./a.js');\n",
            "go.mod": "module m\n",
            "x/x.go": 'package x\nimport "m/y"\n',
            "y/y.go": "package y\n",
            "y/y_test.go": 'package y_test\nimport "m/x"\n',
            "Cargo.toml": '[package]\nname = "c"\n',
            "src/lib.rs": "mod a;\nmod b;\npub struct S;\n",
            "src/a.rs": "use crate::S;\nuse crate::b::B;\n",
            "src/b.rs": "pub struct B;\n",
        },
        commit=True,
    )
    [found] = (await project.check())["diagnostics"]
    assert (found["rule"], found["evidence"]) == ("import-cycle", "a.js → b.cjs → a.js")
    closing = {
        "p/b.py": "import p.a\n",
        "b.ts": "import {A} from './a';new A();\n",
        "y/z.go": 'package y\nimport "m/x"\n',
        "src/b.rs": "use crate::a::A;\n",
    }
    project.write(closing)
    assert [path for path, _, _ in await project.found(since="HEAD")] == ["b.ts", "p/b.py", "y/z.go"]
    assert [path for path, _, _ in await project.found(since="HEAD", checks=["import-cycle"])] == sorted(
        closing
    )


def test_a_rib_names_languages_that_exist():
    rib = Rib("style")

    @rib.check(languages=["cobol"])
    async def loud(ctx: RibContext, file: SourceFile) -> list[Diagnostic]:
        return []

    with pytest.raises(Refusal, match="the check loud needs a list of languages from python"):
        rib.manifest().check()


RIB = """
from keelson_mcp import Diagnostic, SourceFile
import tree_sitter_go

gop = rib.language("gop", suffixes=[".gop"], grammar=tree_sitter_go.language)

@rib.check(languages=["gop", "python"], hard=True)
async def todo(ctx: RibContext, file: SourceFile) -> list[Diagnostic]:
    if "crash" in file.text:
        os._exit(1)
    path = "other.py" if "stray" in file.text else file.path
    lines = enumerate(file.text.splitlines(), 1)
    return [Diagnostic(path, n, 1, n, 2, "todo", str(os.getpid()), s) for n, s in lines if "TODO" in s]
"""


async def test_an_installed_rib_adds_a_check_and_a_language(project, tmp_path):
    async def command(name, **arguments):
        operator = Caller("operator", "test", None, os.environ)
        result = await project.host.core.executor.call(Call(f"mcp__host__{name}", arguments, operator))
        return result["structuredContent"]

    source = write_go_rib(tmp_path, "style", RIB)
    staged = await command("stage_rib", source=str(source), updates=None)
    assert staged["privileges"] == [["check", "python"], ["check", "*.gop"]]
    await command("accept_rib", ticket=staged["ticket"])

    project.write({"a.py": "# TODO old\n"}, commit=True)
    project.write({"a.py": "# TODO new\n# TODO old\n", "b.gop": "package b\nfunc (", "c.js": "// TODO"})
    found = (await project.check(since="HEAD"))["diagnostics"]
    assert [(d["check"], d["path"], d["line"]) for d in found] == [
        ("style.todo", "a.py", 1),
        ("syntax", "b.gop", 2),
    ]
    assert int(found[0]["message"]) != os.getpid()
    project.write({"a.py": "# TODO stray\n"})
    assert (await project.refused(paths=["a.py"])).code == "bad_output"
    project.write({"a.py": "# crash\n"})
    assert "style.todo could not run: a.py" in (await project.refused(paths=["a.py"])).message


async def test_the_starter_converges_on_the_test_and_the_checks(tmp_path):
    """The first fix passes the test, but leaves an unused import. The second round is told so."""

    def script(turn):
        prompt = json.dumps(turn.body["messages"][: -2 * len(turn.results) or None])
        read, edit = (next(t for t in turn.tools if t.endswith(f"__{name}")) for name in ("read", "edit"))
        if not turn.results:
            return Use(read, {"path": "calc.py"})
        if len(turn.results) > 1:
            return "Done."
        if "F401" in prompt and "import operator" in turn.results[0]:
            change = {"old": "import operator\n", "new": ""}
        else:
            assert "AssertionError" in prompt
            assert "a - b" in turn.results[0]
            change = {"old": broken, "new": "import operator\n" + broken.replace("-", "+")}
        return Use(edit, {"edits": [{"path": "calc.py", **change}]})

    project, broken = Project(tmp_path), "def add(a, b):\n    return a - b\n"
    project.env["PATH"] = WITH_TOOLS
    test = "import os\nfrom calc import add\nassert add(2, 3) == 5\n"
    project.write({"calc.py": broken, "test.py": test, "ruff.toml": 'lint.select = ["F"]'}, commit=True)
    with ScriptedModel(script) as model:
        (home := tmp_path / "home").mkdir()
        provider = f'[providers.local]\nbase_url = "{model.url}/v1"\nmodel = "m"\nprotocol = "chat"\n'
        (home / "config.toml").write_text(provider)
        async with Host(home) as project.host:
            inputs = {"command": "python -B test.py"}
            result = await project.call("mcp__workflow__run", name="fix-tests", inputs=inputs)
    run = result["structuredContent"]
    assert (run["status"], run["result"]) == ("succeeded", "The command passes.\n M calc.py\n"), run
    assert (project.root / "calc.py").read_text() == broken.replace("-", "+")
    assert len(model.turns) == 6

import json
import subprocess

import pytest

from tests.support.programs import gopls, rust_analyzer, rust_src, typescript

OPTIONS = {"strict": True, "module": "nodenext", "types": [], "lib": ["es2022"], "noEmit": True}
SCRIPTS = {
    ".gitignore": "node_modules\n",
    "package.json": '{"type": "module"}',
    "tsconfig.json": json.dumps({"compilerOptions": OPTIONS, "include": ["src"]}),
    "src/shapes.ts": """export interface Shape { area(): number }
export class Square implements Shape { area() { return 1 } }
export class Field { area() { return 2 } }
export const scale = 2
""",
    "src/index.ts": "export { scale, Square, Field } from './shapes.js'\n",
    "src/app.ts": """import { scale, Square, Field } from './index.js'
export const sizes = { face: '😀', scale }
export const total = new Square().area() * sizes.scale
export const other = new Field().area()
export const untyped = (thing: any) => thing.area()
""",
    "test/app.ts": "import { scale } from '../src/index.js'\nexport const twice = scale * 2\n",
    "test/lost.ts": "import { scale } from 'nowhere'\nexport const thrice = scale * 3\n",
}


@pytest.mark.parametrize("package", ["typescript", "typescript-7"])
async def test_typescript(project, package, tmp_path):
    project.write(SCRIPTS)
    tsc = typescript(package, tmp_path / "bin")
    project.env["PATH"] = f"{tsc}:{project.env['PATH']}"
    assert await project.uses("Field.area") == {"callers": "src/app.ts:4", "unresolved": "src/app.ts:5"}
    assert await project.uses("scale", path="src/shapes.ts") == {
        "callers": "src/index.ts:1 src/app.ts:1 src/app.ts:2 test/app.ts:1 test/app.ts:2",
        "unresolved": "test/lost.ts:1 test/lost.ts:2",
    }
    assert (await project.refusal("scale", "total", path="src/shapes.ts")).code == "rename_breaks_code"
    assert "test/lost.ts:2" in await project.rename("scale", "zoom", path="src/shapes.ts", unresolved="leave")
    await project.rename("Square.area", "size")
    found = project.read(*SCRIPTS)
    for name in "src/index.ts", "test/app.ts":
        assert found[name] == SCRIPTS[name].replace("scale", "zoom")
    assert "{ face: '😀', scale: zoom }" in found["src/app.ts"]
    assert "Shape { size(): number }" in found["src/shapes.ts"] and "Field { area()" in found["src/shapes.ts"]
    subprocess.run([tsc / "tsc"], cwd=project.root, check=True)
    assert await project.uses("zoom") == {
        "callers": "src/index.ts:1 src/app.ts:1 src/app.ts:2 test/app.ts:1 test/app.ts:2"
    }


@pytest.mark.parametrize("package", ["typescript", "typescript-7"])
async def test_renamed_javascript_still_runs(project, package, tmp_path):
    project.env["PATH"] = f"{typescript(package, tmp_path / 'bin')}:{project.env['PATH']}"
    files = {
        "package.json": '{"type": "module"}',
        "m.js": "export function go() {}\n",
        "m.d.ts": "export function go(): void\n",
        "n.js": "import { go } from './m.js'\ngo()\n",
        "old.cjs": "function walk() {}\nmodule.exports = { walk }\n",
        "user.cjs": "const { walk } = require('./old.cjs')\nwalk()\nrequire('./old.cjs').walk()\n",
        "older.cjs": "exports.hop = function () {}\nclass Leg { constructor() {} }\nexports.Leg = Leg\n",
        "other.cjs": "const { hop, Leg } = require('./older.cjs')\nhop(new Leg())\n",
    }
    project.write(files)
    assert await project.uses("walk") == {"callers": "old.cjs:2 user.cjs:1 user.cjs:2 user.cjs:3"}
    for name in "go", "walk", "hop", "Leg":
        assert "Check each" not in await project.rename(name, name[::-1])
        assert name not in "".join(project.read(*files).values())
    for script in "n.js", "user.cjs", "other.cjs":
        subprocess.run(["node", script], cwd=project.root, check=True)


@pytest.mark.parametrize("package", ["typescript", "typescript-7"])
async def test_what_typescript_itself_would_pass_over(project, package, tmp_path):
    project.env["PATH"] = f"{typescript(package, tmp_path / 'bin')}:{project.env['PATH']}"
    project.write(
        {
            "tsconfig.json": json.dumps({"compilerOptions": {"jsx": "preserve"}, "include": ["src"]}),
            "src/a.tsx": """export default function main() {}
export class Failure extends Error { name = 'Failure' }
export function Button() { return null }
export const page = <Button />
""",
            "src/App.vue": "<script>\nimport { page } from './a'\n</script>\n",
            "test/a.ts": "import start from '../src/a'\nstart()\n",
        }
    )
    assert await project.uses("main") == {"callers": "test/a.ts:1 test/a.ts:2"}
    assert await project.uses("page") == {"unresolved": "src/App.vue:2"}
    assert "overrides a member" in (await project.refusal("Failure.name", "title")).message
    assert "src/a.tsx:4" in (await project.refusal("Button", "button")).message


@pytest.mark.slow
async def test_go(project):
    project.env["PATH"] = f"{gopls()}:{project.env['PATH']}"
    shapes = """package shapes
type Square struct{}
func (Square) Area() int { return 1 }
func (Square) Side() int { return 1 }
type Field struct{}
func (Field) Area() int { return 2 }
"""
    main = """package main
import "example.com/m/shapes"
func main() {
	_ = shapes.Square{}.Area
	_ = shapes.Field{}.Area()
}
"""
    project.write({"go.mod": "module example.com/m\ngo 1.19\n", "shapes/a.go": shapes, "main.go": main})
    assert await project.uses("Square.Area") == {"callers": "main.go:4"}
    assert (await project.refusal("Square.Area", "Side")).code == "name_conflict"
    await project.rename("Square.Area", "Size")
    assert project.read("main.go") == {"main.go": main.replace("Area", "Size", 1)}
    assert await project.uses("Square.Size") == {"callers": "main.go:4"}
    sized = "package shapes\ntype Sized interface{ Size() int }\n"
    project.write({"shapes/b.go": sized, "tagged.go": "//go:build never\n\npackage main\nvar _ = x.Size\n"})
    project.write({"main.go": project.read("main.go")["main.go"] + "var _ shapes.Sized = shapes.Square{}\n"})
    assert "tagged.go:4" in await project.rename("Sized.Size", "Extent")
    assert await project.uses("Square.Extent") == {"callers": "main.go:4"}
    twins = {f"p_{os}.go": "package main\nfunc open() {}\nvar _ = open\n" for os in ("linux", "windows")}
    project.write(twins)
    await project.rename("open", "start")
    assert project.read(*twins) == {name: text.replace("open", "start") for name, text in twins.items()}


@pytest.mark.slow
async def test_gopls_says_why_it_cannot_load_a_module(project):
    project.env["PATH"] = f"{gopls()}:{project.env['PATH']}"
    module = "module example.com/m\ngo 1.15\nrequire example.com/lib v1.0.0\n"
    main = 'package main\nimport _ "example.com/lib"\nfunc run() {}\nfunc main() { run() }\n'
    project.write({"go.mod": module, "main.go": main})
    assert "go mod download example.com/lib" in (await project.symbol("run"))["basis"]
    assert "go mod download example.com/lib" in (await project.refusal("run", "start")).message


@pytest.mark.slow
async def test_rust(project):
    rust_analyzer()
    shapes = """pub struct Square { pub side: u8 }
impl Square { pub fn area(&self) -> u8 { self.side } }
pub struct Field;
impl Field { pub fn area(&self) -> u8 { 2 } }
"""
    main = """mod shapes;
fn main() {
    let side = 1;
    shapes::Square { side }.area();
    shapes::Field.area();
}
"""
    manifest = '[package]\nname = "m"\nversion = "0.1.0"\nedition = "2021"\n'
    project.write({"Cargo.toml": manifest, "src/shapes.rs": shapes, "src/main.rs": main})
    assert await project.uses("Square::area") == {"callers": "src/main.rs:4"}
    await project.rename("Square::area", "size")
    await project.rename("Square::side", "edge")
    assert project.read("src/main.rs") == {"src/main.rs": main.replace("side }.area", "edge: side }.size")}
    twins = "#[cfg(unix)]\npub fn open() {}\n#[cfg(windows)]\npub fn open() {}\npub use self::open as get;\n"
    project.write({"src/shapes.rs": twins, "src/main.rs": "mod shapes;\nfn main() { shapes::get() }\n"})
    assert await project.uses("open") == {"callers": "src/shapes.rs:5 src/main.rs:2"}
    await project.rename("open", "start")
    assert project.read("src/shapes.rs") == {"src/shapes.rs": twins.replace("open", "start")}
    assert sorted(path.name for path in project.root.iterdir()) == ["Cargo.toml", "src"]


@pytest.mark.slow
async def test_rust_knows_the_standard_library_without_its_dependencies(project):
    rust_analyzer()
    project.env |= rust_src()
    main = """struct Entry;
impl Entry { fn depth(&self) {} }
impl Iterator for Entry { type Item = u8; fn next(&mut self) -> Option<u8> { None } }
fn main() { for entry in vec![Entry] { entry.depth() } }
"""
    manifest = '[package]\nname = "m"\nversion = "0.1.0"\nedition = "2021"\n'
    project.write({"Cargo.toml": manifest, "src/main.rs": main})
    assert await project.uses("Entry::depth") == {"callers": "src/main.rs:4"}
    project.write({"src/other.rs": ""})  # The server starts anew, and finds its links in place.
    assert await project.uses("Entry::depth") == {"callers": "src/main.rs:4"}
    assert (await project.refusal("Entry::next", "step")).code == "cannot_rename"

import json

import pytest

from benchmarks.code_symbols import compare
from keelson_mcp.features.code.index.extract import symbols_of

SOURCES = {
    "a.py": (
        "X = 1\nclass A(Base):\n  @wrap\n  async def m(self):\n    y = call()\n    def inner(): ...\n",
        "variable X, class A, method A.m, function A.m.inner",
        "Base wrap self y call",
    ),
    "a.jsx": (
        "const fs = require('fs'); export const N = 1, f = () => <View/>;\n"
        "class A extends B { m() { let y = new C() } p = () => {} }\n"
        "A.prototype.q = function () {}; exports.r = () => {}; const o = { s() {} }",
        "variable N, function f, class A, method A.m, method A.p, function A.q, function r, "
        "variable o, method o.s",
        "fs require View B y C A prototype exports",
    ),
    "a.tsx": (
        "interface I { m(): T }\ntype U = 1\nenum E {}\nnamespace N { export function f() { <V/> } }\n"
        "export abstract class A { abstract n(): void }",
        "interface I, method I.m, type U, enum E, module N, function N.f, class A, method A.n",
        "T V",
    ),
    "a.go": (
        "package a\nconst A, B = 1, 2\ntype L[T any] struct{}\ntype I interface{ M() }\ntype N int\n"
        "func (l *L[T]) Push() { var x = fmt.Sprint() }\nfunc New() {}",
        "variable A, variable B, struct L, interface I, method I.M, type N, method L.Push, function New",
        "a any int l L T x fmt Sprint",
    ),
    "a.rs": (
        "struct S<T>(T); trait R { fn r(); } impl<T> R for &mut a::S<T> { fn r() { assert!(ok(1)) } }\n"
        "mod m { const C: u8 = 1; fn f() { S::new::<u8>().go() } } macro_rules! x { () => {} }",
        "struct S, interface R, method R.r, method S.r, module m, variable m.C, function m.f, macro x",
        "T R a S assert ok new go",
    ),
}


@pytest.mark.parametrize("path", SOURCES)
def test_definitions_and_references(path):
    source, symbols, references = SOURCES[path]
    found = symbols_of(path, source.encode())
    assert ", ".join(f"{s.kind} {s.qualified}" for s in found.symbols) == symbols
    assert set(json.loads(found.mentions)) == set(references.split())
    assert not found.broken


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("a.py", "from m import §\nclass A(m.§[int]): é = f(§=§.§, s='x') + f'é{§!r} x'  # x"),
        (
            "a.py",
            "def f(a: 'm.§', b: t.Optional['§'], c: Literal['x'], d: 'Literal[\"x\"]') -> list['§']: ...",
        ),
        ("a.py", "a: Annotated['§', 'x'] = t.cast('§', b['x'])\nclass A(Of['§']): ...\n__all__ += ['§']"),
        ("a.tsx", "import {§} from 'x'; const {§, a = §} = {§}; <§.§ §='x'>x</§.§>; let b: §<`x${§}`> // x"),
        ("a.go", 'package a\nvar _ = §.§{§: "x"}'),
        ("a.rs", 'use a::§; fn f() { let S { §, .. } = S { § }; m!("x {§} {{x}} {0:>§$}", a.§); "{x}" }'),
    ],
)
def test_every_use_of_a_name_is_found_at_its_place(path, source):
    """Each § stands for a use of `x`. No other x is one."""
    uses, text = [at for at, letter in enumerate(source) if letter == "§"], source.replace("§", "x")
    expected = [[text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at) - 1] for at in uses]
    assert json.loads(symbols_of(path, text.encode()).mentions)["x"] == expected


def test_a_definition_has_the_place_of_its_name_which_is_no_use():
    found = symbols_of("a.js", "/* 𝄞 */ class\n A { /* é */ #p() { this.#p } }".encode())
    assert [(s.name, s.name_line, s.name_column) for s in found.symbols] == [("A", 2, 1), ("#p", 2, 13)]
    assert json.loads(found.mentions) == {"#p": [[2, 25]]}


@pytest.mark.parametrize(
    ("path", "source", "symbols"),
    [
        (
            "a.py",
            "A, (B) = [C, D] = f()\nclass K:\n  n: int\n  def __init__(self, o):\n"
            "    self.a, self.n = self.p = o.no = 1\n  def m(self):\n    self.a = self.b = 2\n"
            "  @property\n  def p(self): ...\ndef f(self):\n  self.no = 1",
            "A B C D K K.n K.__init__ K.a K.m K.b K.p f",
        ),
        (
            "a.js",
            "class K { a = 1; static #b; constructor() { this.a = this.c = 1 } }",
            "K K.a K.#b K.constructor K.c",
        ),
        (
            "a.ts",
            "class K { a: {b: 1}; constructor(private c: 1, no: {no: 1}) {} }\ninterface I { d?: 1 }\n"
            "type T = I & { e: 1 }\nenum E { F, G = 1 }\nrun(() => { let no: { no: 1 } })",
            "K K.a K.a.b K.constructor K.c I I.d T T.e E E.F E.G",
        ),
        (
            "a.ts",
            "declare const a: 1\nexport declare const b: 1\nnamespace N { export const c = 1; let d }\n"
            "export const { e, no: f } = x, [g] = y",
            "a b N N.c N.d e f g",
        ),
        ("a.go", "package a\ntype S struct { A, b int; No; C struct{ D int } }", "S S.A S.b S.C S.C.D"),
        ("a.rs", "struct S { a: u8 } enum E { B, C(u8), D { e: u8 } }", "S S.a E E.B E.C E.D E.D.e"),
    ],
)
def test_fields_are_definitions_once_each(path, source, symbols):
    assert [s.qualified for s in symbols_of(path, source.encode()).symbols] == symbols.split()


def test_a_sample_of_the_standard_library_agrees_with_ast():
    both, missed, extra = compare(every=25)
    assert both > 500
    assert both / (both + missed + extra) >= 0.995


@pytest.mark.parametrize(
    ("path", "source", "deferred"),
    [
        ("a.py", "try:\n import b\nexcept E: ...", False),
        ("a.py", "def f():\n import b", True),
        ("a.py", "if typing.TYPE_CHECKING:\n import b", True),
        ("a.py", "if TYPE_CHECKING: ...\nelse:\n import b", False),
        ("a.js", "const b = require('b')", False),
        ("a.js", "() => require('b')", True),
        ("a.js", "import('b')", True),
        ("a.ts", "import 'b'", False),
        ("a.ts", "import b = require('b')", False),
        ("a.ts", "export {type A, B} from 'b'", False),
        ("a.ts", "export type {A} from 'b'", True),
        ("a.ts", "\n\nimport {A as B} from 'b'; new B()", False),
        ("a.ts", "import A, * as n from 'b'; let AA: A | n.T | typeof A // A()", True),
        ("a.go", '//go:build ignore\n\npackage main\nimport "b"', True),
    ],
)
def test_whether_an_import_runs_on_loading(path, source, deferred):
    assert [(i.module, i.deferred) for i in symbols_of(path, source.encode()).imports] == [("b", deferred)]

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keelson_mcp.features.code.index.extract import symbols_of
from keelson_mcp.features.code.index.graph import Edge, ImportGraph, edges_of
from keelson_mcp.features.code.index.resolution import Resolver

SOURCES = """
    src/p/__init__.py src/p/a.py src/p/json.py src/p/q/__init__.py src/p/q/b.py tests/t.py tests/aid.py
    libs/x/other/__init__.py web/a.ts web/a.js web/b.tsx web/lib/index.ts web/c.mjs ui/src/index.ts
    go/main.go go/x/a.go go/x/b.go go/x/a_test.go
    rs/src/lib.rs rs/src/a.rs rs/src/a/b.rs rs/src/c/mod.rs rs/src/odd.rs rs/tests/t.rs rs/tests/aid/mod.rs
"""
MANIFESTS = {
    "web/tsconfig.json": '{"extends": "../tsconfig.base", // shared\n}',
    "tsconfig.base.json": '{"compilerOptions": {"paths": {"@/*": ["./web/*"]}}}',
    "ui/package.json": '{"name": "@me/ui", "main": "dist/index.js"}',
    "package.json": "[broken",
    "go/go.mod": "module example.com/m\r\n",
    "rs/Cargo.toml": '[package]\nname = "my-crate"',
}


@pytest.mark.parametrize(
    ("path", "source", "targets"),
    [
        ("src/p/q/b.py", "from .. import a, name", "src/p/a.py src/p/__init__.py"),
        ("src/p/a.py", "from .q.b import *", "src/p/q/b.py"),
        ("src/p/a.py", "import json, numpy\nfrom ...... import a", ""),
        (
            "tests/t.py",
            "import p.q as q, aid, other",
            "src/p/q/__init__.py tests/aid.py libs/x/other/__init__.py",
        ),
        ("web/b.tsx", "import './a.js'; import './lib'; import 'react'", "web/a.ts web/lib/index.ts"),
        ("web/c.mjs", "import './a.js'; export * from './b'", "web/a.js web/b.tsx"),
        (
            "web/lib/index.ts",
            "import '@/b'; import '@me/ui'; import '../../../a'",
            "web/b.tsx ui/src/index.ts",
        ),
        (
            "go/main.go",
            'package m\nimport ("fmt"; y "example.com/m/x"; "example.com/mx")',
            "go/x/a.go go/x/b.go",
        ),
        (
            "rs/src/lib.rs",
            'mod a; mod c; #[path = "odd.rs"] mod d;',
            "rs/src/a.rs rs/src/c/mod.rs rs/src/odd.rs",
        ),
        ("rs/src/a.rs", "mod b; use std::fmt; mod tests { use super::*; }", "rs/src/a/b.rs"),
        (
            "rs/src/a/b.rs",
            "use super::X; use crate::{c::{self as d}, Y};",
            "rs/src/a.rs rs/src/c/mod.rs rs/src/lib.rs",
        ),
        ("rs/src/a/b.rs", "use super::super::c::Z;", "rs/src/c/mod.rs"),
        ("rs/tests/t.rs", "mod aid; use my_crate::a::b::X;", "rs/tests/aid/mod.rs rs/src/a/b.rs"),
    ],
)
def test_resolution(path, source, targets):
    resolver = Resolver([*SOURCES.split(), *MANIFESTS], MANIFESTS.get)
    edges = edges_of(path, symbols_of(path, source.encode()).imports, resolver)
    assert [target for edge in edges for target in edge.targets] == targets.split()


FILES = st.sampled_from("abcdefg")


@settings(derandomize=True, deadline=None)
@given(st.dictionaries(FILES, st.sets(FILES, max_size=3)))
def test_components_are_the_files_that_reach_each_other(links):
    graph = ImportGraph({a: [Edge("", 1, False, sorted(targets - {a}))] for a, targets in links.items()})
    mutual = {a: {a} | {b for b in graph.affected(a) if a in graph.affected(b)} for a in links}
    assert set(map(frozenset, graph.components())) == {frozenset(g) for g in mutual.values() if len(g) > 1}
    for a, group in mutual.items():
        assert bool(chain := graph.cycle(a)) == (len(group) > 1)
        assert all(after in links[before] for before, after in pairwise(chain))


def test_a_long_cycle_needs_no_recursion():
    graph = ImportGraph({str(at): [Edge("", 1, False, [str((at + 1) % 5000)])] for at in range(5000)})
    assert [len(group) for group in graph.components()] == [5000]

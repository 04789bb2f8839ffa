"""Compares the index's functions and classes with those that `ast` finds in Python's standard library.

    python benchmarks/code_symbols.py

A definition agrees if its qualified name, its line and whether it is a class all do.
"""

import ast
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from keelson_mcp.features.code.index.extract import read

STDLIB = Path(sysconfig.get_path("stdlib")).resolve()


def definitions(node: ast.AST, prefix: str = "") -> Iterator[tuple[str, int, bool]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield prefix + child.name, child.lineno, isinstance(child, ast.ClassDef)
            yield from definitions(child, f"{prefix}{child.name}.")
        elif not isinstance(child, ast.expr):
            yield from definitions(child, prefix)


def compare(every: int = 1) -> tuple[int, int, int]:
    """How many definitions both find, `ast` alone, and the index alone, in one of `every` files."""
    paths = sorted(p for p in STDLIB.rglob("*.py") if "site-packages" not in p.relative_to(STDLIB).parts)
    both = missed = extra = 0
    for path in paths[::every]:
        try:
            with warnings.catch_warnings(action="ignore"):
                expected = set(definitions(ast.parse(path.read_bytes())))
        except (SyntaxError, ValueError):
            continue  # The library's tests hold files that are broken on purpose.
        facts = read(path.name, path.read_bytes()).facts
        symbols = [s for s in facts.symbols if s.kind not in ("variable", "type")] if facts else []
        found = {(s.qualified, s.line, s.kind == "class") for s in symbols}
        both += len(expected & found)
        missed += len(expected - found)
        extra += len(found - expected)
    return both, missed, extra


if __name__ == "__main__":
    both, missed, extra = compare()
    print(f"{both} of {both + missed} agree ({both / (both + missed):.3%}); {extra} are in the index alone")

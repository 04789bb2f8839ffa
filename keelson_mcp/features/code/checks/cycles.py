"""The `import-cycle` check, on the stored import graph."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from posixpath import basename, dirname

from keelson_mcp.contract.code_checks import Diagnostic
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.checks.check import Found, Subject
from keelson_mcp.features.code.index.graph import Edge, ImportGraph
from keelson_mcp.features.code.index.index import CodeIndex
from keelson_mcp.features.code.index.indexes import Indexes

_ONLY_TYPES = (".pyi", ".d.ts", ".d.mts", ".d.cts")
_MESSAGE = "This import closes a cycle."


@dataclass(frozen=True)
class _CycleImport(Diagnostic):
    chain: tuple[str, ...] = ()


async def find(indexes: Indexes, subject: Subject, files: list[str]) -> Found:
    return await indexes.ask(
        subject.workspace, lambda index: [*_unindexed(index, files), *_cycle_imports(index, files)]
    )


def by_default(subject: Subject, files: list[str]) -> list[str]:
    """Rust's modules may use each other freely, so Rust files are checked only on request."""
    return [file for file in files if not file.endswith(".rs")]


def once_each(found: list[Diagnostic]) -> list[Diagnostic]:
    """Every import of a cycle is found, so that `since` can tell the new one. Only the first is shown."""
    shown: set[tuple[str, ...]] = set()
    kept: list[Diagnostic] = []
    for each in found:
        if isinstance(each, _CycleImport) and each.chain[:2] not in shown:
            shown.update(pairwise(each.chain))
            kept.append(each)
    return kept


def _unindexed(index: CodeIndex, files: list[str]) -> Iterator[Refusal]:
    causes = dict(index.rows("SELECT path, skipped FROM files"))
    causes |= {path: "It cannot be parsed." for (path,) in index.rows("SELECT path FROM files WHERE broken")}
    for file in files:
        cause = causes.get(file, "Git ignores it.")
        if cause and "minified" not in cause:  # A bundle's imports were resolved when it was made.
            yield Refusal("unparsable_file", f"{file}: {cause}", "Choose other `paths` or `checks`.")


def _cycle_imports(index: CodeIndex, files: list[str]) -> Iterator[_CycleImport]:
    loads = {_node(path): list(_loads(path, edges)) for path, edges in index.graph.edges.items()}
    graph = ImportGraph(loads)
    component_of = {node: members for members in map(frozenset, graph.components()) for node in members}
    for path in files:
        if (component := component_of.get(start := _node(path))) is None:
            continue
        next_steps, lines = _next_steps(start, graph, component), index.text(path).split("\n")
        for edge in loads[start]:
            if target := next((t for t in edge.targets if t in component and t != start), None):
                chain = [start, target]
                while chain[-1] != start:
                    chain.append(next_steps[chain[-1]])
                text = lines[edge.line - 1]
                place = edge.line, len(text) - len(text.lstrip()) + 1, edge.line, len(text.rstrip()) + 1
                yield _CycleImport(path, *place, "import-cycle", _MESSAGE, " → ".join(chain), tuple(chain))


def _node(path: str) -> str:
    """A Rust file goes by its module's folder."""
    if not path.endswith(".rs"):
        return path
    return dirname(path) if basename(path) == "mod.rs" else path.removesuffix(".rs")


def _loads(path: str, edges: Sequence[Edge]) -> Iterator[Edge]:
    for edge in () if path.endswith(_ONLY_TYPES) else edges:
        if not edge.deferred:
            yield edge._replace(targets=[_node(t) for t in edge.targets if not _are_nested(path, t)])


def _are_nested(*paths: str) -> bool:
    """Whether one Rust module holds the other, as the crate's root holds them all."""
    if not paths[0].endswith(".rs"):
        return False
    outer, inner = sorted(
        f"{dirname(p) if basename(p) in ('lib.rs', 'main.rs') else _node(p)}/" for p in paths
    )
    return inner.startswith(outer)


def _next_steps(start: str, graph: ImportGraph, component: frozenset[str]) -> Mapping[str, str]:
    """For each file of the component, the next file on a shortest path to `start`."""
    steps, waiting = {start: start}, deque([start])
    while waiting:
        for importer in sorted(graph.dependents[here := waiting.popleft()] & component):
            if importer not in steps:
                steps[importer] = here
                waiting.append(importer)
    return steps

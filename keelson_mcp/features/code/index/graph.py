"""The import graph: which files depend on a file, and which form cycles."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from keelson_mcp.code.languages.language import Import
from keelson_mcp.features.code.index.resolution import Resolver


class Edge(NamedTuple):
    module: str
    line: int
    deferred: bool
    targets: Sequence[str]
    """The project's files that it means, if any."""


def edges_of(path: str, imports: Iterable[Import], resolver: Resolver) -> list[Edge]:
    found = ((i.module, i.line, i.deferred, tuple(resolver.targets(path, i))) for i in imports)
    return [Edge(*edge) for edge in dict.fromkeys(found) if edge[-1] != (path,)]


def targets_of(edges: Iterable[Edge]) -> list[str]:
    return sorted({target for edge in edges for target in edge.targets})


@dataclass(frozen=True)
class ImportGraph:
    edges: Mapping[str, Sequence[Edge]]
    targets: Mapping[str, Sequence[str]] | None = None
    """`targets_of` each file's edges, if that is at hand. Most questions then need few files' edges."""

    @cached_property
    def dependents(self) -> Mapping[str, set[str]]:
        """The files that import each file."""
        found = defaultdict(set)
        known = self.targets or {path: targets_of(edges) for path, edges in self.edges.items()}
        for path, targets in known.items():
            for target in targets:
                found[target].add(path)
        return dict(found)

    def affected(self, path: str) -> set[str]:
        """The files that import it, directly or not."""
        seen, waiting = {path}, [path]
        while waiting:
            new = self.dependents.get(waiting.pop(), set()) - seen
            seen |= new
            waiting += new
        return seen - {path}

    def _loads(self, path: str) -> list[str]:
        """Deferred imports are how a cycle is broken, and Rust's modules may use each other freely."""
        edges = () if path.endswith(".rs") else self.edges.get(path, ())
        return targets_of(edge for edge in edges if not edge.deferred)

    def components(self) -> list[list[str]]:
        """The strongly connected components with more than one file, by Tarjan's algorithm."""
        order: dict[str, int] = {}
        low: dict[str, int] = {}
        stack: list[str] = []
        groups = []
        walk: list[tuple[str, Iterator[str]]] = []

        def enter(path: str) -> None:
            order[path] = low[path] = len(stack)
            stack.append(path)
            walk.append((path, iter(self._loads(path))))

        for start in self.edges:
            if start not in order:
                enter(start)
            while walk:
                path, targets = walk[-1]
                if (target := next((t for t in targets if t not in order), None)) is not None:
                    enter(target)
                    continue
                walk.pop()
                low[path] = min([low[path], *(low[t] for t in self._loads(path) if t in low)])
                if low[path] == order[path]:
                    groups.append(sorted(stack[order[path] :]))
                    del stack[order[path] :]
                    for done in groups[-1]:
                        del low[done]
        return sorted(group for group in groups if len(group) > 1)

    def cycle(self, path: str) -> list[str]:
        """A shortest chain of imports from a file back to itself, with it at both ends, or nothing."""
        came_from: dict[str, str] = {}
        waiting = deque([path])
        while waiting and path not in came_from:
            for target in self._loads(here := waiting.popleft()):
                if target not in came_from:
                    came_from[target] = here
                    waiting.append(target)
        if path not in came_from:
            return []
        chain = [path, came_from[path]]
        while chain[-1] != path:
            chain.append(came_from[chain[-1]])
        return chain[::-1]

"""The repository map: the definitions that other files use most, as many as fit a budget."""

import json
from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from posixpath import basename, dirname, splitext

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.features.code.index.graph import ImportGraph
from keelson_mcp.features.code.index.index import CodeIndex
from keelson_mcp.features.code.index.queries import gaps

BYTES_PER_TOKEN = 3
"""Code is denser than prose, which has about four."""
BY_NAME = "Ranked by how many importing files mention each name."

_REEXPORTERS = ("__init__", "index", "mod", "lib")
_MEMBER_WEIGHT = 0.3
"""A call of `.get` says little about whose `get` it is."""
_SIGNATURE = 120
# The `+` has SQLite go through a name's mentions, which are usually fewer than the files that can see it.
_CANDIDATES = """SELECT position, kind = 'variable' OR name GLOB '_*', name != qualified, iif(?2 = '[]', 0, (
        SELECT count(*) FROM mentions WHERE name = symbols.name AND +file IN (SELECT value FROM json_each(?2))
    )) FROM symbols WHERE file = ?1 AND NOT local"""


def repository_map(index: CodeIndex, budget: int) -> Json:
    paths: dict[int, str] = dict(index.rows("SELECT id, path FROM files WHERE language IS NOT NULL"))
    [(total,)] = index.rows("SELECT count(*) FROM symbols")
    notes = {"basis": BY_NAME} | gaps(index, most=min(budget // 1000, 5))

    def answer(files: dict[str, list[str]]) -> Json:
        left_out = {"files": len(paths) - len(files), "symbols": total - sum(map(len, files.values()))}
        return {"files": files, "left_out": left_out} | notes

    room = budget * BYTES_PER_TOKEN - _size(answer({}))
    chosen: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for file, position in _ranked(index, paths):
        [(line, name, qualified, signature)] = index.rows(
            "SELECT line, name, qualified, signature FROM symbols WHERE file = ? AND position = ?",
            file,
            position,
        )
        owner = qualified.removesuffix(name).rstrip(".")
        entry = f"{line} {f'{owner}: ' if owner else ''}{signature[:_SIGNATURE]}"
        room -= _size([entry]) + (0 if paths[file] in chosen else _size({paths[file]: []}))
        if room < 0:
            break
        chosen[paths[file]].append((position, entry))
    return answer({path: [entry for _, entry in sorted(entries)] for path, entries in chosen.items()})


def _size(value: object) -> int:
    return len(to_text(value).encode())


def _ranked(index: CodeIndex, paths: dict[int, str]) -> Iterator[tuple[int, int]]:
    """Each symbol's file and position: those in use, then the first few of every file."""
    visible_to = _visibility(index.graph, paths)
    # No symbol has more users than its file has importers, so a small map never looks at most files.
    scored: list[tuple[float, bool, int, str, int]] = []
    for file in sorted(paths, key=lambda file: (-len(visible_to[file]), paths[file])):
        while scored and -scored[0][0] > len(visible_to[file]):
            *_, position, _, best = heappop(scored)
            yield best, position
        for position, minor, member, uses in index.rows(_CANDIDATES, file, json.dumps([*visible_to[file]])):
            score = uses * (_MEMBER_WEIGHT if member else 1)
            heappush(scored, (-score, bool(minor or member), position, paths[file], file))
    yield from ((file, position) for *_, position, _, file in sorted(scored))


def _visibility(graph: ImportGraph, paths: dict[int, str]) -> dict[int, set[int]]:
    """Who can see each file's names: its importers, those of a file that re-exports it, its Go package."""
    ids = {path: id for id, path in paths.items()}
    packages = defaultdict(set)
    for path, id in ids.items():
        if path.endswith(".go"):
            packages[dirname(path)].add(id)
    direct = {
        ids[path]: set(map(ids.__getitem__, others))
        for path, others in graph.dependents.items()
        if path in ids
    }
    reexporters = {id for id in direct if splitext(basename(paths[id]))[0] in _REEXPORTERS}
    visible_to = {}
    for path, id in ids.items():
        importers = direct.get(id, set())
        seen = importers.union(*(direct[reexporter] for reexporter in importers & reexporters))
        if path.endswith(".go"):
            seen |= packages[dirname(path)]
        visible_to[id] = seen - {id}
    return visible_to

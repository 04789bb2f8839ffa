"""The repository map: the definitions that a newcomer needs first, as many as fit a budget."""

from collections import defaultdict

from keelson_mcp.contract.json import Json, to_text
from keelson_mcp.features.code.index.index import CodeIndex
from keelson_mcp.features.code.index.queries import gaps
from keelson_mcp.features.code.index.ranking import Ranking

BYTES_PER_TOKEN = 3
"""Code is denser than prose, which has about four."""
BY_NAME = "Public first, tests last, each by uses of its name."

_SIGNATURE = 100


def repository_map(index: CodeIndex, budget: int) -> Json:
    ranking = Ranking(index)
    paths = ranking.paths
    [(total,)] = index.rows("SELECT count(*) FROM symbols")
    notes = {"basis": BY_NAME} | gaps(index, most=min(budget // 1000, 5))

    def answer(files: dict[str, list[str]]) -> Json:
        left_out = {"files": len(paths) - len(files), "symbols": total - sum(map(len, files.values()))}
        return {"files": files, "left_out": left_out} | notes

    room = budget * BYTES_PER_TOKEN - _size(answer({}))
    chosen: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for file, position in ranking:
        [(line, name, qualified, signature)] = index.rows(
            "SELECT line, name, qualified, signature FROM symbols WHERE file = ? AND position = ?",
            file,
            position,
        )
        owner = qualified.removesuffix(name).rstrip(".")
        entry = f"{line} {f'{owner}: ' if owner else ''}{_shortened(signature)}"
        room -= _size([entry]) + (0 if paths[file] in chosen else _size({paths[file]: []}))
        if room < 0:
            break
        chosen[paths[file]].append((position, entry))
    return answer({path: [entry for _, entry in sorted(entries)] for path, entries in chosen.items()})


def _shortened(signature: str) -> str:
    return signature if len(signature) <= _SIGNATURE else f"{signature[:_SIGNATURE].rpartition(' ')[0]} …"


def _size(value: object) -> int:
    return len(to_text(value).encode())

"""The answers about symbols and imports. Every list is bounded, and says how much it left out."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from posixpath import splitext
from typing import Any

from keelson_mcp.code.languages.registry import require_language
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.features.code.index.file_roles import shared_scope
from keelson_mcp.features.code.index.index import CodeIndex

MOST = 50
MOST_IN_FILE = 1000
SOURCE_CHARACTERS = 24_000

_FEW = 5
_NO_IMPORTS = "Imports are known only for the built-in languages."
_SYMBOLS = "FROM symbols JOIN files ON id = file"
_UNDER = "(?1 = '.' OR path = ?1 OR substr(path, 1, length(?1) + 1) = ?1 || '/')"
_PREAMBLE = ("#", "//", "/*", "* ", "*/", "@")


def listed(key: str, items: Sequence[Any], most: int = MOST, total: int = 0) -> Json:
    more = (total or len(items)) - most
    return {key: list(items[:most])} | ({f"more_{key}": more} if more > 0 else {})


def gaps(index: CodeIndex, under: str = ".", most: int = _FEW) -> Json:
    """The files on whose account an answer may lack something."""
    skipped = [
        f"{p}: {why}" for p, why in index.skipped().items() if under == "." or f"{p}/".startswith(f"{under}/")
    ]
    broken = [path for (path,) in index.rows(f"SELECT path FROM files WHERE broken AND {_UNDER}", under)]
    found = listed("skipped", skipped, most) | listed("partly_parsed", sorted(broken), most)
    found["withheld_by_policy"] = sum(
        under == "." or path.startswith(f"{under}/") for path in index.workspace.withheld
    )
    return {key: value for key, value in found.items() if value}


def symbols(index: CodeIndex, query: str, kind: str | None, path: str | None) -> Json:
    under, query = _place(index, path), query.strip().replace("::", ".")
    words = [re.sub(r"[\\%_]", r"\\\g<0>", word) for word in query.split()]
    column = "qualified" if "." in query or len(words) > 1 else "name"
    wanted = "".join(f" AND {column} LIKE ?{at} ESCAPE '\\'" for at in range(4, 4 + len(words)))
    source = f"{_SYMBOLS} WHERE {_UNDER} AND (?2 IS NULL OR kind = ?2) AND ?3 IS NOT NULL {wanted}"
    values = under, kind, query, *(f"%{word}%" for word in words)
    [(total,)] = index.rows(f"SELECT count(*) {source}", *values)
    rows = index.rows(
        f"""SELECT qualified, kind, path, line, signature {source}
        ORDER BY {column} != ?3, lower({column}) != lower(?3), instr(lower(name), lower(?3)) != 1,
            local, kind = 'variable' AND name != qualified, length(name), path, position LIMIT {MOST}""",
        *values,
    )
    found = [dict(zip(("name", "kind", "path", "line", "signature"), row, strict=True)) for row in rows]
    return listed("symbols", found, total=total) | gaps(index, under)


def outline(index: CodeIndex, path: str) -> Json:
    path = _file(index, path)
    rows = index.rows(
        f"SELECT qualified, kind, line, end_line, signature {_SYMBOLS} WHERE path = ? ORDER BY position", path
    )
    found = [dict(zip(("name", "kind", "line", "end_line", "signature"), row, strict=True)) for row in rows]
    return {"path": path} | listed("symbols", found, MOST_IN_FILE) | gaps(index, path)


def source_of(index: CodeIndex, path: str, qualified: str, short: str) -> Json:
    """Definitions of one name in one file, such as overloads, are given together."""
    rows = index.rows(
        f"""SELECT kind, first_line, end_line {_SYMBOLS}
        WHERE path = ? AND name = ? AND qualified = ? ORDER BY position""",
        *(path, short, qualified),
    )
    lines, room, definitions = index.text(path).split("\n"), SOURCE_CHARACTERS, []
    for kind, first, last in rows[:MOST]:
        while first > 1 and f"{lines[first - 2].lstrip()} ".startswith(_PREAMBLE):
            first -= 1
        whole = "\n".join(lines[first - 1 : last])
        source = whole if len(whole) <= room else whole[:room].rpartition("\n")[0]
        room -= len(source)
        cut = {"cut_after_line": first + source.count("\n") - (not source)} if source != whole else {}
        definitions.append({"kind": kind, "line": first, "end_line": last, "source": source} | cut)
    return listed("definitions", definitions, total=len(rows))


def find_symbol(index: CodeIndex, name: str, path: str) -> tuple[str, str, str]:
    """The file, qualified name and last name of the one symbol that is meant."""
    under, name = _place(index, path), name.strip().replace("::", ".")
    rows = index.rows(
        f"""SELECT path, qualified, name, min(line), qualified != ?2 AND (local OR kind = 'variable')
        {_SYMBOLS} WHERE name IN (?2, ?3) AND {_UNDER} GROUP BY path, qualified
        ORDER BY local, path GLOB '*.d.*', path, position""",
        *(under, name, name.rpartition(".")[2]),
    )
    found = [row for row in rows if f".{row[1]}".endswith(f".{name}")]
    found = found or [row for row in rows if _is_with_modules(name, row[0], row[1])]
    found = [row for row in found if row[:2] == (under, name)] or found
    if any(row[1] == name for row in found):  # An exact name wins over local definitions and fields.
        found = [row for row in found if not row[-1]]
    found = list({(shared_scope(row[0]), row[1]): row for row in reversed(found)}.values())[::-1]
    if not found:
        names = [row[1] for row in rows] or [n for (n,) in index.rows("SELECT DISTINCT name FROM symbols")]
        unread = f" {len(skipped)} files were skipped." if (skipped := index.skipped()) else ""
        if withheld := index.workspace.withheld:
            unread += f" The policy withholds {len(withheld)} of the files."
        message = f"No symbol is called {name!r}{'' if under == '.' else f' in {under}'}.{unread}"
        raise Refusal("unknown_symbol", message, nearest(name, names) or "Search with mcp__code__symbols.")
    if len(found) > 1:
        shown = "".join(f"\n{qualified} in {path}:{line}" for path, qualified, _, line, _ in found[:MOST])
        message = f"{len(found)} symbols are called {name!r}:{shown}"
        raise Refusal("ambiguous_symbol", message, "Call again with one's full name and path.")
    return found[0][0], found[0][1], found[0][2]


def _is_with_modules(name: str, path: str, qualified: str) -> bool:
    """Whether it is the qualified name after some of the file's modules, as in `click.echo`."""
    modules, on_path = name.removesuffix(f".{qualified}"), iter(["crate", *splitext(path)[0].split("/")])
    return modules != name and all(module in on_path for module in modules.split("."))


def imports(index: CodeIndex, path: str | None) -> Json:
    under = _place(index, path)
    if (index.workspace.root / under).is_dir():
        return _overview(index, under)
    if language := index.rib_language(under):
        message = f"{under} is in {language.id}, a language of the rib {language.rib.id}. {_NO_IMPORTS}"
        raise Refusal("unsupported_language", message, "mcp__code__symbol gives the uses of a definition.")
    path, graph = _file(index, under), index.graph
    found = [
        {"module": edge.module, "line": edge.line, "files": edge.targets}
        | ({"deferred": True} if edge.deferred else {})
        for edge in graph.edges.get(path, ())
    ]
    direct = graph.dependents.get(path, set())
    return (
        {"path": path}
        | listed("imports", found, MOST_IN_FILE)
        | listed("dependents", sorted(direct), 4 * MOST)
        | listed("indirect_dependents", sorted(graph.affected(path) - direct))
        | {"cycle": graph.cycle(path)}
        | gaps(index)
    )


def _overview(index: CodeIndex, under: str) -> Json:
    graph = index.graph
    files = sorted(path for path in graph.edges if under == "." or path.startswith(f"{under}/"))
    inside = set(files)
    used = Counter({path: len(graph.dependents[path]) for path in files if path in graph.dependents})
    outside = Counter(m for p in files for m in sorted({e.module for e in graph.edges[p] if not e.targets}))
    components = [group for group in graph.components() if inside.intersection(group)]
    cycles = [
        {"chain": graph.cycle(min(inside.intersection(group))), "files": len(group)}
        for group in islice(components, MOST)
    ]
    of_ribs = f"SELECT language, count(*) FROM files WHERE parser IS NOT NULL AND {_UNDER} GROUP BY language"
    unread = ", ".join(f"{count} of {language}" for language, count in index.rows(of_ribs, under))
    return (
        {"files": len(files), "most_imported": dict(used.most_common(20))}
        | {"most_imported_outside": dict(outside.most_common(20))}
        | listed("cycles", cycles, total=len(components))
        | ({"note": f"{_NO_IMPORTS} These files are left out: {unread}."} if unread else {})
        | gaps(index, under, MOST)
    )


def _place(index: CodeIndex, path: str | None) -> str:
    real = index.workspace.resolve(path or ".")
    if not real.is_relative_to(index.workspace.root):
        raise Refusal("outside_project", f"{path} is outside the checkout, which is all that is indexed.")
    if not real.exists():
        known = (name for (name,) in index.rows("SELECT path FROM files"))
        raise Refusal("unknown_file", f"There is no file {path}.", nearest(str(path), known))
    return index.workspace.name(real)


def _file(index: CodeIndex, path: str) -> str:
    path = _place(index, path)
    if (index.workspace.root / path).is_dir():
        raise Refusal("bad_arguments", f"{path} is a folder.", "Give it to mcp__code__symbols as the path.")
    if not index.rib_language(path):
        require_language(path)
    [(why,)] = index.rows("SELECT skipped FROM files WHERE path = ?", path) or [("Git ignores it.",)]
    if why:
        raise Refusal("not_indexed", f"{path} is not indexed. {why}", "Read it as text.")
    return path

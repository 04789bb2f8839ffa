"""Orders a project's definitions for a newcomer: public before private before tests, the most used first."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import cache, cached_property
from heapq import heapify, heappop, heappush
from posixpath import basename
from typing import Literal, NamedTuple

from keelson_mcp.code.languages.language import Access, Import
from keelson_mcp.features.code.index import file_roles
from keelson_mcp.features.code.index.graph import targets_of
from keelson_mcp.features.code.index.index import CodeIndex

_TEST_WEIGHT = 0.5
"""Tests show what users call, but are many: it is the square root of their number that has this weight."""
_OWN_FILE_WEIGHT = 0.5
_REEXPORT_WEIGHT = 3.0
_INTERNAL_WEIGHT = 0.3
_MEMBER_WEIGHT = 0.35
"""A use of `.get` says little about whose `get` it is."""
_VARIABLE_WEIGHT = 0.4
_LONG = 1000
"""A long definition says more of what a project does, up to this many lines."""
_MOST_PER_FILE = 2.5
_UNUSED = 0.1
"""Above zero, so that the other weights order what nothing uses."""
_SYMBOLS = """SELECT file, position, name, qualified, kind, access, end_line - line + 1 FROM symbols
    WHERE file = ? AND NOT local ORDER BY overload, position"""
_USES = "SELECT name, file, uses FROM mentions WHERE name IN (SELECT value FROM json_each(?))"
_NAMESAKES = "SELECT count(DISTINCT qualified) FROM symbols WHERE name = ?"
"""Where no import says which definition a use means, they share it."""


class _Tier(IntEnum):
    PUBLIC = 0
    PRIVATE = 1
    AUXILIARY = 2


class _Symbol(NamedTuple):
    file: int
    position: int
    name: str
    qualified: str
    kind: str
    access: int
    lines: int


class _Audience(NamedTuple):
    """The files that can use a module's names."""

    groups: set[frozenset[int]]
    """They overlap, and are not joined, since the modules behind one `index.ts` all share its importers."""
    reexporters: set[int]


class _Candidate(NamedTuple):
    """The least is the best. One without a symbol stands for a module that has not been looked into."""

    tier: _Tier
    cost: float
    """The negated score."""
    module: str
    position: int = -1
    symbol: _Symbol | None = None


class Ranking:
    """It scores by name: a use counts if its file can see the definition. A small map reads few modules."""

    def __init__(self, index: CodeIndex) -> None:
        self._index = index
        rows = index.rows(
            "SELECT id, path, generated, language, exports FROM files WHERE language IS NOT NULL"
        )
        self.paths: dict[int, str] = {id: path for id, path, *_ in rows}
        self._ids = {path: id for id, path in self.paths.items()}
        self._exports: dict[int, set[str]] = {id: set(json.loads(names)) for id, *_, names in rows if names}
        self._auxiliary = {
            id for id, path, made, *_ in rows if made or file_roles.is_auxiliary(path, self._ids)
        }
        self._by_language = {
            language: frozenset(id for id, _, _, its, _ in rows if its == language)
            for language in {row[3] for row in rows}
        }
        self._modules: dict[str, list[int]] = defaultdict(list)
        for id in sorted(self.paths, key=self._preference):
            self._modules[file_roles.module_of(self.paths[id])].append(id)
        self._members: dict[tuple[str, str], list[_Symbol]] = defaultdict(list)
        self._entries = {
            id: p.removesuffix(basename(p)) for id, p in self.paths.items() if file_roles.is_entry(p)
        }
        """The folder of each entry file."""
        self._stars: dict[int, set[int]] = {}
        self._uses: dict[str, dict[int, int]] = {}
        """For the names that have been looked up, how often each file uses them."""
        self._count_tests = cache(lambda files: len(files & self._auxiliary))
        self._reexporters_in = cache(lambda files: files & self._reexporters)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each definition's file and position, once. A member comes after what it belongs to."""
        waiting = list(map(self._best_possible, self._modules))
        heapify(waiting)
        while waiting:
            if (best := heappop(waiting)).symbol is None:
                symbols = self._outermost(best.module)
            else:
                if best.symbol.kind != "module":  # Its members name it, and many files may reopen it.
                    yield best.symbol.file, best.position
                symbols = self._members.pop((best.module, best.symbol.qualified), [])
            for candidate in self._scored(symbols, best):
                heappush(waiting, candidate)

    def _preference(self, file: int) -> tuple[bool, int, str]:
        """Of the files of one module: the source, then what was compiled from it, then its declarations."""
        path = self.paths[file]
        return file in self._auxiliary, 2 if file_roles.is_stub(path) else int(path.endswith("js")), path

    @cached_property
    def _importers(self) -> dict[int, frozenset[int]]:
        dependents = self._index.graph.dependents
        return {
            id: frozenset(map(self._ids.__getitem__, dependents.get(path, ())))
            for id, path in self.paths.items()
        }

    @cached_property
    def _reexporters(self) -> set[int]:
        """An entry file is one for its own folder, even if it lists no exports."""
        return self._exports.keys() | self._entries.keys()

    def _audience(self, module: str) -> _Audience:
        """Its files, their importers, and those of a re-exporter.

        In a rib's language imports are not known, so that is every file of the language.
        """
        files = self._modules[module]
        if language := self._index.rib_language(self.paths[files[0]]):
            return _Audience({self._by_language[language.id]}, set())
        sources, waiting = set(files), list(files)
        while waiting:
            file = waiting.pop()
            for other in self._reexporters_in(self._importers[file]) - sources:
                if other in self._exports or self._is_entry_of(other, file):
                    sources.add(other)
                    waiting.append(other)
        groups = {frozenset(files), *(self._importers[file] for file in sources)}
        return _Audience(groups, sources & self._reexporters)

    def _is_entry_of(self, entry: int, file: int) -> bool:
        return entry in self._entries and self.paths[file].startswith(self._entries[entry])

    def _best_possible(self, module: str) -> _Candidate:
        groups, reexporters = self._audience(module)
        files, tests = sum(map(len, groups)), sum(map(self._count_tests, groups))
        tier = _Tier.AUXILIARY if self._auxiliary.issuperset(self._modules[module]) else _Tier.PUBLIC
        most = _use(_MOST_PER_FILE * (files - tests), _MOST_PER_FILE * tests) * _length_weight(_LONG)
        return _Candidate(tier, -most * (_REEXPORT_WEIGHT if reexporters else 1), module)

    def _outermost(self, module: str) -> list[_Symbol]:
        """Of overloads, accessors and twins, the first stands for all. Members are kept in `_members`."""
        found: dict[str, _Symbol] = {}
        files = self._modules[module]
        # A stub declares what its twin only re-exports, and that is listed where it is defined.
        reexported = set[str]().union(*(self._exports.get(file, ()) for file in files))
        for file in files:
            hidden = reexported if file_roles.is_stub(self.paths[file]) else ()
            for symbol in map(_Symbol._make, self._index.rows(_SYMBOLS, file)):
                if symbol.qualified.partition(".")[0] in hidden:
                    continue
                if found.setdefault(symbol.qualified, symbol).access == Access.TEST != symbol.access:
                    found[symbol.qualified] = symbol
        outermost: list[_Symbol] = []
        for symbol in found.values():
            owner = symbol.qualified.removesuffix(symbol.name).rstrip(".")
            (self._members[module, owner] if owner in found else outermost).append(symbol)
        return outermost

    def _scored(self, symbols: list[_Symbol], outer: _Candidate) -> Iterator[_Candidate]:
        if not symbols:
            return
        groups, reexporters = self._audience(outer.module)
        uses = self._uses_among(groups, {symbol.name for symbol in symbols})
        in_module = outer.symbol is not None and outer.symbol.kind == "module"
        offering = list(filter(self._is_public, reexporters))
        for symbol in symbols:
            is_member = symbol.name != symbol.qualified and not in_module
            offered = not is_member and any(
                self._offers(file, symbol, uses[symbol.name]) for file in offering
            )
            score = self._use_of(symbol, uses[symbol.name]) * _length_weight(symbol.lines)
            if is_member or self._index.rib_language(self.paths[symbol.file]):
                [(namesakes,)] = self._index.rows(_NAMESAKES, symbol.name)
                score /= math.sqrt(namesakes)
            score *= _MEMBER_WEIGHT if is_member else 1
            score *= _REEXPORT_WEIGHT if offered else 1
            score *= _VARIABLE_WEIGHT if symbol.kind == "variable" and not offered else 1
            score *= _INTERNAL_WEIGHT if file_roles.is_internal(self.paths[symbol.file]) else 1
            tier = max(outer.tier, self._tier(symbol, offered or symbol.name != symbol.qualified))
            cost = outer.cost if symbol.kind == "module" else -score
            yield _Candidate(tier, cost, outer.module, symbol.position, symbol)

    def _uses_among(self, groups: set[frozenset[int]], names: set[str]) -> dict[str, dict[int, int]]:
        unread = {name: dict[int, int]() for name in names if name not in self._uses}
        for name, file, count in self._index.rows(_USES, json.dumps([*unread])):
            unread[name][file] = count
        self._uses |= unread
        return {name: _among(self._uses[name], groups) for name in names}

    @cached_property
    def _private(self) -> set[int]:
        """Python marks a private module by its name, and Rust where it declares the module."""
        rust = {id: path for id, path in self.paths.items() if path.endswith(".rs")}
        declared = {target for file in rust for target in self._imported(file, "private")}
        folders = tuple(f"{self.paths[id].removesuffix('/mod.rs').removesuffix('.rs')}/" for id in declared)
        beneath = {id for id, path in rust.items() if path.startswith(folders)}
        return declared | beneath | {id for id, path in self.paths.items() if file_roles.is_private(path)}

    def _imported(self, file: int, flag: Literal["star", "private"]) -> set[int]:
        """The files that are meant by those of a file's imports that have this flag."""
        rows = self._index.rows("SELECT written FROM imports WHERE file = ?", file)
        imports = (Import._make(each) for (written,) in rows for each in json.loads(written))
        wanted = {(each.module, each.line) for each in imports if getattr(each, flag)}
        edges = self._index.graph.edges[self.paths[file]] if wanted else ()
        paths = targets_of(edge for edge in edges if (edge.module, edge.line) in wanted)
        return {self._ids[path] for path in paths if path in self._ids}

    def _is_public(self, file: int) -> bool:
        return file not in self._auxiliary and file not in self._private

    def _offers(self, file: int, symbol: _Symbol, uses: dict[int, int]) -> bool:
        """Whether a file puts a symbol in its package's interface, as `__init__.py` does by importing it."""
        if symbol.access != Access.PUBLIC:
            return False
        if symbol.name in self._exports.get(file, ()):
            return True
        if file == symbol.file:
            return file in self._entries
        by_name = file in uses and self.paths[file].endswith(("__init__.py", "__init__.pyi"))
        return (by_name and self._is_entry_of(file, symbol.file)) or symbol.file in self._starred(file)

    def _starred(self, file: int) -> set[int]:
        """The files whose public names a file passes on all at once, directly or not."""
        if file not in self._stars:
            found = self._stars[file] = set()
            if "*" in self._exports.get(file, ()):
                for target in self._imported(file, "star"):
                    found |= {target, *self._starred(target)}
        return self._stars[file]

    def _tier(self, symbol: _Symbol, is_reachable: bool) -> _Tier:
        """`is_reachable` says that a private module does not hide it."""
        if symbol.access == Access.TEST or symbol.file in self._auxiliary:
            return _Tier.AUXILIARY
        hidden = not is_reachable and symbol.file in self._private
        return _Tier.PRIVATE if hidden or symbol.access == Access.PRIVATE else _Tier.PUBLIC

    def _use_of(self, symbol: _Symbol, uses: dict[int, int]) -> float:
        """Each file that uses it counts once, and a little more if it does so often."""
        source = tests = 0.0
        for file, count in uses.items():
            weight = min(1 + math.log(count) / 2, _MOST_PER_FILE)
            if file in self._auxiliary:
                tests += weight
            else:
                source += weight * (_OWN_FILE_WEIGHT if file == symbol.file else 1)
        return _use(source, tests)


def _among(uses: dict[int, int], groups: set[frozenset[int]]) -> dict[int, int]:
    """Of a name's uses and a group, either may be huge, so this goes through the smaller."""
    shared = (group.intersection(uses) if len(uses) < len(group) else uses.keys() & group for group in groups)
    return {file: uses[file] for files in shared for file in files}


def _use(by_source: float, by_tests: float) -> float:
    return _UNUSED + by_source + _TEST_WEIGHT * math.sqrt(by_tests)


def _length_weight(lines: int) -> float:
    return math.pow(min(lines, _LONG), 0.25)

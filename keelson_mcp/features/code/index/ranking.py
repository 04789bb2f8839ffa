"""Orders a project's definitions for a newcomer: public before private before tests, the most used first."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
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
# The `+` has SQLite go through a name's mentions, which are usually fewer than the files that can see it.
_USES = """SELECT name, file, uses FROM mentions
    WHERE name IN (SELECT value FROM json_each(?)) AND +file IN (SELECT value FROM json_each(?))"""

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
        self._by_language: dict[str, set[int]] = defaultdict(set)
        for id, _, _, language, _ in rows:
            self._by_language[language].add(id)
        self._modules: dict[str, list[int]] = defaultdict(list)
        for id in sorted(self.paths, key=self._preference):
            self._modules[file_roles.module_of(self.paths[id])].append(id)
        self._members: dict[tuple[str, str], list[_Symbol]] = defaultdict(list)
        self._entries = {
            id: p.removesuffix(basename(p)) for id, p in self.paths.items() if file_roles.is_entry(p)
        }
        """The folder of each entry file."""
        self._stars: dict[int, set[int]] = {}
        self._audiences = {module: self._audience(files) for module, files in self._modules.items()}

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
        declares = path.endswith((".pyi", ".d.ts", ".d.mts", ".d.cts"))
        return file in self._auxiliary, 2 if declares else int(path.endswith("js")), path

    @cached_property
    def _importers(self) -> dict[int, set[int]]:
        dependents = self._index.graph.dependents
        return {
            id: {self._ids[other] for other in dependents.get(path, ())} for id, path in self.paths.items()
        }

    def _audience(self, files: list[int]) -> set[int]:
        """Those that can use a module's names: its files, their importers, and those of a re-exporter.

        In a rib's language imports are not known, so that is every file of the language.
        """
        if language := self._index.rib_language(self.paths[files[0]]):
            return self._by_language[language.id]
        seen, followed, waiting = set(files), set(files), list(files)
        while waiting:
            importers = self._importers[file := waiting.pop()]
            passers = {
                other for other in importers & self._passers if self._may_pass_on(other, file)
            } - followed
            seen |= importers
            followed |= passers
            waiting += passers
        return seen

    @cached_property
    def _passers(self) -> set[int]:
        return self._exports.keys() | self._entries.keys()

    def _may_pass_on(self, importer: int, file: int) -> bool:
        """An entry file does so for its own folder, even if it lists no exports."""
        return importer in self._exports or self._is_entry_of(importer, file)

    def _is_entry_of(self, entry: int, file: int) -> bool:
        return self.paths[file].startswith(self._entries.get(entry, ()))

    def _best_possible(self, module: str) -> _Candidate:
        audience = self._audiences[module]
        tests = len(audience & self._auxiliary)
        tier = _Tier.AUXILIARY if self._auxiliary.issuperset(self._modules[module]) else _Tier.PUBLIC
        most = _use(_MOST_PER_FILE * (len(audience) - tests), _MOST_PER_FILE * tests) * _length_weight(_LONG)
        return _Candidate(
            tier, -most * (1 if audience.isdisjoint(self._passers) else _REEXPORT_WEIGHT), module
        )

    def _outermost(self, module: str) -> list[_Symbol]:
        """Overloads, accessors and twins share a name, and the first stands for all. Members are put by."""
        found: dict[str, _Symbol] = {}
        for file in self._modules[module]:
            for symbol in map(_Symbol._make, self._index.rows(_SYMBOLS, file)):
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
        audience = self._audiences[outer.module]
        uses: dict[str, dict[int, int]] = defaultdict(dict)
        for name, file, count in self._index.rows(
            _USES, json.dumps([symbol.name for symbol in symbols]), json.dumps([*audience])
        ):
            uses[name][file] = count
        in_module = outer.symbol is not None and outer.symbol.kind == "module"
        offering = [file for file in audience & self._passers if self._is_public(file)]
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


def _use(by_source: float, by_tests: float) -> float:
    return _UNUSED + by_source + _TEST_WEIGHT * math.sqrt(by_tests)


def _length_weight(lines: int) -> float:
    return math.pow(min(lines, _LONG), 0.25)

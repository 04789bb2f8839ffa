"""What one call needs from the index: the symbol that it names, and the files in which a name occurs."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from posixpath import dirname
from typing import NamedTuple, TypeVar

from keelson_mcp.code.files.text import head
from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.index import queries
from keelson_mcp.features.code.index.file_roles import shared_scope
from keelson_mcp.features.code.index.index import CodeIndex
from keelson_mcp.features.code.index.indexes import Indexes
from keelson_mcp.features.code.language_servers.server import Place, to_characters, to_column

T = TypeVar("T")

_QUOTED_BYTES = 160
SCRIPTS = ("javascript", "typescript")
_IN_LANGUAGES = "language IN (SELECT value FROM json_each(?))"


@dataclass(frozen=True)
class File:
    path: str
    text: str
    digest: bytes
    spans: list[tuple[int, int, str]]
    """The first line, last line and name of each definition, outer ones first."""

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    def place(self, line: int, characters: int) -> Place:
        return Place(self.path, line, to_column(self.lines[line - 1], characters))

    def around(self, place: Place) -> tuple[str, str]:
        """Its line, before and from the place."""
        line = self.lines[place.line - 1]
        return line[: (at := to_characters(line, place.column))], line[at:]

    def quote(self, line: int) -> str:
        return head(self.lines[line - 1].strip(), _QUOTED_BYTES)

    def enclosing(self, line: int) -> str | None:
        return next((name for first, last, name in reversed(self.spans) if first <= line <= last), None)


class Definition(NamedTuple):
    place: Place
    qualified: str
    kind: str


class Class(NamedTuple):
    path: str
    qualified: str
    line: int
    signature: str


@dataclass(frozen=True)
class Occurrences:
    """Everywhere that one name occurs."""

    definitions: list[Definition]
    uses: list[Place]

    @property
    def paths(self) -> set[str]:
        return {place.path for place in self.uses} | {each.place.path for each in self.definitions}


@dataclass(frozen=True)
class Subject:
    """The symbol that a call is about. It has several definitions if, say, it is overloaded."""

    path: str
    qualified: str
    name: str
    language: str
    source: Json
    """Its `definitions`, for the answer."""
    occurrences: Occurrences
    importers: Collection[str]

    @cached_property
    def definitions(self) -> list[Definition]:
        named = (each for each in self.occurrences.definitions if each.qualified == self.qualified)
        return [each for each in named if shared_scope(each.place.path) == shared_scope(self.path)]

    @property
    def languages(self) -> tuple[str, ...]:
        """Those whose files can use it."""
        return _with_kin(self.language)

    @property
    def is_member(self) -> bool:
        return self.qualified != self.name

    @property
    def is_special(self) -> bool:
        """Whether Python itself looks it up, as it does `__init__`."""
        return self.language == "python" and self.name.startswith("__") and self.name.endswith("__")

    def nearest_first(self, places: Iterable[Place]) -> list[Place]:
        """Its own file, then the files that import it, then its neighbours."""

        def distance(place: Place) -> tuple[bool, bool, bool, Place]:
            path = place.path
            return path != self.path, path not in self.importers, dirname(path) != dirname(self.path), place

        return sorted(places, key=distance)


class Sources:
    """Holds the files that it has read, so that one call sees one version of each."""

    def __init__(self, indexes: Indexes, workspace: Workspace) -> None:
        self._indexes, self.workspace = indexes, workspace
        self.files: dict[str, File] = {}
        self.digests: dict[str, bytes | None] = {}
        """Of the manifests, and of the source files in the subject's language."""
        self.import_roots: set[Path] = set()
        """The folders whose Python packages are imported from outside them."""
        self.classes: list[Class] = []
        """All of Python's, if the subject may be a member of one."""
        self.classes_by_base: dict[str, list[Class]] = {}
        """By each name in their list of bases."""
        self.gaps: Json = {}
        self._languages = "[]"

    async def find(self, name: str, path: str) -> Subject:
        """Call this first."""
        return await self._indexes.ask(self.workspace, lambda index: self._find(index, name, path))

    async def occurrences(self, name: str) -> Occurrences:
        return await self._ask_again(lambda index: self._occurrences(index, name))

    async def texts(self, paths: Collection[str]) -> Mapping[str, str]:
        """Those of the paths that the index has. They are then in `files`."""
        if missing := [path for path in paths if self.digests.get(path) and path not in self.files]:
            await self._ask_again(lambda index: [self._file(index, path) for path in missing])
        return {path: self.files[path].text for path in paths if path in self.files}

    def around(self, place: Place) -> tuple[str, str]:
        return self.files[place.path].around(place)

    async def _ask_again(self, query: Callable[[CodeIndex], T]) -> T:
        def checked(index: CodeIndex) -> T:
            if changed := self._digests(index).items() ^ self.digests.items():
                raise Refusal("file_changing", f"{min(changed)[0]} changed during the call.", "Call again.")
            return query(index)

        return await self._indexes.ask(self.workspace, checked)

    def _find(self, index: CodeIndex, name: str, under: str) -> Subject:
        path, qualified, short = queries.find_symbol(index, name, under)
        [(language,)] = index.rows("SELECT language FROM files WHERE path = ?", path)
        self._languages = json.dumps(_with_kin(language))
        self.files, self.digests, self.gaps = {}, self._digests(index), queries.gaps(index)
        dependents = index.graph.dependents
        if language == "python":
            self.import_roots = set(_import_roots(dependents, self.digests))
            if qualified != short:
                self._read_classes(index)
        source = queries.source_of(index, path, qualified, short)
        occurrences = self._occurrences(index, short)
        return Subject(path, qualified, short, language, source, occurrences, dependents.get(path, ()))

    def _read_classes(self, index: CodeIndex) -> None:
        rows = index.rows(
            """SELECT path, qualified, name_line, signature FROM symbols JOIN files ON id = file
            WHERE kind = 'class' AND language = 'python'"""
        )
        self.classes, self.classes_by_base = list(map(Class._make, rows)), {}
        for each in self.classes:
            for name in re.findall(r"\w+", each.signature.partition("(")[2]):
                self.classes_by_base.setdefault(name, []).append(each)

    def _digests(self, index: CodeIndex) -> dict[str, bytes | None]:
        sql = f"SELECT path, digest FROM files WHERE language IS NULL OR {_IN_LANGUAGES}"
        return dict(index.rows(sql, self._languages))

    def _occurrences(self, index: CodeIndex, name: str) -> Occurrences:
        where, values = f"JOIN files ON id = file WHERE name = ? AND {_IN_LANGUAGES}", (name, self._languages)
        defined = index.rows(
            f"""SELECT path, name_line, name_column, qualified, kind FROM symbols {where}
            ORDER BY path, position""",
            *values,
        )
        used = index.rows(f"SELECT path, places FROM mentions {where} ORDER BY path", *values)
        return Occurrences(
            [Definition(self._file(index, path).place(line, at), *rest) for path, line, at, *rest in defined],
            [self._file(index, path).place(*place) for path, places in used for place in json.loads(places)],
        )

    def _file(self, index: CodeIndex, path: str) -> File:
        if path not in self.files:
            # What `self.x = …` uses, its method uses, and not the attribute.
            spans = index.rows(
                """SELECT first_line, end_line, qualified FROM symbols AS own JOIN files ON id = file
                WHERE path = ? AND NOT (kind = 'variable' AND name != qualified AND EXISTS (
                    SELECT 1 FROM symbols WHERE file = own.file AND kind = 'method'
                    AND position < own.position AND end_line >= own.end_line
                )) ORDER BY position""",
                path,
            )
            self.files[path] = File(path, index.text(path), self.digests[path] or b"", spans)
        return self.files[path]


def _with_kin(language: str) -> tuple[str, ...]:
    return SCRIPTS if language in SCRIPTS else (language,)


def _import_roots(dependents: Mapping[str, Collection[str]], paths: Collection[str]) -> Iterable[Path]:
    importers: dict[str, set[str]] = defaultdict(set)
    for path in filter(dependents.__contains__, paths):
        folder = dirname(path)
        while folder and f"{folder}/__init__.py" in paths:
            folder = dirname(folder)
        importers[folder].update(dependents[path])
    for folder, others in importers.items():
        if folder and not all(other.startswith(f"{folder}/") for other in others):
            yield Path(folder)

"""Asks a language server what the occurrences of a name mean."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from posixpath import dirname
from typing import TypeVar

from keelson_mcp.code.files.listing import INSTALLED
from keelson_mcp.features.code.language_servers.server import Place, to_column
from keelson_mcp.features.code.language_servers.session import Session
from keelson_mcp.features.code.references.sources import Occurrences, Sources, Subject
from keelson_mcp.protocol.errors import RpcError

K = TypeVar("K")
T = TypeVar("T")

_AT_ONCE = 32
_REST_OF_IMPORT = re.compile(r"""[\w$\s{},]*(?:\bfrom\s*["']|=\s*require\()""")
_START_OF_EXPORTS = re.compile(r"\bmodule\.exports\s*=\s*\{[^{}]*\Z")
_LIST_LINES = 100
Meanings = dict[Place, set[Place]]
"""The definitions that each occurrence of a name means. There is none if the server cannot tell."""


@dataclass(frozen=True)
class Resolver:
    session: Session
    sources: Sources
    subject: Subject

    def show(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.session.show(path, self.sources.files[path].text)

    async def references(self, definitions: Collection[Place]) -> set[Place]:
        """Those in the files that the index has."""
        found = await self._references(definitions)
        indexed = (place for place in found if self.sources.digests.get(place.path))
        return {place for place in indexed if not self.has_nearer_twin(place.path, self.subject.path)}

    async def library_with(self, definitions: Collection[Place]) -> str | None:
        """TypeScript counts among a member's references the member of a library that it overrides."""
        found = (place.path for place in await self._references(definitions) if _is_library(place.path))
        return min(found, default=None)

    async def _references(self, definitions: Collection[Place]) -> set[Place]:
        return set().union(*(await ask_each(self.session.server.references, definitions)).values())

    async def meanings(self, occurrences: Occurrences, name: str) -> Meanings:
        self.show(occurrences.paths)
        await self.session.loaded()
        found = await ask_each(self.definitions, occurrences.uses)
        if self.subject.language == "python":  # ty does not read `__all__`.
            quoted = [place for place, meant in found.items() if not meant and self.is_quoted(place)]
            evaluated = await self.evaluate({place.path: [name] for place in quoted})
            found |= {place: evaluated[place.path, name] for place in quoted}
        # A name whose import fails means only that import, and so nothing.
        failed = {p for p, meant in found.items() if not meant or (meant == {p} and self.is_imported(p))}
        return {place: meant - failed for place, meant in found.items()}

    async def definitions(self, place: Place) -> set[Place]:
        try:
            found = await self.session.server.definitions(place)
        except RpcError:  # This is how gopls says that it cannot tell.
            return set()
        found = [each for each in found if not self.has_nearer_twin(place.path, each.path)]
        return {self.at_name(each) for each in found if not self._may_be_a_copy(each.path)}

    def has_nearer_twin(self, user: str, module: str) -> bool:
        """A Python script imports its neighbour, where ty takes the root's module of that name."""
        folder, paths = dirname(user), self.sources.digests
        twin = f"{folder}/{module.removeprefix('src/')}"
        is_script = user.endswith(".py") and f"{folder}/__init__.py" not in paths
        return is_script and twin != module and twin in paths

    async def evaluate(self, snippets: Mapping[str, Sequence[str]]) -> dict[tuple[str, str], set[Place]]:
        """What the last name of each Python snippet would mean, if it stood at the end of its file."""
        ends = {}
        for path, codes in snippets.items():
            file = self.sources.files[path]
            line = len(file.lines)
            for code in codes:
                line, last = line + code.count("\n") + 1, code.rpartition("\n")[2]
                ends[path, code] = Place(path, line, to_column(last, len(last) - 1))
            self.session.propose(path, "\n".join([file.text, *codes, ""]))
        found = await ask_each(self.definitions, ends.values())
        self.show(snippets)
        return {key: found[end] for key, end in ends.items()}

    def at_name(self, place: Place) -> Place:
        """ty places an attribute's definition at the `self` of `self.name`."""
        file = self.sources.files.get(place.path)
        text = file.around(place)[1] if file and place.line <= len(file.lines) else ""
        owner = re.match(rf"[\w.]+\.(?={re.escape(self.subject.name)}\b)", text)
        return place._replace(column=place.column + to_column(text, owner.end())) if owner else place

    def is_quoted(self, place: Place) -> bool:
        return self.sources.around(place)[0].endswith(("'", '"'))

    def is_imported(self, place: Place) -> bool:
        """Whether it is among the names of a JavaScript `import` or `require`."""
        following = self.sources.files[place.path].lines[place.line : place.line + _LIST_LINES]
        return bool(_REST_OF_IMPORT.match("\n".join([self.sources.around(place)[1], *following])))

    def is_exported(self, place: Place) -> bool:
        """Whether it is among the names of `module.exports = { … }`."""
        earlier = self.sources.files[place.path].lines[: place.line - 1][-_LIST_LINES:]
        return bool(_START_OF_EXPORTS.search("\n".join([*earlier, self.sources.around(place)[0]])))

    def _may_be_a_copy(self, path: str) -> bool:
        """The subject may be built into an ignored file, such as `dist/index.d.ts`, or installed."""
        if installed := path.partition("/site-packages/")[2]:
            return f"/{self.subject.path}".endswith(f"/{installed}")
        return not _is_library(path) and path not in self.sources.digests


def _is_library(path: str) -> bool:
    return PurePath(path).is_absolute() or not INSTALLED.isdisjoint(PurePath(path).parts)


async def ask_each(ask: Callable[[K], Awaitable[T]], keys: Collection[K]) -> dict[K, T]:
    """Several requests are under way at once, so that a server with threads can use them."""
    waiting, answers = iter(keys), dict[K, T]()

    async def work() -> None:
        for key in waiting:
            answers[key] = await ask(key)

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(min(_AT_ONCE, len(keys))):
                group.create_task(work())
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return {key: answers[key] for key in keys}

"""Decides which occurrences of a name mean one symbol.

A server's references leave out, in silence, what it cannot type and the files that its config excludes. So it
is also asked what each occurrence means. That finds the second kind, and tells the first from namesakes.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypeVar

from keelson_mcp.features.code.language_servers.server import Place, to_column
from keelson_mcp.features.code.language_servers.session import Session
from keelson_mcp.features.code.references.sources import Occurrences, Sources, Subject
from keelson_mcp.protocol.errors import RpcError

K = TypeVar("K")
T = TypeVar("T")

_AT_ONCE = 32
_INSTALLED = {"node_modules", "site-packages"}
_ALIAS = re.compile(r"\w+\s+as\s+(\w+)")
_REST_OF_IMPORT = re.compile(r"""[\w$\s{},]*(?:\bfrom\s*["']|=\s*require\()""")
_IMPORT_LINES = 100
_RECEIVER = re.compile(r"\.\??[\w$]*")
"""It is matched against the reversed text before a name."""
Meanings = dict[Place, set[Place]]
"""The definitions that each occurrence of a name means. There is none if the server cannot tell."""


@dataclass
class Uses:
    meanings: Meanings
    direct: set[Place]
    unresolved: list[Place] = field(default_factory=list)
    """The likeliest first."""
    overrides: set[Place] = field(default_factory=set)
    """The Python members that override it, that it overrides, and so on. Other servers count these as it."""
    via_overrides: set[Place] = field(default_factory=set)
    overridden_outside: str | None = None
    """The file outside the project whose member it overrides."""


@dataclass(frozen=True)
class UseFinder:
    session: Session
    sources: Sources
    subject: Subject

    async def find(self) -> Uses:
        subject = self.subject
        own = {each.place for each in subject.definitions}
        meanings = await self._meanings(subject.occurrences, subject.name)
        uses = Uses(meanings, await self._uses_of(own, meanings) - own)
        if subject.language == "javascript":  # CommonJS exports a name as a property, as in `{ name }`.
            exported = {place for place in uses.direct if place.path == subject.path}
            uses.direct |= {place for place, meant in meanings.items() if meant & exported}
        if subject.language == "python":
            uses.direct |= await self._through_aliases(uses.direct, own)
            is_member = subject.qualified != subject.name and subject.definitions[0].kind != "class"
            if is_member and not subject.is_special:
                uses.overrides = await self._overrides(own)
                uses.via_overrides = await self._uses_of(uses.overrides, meanings) - uses.direct - own
                uses.overridden_outside = await self._overridden_outside(own | uses.overrides)
        uses.unresolved = self._unresolved(meanings, uses.direct | uses.via_overrides)
        return uses

    def _unresolved(self, meanings: Meanings, ours: set[Place]) -> list[Place]:
        """If `ctx.run` means the subject elsewhere, and `cli.run` a namesake, they probably do here too."""

        def receiver(place: Place) -> str:
            found = _RECEIVER.match(self._text_around(place)[0][:-80:-1])
            return found[0] if found else ""

        votes: Counter[str] = Counter()
        for place in (place for place, meant in meanings.items() if meant):
            votes[receiver(place)] += 1 if place in ours else -1
        left = self.subject.nearest_first(p for p, meant in meanings.items() if not meant and p not in ours)
        return sorted(left, key=lambda place: -max(-1, min(votes[receiver(place)], 1)))

    def show(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.session.show(path, self.sources.files[path].text)

    async def references(self, definitions: Collection[Place]) -> set[Place]:
        found = await ask_each(self.session.server.references, definitions)
        return {
            place for places in found.values() for place in places if self.sources.digests.get(place.path)
        }

    async def _uses_of(self, definitions: set[Place], meanings: Meanings) -> set[Place]:
        meant = {place for place, meant in meanings.items() if meant & definitions}
        return meant | await self.references(definitions)

    async def _meanings(self, occurrences: Occurrences, name: str) -> Meanings:
        self.show(occurrences.paths)
        await self.session.loaded()
        found = await ask_each(self._definitions, occurrences.uses)
        if self.subject.language == "python":
            for place in (place for place, meant in found.items() if not meant and self._is_quoted(place)):
                text = self.sources.files[place.path].text
                found[place] = await self._evaluate(place.path, text, name)  # ty does not read `__all__`.
        # A name whose import fails means only that import, and so nothing.
        failed = {p for p, meant in found.items() if not meant or (meant == {p} and self._is_imported(p))}
        return {place: meant - failed for place, meant in found.items()}

    async def _definitions(self, place: Place) -> set[Place]:
        try:
            found = await self.session.server.definitions(place)
        except RpcError:  # This is how gopls says that it cannot tell.
            return set()
        return {self._at_name(each) for each in found if not self._is_built(each.path)}

    def _at_name(self, place: Place) -> Place:
        """ty places an attribute's definition at the `self` of `self.name`."""
        text = self._text_around(place)[1] if place.path in self.sources.files else ""
        owner = re.match(rf"[\w.]+\.(?={re.escape(self.subject.name)}\b)", text)
        return place._replace(column=place.column + to_column(text, owner.end())) if owner else place

    def _is_built(self, path: str) -> bool:
        """An ignored file of the project, such as `dist/index.d.ts`, may be made from the subject."""
        ours = not PurePath(path).is_absolute() and _INSTALLED.isdisjoint(PurePath(path).parts)
        return ours and path not in self.sources.digests

    def _text_around(self, place: Place) -> tuple[str, str]:
        return self.sources.files[place.path].around(place)

    def _is_quoted(self, place: Place) -> bool:
        return self._text_around(place)[0].endswith(("'", '"'))

    def _is_imported(self, place: Place) -> bool:
        following = self.sources.files[place.path].lines[place.line : place.line + _IMPORT_LINES]
        return bool(_REST_OF_IMPORT.match("\n".join([self._text_around(place)[1], *following])))

    async def _evaluate(self, path: str, text: str, expression: str) -> set[Place]:
        """What the last name of a Python expression would mean, after this text of a file."""
        self.session.propose(path, f"{text}\n{expression}\n")
        end = Place(path, text.count("\n") + 2, to_column(expression, len(expression) - 1))
        found = await self._definitions(end)
        self.show([path])
        return found

    async def _through_aliases(self, direct: set[Place], own: set[Place]) -> set[Place]:
        """The uses of `g`, after `from m import f as g`."""
        await self.sources.texts({place.path for place in direct})
        found = set()
        for alias in {m[1] for place in direct if (m := _ALIAS.match(self._text_around(place)[1]))}:
            if alias != self.subject.name:
                meanings = await self._meanings(await self.sources.occurrences(alias), alias)
                found |= {place for place, meant in meanings.items() if meant & own}
        return found

    async def _overrides(self, own: set[Place]) -> set[Place]:
        members = [each.place for each in self.subject.occurrences.definitions if "." in each.qualified]
        below = await ask_each(self.session.server.implementations, members)
        groups = [{place, *map(self._at_name, others)} for place, others in below.items()]
        family = set(own)
        while more := set().union(*(group for group in groups if group & family)) - family:
            family |= more
        return {place for place in family - own if self.sources.digests.get(place.path)}

    async def _overridden_outside(self, family: set[Place]) -> str | None:
        """With the name gone from its file, a class has only the member that it inherits."""
        name = self.subject.name
        for place, qualified, _ in self.subject.occurrences.definitions:
            if place in family:
                text = re.sub(rf"\b{name}\b", f"{name}_", self.sources.files[place.path].text)
                instance = f"{qualified.rpartition('.')[0]}()"
                for inherited in await self._evaluate(place.path, text, f"{instance}.{name}"):
                    if inherited.path not in self.sources.digests:
                        return "/".join(PurePath(inherited.path).parts[-2:])
        return None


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

"""Which members of Python classes override one another. The other languages' servers count those as one.

ty names only the methods that override a method. It leaves out class attributes, the members of libraries,
and those that meet only in a third class, as a mixin's do. So it is asked what each base gives a class.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references.meanings import Meanings, Resolver, ask_each
from keelson_mcp.features.code.references.sources import Class, Definition, Occurrences

_HEADER_LINES = 50
_DOTTED = re.compile(r"[\w.]*\w")


@dataclass(frozen=True)
class Family:
    """The subject, what it overrides, what overrides those, and so on."""

    members: set[Place] = field(default_factory=set)
    classes: set[Class] = field(default_factory=set)
    """Those that define a member, or inherit one beside another base."""
    library: str | None = None
    """The file outside the project that has one of them."""
    unknown_base: str | None = None
    """A base of those classes that the server cannot find, and so may have another."""

    @property
    def library_file(self) -> str:
        return "/".join((self.library or "").split("/")[-2:])


class Inheritance:
    def __init__(self, resolver: Resolver) -> None:
        self._resolver, self._sources, self._subject = resolver, resolver.sources, resolver.subject
        self._by_path: dict[str, list[Class]] = defaultdict(list)
        for each in self._sources.classes:
            self._by_path[each.path].append(each)

    async def family(self, meanings: Meanings) -> Family:
        name, definitions = self._subject.name, self._subject.occurrences.definitions
        owned = self._owned([*definitions, *self._local_attributes(meanings)])
        members = {each.place for each in self._subject.definitions}
        if name.startswith("__") or not any(members & places for places in owned.values()):
            return Family()
        chains = [self._with_local_bases(owner) for owner in owned]
        inherited = await self._inherited(set().union(*chains), name)
        below = await ask_each(self._resolver.session.server.implementations, set().union(*owned.values()))
        # For an attribute whose value is a class, it names that class and its subclasses too.
        named = {*meanings, *(each.place for each in definitions)}
        groups = [
            {place, *named.intersection(map(self._resolver.at_name, each))} for place, each in below.items()
        ]
        for chain in chains:
            groups.append({place for each in chain for place in (*owned.get(each, ()), *inherited[each])})
        while True:
            members = _joined(members, groups)
            owners = {owner for owner, places in owned.items() if places & members}
            if not (mixing := self._with_several_bases(owners) - inherited.keys()):
                break
            inherited |= await self._inherited(mixing, name)
            groups += [inherited[each] for each in mixing]
        classes = owners | {each for each, places in inherited.items() if places & members}
        ours = self._indexed(members)
        library = min((place.path for place in members - ours), default=None)
        return Family(ours, classes, library, await self._unknown_base(classes))

    async def clashes(self, family: Family, taken: Occurrences, new_name: str) -> set[Class]:
        """The classes in which another `new_name` would override the family, or be overridden by it."""
        if not family.members:
            return set()
        above = await self._inherited(family.classes, new_name)
        below = await self._inherited(self._owned(taken.definitions), self._subject.name)
        return {each for each in above if above[each]} | {
            each for each in below if below[each] & family.members
        }

    def _indexed(self, places: Iterable[Place]) -> set[Place]:
        return {place for place in places if self._sources.digests.get(place.path)}

    def _owned(self, definitions: Iterable[Definition]) -> dict[Class, set[Place]]:
        by_owner = defaultdict(set)
        for place, qualified, _ in definitions:
            by_owner[place.path, qualified.rpartition(".")[0]].add(place)
        return {each: by_owner[each[:2]] for each in self._sources.classes if each[:2] in by_owner}

    def _local_attributes(self, meanings: Meanings) -> Iterator[Definition]:
        """Those of the classes inside functions, which the index takes for uses."""
        for place in (place for place, meant in meanings.items() if place in meant):
            scope = self._sources.files[place.path].enclosing(place.line) or ""
            if (before := self._sources.around(place)[0].strip()) in ("", "self."):
                owner = scope.rpartition(".")[0] if before else scope
                yield Definition(place, f"{owner}.{self._subject.name}", "variable")

    def _with_local_bases(self, of: Class) -> set[Class]:
        """A class and its ancestors in the same function, whose names mean nothing outside it."""
        if not (scope := of.qualified.rpartition(".")[0]):
            return {of}
        bases = {f"{scope}.{base}" for base in self._bases(of)}
        earlier = (each for each in self._by_path[of.path] if each.line < of.line)
        return {of}.union(*(self._with_local_bases(each) for each in earlier if each.qualified in bases))

    def _with_several_bases(self, owners: Iterable[Class]) -> set[Class]:
        """Such classes, if by the names of their bases they may descend from one of the owners."""
        found, waiting = set(), list(owners)
        while waiting:
            for each in self._sources.classes_by_base.get(waiting.pop().qualified.rpartition(".")[2], ()):
                if each not in found:
                    found.add(each)
                    waiting.append(each)
        return {each for each in found if "," in each.signature}

    async def _inherited(self, classes: Collection[Class], name: str) -> dict[Class, set[Place]]:
        """The member of that name that each base would give a class."""
        await self._sources.texts({each.path for each in classes})
        return await self._evaluate(
            {
                each: [f"class _({base}):\n def _(self): self.{name}" for base in self._bases(each)]
                for each in classes
            }
        )

    async def _unknown_base(self, classes: Collection[Class]) -> str | None:
        names: dict[str, list[str]] = defaultdict(list)
        for each in classes:
            names[each.path] += [name[0] for base in self._bases(each) if (name := _DOTTED.match(base))]
        local = {
            (path, name)
            for path in names
            for each in self._by_path[path]
            for name in (each.qualified, each.qualified.rpartition(".")[2])
        }
        unknown = (
            name
            for (path, name), meant in (await self._resolver.evaluate(names)).items()
            if (path, name) not in local and all(place.path == path for place in meant)
        )
        return min(unknown, default=None)

    async def _evaluate(self, snippets: dict[Class, list[str]]) -> dict[Class, set[Place]]:
        by_path = defaultdict(set)
        for each, codes in snippets.items():
            by_path[each.path].update(codes)
        found = await self._resolver.evaluate({path: [*codes] for path, codes in by_path.items() if codes})
        return {
            each: {place for code in codes for place in found[each.path, code]}
            for each, codes in snippets.items()
        }

    def _bases(self, of: Class) -> list[str]:
        lines = self._sources.files[of.path].lines[of.line - 1 : of.line + _HEADER_LINES]
        arguments = map(str.strip, _arguments(" ".join(line.partition("#")[0] for line in lines)))
        return [each for each in arguments if each and not re.match(r"\*|\w+\s*=", each)]


def _arguments(header: str) -> Iterator[str]:
    """What stands between the parentheses of `class A[T](B[T, int], metaclass=M):`."""
    depth, start = 0, None
    for found in re.finditer(r"[][(){},:]", header):
        mark = found[0]
        if depth == 0 and mark == ":":
            return
        if depth == 0 and mark == "(":
            start = found.end()
        elif depth == 1 and start and mark in ",)":
            yield header[start : found.start()]
            start = found.end()
        depth += (mark in "[({") - (mark in "])}")


def _joined(members: set[Place], groups: Collection[set[Place]]) -> set[Place]:
    while more := set().union(*(group for group in groups if not group.isdisjoint(members))) - members:
        members = members | more
    return members

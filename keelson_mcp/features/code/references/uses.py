"""Decides which occurrences of a name mean one symbol.

A server's references leave out, in silence, what it cannot type and the files that its config excludes. So it
is also asked what each occurrence means. That finds the second kind, and tells the first from namesakes.
"""

import re
from collections import Counter
from dataclasses import dataclass

from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references import text_search
from keelson_mcp.features.code.references.inheritance import Family, Inheritance
from keelson_mcp.features.code.references.meanings import Meanings, Resolver
from keelson_mcp.features.code.references.sources import SCRIPTS

_ALIAS = re.compile(r"\w+\s+as\s+(?!(?:[iuf]\d+|[iu]size|char)\b)(\w+)")
"""As in `import f as g`, and unlike Rust's cast `N as u8`."""
_DEFAULT_EXPORT = re.compile(r"\bexport\s+default\b|\bas\s+default\b|\b(module\.exports|export)\s*=")
_FIXTURE = re.compile(r"^\s*@[\w.]*\bfixture\b", re.MULTILINE)
_RECEIVER = re.compile(r"\.\??[\w$]*")
"""It is matched against the reversed text before a name."""


@dataclass(frozen=True)
class Uses:
    meanings: Meanings
    direct: set[Place]
    family: Family
    via_overrides: set[Place]
    unresolved: list[Place]
    """The likeliest first."""


async def find_uses(resolver: Resolver) -> Uses:
    subject, sources = resolver.subject, resolver.sources
    own = {each.place for each in subject.definitions}
    if subject.language in SCRIPTS and _DEFAULT_EXPORT.search(sources.files[subject.path].text):
        resolver.show(await sources.texts(subject.importers))  # Each gives it a name of its own.
    meanings = await resolver.meanings(subject.occurrences, subject.name)
    direct = (_meaning(own, meanings) | await resolver.references(own)) - own
    if subject.language == "javascript":  # CommonJS exports a name as a property, as in `{ name }`.
        direct |= _meaning({place for place in direct if place.path == subject.path}, meanings)
    if subject.language in ("python", "rust"):
        direct |= await _through_aliases(resolver, direct, own)
    family = await _family(resolver, own, meanings)
    # A subclass that assigns `self.name` overrides nothing: it is the same attribute of the same object.
    assigned = {place for place in family.members if sources.around(place)[0].endswith("self.")}
    direct |= (assigned | _meaning(assigned, meanings)) - own
    via_overrides = (family.members | _meaning(family.members, meanings)) - direct - own
    ours = own | direct | via_overrides
    unresolved = _unresolved(resolver, meanings, ours)
    unresolved += subject.nearest_first(await text_search.find(sources, subject) - ours - meanings.keys())
    return Uses(meanings, direct, family, via_overrides, unresolved)


def caveats(resolver: Resolver, uses: Uses) -> list[str]:
    """Sentences on the uses that no list can have."""
    family, warning = uses.family, resolver.session.server.warning
    sentences = []
    if family.library:
        sentences.append(f"It overrides a member in {family.library_file}, so that library may call it.")
    elif family.unknown_base:
        sentences.append(f"The base class {family.unknown_base} cannot be found, and may use this name too.")
    if warning:
        sentences.append(f"The server warns: {warning}")
    return sentences


async def _family(resolver: Resolver, own: set[Place], meanings: Meanings) -> Family:
    subject = resolver.subject
    if subject.language == "python":
        return await Inheritance(resolver).family(meanings)
    if subject.language in SCRIPTS and subject.qualified != subject.name:
        return Family(library=await resolver.library_with(own))
    return Family()


def _meaning(definitions: set[Place], meanings: Meanings) -> set[Place]:
    return {place for place, meant in meanings.items() if meant & definitions}


async def _through_aliases(resolver: Resolver, direct: set[Place], own: set[Place]) -> set[Place]:
    """The uses of `g`, after `from m import f as g`."""
    sources, seen, found = resolver.sources, {resolver.subject.name}, set(direct)
    await sources.texts({place.path for place in direct})
    while aliases := {m[1] for place in found if (m := _ALIAS.match(sources.around(place)[1]))} - seen:
        seen |= aliases
        for alias in aliases:
            found |= _meaning(own, await resolver.meanings(await sources.occurrences(alias), alias))
    return found


def _unresolved(resolver: Resolver, meanings: Meanings, ours: set[Place]) -> list[Place]:
    """If `ctx.run` means the subject elsewhere, and `cli.run` a namesake, they probably do here too."""

    def receiver(place: Place) -> str:
        found = _RECEIVER.match(resolver.sources.around(place)[0][:-80:-1])
        return found[0] if found else ""

    votes: Counter[str] = Counter()
    for place in (place for place, meant in meanings.items() if meant):
        votes[receiver(place)] += 1 if place in ours else -1
    unknown = {place for place, meant in meanings.items() if not meant}
    if _is_fixture(resolver):
        unknown |= {place for place in meanings if not receiver(place)}
    left = resolver.subject.nearest_first(unknown - ours)
    return sorted(left, key=lambda place: -max(-1, min(votes[receiver(place)], 1)))


def _is_fixture(resolver: Resolver) -> bool:
    """pytest passes a fixture to the parameters of its name, which a server takes for namesakes."""
    subject = resolver.subject
    file, line = resolver.sources.files[subject.path], subject.definitions[0].place.line
    first = min((first for first, _, name in file.spans if name == subject.qualified), default=line)
    return subject.language == "python" and bool(_FIXTURE.search("\n".join(file.lines[first - 1 : line])))

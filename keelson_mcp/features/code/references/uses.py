"""Decides which occurrences of a name mean one symbol.

A server's references leave out, in silence, what it cannot type and the files that its config excludes. So it
is also asked what each occurrence means. That finds the second kind, and tells the first from namesakes.
"""

import re
from dataclasses import dataclass

from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references.inheritance import Family, Inheritance
from keelson_mcp.features.code.references.meanings import Meanings, Resolver
from keelson_mcp.features.code.references.sources import SCRIPTS
from keelson_mcp.features.code.references.unresolved import Unresolved, find_unresolved

_ALIAS = re.compile(r"\w+\s+as\s+(?!(?:[iuf]\d+|[iu]size|char)\b)(\w+)")
"""As in `import f as g`, and unlike Rust's cast `N as u8`."""
_DEFAULT_EXPORT = re.compile(r"\bexport\s+default\b|\bas\s+default\b|\b(module\.exports|export)\s*=")


@dataclass(frozen=True)
class Uses:
    meanings: Meanings
    direct: set[Place]
    family: Family
    via_overrides: set[Place]
    unresolved: Unresolved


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
    unresolved = await find_unresolved(resolver, meanings, own | direct | via_overrides)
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
    if subject.language in SCRIPTS and subject.is_member:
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

"""The occurrences of a name that a language server cannot place, and which of them are likely uses."""

import re
from collections import Counter
from typing import NamedTuple

from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references import text_search
from keelson_mcp.features.code.references.meanings import Meanings, Resolver

_FIXTURE = re.compile(r"^\s*@[\w.]*\bfixture\b", re.MULTILINE)
_RECEIVER = re.compile(r"(\.\??|::)[\w$]*")
"""It is matched against the reversed text before a name."""
_KEYWORD = re.compile(r"[\w$]+=(?!=)")
_NAMES_CODE = re.compile(r"[.:]$|attr\b|\bpatch\b|__slots__")
"""What stands before a string's last name, if the string is looked up as code."""


class Unresolved(NamedTuple):
    likely: list[Place]
    """Nothing else is known by that name, or the same receiver means the subject elsewhere."""
    others: list[Place]


async def find_unresolved(resolver: Resolver, meanings: Meanings, ours: set[Place]) -> Unresolved:
    """`ours` are the subject's definitions and its known uses."""
    subject, sources = resolver.subject, resolver.sources

    def receiver(place: Place) -> str:
        found = _RECEIVER.match(sources.around(place)[0][:-80:-1])
        return found[0] if found else ""

    # If `ctx.run` means the subject elsewhere, and `cli.run` a namesake, they probably do here too.
    votes: Counter[str] = Counter()
    is_unique = all(each.place in ours for each in subject.occurrences.definitions)
    for place in (place for place, meant in meanings.items() if meant):
        votes[receiver(place)] += 1 if place in ours else -1
        is_unique &= place in ours or not receiver(place)

    def is_likely(place: Place) -> bool:
        if not receiver(place) and (subject.is_member or _KEYWORD.match(sources.around(place)[1])):
            return False
        return is_unique or votes[receiver(place)] > 0

    unknown = {place for place, meant in meanings.items() if not meant} - ours
    in_text = await text_search.find(sources, subject) - ours - meanings.keys()
    likely = set(filter(is_likely, unknown))
    if _is_fixture(resolver):
        likely |= {place for place in meanings if not receiver(place)} - ours
    if is_unique:
        likely |= {
            p for p in in_text if p.path not in sources.digests or _NAMES_CODE.search(sources.around(p)[0])
        }
    others = sorted(subject.nearest_first(unknown - likely), key=lambda place: votes[receiver(place)] < 0)
    return Unresolved(subject.nearest_first(likely), others + subject.nearest_first(in_text - likely))


def _is_fixture(resolver: Resolver) -> bool:
    """pytest passes a fixture to the parameters of its name, which a server takes for namesakes."""
    subject = resolver.subject
    file, line = resolver.sources.files[subject.path], subject.definitions[0].place.line
    first = min((first for first, _, name in file.spans if name == subject.qualified), default=line)
    return subject.language == "python" and bool(_FIXTURE.search("\n".join(file.lines[first - 1 : line])))

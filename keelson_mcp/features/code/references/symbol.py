"""The answer of `mcp__code__symbol`: a definition's source, and one page of its uses."""

from collections import Counter
from collections.abc import Iterable, Mapping

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references import text_search
from keelson_mcp.features.code.references.lookup import Lookup
from keelson_mcp.features.code.references.meanings import Resolver
from keelson_mcp.features.code.references.sources import Sources
from keelson_mcp.features.code.references.uses import Uses, caveats, find_uses

PAGE = 50
_FEW_UNRESOLVED = 10
"""On a page that has surer uses, which hundreds of namesakes would otherwise bury."""


async def answer(lookup: Lookup, offset: int) -> Json:
    subject, sources = lookup.subject, lookup.sources
    try:
        async with lookup.resolver() as resolver:
            uses = await find_uses(resolver)
    except Refusal as refusal:
        if refusal.code == "file_changing":
            raise
        lists: Mapping[str, Iterable[Place]] = {
            "callers": subject.nearest_first(subject.occurrences.uses),
            "unresolved": subject.nearest_first(await text_search.find(sources, subject)),
        }
        basis = f"Callers are matched by name: some may mean a namesake, and aliases are missed. {refusal}"
    else:
        lists = {
            "callers": subject.nearest_first(uses.direct),
            "via_overrides": subject.nearest_first(uses.via_overrides),
            "unresolved": [*uses.unresolved.likely, *uses.unresolved.others],
        }
        basis = _basis(resolver, uses)
    if subject.is_special:
        basis += " Python also uses this name without spelling it: see the uses of its class."
    found = {"name": subject.qualified, "path": subject.path} | ({} if offset else subject.source)
    return found | await _page(sources, lists, offset) | {"basis": basis} | sources.gaps


def _basis(resolver: Resolver, uses: Uses) -> str:
    sentences = [f"Callers are resolved by the language server {resolver.session.server.title}."]
    if any(uses.unresolved):
        sentences.append("It could not tell whether those in `unresolved` mean this symbol or a namesake.")
    return " ".join(sentences + caveats(resolver, uses))


async def _page(sources: Sources, lists: Mapping[str, Iterable[Place]], offset: int) -> Json:
    """The lists are paged as one. A line is listed once, in the first list that has it."""
    lines: dict[tuple[str, int], str] = {}
    for key, places in lists.items():
        for place in places:
            lines.setdefault((place.path, place.line), key)
    rest = list(lines.items())[offset:]
    surer = sum(key != "unresolved" for _, key in rest)
    size = min(PAGE, surer + _FEW_UNRESOLVED) if surer or not offset else PAGE
    await sources.texts({path for (path, _), _ in rest[:size]})
    page: Json = {"callers": []}
    for (path, line), key in rest[:size]:
        file = sources.files[path]
        page.setdefault(key, []).append(
            {"path": path, "line": line, "in": file.enclosing(line), "text": file.quote(line)}
        )
    more = Counter(f"more_{key}" for _, key in rest[size:])
    return page | more | ({"next_offset": offset + size} if more else {})

"""Has a language server check a rename before any file changes."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place, Problem, TextEdit
from keelson_mcp.features.code.references import text_edits
from keelson_mcp.features.code.references.inheritance import Inheritance
from keelson_mcp.features.code.references.meanings import Resolver, ask_each
from keelson_mcp.features.code.references.sources import Occurrences, Sources
from keelson_mcp.features.code.references.uses import Uses
from keelson_mcp.protocol.errors import RpcError

_SHOWN = 30
_MOST_IMPORTERS = 200
NOTHING_CHANGED = "No file is changed."


async def check_free(
    resolver: Resolver, uses: Uses, definitions: set[Place], taken: Occurrences, new_name: str
) -> None:
    subject = resolver.subject
    wanted = {
        (place.path, qualified.removesuffix(subject.name) + new_name)
        for place, qualified, _ in subject.occurrences.definitions
        if place in definitions
    }
    if twins := {each.place[:2] for each in taken.definitions if (each.place.path, each.qualified) in wanted}:
        raise _conflict(resolver.sources, f"{new_name} is defined already", twins)
    if classes := await Inheritance(resolver).clashes(uses.family, taken, new_name):
        what = f"These classes have another {new_name}, and one would override the other"
        raise _conflict(resolver.sources, what, {(each.path, each.line) for each in classes})


async def verify(
    resolver: Resolver,
    uses: Uses,
    definitions: set[Place],
    edits: Mapping[str, Sequence[TextEdit]],
    taken: Occurrences,
    new_name: str,
) -> None:
    """Afterwards the same lines must use the symbol, and no file that it concerns may have a new error."""
    session, sources, subject = resolver.session, resolver.sources, resolver.subject
    # A member can matter where it is not named, as in `Pick<Options, Keys>` or a match with a protocol.
    importers = sorted(subject.importers)[:_MOST_IMPORTERS] if subject.is_member else []
    paths = sorted({*edits, *subject.occurrences.paths, *taken.paths, *await sources.texts(importers)})
    resolver.show(paths)
    # A server's references leave out the files that its config excludes, so each name is asked about too.
    renamed = [edit.start for each in edits.values() for edit in each if edit.text == new_name]
    lines = {place[:2] for place in (*definitions, *renamed)}
    names = [*(place for place in renamed if place in uses.meanings), *taken.uses]

    async def lines_using(moved: Callable[[Place], Place]) -> Counter[tuple[str, int]]:
        meanings = await ask_each(resolver.definitions, list(map(moved, names)))
        using = {place for place, meant in meanings.items() if any(each[:2] in lines for each in meant)}
        if taken.paths:
            using |= await resolver.references(list(map(moved, definitions)))
        return Counter(place[:2] for place in using)

    async def errors_in(path: str) -> list[Problem]:
        try:
            return await session.server.errors(path)
        except RpcError as error:  # As gopls does for a file that a build tag leaves out.
            return [Problem(1, "declined", error.message)]

    before, errors = await lines_using(lambda place: place), await ask_each(errors_in, paths)
    for path, each in edits.items():
        session.propose(path, "\n".join(text_edits.applied(sources.files[path].lines, each)))
    after = await lines_using(lambda place: text_edits.moved(place, edits.get(place.path, ())))
    added = _added(sources, errors, await ask_each(errors_in, paths))
    changed = {*(before - after), *(after - before)}
    if changed and (taken.paths or not added):
        await sources.texts({path for path, _ in changed})
        raise _conflict(sources, f"The name {new_name} would change what these lines mean", changed)
    if added:
        message = f"{session.server.title} finds new errors after the rename:{listed(added)}"
        raise Refusal("rename_breaks_code", message, NOTHING_CHANGED)


def _added(
    sources: Sources, before: Mapping[str, list[Problem]], after: Mapping[str, list[Problem]]
) -> list[str]:
    added = []
    for path, problems in after.items():
        known = Counter((each.line, each.code) for each in before[path])
        for line, code, message in problems:
            known[line, code] -= 1
            if known[line, code] < 0:
                first_line = message.partition("\n")[0][:200]
                added.append(f"{path}:{line}: {servers_words(sources, first_line)}")
    return added


def servers_words(sources: Sources, message: str) -> str:
    """A server reads the files that the policy withholds, and its messages quote their types and values."""
    is_safe = not sources.gaps.get("withheld_by_policy")
    return message if is_safe else "(not shown, since the policy withholds files)"


def _conflict(sources: Sources, what: str, lines: set[tuple[str, int]]) -> Refusal:
    message = f"{what}:{listed(quoted(sources, sorted(lines)))}"
    return Refusal("name_conflict", message, f"{NOTHING_CHANGED} Choose another name.")


def quoted(sources: Sources, lines: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{path}:{line}: {sources.files[path].quote(line)}" for path, line in lines]


def listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return "".join(f"\n  {item}" for item in [*items[:_SHOWN], *more])

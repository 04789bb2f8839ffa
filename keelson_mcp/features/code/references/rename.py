"""Works out a rename with a language server, and has the server check the result before any file changes."""

import asyncio
import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place, Problem, TextEdit, to_column
from keelson_mcp.features.code.references import text_edits
from keelson_mcp.features.code.references.inheritance import Inheritance
from keelson_mcp.features.code.references.lookup import Lookup
from keelson_mcp.features.code.references.meanings import Resolver, ask_each
from keelson_mcp.features.code.references.sources import SCRIPTS, Occurrences, Sources, Subject
from keelson_mcp.features.code.references.uses import Uses, caveats, find_uses
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.system.plural import count

_SHOWN = 20
_NOTHING_CHANGED = "No file is changed."


@dataclass(frozen=True)
class Renaming:
    edits: list[Json]
    """For `mcp__code__edit`."""
    note: str
    """What it rests on, and what it leaves."""


async def plan(lookup: Lookup, new_name: str) -> Renaming:
    subject, sources = lookup.subject, lookup.sources
    _check_names(subject, new_name)
    async with lookup.resolver() as resolver:
        uses = await find_uses(resolver)
        if uses.family.library:
            raise _cannot(subject, f"it overrides a member in {uses.family.library_file}.")
        definitions = {each.place for each in subject.definitions} | uses.family.members
        taken = await sources.occurrences(new_name)
        await _check_free(resolver, uses, definitions, taken, new_name)
        try:
            edits = await _edits(resolver, uses, definitions, new_name)
        except RpcError as error:
            said = f"{resolver.session.server.title} says: {error.message.strip()[:400]}"
            raise _cannot(subject, said) from None
        by_path = await _by_path(sources, subject, edits)
        await _verify(resolver, uses, definitions, by_path, taken, new_name)
        note = _note(resolver, uses, edits, new_name)
    return Renaming(await asyncio.to_thread(text_edits.for_the_editor, sources.files, by_path), note)


def _check_names(subject: Subject, new_name: str) -> None:
    is_script = subject.language in SCRIPTS
    if not (new_name.removeprefix("#").replace("$", "_") if is_script else new_name).isidentifier():
        raise Refusal("bad_arguments", f"{new_name!r} is not an identifier.", "Give only the last name.")
    if new_name == subject.name:
        raise Refusal("no_change", f"It is called {new_name} already.")
    if subject.is_special:
        raise _cannot(subject, "Python itself looks up such names.")


def _cannot(subject: Subject, why: str) -> Refusal:
    return Refusal("cannot_rename", f"{subject.qualified} cannot be renamed: {why}", _NOTHING_CHANGED)


async def _check_free(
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


async def _edits(resolver: Resolver, uses: Uses, definitions: set[Place], new_name: str) -> list[TextEdit]:
    """The server's edits for each definition, and then for each use of one that those leave out.

    ty leaves out `super().name` and `__all__`. TypeScript stops at a re-export or a `require`, by giving it
    an alias. rust-analyzer does not see the twin of a definition that `cfg` turns off.
    """
    server, sources, subject = resolver.session.server, resolver.sources, resolver.subject
    old, edits = subject.name, dict[Place, TextEdit]()

    def replace_at(place: Place) -> None:
        end = place._replace(column=place.column + to_column(old, len(old)))
        edits.setdefault(place, TextEdit(place, end, new_name))

    def is_alias(edit: TextEdit) -> bool:
        if edit.text in (f"{old}: {new_name}", f"{new_name}: {old}") and edit.start in uses.meanings:
            return resolver.is_imported(edit.start) or resolver.is_exported(edit.start)
        return edit.text in (f"{old} as {new_name}", f"{new_name} as {old}")

    async def rename_at(place: Place) -> None:
        for edit in await server.rename(place, new_name):
            edits.setdefault(edit.start, edit._replace(text=new_name) if is_alias(edit) else edit)

    seen = definitions
    if subject.language == "rust":
        seen = {place for place in definitions if await resolver.references([place])} or definitions
    for place in sorted(seen):
        if place not in edits:
            await rename_at(place)
        if place not in edits:
            raise RpcError(0, f"there is nothing to rename at {place.path}:{place.line}.")
    for place in (definitions - seen) | await _go_implementations(resolver, definitions):
        replace_at(place)
    renamed = {place for place, edit in edits.items() if edit.text == new_name}
    namesakes = {*uses.meanings, *(each.place for each in subject.occurrences.definitions)} - renamed
    for place, meant in uses.meanings.items():
        others = (each for each in meant - {place} if each in namesakes or each.path not in sources.files)
        if place not in edits and meant & renamed and not any(others):
            if subject.language not in ("python", "go"):  # Those have no shorthand, such as `{ name }`.
                await rename_at(place)
            replace_at(place)
    return sorted(edits.values())


async def _go_implementations(resolver: Resolver, definitions: set[Place]) -> set[Place]:
    """Of an interface's method. gopls leaves out those that meet the interface only in another package."""
    found: set[Place] = set()
    for place in definitions if resolver.subject.language == "go" else ():
        if not resolver.sources.around(place)[0].startswith("func"):
            with contextlib.suppress(RpcError):  # It is no method.
                found.update(await resolver.session.server.implementations(place))
    return found & {each.place for each in resolver.subject.occurrences.definitions if "." in each.qualified}


async def _by_path(
    sources: Sources, subject: Subject, edits: Iterable[TextEdit]
) -> dict[str, list[TextEdit]]:
    by_path = defaultdict(list)
    for edit in edits:
        by_path[edit.start.path].append(edit)
    if unread := sorted(by_path.keys() - await sources.texts(by_path)):
        if sources.workspace.withholds(unread[0]):
            raise Refusal("denied", "The rename would change a file that the policy withholds.")
        raise _cannot(subject, f"it would change {unread[0]}, which is not in the index.")
    return by_path


async def _verify(
    resolver: Resolver,
    uses: Uses,
    definitions: set[Place],
    edits: Mapping[str, Sequence[TextEdit]],
    taken: Occurrences,
    new_name: str,
) -> None:
    """Afterwards the same lines must use the symbol, and no file with either name may have a new error."""
    session, sources = resolver.session, resolver.sources
    paths = sorted({*edits, *resolver.subject.occurrences.paths, *taken.paths})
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
    added = _added(errors, await ask_each(errors_in, paths))
    changed = {*(before - after), *(after - before)}
    if changed and (taken.paths or not added):
        await sources.texts({path for path, _ in changed})
        raise _conflict(sources, f"The name {new_name} would change what these lines mean", changed)
    if added:
        message = f"{session.server.title} finds new errors after the rename:{_listed(added)}"
        raise Refusal("rename_breaks_code", message, _NOTHING_CHANGED)


def _added(before: Mapping[str, list[Problem]], after: Mapping[str, list[Problem]]) -> list[str]:
    added = []
    for path, problems in after.items():
        known = Counter((each.line, each.code) for each in before[path])
        for line, code, message in problems:
            known[line, code] -= 1
            if known[line, code] < 0:
                added.append(f"{path}:{line}: {message.partition(chr(10))[0][:200]}")
    return added


def _conflict(sources: Sources, what: str, lines: set[tuple[str, int]]) -> Refusal:
    message = f"{what}:{_listed(_quoted(sources, sorted(lines)))}"
    return Refusal("name_conflict", message, f"{_NOTHING_CHANGED} Choose another name.")


def _note(resolver: Resolver, uses: Uses, edits: list[TextEdit], new_name: str) -> str:
    subject, sources, title = resolver.subject, resolver.sources, resolver.session.server.title
    places, files = count(len(edits), "place"), count(len({edit.start.path for edit in edits}), "file")
    sentences = [
        f"Renamed {subject.qualified} at {places} in {files}, by the language server {title}.",
        "Other strings, comments and documents keep the old name.",
        *caveats(resolver, uses),
    ]
    if withheld := sources.gaps.get("withheld_by_policy"):
        sentences.append(f"The policy withholds {count(withheld, 'file')}, which may use it too.")
    note, renamed = " ".join(sentences), {edit.start for edit in edits}
    # A use is left too if it may also mean another definition, as on a union.
    plain = {edit.start for edit in edits if edit.text == new_name}
    shared = (place for place, meant in uses.meanings.items() if meant & plain)
    if lines := dict.fromkeys(place[:2] for place in (*shared, *uses.unresolved) if place not in renamed):
        note += f"\nIt cannot tell what {subject.name} means on these lines, and left them. Check each:"
        note += _listed(_quoted(sources, lines))
    return note


def _quoted(sources: Sources, lines: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{path}:{line}: {sources.files[path].quote(line)}" for path, line in lines]


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return "".join(f"\n  {item}" for item in [*items[:_SHOWN], *more])

"""Works out a rename with a language server, and has the server check the result before any file changes."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place, TextEdit, to_column
from keelson_mcp.features.code.references import text_edits
from keelson_mcp.features.code.references.lookup import Lookup
from keelson_mcp.features.code.references.sources import SCRIPTS, Sources, Subject
from keelson_mcp.features.code.references.uses import UseFinder, Uses, ask_each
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
    async with lookup.finder() as finder:
        uses, title = await finder.find(), finder.session.server.title
        if uses.overridden_outside:
            raise _cannot(subject, f"it overrides a member in {uses.overridden_outside}.")
        definitions = {each.place for each in subject.definitions} | uses.overrides
        try:
            edits = await _edits(finder, uses, definitions, new_name)
        except RpcError as error:
            raise _cannot(subject, f"{title} says: {error.message.strip()[:400]}") from None
        by_path = await _by_path(sources, subject, edits)
        await _verify(finder, definitions, by_path, new_name)
        note = _note(sources, subject, title, edits, uses.unresolved)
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


async def _edits(finder: UseFinder, uses: Uses, definitions: set[Place], new_name: str) -> list[TextEdit]:
    """The server's edits for each definition, and then for each use of one that those leave out.

    ty leaves out `super().name` and `__all__`. TypeScript stops at a re-export, by giving it an alias.
    """
    server, old = finder.session.server, finder.subject.name
    aliases = (f"{old} as {new_name}", f"{new_name} as {old}")
    edits: dict[Place, TextEdit] = {}

    async def rename_at(place: Place) -> None:
        for edit in await server.rename(place, new_name):
            edits.setdefault(edit.start, edit._replace(text=new_name) if edit.text in aliases else edit)

    for place in sorted(definitions):
        if place not in edits:
            await rename_at(place)
        if place not in edits:
            raise RpcError(0, f"there is nothing to rename at {place.path}:{place.line}.")
    renamed = {place for place, edit in edits.items() if edit.text == new_name}
    for place, meant in uses.meanings.items():
        if place not in edits and meant & definitions and meant <= renamed:
            if finder.subject.language != "python":
                await rename_at(place)
            end = place._replace(column=place.column + to_column(old, len(old)))
            edits.setdefault(place, TextEdit(place, end, new_name))
    return sorted(edits.values())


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
    finder: UseFinder, definitions: set[Place], edits: Mapping[str, Sequence[TextEdit]], new_name: str
) -> None:
    """Afterwards the same lines must use the symbol, and no file with either name may have a new error."""
    subject, session, files = finder.subject, finder.session, finder.sources.files
    taken = await finder.sources.occurrences(new_name)
    wanted = {
        (place.path, qualified.removesuffix(subject.name) + new_name)
        for place, qualified, _ in subject.occurrences.definitions
        if place in definitions
    }
    if twins := [each.place for each in taken.definitions if (each.place.path, each.qualified) in wanted]:
        raise _conflict(finder, f"{new_name} is defined already", {(p.path, p.line) for p in twins})
    paths = sorted({*edits, *subject.occurrences.paths, *taken.paths})
    finder.show(paths)

    async def lines_using(places: set[Place]) -> Counter[tuple[str, int]]:
        return Counter(place[:2] for place in (await finder.references(places) if taken.paths else ()))

    lines, errors = await lines_using(definitions), await ask_each(session.server.errors, paths)
    for path, each in edits.items():
        session.propose(path, "\n".join(text_edits.applied(files[path].lines, each)))
    after = await lines_using({text_edits.moved(place, edits[place.path]) for place in definitions})
    if moved := {*(lines - after), *(after - lines)}:
        await finder.sources.texts({path for path, _ in moved})
        raise _conflict(finder, f"Another {new_name} would change what these lines mean", moved)
    added = []
    for path, problems in (await ask_each(session.server.errors, paths)).items():
        known = Counter((each.line, each.code) for each in errors[path])
        for line, code, message in problems:
            known[line, code] -= 1
            if known[line, code] < 0:
                added.append(f"{path}:{line}: {message.partition(chr(10))[0][:200]}")
    if added:
        message = f"{session.server.title} finds new errors after the rename:{_listed(added)}"
        raise Refusal("rename_breaks_code", message, _NOTHING_CHANGED)


def _conflict(finder: UseFinder, what: str, lines: set[tuple[str, int]]) -> Refusal:
    message = f"{what}:{_listed(_quoted(finder.sources, sorted(lines)))}"
    return Refusal("name_conflict", message, f"{_NOTHING_CHANGED} Choose another name.")


def _note(
    sources: Sources, subject: Subject, title: str, edits: list[TextEdit], unresolved: list[Place]
) -> str:
    places, files = count(len(edits), "place"), count(len({edit.start.path for edit in edits}), "file")
    note = f"Renamed {subject.qualified} at {places} in {files}, by the language server {title}."
    note += " Other strings, comments and documents keep the old name."
    renamed = {edit.start for edit in edits}
    if lines := list(dict.fromkeys((place.path, place.line) for place in unresolved if place not in renamed)):
        note += f"\nIt cannot tell what {subject.name} means on these lines, and left them. Check each:"
        note += _listed(_quoted(sources, lines))
    return note


def _quoted(sources: Sources, lines: Iterable[tuple[str, int]]) -> list[str]:
    return [f"{path}:{line}: {sources.files[path].quote(line)}" for path, line in lines]


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _SHOWN} more"] if len(items) > _SHOWN else []
    return "".join(f"\n  {item}" for item in [*items[:_SHOWN], *more])

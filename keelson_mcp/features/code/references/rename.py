"""Works out a rename with a language server, as edits for the editor and a note for the caller."""

import asyncio
import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place, TextEdit, to_column
from keelson_mcp.features.code.references import text_edits
from keelson_mcp.features.code.references.lookup import Lookup
from keelson_mcp.features.code.references.meanings import Resolver
from keelson_mcp.features.code.references.rename_checks import (
    NOTHING_CHANGED,
    check_free,
    listed,
    quoted,
    servers_words,
    verify,
)
from keelson_mcp.features.code.references.sources import SCRIPTS, Sources, Subject
from keelson_mcp.features.code.references.uses import Uses, caveats, find_uses
from keelson_mcp.protocol.errors import RpcError
from keelson_mcp.system.plural import count

_NAMING = "(TypeVar|TypeVarTuple|ParamSpec|NewType|TypeAliasType|NamedTuple|namedtuple|TypedDict|Enum)"


@dataclass(frozen=True)
class Renaming:
    edits: list[Json]
    """For `mcp__code__edit`."""
    note: str
    """What it rests on, and what it leaves."""


async def plan(lookup: Lookup, new_name: str, unresolved: str) -> Renaming:
    """`unresolved` says what to do about likely uses that the server cannot place."""
    subject, sources = lookup.subject, lookup.sources
    _check_names(subject, new_name)
    async with lookup.resolver() as resolver:
        uses = await find_uses(resolver)
        if uses.family.library:
            raise _cannot(subject, f"it overrides a member in {uses.family.library_file}.")
        definitions = {each.place for each in subject.definitions} | uses.family.members
        taken = await sources.occurrences(new_name)
        await check_free(resolver, uses, definitions, taken, new_name)
        try:
            edits = await _edits(resolver, uses, definitions, new_name)
        except RpcError as error:
            said = servers_words(sources, error.message.strip()[:400])
            raise _cannot(subject, f"{resolver.session.server.title} says: {said}") from None
        by_path = await _by_path(sources, subject, edits)
        if script := next((path for path in by_path if resolver.has_nearer_twin(path, subject.path)), None):
            raise _cannot(subject, f"{script} may import it, or its neighbour of the same name.")
        await verify(resolver, uses, definitions, by_path, taken, new_name)
        likely = sorted({*uses.unresolved.likely} - {edit.start for edit in edits})
        if likely and unresolved == "refuse":
            raise _unvouched(resolver, likely)
        if likely and unresolved == "rename":
            edits = sorted([*edits, *(_replacing(place, subject.name, new_name) for place in likely)])
            by_path = await _by_path(sources, subject, edits)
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
    return Refusal("cannot_rename", f"{subject.qualified} cannot be renamed: {why}", NOTHING_CHANGED)


def _unvouched(resolver: Resolver, likely: list[Place]) -> Refusal:
    lines = quoted(resolver.sources, dict.fromkeys(place[:2] for place in likely))
    name, title = resolver.subject.qualified, resolver.session.server.title
    what = f"These lines probably use {name}, but {title} cannot tell"
    remedy = 'Call again with `unresolved` set to "rename" if they all do, or else to "leave".'
    return Refusal("unresolved_uses", f"{what}:{listed(lines)}", f"{NOTHING_CHANGED} {remedy}")


def _replacing(place: Place, old: str, new: str) -> TextEdit:
    return TextEdit(place, place._replace(column=place.column + to_column(old, len(old))), new)


async def _edits(resolver: Resolver, uses: Uses, definitions: set[Place], new_name: str) -> list[TextEdit]:
    """The server's edits for each definition, and then for each use of one that those leave out.

    ty leaves out `super().name` and `__all__`. TypeScript stops at a re-export or a `require`, by giving it
    an alias. rust-analyzer does not see the twin of a definition that `cfg` turns off.
    """
    server, sources, subject = resolver.session.server, resolver.sources, resolver.subject
    old, edits = subject.name, dict[Place, TextEdit]()

    def replace_at(place: Place) -> None:
        edits.setdefault(place, _replacing(place, old, new_name))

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
    for place in _quoted_in_own_definition(sources, subject):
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


def _quoted_in_own_definition(sources: Sources, subject: Subject) -> Iterator[Place]:
    """Python's type checkers want the string in `T = TypeVar("T")` to be the name."""
    pattern = re.compile(rf"""\w+ *= *[\w.]*{_NAMING}\(\s*["'](?={re.escape(subject.name)}["'])""")
    for place, _, _ in subject.definitions if subject.language == "python" else ():
        file = sources.files[place.path]
        before, after = file.around(place)
        if found := pattern.match("\n".join([after, *file.lines[place.line : place.line + 1]])):
            lines = (before + found[0]).split("\n")
            yield file.place(place.line + len(lines) - 1, len(lines[-1]))


async def _go_implementations(resolver: Resolver, definitions: set[Place]) -> set[Place]:
    """Of an interface's method. gopls leaves out those that meet the interface only in another package."""
    found: set[Place] = set()
    for place in definitions if resolver.subject.language == "go" else ():
        if not resolver.sources.around(place)[0].startswith("func"):
            with contextlib.suppress(RpcError):  # It is no method.
                found.update(await resolver.session.server.implementations(place))
    return found & {each.place for each in resolver.subject.occurrences.definitions if "." in each.qualified}


async def _by_path(sources: Sources, subject: Subject, edits: list[TextEdit]) -> dict[str, list[TextEdit]]:
    by_path = defaultdict(list)
    for edit in edits:
        by_path[edit.start.path].append(edit)
    if unread := sorted(by_path.keys() - await sources.texts(by_path)):
        if sources.workspace.withholds(unread[0]):
            raise Refusal("denied", "The rename would change a file that the policy withholds.")
        raise _cannot(subject, f"it would change {unread[0]}, which is not in the index.")
    for start, end, _ in edits:
        replaced = sources.around(start)[1][: end.column - start.column]
        if replaced and subject.name not in replaced:
            raise _cannot(subject, f"the server would change another name, at {start.path}:{start.line}.")
    return by_path


def _note(resolver: Resolver, uses: Uses, edits: list[TextEdit], new_name: str) -> str:
    subject, sources, title = resolver.subject, resolver.sources, resolver.session.server.title
    places, files = count(len(edits), "place"), count(len({edit.start.path for edit in edits}), "file")
    sentences = [
        f"Renamed {subject.qualified} at {places} in {files}, by the language server {title}.",
        "Other strings, comments and documents keep the old name.",
        *caveats(resolver, uses),
    ]
    if by_name := len({edit.start for edit in edits}.intersection(uses.unresolved.likely)):
        sentences.insert(1, f"Of those, {by_name} matched only by name.")
    if withheld := sources.gaps.get("withheld_by_policy"):
        sentences.append(f"The policy withholds {count(withheld, 'file')}, which may use it too.")
    note, renamed = " ".join(sentences), {edit.start for edit in edits}
    # A use is left too if it may also mean another definition, as on a union.
    plain = {edit.start for edit in edits if edit.text == new_name}
    shared = (place for place, meant in uses.meanings.items() if meant & plain and meant & renamed <= plain)
    left = (*shared, *uses.unresolved.likely, *uses.unresolved.others)
    if lines := dict.fromkeys(place[:2] for place in left if place not in renamed):
        note += f"\nIt cannot tell what {subject.name} means on these lines, and left them. Check each:"
        note += listed(quoted(sources, lines))
    return note

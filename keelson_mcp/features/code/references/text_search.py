"""Finds a name where neither the index nor a language server looks."""

import asyncio
import contextlib
import re
from collections.abc import Iterator

from keelson_mcp.code.files.workspace import Workspace
from keelson_mcp.code.languages import LANGUAGES
from keelson_mcp.features.code.index.extract import MAX_BYTES, decoded, digest_of
from keelson_mcp.features.code.language_servers.server import Place
from keelson_mcp.features.code.references.sources import File, Sources, Subject
from keelson_mcp.system import nofollow

_COMPONENTS = (".vue", ".svelte", ".astro", ".mdx")
_EMBEDDING = {"python": (".ipynb", ".pyx"), "javascript": _COMPONENTS, "typescript": _COMPONENTS}
"""The files of other formats that hold a language's code."""
_SETTINGS = {"python": ("pyproject.toml",)}
"""Those whose strings name its code, as entry points do."""


async def find(sources: Sources, subject: Subject) -> set[Place]:
    """The name in embedded code, and the strings that are the name or a path to it, like `"pkg.mod:name"`."""
    found = await asyncio.to_thread(list, _search(sources.workspace, subject))
    await sources.texts([file.path for file, _ in found])
    places: set[Place] = set()
    for file, each in found:
        if sources.files.setdefault(file.path, file).digest == file.digest:
            places.update(each)
    return places


def _search(workspace: Workspace, subject: Subject) -> Iterator[tuple[File, list[Place]]]:
    name, embedding = re.escape(subject.name), _EMBEDDING.get(subject.language, ())
    in_code = re.compile(rf"{name}(?![\w$])(?<![\w$]{name})")
    in_string = re.compile(rf"""["'](?:\w[\w.:]*[.:])?(?={name}["'])""")
    if subject.name.startswith("__"):  # Outside its class, Python spells it `_Class__name`.
        in_string = re.compile(rf"{in_string.pattern}|\b_\w+(?={name}\b)")
    own = (suffix for each in LANGUAGES if each.id in subject.languages for suffix in each.suffixes)
    suffixes = (*embedding, *own, *_SETTINGS.get(subject.language, ()))
    for path in sorted(workspace.stats(suffixes)):
        with contextlib.suppress(OSError):
            data, _ = nofollow.read(workspace.root / path, MAX_BYTES)
            if subject.name.encode() not in data:
                continue
            file, is_code = File(path, decoded(data) or "", digest_of(data), []), path.endswith(embedding)
            places = [
                file.place(number, found.start() if is_code else found.end())
                for number, line in enumerate(file.lines, 1)
                if subject.name in line
                for found in (in_code if is_code else in_string).finditer(line)
            ]
            if places:
                yield file, places

"""Applies a language server's edits to lines, and restates them as the `old` and `new` of the editor."""

from collections.abc import Iterator, Mapping, Sequence

from keelson_mcp.code.editor.steps import MAX_EDITS
from keelson_mcp.contract.json import Json
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.code.language_servers.server import Place, TextEdit, to_characters, to_column
from keelson_mcp.features.code.references.sources import File


def applied(lines: Sequence[str], edits: Sequence[TextEdit]) -> list[str]:
    """`edits` are in order."""
    changed = list(lines)
    for start, end, text in reversed(edits):
        if start.line != end.line or "\n" in text:
            raise Refusal("cannot_rename", f"The language server would rewrite {start.path}:{start.line}.")
        line = changed[start.line - 1]
        before, after = line[: to_characters(line, start.column)], line[to_characters(line, end.column) :]
        changed[start.line - 1] = before + text + after
    return changed


def moved(place: Place, edits: Sequence[TextEdit]) -> Place:
    """Where a place is after the edits of its file."""
    earlier = (edit for edit in edits if edit.start.line == place.line and edit.start < place)
    growth = (to_column(text, len(text)) - (end.column - start.column) for start, end, text in earlier)
    return place._replace(column=place.column + sum(growth))


def for_the_editor(files: Mapping[str, File], edits: Mapping[str, Sequence[TextEdit]]) -> list[Json]:
    """One edit for each line, so that whoever must approve them can read them. If too many, for each file."""
    by_line, restated = sum(map(len, edits.values())) <= MAX_EDITS, []
    for path, each in edits.items():
        file, after = files[path], applied(files[path].lines, each)
        pairs = passages(file.lines, after) if by_line else [(file.text, "\n".join(after))]
        restated += [
            {"path": path, "old": old, "new": new, "sha256": file.digest.hex()} for old, new in pairs
        ]
    return restated


def passages(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Each changed line, with enough lines around it to occur once when its turn comes."""
    done = 0
    while (at := next((n for n in range(done, len(before)) if before[n] != after[n]), None)) is not None:
        text, context = "\n".join([*after[:at], *before[at:]]), 0
        while True:
            first, done = max(at - context, 0), at + context + 1
            old = "\n".join([*after[first:at], *before[at:done]])
            if text.find(old) == text.rfind(old):
                break
            context = 2 * context + 1
        yield old, "\n".join(after[first:done])

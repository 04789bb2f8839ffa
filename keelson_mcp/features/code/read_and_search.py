"""Implements `read`, `glob` and `grep`. Each stays within a byte limit, and says what it left out."""

import hashlib
import itertools
import os
import re
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import re2  # type: ignore[import-untyped]

from keelson_mcp.code.files import globs
from keelson_mcp.code.files.text import decode, head, plain, require_text, shown, split, tail
from keelson_mcp.code.files.workspace import MAX_FILE_BYTES, Workspace
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.system import nofollow

_LINE_BYTES = 400
_FIXED = re.compile(r"(?:[^*?\[{\\/]*/)*")


def read(workspace: Workspace, path: str, offset: int, limit: int, room: int) -> str:
    """The lines are not numbered, so that they can be copied into an edit as they are."""
    data = workspace.read(path)
    text, encoding = require_text(path, data)
    lines, first = split(shown(plain(text))), max(offset, 1)
    if first > max(len(lines), 1):
        raise Refusal("bad_arguments", f"{path} has only {len(lines)} lines.")
    taken, cut = _fitting(lines[first - 1 : first - 1 + limit], room)
    notes = []
    if cut and not taken:
        taken = [head(lines[first - 1], room)]
        notes.append(f"Line {first} is cut: it has {len(lines[first - 1]):,} characters.")
    if (last := first + len(taken) - 1) < len(lines):
        notes.append(f"Go on with offset={last + 1}.")
    details = [f"lines {first}-{last} of {len(lines)}" if lines else "empty"]
    if encoding.name != "utf-8":
        details.append(f"read as {encoding.name}")
    details.append(f"sha256 {hashlib.sha256(data).hexdigest()}")
    return f"[{' '.join([', '.join(details) + '.', *notes])}]\n{''.join(taken)}"


def glob(workspace: Workspace, pattern: str, room: int) -> str:
    """A folder that the pattern spells out is listed even if it is ignored."""
    fixed = _FIXED.findall(pattern)[0]
    under, matches = workspace.resolve(fixed or "."), globs.glob(pattern[len(fixed) :] or "**")
    skip = 0 if under == workspace.root else len(workspace.name(under)) + 1
    names = [f"{shown(name)}\n" for name in workspace.files(str(under)) if matches(name[skip:])]
    taken, cut = _fitting(names, room)
    note = f"[Cut at {len(taken):,} of {len(names):,} files. Narrow the pattern.]" * cut
    if withheld := sum(matches(name[skip:]) for name in workspace.withheld):
        note += f"[Not listed, as the policy withholds them: {withheld}]"
    return (
        "".join(taken) + note or "No file matches. `**/` stands for any folders; ignored files are left out."
    )


@dataclass(frozen=True)
class Search:
    pattern: str
    path: str = "."
    glob: str | None = None
    ignore_case: bool = False
    context: int = 0


def grep(workspace: Workspace, search: Search, room: int, cancelled: threading.Event) -> str:
    regex, real = _compiled(search), workspace.resolve(search.path)
    skipped: list[str] = []
    if os.path.isdir(real):
        names = workspace.files(search.path)
        if wanted := search.glob:
            names = _chosen(names, wanted.removeprefix("./"), workspace.name(real))
        contents = _contents(workspace.root, names, skipped, cancelled)
    else:
        contents = iter([(workspace.name(real), workspace.read(search.path))])
    found = (_hits(regex, name, data, search.context) for name, data in contents)
    taken, cut = _fitting(itertools.chain.from_iterable(found), room)
    notes = ["[Cut: there are more matches. Narrow the pattern, path or glob.]"] * cut
    if skipped:
        notes.append(
            f"[Not searched, as too large or unreadable: {len(skipped)}, such as {skipped[0][-200:]}]"
        )
    if workspace.withheld:
        notes.append(f"[Not searched, as the policy withholds them: {len(workspace.withheld)}]")
    return shown(("".join(taken) or "No line matches.\n") + "\n".join(notes))


def _compiled(search: Search) -> Any:
    options = re2.Options()
    options.log_errors, options.never_nl, options.never_capture = False, True, True
    options.case_sensitive = not search.ignore_case
    if re.search(r"\n|(?<!\\)(?:\\\\)*\\n", re.sub(r"\[\^[^\]]{0,99}\]", "", search.pattern)):
        raise Refusal("bad_arguments", "A match cannot span lines.", "Search for one line, with `context`.")
    try:
        return re2.compile(f"(?m){search.pattern}".encode(errors="replace"), options)
    except re2.error as error:
        message = f"The pattern is not an RE2 expression: {os.fsdecode(error.args[0])[:200]}."
        raise Refusal("bad_arguments", message, "RE2 has no lookaround and no backreferences.") from None


def _chosen(names: list[str], wanted: str, under: str) -> list[str]:
    """A glob without a folder matches at any depth. One with a folder starts at the root, or at `under`."""
    matches = globs.glob(wanted if "/" in wanted else f"**/{wanted}")
    return [name for name in names if matches(name) or matches(name.removeprefix(f"{under}/"))]


def _contents(
    root: Path, names: list[str], skipped: list[str], cancelled: threading.Event
) -> Iterator[tuple[str, bytes]]:
    for folder, group in itertools.groupby(names, os.path.dirname):
        siblings = list(group)
        try:
            with nofollow.folder(root / folder) as fd:
                for name in siblings:
                    if cancelled.is_set():
                        return
                    try:
                        yield name, nofollow.read_in(fd, os.path.basename(name), MAX_FILE_BYTES)[0]
                    except OSError:
                        skipped.append(name)
        except OSError:
            skipped += siblings


def _hits(regex: Any, name: str, data: bytes, context: int) -> Iterator[str]:
    if b"\0" in data or b"\r" in data or not data.isascii():
        text, _ = decode(data) or ("", None)
        data = plain(text).encode(errors="replace")
    if not (data and (match := regex.search(data))):
        return
    lines = data.removesuffix(b"\n").split(b"\n")
    index = start = given = 0
    while match:
        index += data.count(b"\n", start, match.start())
        if index >= len(lines):
            return
        start = data.rfind(b"\n", 0, match.start()) + 1
        for near in range(max(index - context, given), index):
            yield f"{name}-{near + 1}-{_excerpt(lines[near], 0)}\n"
        yield f"{name}:{index + 1}:{_excerpt(lines[index], match.start() - start)}\n"
        given = index + 1
        following = start + len(lines[index]) + 1
        match = regex.search(data, following) if following < len(data) else None
        upto = index + data.count(b"\n", start, match.start()) if match else len(lines)
        for near in range(given, given := min(index + 1 + context, upto)):
            yield f"{name}-{near + 1}-{_excerpt(lines[near], 0)}\n"


def _excerpt(line: bytes, at: int) -> str:
    if len(line) <= _LINE_BYTES:
        return line.decode(errors="replace")
    before = tail(line[max(at - _LINE_BYTES, 0) : at].decode(errors="ignore"), _LINE_BYTES // 4)
    return f"{before}{head(line[at : at + 2 * _LINE_BYTES].decode(errors='ignore'), _LINE_BYTES)} [line cut]"


def _fitting(lines: Iterable[str], room: int) -> tuple[list[str], bool]:
    """As many as fit, and whether any are left."""
    taken: list[str] = []
    for line in lines:
        if (room := room - len(line.encode(errors="replace"))) < 0:
            return taken, True
        taken.append(line)
    return taken, False

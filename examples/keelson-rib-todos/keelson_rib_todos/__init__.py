"""The TODO and FIXME comments of the caller's project. It can read that project, and nothing else."""

import asyncio
import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from keelson_mcp import Cursor, Needs, Paging, Refusal, Rib, RibContext, Table

MARK = re.compile(r"(?:#|//|/\*|--)\s*(TODO|FIXME|HACK)\b[:\s]*(.*)")
SKIPPED = {"node_modules", "target", "dist", "vendor"}
MAX_FILE_BYTES = 1_000_000
LIST_IGNORED = "git -c core.fsmonitor=false ls-files -z --others --ignored --exclude-standard --directory"

rib = Rib("todos", title="To-dos", sandbox=Needs(read=("${project}",)))
listing = rib.block("list", title="Marked comments")
rib.surface("todos", listing, title="To-dos")


@dataclass
class Todo:
    place: str
    mark: str
    text: str


def ignored_by_git(root: Path) -> set[Path]:
    if not (root / ".git").exists():
        return set()
    done = subprocess.run(LIST_IGNORED.split(), cwd=root, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        message = f"Git cannot list the ignored files: {done.stderr.decode(errors='replace').strip()}"
        raise Refusal("git_failed", message, "Check that `git status` works in the project.")
    return {root / os.fsdecode(name) for name in done.stdout.split(b"\0") if name}


class Scan:
    """One pass over a project. What it cannot read is noted, and does not stop it."""

    def __init__(self, root: Path) -> None:
        self.root, self.ignored = root, ignored_by_git(root)
        self.unreadable: list[str] = []
        self.todos = list(self.visit(root))

    def visit(self, path: Path) -> Iterator[Todo]:
        place = path.relative_to(self.root)
        try:
            if path.is_symlink():
                return
            if path.is_dir():
                for child in sorted(path.iterdir()):
                    if not (child.name.startswith(".") or child.name in SKIPPED or child in self.ignored):
                        yield from self.visit(child)
            elif path.is_file() and path.stat().st_size <= MAX_FILE_BYTES:
                for number, line in enumerate(path.read_text("utf-8", "replace").split("\n"), 1):
                    if found := MARK.search(line):
                        yield Todo(f"{place}:{number}", found[1], found[2].strip()[:200])
        except OSError:
            self.unreadable.append(repr(str(place)))


@listing.read
async def read(
    ctx: RibContext,
    containing: str = "",
    limit: Annotated[int, Field(ge=1, le=1000)] = 200,
    offset: Cursor = 0,
) -> Table:
    """List the project's TODO, FIXME and HACK comments, with their file and line."""
    if ctx.project is None:
        raise Refusal("no_project", "This connection has no project.", "Start the agent in one.")
    scan = await asyncio.to_thread(Scan, ctx.project.checkout)
    todos = [todo for todo in scan.todos if containing.lower() in todo.text.lower()]
    end, unreadable = offset + limit, scan.unreadable
    skipped = f"Paths that could not be read: {len(unreadable)} ({', '.join(unreadable[:3])})"
    paging = Paging(
        start=offset,
        total=len(todos),
        previous={"offset": max(0, offset - limit)} if offset else {},
        next={"offset": end} if end < len(todos) else {},
    )
    return Table(
        title=skipped if unreadable else None,
        columns=["Place", "Mark", "Text"],
        rows=[[todo.place, todo.mark, todo.text] for todo in todos[offset:end]],
        empty="Nothing is marked.",
        paging=paging if paging.previous or paging.next else None,
    )

"""The published pages in `host.db`. A slug names a page within its project."""

import os
import re
import time
from itertools import chain, count
from typing import NamedTuple

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database.connection import transaction
from keelson_mcp.database.project_quota import surplus

PER_PROJECT, IN_ALL, BYTES_IN_ALL = 100, 1000, 128 << 20
_PUT = """
    INSERT INTO canvas_pages (project, slug, title, at, size, html) VALUES (?, ?, ?, ?, ?, ?)
    ON CONFLICT (project, slug) DO UPDATE
    SET title = excluded.title, at = excluded.at, size = excluded.size, html = excluded.html
"""


class PageEntry(NamedTuple):
    id: int
    project: str
    """Empty for a run that had no project."""
    slug: str
    title: str
    at: float
    size: int


class PageStore:
    def __init__(self, db: apsw.Connection) -> None:
        self._db = db
        self.changes = 0

    def put(self, project: Project | None, name: str | None, title: str, html: bytes) -> tuple[str, bool]:
        """Return the page's slug, and whether it replaced a page. Only one with a `name` does."""
        key = project.key if project else b""
        with transaction(self._db) as db:
            taken = {slug for (slug,) in db.execute("SELECT slug FROM canvas_pages WHERE project = ?", [key])}
            slug = name or _free_slug(title, taken)
            db.execute(_PUT, (key, slug, title, time.time(), len(html), html))
            sizes = [(entry.id, entry.project, entry.size) for entry in self.newest()]
            for id in surplus(sizes, each=PER_PROJECT, in_all=IN_ALL, max_bytes=BYTES_IN_ALL):
                db.execute("DELETE FROM canvas_pages WHERE id = ?", (id,))
        self.changes += 1
        return slug, slug in taken

    def newest(self) -> list[PageEntry]:
        rows = self._db.execute(
            "SELECT id, project, slug, title, at, size FROM canvas_pages ORDER BY at DESC"
        )
        return [PageEntry(id, os.fsdecode(project), *rest) for id, project, *rest in rows]

    def read(self, id: int) -> tuple[str, str]:
        """A page's title and HTML."""
        for title, html in self._db.execute("SELECT title, html FROM canvas_pages WHERE id = ?", (id,)):
            return title, html.decode()
        raise Refusal("unknown_page", f"There is no page {id}.", "The viewer's Canvas page lists them.")

    def delete(self, id: int) -> None:
        with transaction(self._db) as db:
            db.execute("DELETE FROM canvas_pages WHERE id = ?", (id,))
        self.changes += 1


def _free_slug(title: str, taken: set[str]) -> str:
    stem = "-".join(re.findall("[a-z0-9]+", title.lower())) or "page"
    return next(slug for slug in chain([stem], (f"{stem}-{n}" for n in count(2))) if slug not in taken)

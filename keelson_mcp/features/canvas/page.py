"""The Canvas page: the list of published pages, and each one in the viewer's sandboxed frame."""

from typing import Any

from keelson_mcp.contract.rib import Rib, RibContext
from keelson_mcp.feature import OPERATOR
from keelson_mcp.features.canvas.store import PageEntry, PageStore

_KEY = "rib:host:canvas"
_FRAME_HEIGHT = 800


def declare(rib: Rib, store: PageStore) -> None:
    every = rib.block("canvases", title="Canvas", follows=_KEY)
    one = rib.block("canvas", title="Page", follows=_KEY)
    rib.surface("canvas", every, title="Canvas")
    rib.surface("canvas-one", one, title="Page")

    @rib.snapshot(_KEY, every=0.5)
    async def canvas_changes(ctx: RibContext) -> int:
        """Only a number, since MCP clients can read any snapshot."""
        return store.changes

    @every.read(**OPERATOR)
    async def listing(ctx: RibContext) -> Any:
        return _table(store.newest())

    @one.read(**OPERATOR)
    async def shown(ctx: RibContext, id: int) -> Any:
        from keelson_mcp.contract.views import Action, Actions, Board, Html

        title, body = store.read(id)
        frame = Html(title=title, html=f"<!doctype html>{body}", height=_FRAME_HEIGHT)
        controls = Actions(items=[Action(name="delete", arguments={"id": id})])
        return Board(subject=title, sections=[frame, controls])

    @one.action(title="Delete", consequence="Deletes the page. There is no undo.", **OPERATOR)
    async def delete(ctx: RibContext, id: int) -> Any:
        store.delete(id)
        return {"surface": "canvas"}


def _table(entries: list[PageEntry]) -> object:
    from keelson_mcp.contract.views import Link, Table, TableRow
    from keelson_mcp.view_parts import code, moment

    def row(entry: PageEntry) -> TableRow:
        project = entry.project.removesuffix("/.git")
        link = Link(surface="canvas-one", params={"id": entry.id})
        return TableRow(cells=[entry.title, code(entry.slug), code(project), moment(entry.at)], link=link)

    columns = ["Title", "Slug", "Project", "Published"]
    return Table(columns=columns, rows=[*map(row, entries)], empty="No workflow has published a page.")

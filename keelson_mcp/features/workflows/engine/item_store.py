"""The items of fan-outs in `host.db`. Each has its own row, so that saving one costs the same in any list."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import apsw

from keelson_mcp.contract.json import decode, encode
from keelson_mcp.features.workflows.engine.views import ItemsView, ItemView, NodeView

MAX_LISTED = 20
_NOTABLE = ("failed", "paused", "running", "cancelled")


class ItemStore:
    """Part of `RunStore`, whose rules apply. `marks` identify the secrets removed from an item's output."""

    def __init__(self, db: apsw.Connection) -> None:
        self._db = db

    def save(self, key: int, item: ItemView, marks: Sequence[str] = ()) -> None:
        row = key, item.node, item.index, item.status, encode((vars(item), marks))
        self._db.execute("REPLACE INTO run_items VALUES (?, ?, ?, ?, ?)", row)

    def drop(self, key: int, node: str) -> None:
        self._db.execute("DELETE FROM run_items WHERE run = ? AND node = ?", (key, node))

    def all(self, key: int) -> list[tuple[ItemView, list[str]]]:
        """Each item with its marks, in order."""
        return list(self._rows("run = ? ORDER BY node, position", key))

    def page(self, key: int, node: str, offset: int, limit: int) -> list[ItemView]:
        """Some of a node's items. Those that failed, wait, run or were cancelled come first."""
        where = f"run = ? AND node = ? ORDER BY status NOT IN {_NOTABLE}, position LIMIT ? OFFSET ?"
        return [item for item, _ in self._rows(where, key, node, limit, offset)]

    def with_progress(self, key: int, nodes: Sequence[NodeView], wanted: str = "") -> tuple[NodeView, ...]:
        """Fill in `items` of each node that has some. The item whose id is `wanted` is always listed."""
        counts: dict[str, dict[str, int]] = {}
        query = "SELECT node, status, count(*) FROM run_items WHERE run = ? GROUP BY node, status"
        for node, status, count in self._db.execute(query, (key,)):
            counts.setdefault(node, {})[status] = count
        return tuple(
            replace(node, items=self._progress(key, node.id, counts[node.id], wanted))
            if node.id in counts
            else node
            for node in nodes
        )

    def _progress(self, key: int, node: str, counts: dict[str, int], wanted: str) -> ItemsView:
        where = "run = ? AND node = ? AND status = ? ORDER BY position LIMIT ?"
        rows = [row for status in _NOTABLE for row in self._rows(where, key, node, status, MAX_LISTED)]
        if wanted.startswith(f"{node}["):
            rows += self._rows("run = ? AND node = ? AND position = ?", key, node, wanted[len(node) + 1 : -1])
        listed = {item.index: item for item, _ in rows}
        return ItemsView(sum(counts.values()), counts, tuple(listed[index] for index in sorted(listed)))

    def _rows(self, where: str, *values: str | int) -> Iterator[tuple[ItemView, list[str]]]:
        for (body,) in self._db.execute(f"SELECT body FROM run_items WHERE {where}", values):
            fields, marks = decode(body)
            yield ItemView(**fields | {"depends_on": ()}), marks

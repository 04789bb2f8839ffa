"""Decides which items of one node start next, and ends the node after the last.

Its state is rebuilt from the journal, so it is the same after a restart. The run executes the items.
"""

from collections import deque
from dataclasses import replace

from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.workflows.engine.journal import RunJournal
from keelson_mcp.features.workflows.engine.views import ItemView, NodeStatus
from keelson_mcp.features.workflows.format.conversion import as_text
from keelson_mcp.features.workflows.format.definition import Node
from keelson_mcp.features.workflows.format.item_lists import as_array, items_of
from keelson_mcp.features.workflows.format.substitution import TemplateValues

MAX_OUTPUT = 32 * 1024 * 1024
"""Characters, in the outputs of all the items."""
_MAX_NAMED = 10


class FanOut:
    def __init__(self, journal: RunJournal, node: Node, values: TemplateValues, limit: int) -> None:
        """Store the node's items, unless it has them already. Raises `Refusal` if there is no valid list."""
        assert node.for_each is not None
        self.node, self._journal, self._values = node, journal, values
        self._limit = min(node.max_parallel, limit)
        self._list = items_of(node.for_each, values)
        if not self._items():
            journal.add_items(node.id, map(as_text, self._list))
        items = self._items()
        self._pending = deque(item.id for item in items if item.status == "pending")
        self._open = {item.id for item in items if item.status in ("running", "paused")}
        """An item that waits for an answer keeps its place, which limits the open questions."""
        self._size = sum(len(item.output) for item in items)

    def values(self, id: str) -> TemplateValues:
        return replace(self._values, item=self._list[self._journal.items[id].index])

    def next(self) -> str | None:
        """The id of an item to start now."""
        if not self._has_more or len(self._open) >= self._limit:
            return None
        self._open.add(id := self._pending.popleft())
        return id

    def item_ended(self, id: str) -> None:
        self._open.remove(id)
        self._size += len(self._journal.items[id].output)

    def settle(self) -> NodeStatus | None:
        """Record that the node has ended or only waits for answers, if so. Return its status if it ended."""
        journal, id = self._journal, self.node.id
        if self._has_more and len(self._open) < self._limit:
            return None
        if self._open:
            if all(journal.items[item].status == "paused" for item in self._open):
                journal.wait_for_items(id)
            return None
        output, error = self._result()
        status: NodeStatus = "failed" if error else "succeeded"
        journal.end(id, status, output, error)
        return status

    @property
    def _has_more(self) -> bool:
        return bool(self._pending) and self._size <= MAX_OUTPUT

    def _items(self) -> list[ItemView]:
        return [item for item in self._journal.items.values() if item.node == self.node.id]

    def _result(self) -> tuple[str, Refusal | None]:
        if self._size > MAX_OUTPUT:
            message = f"Its items' outputs are over the limit of {MAX_OUTPUT >> 20} MiB in all."
            return "", Refusal("output_too_large", message, "Write them to files in $ARTIFACTS_DIR instead.")
        items, outputs = self._items(), self._journal.outputs
        output = as_array(outputs[item.id] if item.status == "succeeded" else None for item in items)
        if not (failed := [item for item in items if item.status == "failed"]):
            return output, None
        first, more = failed[0], " and more" if failed[_MAX_NAMED:] else ""
        names = ", ".join(item.id for item in failed[:_MAX_NAMED])
        message = f"{len(failed):,} of {len(items):,} items failed: {names}{more}. The first: {first.error}"
        return output, Refusal(first.code or "failed", message)

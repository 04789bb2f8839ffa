"""Finds copies of an entry's text in the ledger's previews, and erases copies in other tables."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol, runtime_checkable

import apsw

from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.database.connection import read
from keelson_mcp.features.memory.entries import USER, Entry
from keelson_mcp.features.memory.store import KEPT_TOUCHES
from keelson_mcp.features.memory.text_copies import Passage


@runtime_checkable
class Eraser(Protocol):
    """A feature that may hold copies of an entry's text."""

    async def erase(self, passage: Passage, traces: Collection[str]) -> dict[str, int]:
        """Erase the passage, given the traces that used it. Returns how many of each thing were changed."""


_PREFIX_CHARACTERS = 24
_OWN = ("mcp__mem__", "mcp__host__memory_")
_ROWS = """
    SELECT id, closes, name, trace, preview FROM ledger
    WHERE preview IS NOT NULL AND kind IN ('intent', 'outcome', 'event')
"""
_OLDER_TOUCHES = """
    SELECT closes, trace, instr(preview, :id) FROM ledger
    WHERE kind = 'outcome' AND (name GLOB 'mcp__mem__*' OR name = 'mcp__host__memory_add')
        AND (:everywhere OR project = :scope)
"""


def ledger_rows(db: apsw.Connection, entry: Entry, touches: Sequence[Json], passage: Passage) -> list[int]:
    """The ids of the ledger rows that wrote, recalled or quote the entry.

    In memory's own calls, and in the traces that used the entry, the start of a line counts as a quote
    however short or common it is.
    """
    calls, traces = {touch["call"] for touch in touches}, {touch["trace"] for touch in touches}
    if len(touches) >= KEPT_TOUCHES:
        # Older ones were dropped, and a preview may end before the id: any call in its scope may be one.
        scope = {"id": entry.id, "scope": entry.scope, "everywhere": entry.scope == USER}
        for call, trace, names_it in db.execute(_OLDER_TOUCHES, scope):
            traces.add(trace)
            if names_it:
                calls.add(call)
    # Without its backslashes, a text looks the same however often it was put into JSON.
    prefixes = {
        encode(line.strip()[:_PREFIX_CHARACTERS]).decode()[1:-1].replace("\\", "")
        for number, line in enumerate(entry.text.split("\n"))
        if number == 0 or len(line.strip()) >= _PREFIX_CHARACTERS
    }
    found = []
    for id, closes, name, trace, preview in db.execute(_ROWS):
        is_approval = name.startswith("approval.") and '"tool":"mcp__mem__' in preview
        if (closes or id) in calls or passage.is_in_preview(preview):
            found.append(id)
        elif trace in traces or name.startswith(_OWN) or is_approval:
            flat = preview.replace("\\", "")
            if any(prefix in flat for prefix in prefixes):
                found.append(id)
    return found


async def erase_bodies(db: apsw.Connection, table: str, fields: Collection[str], passage: Passage) -> int:
    """Erase it from the JSON in a table's column `body`, and count the rows that held it."""
    query = f"SELECT rowid, body FROM {table}"
    rows = await read(
        Path(db.filename), lambda own: [row for row, body in own.execute(query) if passage.is_in(body)]
    )
    for row in rows:
        if body := db.execute(f"SELECT body FROM {table} WHERE rowid = ?", (row,)).get:
            erased = encode(passage.erase(decode(body), fields))
            db.execute(f"UPDATE {table} SET body = ? WHERE rowid = ?", (erased, row))
    return len(rows)

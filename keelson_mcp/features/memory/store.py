"""The entries' rows in `host.db`, and which calls wrote and recalled each."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, Literal

import apsw

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.contract.memory import Standing
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.contract.tool import Call
from keelson_mcp.database.connection import transaction
from keelson_mcp.features.memory.entries import Entry, gist, iso
from keelson_mcp.ledger.chain import label

_NAMES = [field.name for field in fields(Entry)]
_SELECT = f"SELECT {', '.join(_NAMES)} FROM memories"
_IN_SCOPES = "scope IN (SELECT value FROM json_each(?))"
_NEWEST = "ORDER BY updated DESC, key DESC"
KEPT_TOUCHES = 100
"""How many writes and recalls are kept for each entry. The ledger has the older calls."""
Touch = Literal["wrote", "recalled", "superseded"]


class MemoryStore:
    def __init__(self, db: apsw.Connection) -> None:
        self.db = db

    def _select(self, clause: str, *values: Any) -> list[Entry]:
        rows = self.db.execute(f"{_SELECT} {clause}", values)
        found: list[Json] = [dict(zip(_NAMES, row, strict=True)) for row in rows]
        return [Entry(sources=tuple(decode(each.pop("sources"))), **each) for each in found]

    def insert(self, entry: Entry) -> Entry:
        row = vars(entry) | {"key": None, "sources": to_text(entry.sources), "gist": gist(entry.text)}
        marks = ", ".join("?" * len(row))
        self.db.execute(f"INSERT INTO memories ({', '.join(row)}) VALUES ({marks})", tuple(row.values()))
        return replace(entry, key=self.db.last_insert_rowid())

    def update(self, entry: Entry, **changes: Any) -> Entry:
        columns = ", ".join(f"{name} = ?" for name in changes)
        values = (to_text(value) if name == "sources" else value for name, value in changes.items())
        self.db.execute(f"UPDATE memories SET {columns} WHERE key = ?", (*values, entry.key))
        return replace(entry, **changes)

    def delete(self, entry: Entry) -> None:
        self.db.execute("DELETE FROM memories WHERE key = ?", (entry.key,))

    def has(self, id: str) -> bool:
        return bool(self.db.execute("SELECT 1 FROM memories WHERE id = ?", (id,)).get)

    def get(self, id: str) -> Entry | None:
        return next(iter(self._select("WHERE id = ?", label(id.strip().lower()))), None)

    def find(self, id: str) -> Entry:
        if entry := self.get(id):
            return entry
        remedy = "`keelson-mcp memory list --all` shows the ids."
        raise Refusal("unknown_memory", f"There is no memory {id[:100]!r}.", remedy)

    def by_ids(self, ids: Sequence[str]) -> list[Entry]:
        """Those that exist, in the order given."""
        rows = self._select("WHERE id IN (SELECT value FROM json_each(?))", to_text(ids))
        found = {entry.id: entry for entry in rows}
        return [found[id] for id in ids if id in found]

    def duplicates(self, text: str) -> list[Entry]:
        """The entries with the same words, in every scope."""
        return self._select("WHERE gist = ?", gist(text))

    def equals(self, entry: Entry) -> list[Entry]:
        """The other entries with the same words that some project sees beside this one."""
        found = self.duplicates(entry.text)
        return [other for other in found if other.key != entry.key and other.shares_readers(entry)]

    def superseded_by(self, entry: Entry) -> list[Entry]:
        """The entries that this one corrected."""
        return self._select(f"WHERE superseded_by = ? {_NEWEST}", entry.id)

    def scopes(self) -> list[str]:
        return [str(scope) for (scope,) in self.db.execute("SELECT DISTINCT scope FROM memories")]

    def newest_ids(
        self, scopes: Sequence[str] | None, standing: Standing | None, words: Sequence[str]
    ) -> list[str]:
        """Of the entries that hold each of these case-folded words. If `scopes` is None, in every scope."""
        rows: Iterable[Any] = self.db.execute(
            f"SELECT id, iif(?, text, '') FROM memories WHERE (? OR {_IN_SCOPES})"
            f" AND standing = coalesce(?, standing) {_NEWEST}",
            (bool(words), scopes is None, to_text(scopes), standing),
        )
        return [id for id, text in rows if all(map(text.casefold().__contains__, words))]

    def after(self, scopes: Sequence[str] | None, key: int, limit: int) -> list[Entry]:
        clause = f"WHERE key > ? AND (? OR {_IN_SCOPES}) ORDER BY key LIMIT ?"
        return self._select(clause, key, scopes is None, to_text(scopes), limit)

    def notes(self, scope: str, limit: int) -> list[Entry]:
        clause = f"WHERE scope = ? AND section != '' AND standing = 'evidence' {_NEWEST} LIMIT ?"
        return self._select(clause, scope, limit)

    def instructions(self, scopes: Sequence[str]) -> list[Entry]:
        return self._select(f"WHERE {_IN_SCOPES} AND standing = 'instruction' {_NEWEST}", to_text(scopes))

    def has_instructions(self) -> bool:
        """In any scope."""
        return bool(self.db.execute("SELECT 1 FROM memories WHERE standing = 'instruction' LIMIT 1").get)

    def touch(self, entries: Sequence[Entry], how: Touch, call: Call) -> None:
        who = (how, call.intent, label(call.caller.actor), label(call.trace), int(time.time()))
        with transaction(self.db):
            for entry in entries:
                self.db.execute("INSERT INTO memory_touches VALUES (?, ?, ?, ?, ?, ?)", (entry.key, *who))
                self.db.execute(
                    "DELETE FROM memory_touches WHERE entry = ?1 AND rowid <="
                    " (SELECT rowid FROM memory_touches WHERE entry = ?1 ORDER BY rowid DESC LIMIT ?2, 1)",
                    (entry.key, KEPT_TOUCHES),
                )

    def touches(self, entry: Entry) -> list[Json]:
        """Newest first."""
        query = "SELECT how, call, actor, trace, at FROM memory_touches WHERE entry = ? ORDER BY rowid DESC"
        return [
            {"how": how, "call": call, "actor": actor, "trace": trace, "time": iso(at)}
            for how, call, actor, trace, at in self.db.execute(query, (entry.key,))
        ]

"""Stores conversations by project, one row per turn, with secrets masked."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json, decode, encode, well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.memory.erasure import erase_bodies
from keelson_mcp.features.memory.text_copies import ERASED, Passage
from keelson_mcp.features.models.openai_api.transcripts import Transcripts
from keelson_mcp.ledger import prune
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_LISTED = 200
TITLE_CHARACTERS = 80
_FREE_TEXT = ("prompt", "text", "error", "notices")
_LIST = "Run `keelson-mcp chat --list`."


@dataclass
class StoredTurn:
    """One turn: the operator's message and its outcome. It is filled in while the turn runs."""

    at: float
    prompt: str
    provider: str
    model: str | None
    checkout: str | None
    trace: str
    status: Literal["running", "ok", "failed", "cancelled", "interrupted"] = "interrupted"
    """It is first stored as interrupted, which stays true if the host dies."""
    text: str = ""
    """The answer or, if there was none, what the model had said so far."""
    error: str | None = None
    session: str | None = None
    tools: list[Json] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)


class Conversations:
    def __init__(self, ledger: Ledger, redactor: Redactor) -> None:
        self._ledger, self._db, self._redactor = ledger, ledger.db, redactor

    def add(self, id: str | None, project: Project | None, turn: StoredTurn) -> tuple[str, int]:
        """Append a turn, to a new conversation if `id` is None. Returns that id and the turn's key."""
        id = id or secrets.token_hex(6)
        title = " ".join(self._redactor.records.apply(turn.prompt).split())[:TITLE_CHARACTERS]
        with self._db as db:
            db.execute(
                "INSERT INTO conversations VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET updated = ?4",
                (id, project and project.key, well_formed(title), turn.at),
            )
            query = "INSERT INTO exchanges (conversation, body) VALUES (?, ?) RETURNING key"
            key = db.execute(query, (id, self._body(turn))).get
        return id, key

    def update(self, key: int, turn: StoredTurn) -> None:
        self._db.execute("UPDATE exchanges SET body = ? WHERE key = ?", (self._body(turn), key))

    def _body(self, turn: StoredTurn) -> bytes:
        """Only free text is masked, so a secret that is a common word cannot garble a key or a status."""
        masked = {name: self._redactor.records.apply(getattr(turn, name)) for name in _FREE_TEXT}
        return encode(vars(turn) | masked)

    def newest_first(self, id: str) -> Iterator[StoredTurn]:
        """A conversation's turns, newest first, read lazily."""
        query = "SELECT key, body FROM exchanges WHERE conversation = ? AND key < ? ORDER BY key DESC LIMIT 1"
        key = 2**63 - 1
        while row := self._db.execute(query, (id, key)).get:
            key = row[0]
            yield StoredTurn(**decode(row[1]))

    def find(self, prefix: str) -> str:
        """The id with this prefix, in any project."""
        query = "SELECT id FROM conversations WHERE instr(id, ?1) = 1 AND ?1 != '' LIMIT 2"
        found = self._db.execute(query, (well_formed(prefix),)).fetchall()
        if not found:
            raise Refusal("unknown_conversation", f"There is no conversation {prefix[:40]!r}.", _LIST)
        if found[1:]:
            raise Refusal("bad_arguments", f"Several conversations start with {prefix!r}.", _LIST)
        return str(found[0][0])

    def require_in(self, id: str, project: Project | None) -> None:
        """A conversation must not be resumed with another project's files and tools."""
        kept_in = self._db.execute("SELECT project FROM conversations WHERE id = ?", (id,)).get
        if kept_in != (project and project.key):
            remedy = f"Resume it from {next(self.newest_first(id)).checkout}."
            raise Refusal("other_project", f"The conversation {id} belongs to another project.", remedy)

    def listing(self, project: Project | None, *, everywhere: bool = False) -> list[Json]:
        """The latest first."""
        query = """SELECT id, title, updated, project,
                (SELECT count(*) FROM exchanges WHERE conversation = id)
            FROM conversations WHERE ? OR project IS ? ORDER BY updated DESC LIMIT ?"""
        rows = self._db.execute(query, (everywhere, project and project.key, MAX_LISTED))
        return [
            {"id": id, "title": title, "updated": at, "turns": turns, "project": key and os.fsdecode(key)}
            for id, title, at, key, turns in rows
        ]

    def latest(self, project: Project | None) -> str:
        """The project's latest conversation, skipping those in which every turn was refused outright."""
        for each in self.listing(project):
            if any(
                turn.status != "failed" or turn.text or turn.tools for turn in self.newest_first(each["id"])
            ):
                return str(each["id"])
        raise Refusal(
            "unknown_conversation", "This project has no conversation yet.", "Leave out --continue."
        )

    async def erase(self, passage: Passage) -> int:
        """Erase a memory from conversations and gateway sessions. Returns the number of turns changed."""
        db = self._db
        for id, title in db.execute("SELECT id, title FROM conversations").fetchall():
            if passage.is_in_preview(encode(title).decode()):
                db.execute("UPDATE conversations SET title = ? WHERE id = ?", (ERASED, id))
        turns = await erase_bodies(db, "exchanges", (*_FREE_TEXT, "arguments"), passage)
        return turns + await erase_bodies(db, "transcripts", ("text", "calls"), passage)

    async def delete(self, id: str) -> None:
        """Gateway sessions are copies of the conversation, so they are deleted too."""
        sessions = [turn.session.partition(":")[2] for turn in self.newest_first(id) if turn.session]
        with self._db as db:
            Transcripts(db, self._redactor).forget(sessions)
            db.execute("DELETE FROM conversations WHERE id = ?", (id,))
        await prune.require_empty_log(self._ledger, "The conversation is deleted")

"""Conversations as they are kept: by project, a row to a turn, and masked of secrets."""

import os
import secrets
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json, decode, encode, well_formed
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.features.memory.erasure import erase_bodies
from keelson_mcp.features.memory.passage import ERASED, Passage
from keelson_mcp.ledger import prune
from keelson_mcp.ledger.ledger import Ledger
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_LISTED = 200
TITLE_CHARACTERS = 80
_SAID = ("prompt", "text", "error", "notices")
_LIST = "Run `keelson-mcp chat --list`."


@dataclass
class StoredTurn:
    """One turn: what the operator said, and what came of it. It fills in while the turn runs."""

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
        self._ledger, self._database, self._redactor = ledger, ledger.db, redactor

    def add(self, id: str | None, project: Project | None, exchange: StoredTurn) -> tuple[str, int]:
        """Append a turn, to a new conversation if `id` is None. Returns that id and the turn's key."""
        id = id or secrets.token_hex(6)
        title = " ".join(self._redactor.records.apply(exchange.prompt).split())[:TITLE_CHARACTERS]
        with self._database as database:
            database.execute(
                "INSERT INTO conversations VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET updated = ?4",
                (id, project and project.key, well_formed(title), exchange.at),
            )
            query = "INSERT INTO exchanges (conversation, body) VALUES (?, ?) RETURNING key"
            key = database.execute(query, (id, self._body(exchange))).get
        return id, key

    def update(self, key: int, exchange: StoredTurn) -> None:
        self._database.execute("UPDATE exchanges SET body = ? WHERE key = ?", (self._body(exchange), key))

    def _body(self, exchange: StoredTurn) -> bytes:
        """Only what was said is masked: a secret that is a common word must not garble a key or a status."""
        said = {name: getattr(exchange, name) for name in _SAID}
        masked = {name: self._redactor.records.apply(value) for name, value in said.items()}
        return encode(vars(exchange) | masked)

    def backwards(self, id: str) -> Iterator[StoredTurn]:
        """Its turns from the last, each read only when it is asked for."""
        query = "SELECT key, body FROM exchanges WHERE conversation = ? AND key < ? ORDER BY key DESC LIMIT 1"
        key = 2**63 - 1
        while row := self._database.execute(query, (id, key)).get:
            key = row[0]
            yield StoredTurn(**decode(row[1]))

    def find(self, start: str) -> str:
        """The id that starts so, in any project."""
        query = "SELECT id FROM conversations WHERE instr(id, ?1) = 1 AND ?1 != '' LIMIT 2"
        found = self._database.execute(query, (well_formed(start),)).fetchall()
        if not found:
            raise Refusal("unknown_conversation", f"There is no conversation {start[:40]!r}.", _LIST)
        if found[1:]:
            raise Refusal("bad_arguments", f"Several conversations start with {start!r}.", _LIST)
        return str(found[0][0])

    def require_in(self, id: str, project: Project | None) -> None:
        """One project's conversation must not go on with another's files and tools."""
        kept_in = self._database.execute("SELECT project FROM conversations WHERE id = ?", (id,)).get
        if kept_in != (project and project.key):
            remedy = f"Resume it from {next(self.backwards(id)).checkout}."
            raise Refusal("other_project", f"The conversation {id} belongs to another project.", remedy)

    def listing(self, project: Project | None, *, everywhere: bool = False) -> list[Json]:
        """The latest first."""
        query = """SELECT id, title, updated, project,
                (SELECT count(*) FROM exchanges WHERE conversation = id)
            FROM conversations WHERE ? OR project IS ? ORDER BY updated DESC LIMIT ?"""
        return [
            {
                "id": id,
                "title": title,
                "updated": updated,
                "turns": turns,
                "project": key and os.fsdecode(key),
            }
            for id, title, updated, key, turns in self._database.execute(
                query, (everywhere, project and project.key, MAX_LISTED)
            )
        ]

    def latest(self, project: Project | None) -> str:
        """The project's latest conversation, passing over those in which every turn was refused outright."""
        for each in self.listing(project):
            if any(e.status != "failed" or e.text or e.tools for e in self.backwards(each["id"])):
                return str(each["id"])
        raise Refusal(
            "unknown_conversation", "This project has no conversation yet.", "Leave out --continue."
        )

    async def erase(self, passage: Passage) -> int:
        """Erase a memory from the turns of conversations and of gateways' sessions, and count those."""
        database = self._database
        for id, title in database.execute("SELECT id, title FROM conversations").fetchall():
            if passage.is_in_preview(encode(title).decode()):
                database.execute("UPDATE conversations SET title = ? WHERE id = ?", (ERASED, id))
        turns = await erase_bodies(database, "exchanges", (*_SAID, "arguments"), passage)
        return turns + await erase_bodies(database, "transcripts", ("text", "calls"), passage)

    async def delete(self, id: str) -> None:
        """A gateway's sessions are copies of the conversation, so they go too."""
        from keelson_mcp.features.models.openai_api.transcripts import Transcripts  # Its package loads httpx.

        sessions = [e.session.partition(":")[2] for e in self.backwards(id) if e.session]
        with self._database as database:
            Transcripts(database, self._redactor).forget(sessions)
            database.execute("DELETE FROM conversations WHERE id = ?", (id,))
        await prune.require_empty_log(self._ledger, "The conversation is deleted")

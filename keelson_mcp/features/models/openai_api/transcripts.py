"""Stored sessions. A row holds one turn and names the turn before it.

No row ever changes, so any number of turns can go on from the same one.
"""

import secrets
import time
from collections.abc import Sequence
from typing import Any

import apsw

from keelson_mcp.contract.caller import Project
from keelson_mcp.contract.json import Json, decode, encode
from keelson_mcp.contract.refusal import Refusal
from keelson_mcp.database import project_quota
from keelson_mcp.features.models.openai_api.messages import Message, ToolCall
from keelson_mcp.tools.redaction.redactor import Redactor

MAX_SESSION_BYTES = 16 * 1024 * 1024
MAX_TOTAL_BYTES = 256 * 1024 * 1024
LEAST_BYTES = 2048
"""The smallest size that a turn counts as, which also limits the number of rows."""

_CHAIN = """
    WITH RECURSIVE chain (id, parent, depth) AS (
        SELECT id, parent, 0 FROM transcripts WHERE id = ?
        UNION ALL SELECT t.id, t.parent, depth + 1 FROM transcripts t JOIN chain ON t.id = chain.parent
    )
    SELECT body FROM chain JOIN transcripts USING (id) ORDER BY depth DESC
"""
# A family is every turn that descends from one first turn. It belongs to the project of its latest turn, and
# is deleted whole.
_FAMILIES = "SELECT family, project, sum(size) FROM transcripts GROUP BY family ORDER BY max(at) DESC"
_FORGET = """
    DELETE FROM transcripts WHERE family IN (
        SELECT family FROM transcripts WHERE id IN (SELECT value FROM json_each(?))
    )
"""


class Transcripts:
    def __init__(self, db: apsw.Connection, redactor: Redactor) -> None:
        self._db, self._redactor = db, redactor

    def load(self, session: str | None) -> list[Message]:
        if session is None:
            return []
        bodies = [body for (body,) in self._db.execute(_CHAIN, (session,))]
        if not bodies:
            raise Refusal("unknown_session", "That session is not stored, or no longer.", "Begin a new one.")
        if sum(map(len, bodies)) > MAX_SESSION_BYTES:
            message = f"That session has grown past its limit of {MAX_SESSION_BYTES >> 20} MiB."
            raise Refusal("session_too_long", message, "Begin a new one.")
        # Mask again, since a value may have become a secret after it was stored.
        return [_message(each) for body in bodies for each in self._redactor.outbound.apply(decode(body))]

    def save(self, parent: str | None, messages: Sequence[Message], project: Project | None) -> str:
        """Store the messages of one turn, and return the session that ends with them. Raises `apsw.Error`."""
        id, execute = secrets.token_hex(16), self._db.execute
        body = encode(self._redactor.outbound.apply(list(map(_plain, messages))))
        with self._db:
            family = execute("SELECT family FROM transcripts WHERE id = ?", (parent,)).get if parent else id
            if family is None:
                return id  # Its earlier turns were pruned meanwhile, and half a session must not be stored.
            size = max(len(body), LEAST_BYTES)
            row = (id, parent, family, time.time(), size, body, project and project.key)
            execute("INSERT INTO transcripts VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            if execute("SELECT total(size) FROM transcripts").get > MAX_TOTAL_BYTES:
                self._prune()
        return id

    def _prune(self) -> None:
        families: list[Any] = self._db.execute(_FAMILIES).fetchall()
        count, room = len(families), MAX_TOTAL_BYTES * 9 // 10
        for family in project_quota.surplus(families, each=count, in_all=count, max_bytes=room):
            self._db.execute("DELETE FROM transcripts WHERE family = ?", (family,))

    def forget(self, sessions: Sequence[str]) -> None:
        """Delete these sessions, with every turn before and after them."""
        self._db.execute(_FORGET, (encode(sessions).decode(),))


def _plain(message: Message) -> Json:
    calls = [[call.id, call.name, call.safe_arguments] for call in message.calls]
    text = f"{message.text} [No longer kept.]" if message.images else message.text
    ids = {"ids": message.item_ids} if any(message.item_ids) else {}
    return {"role": message.role, "text": text, "calls": calls, "answers": message.call_id} | ids


def _message(plain: Json) -> Message:
    calls = [ToolCall(*call) for call in plain["calls"]]
    return Message(plain["role"], plain["text"], calls, plain["answers"], item_ids=plain.get("ids", ()))

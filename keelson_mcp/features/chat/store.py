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
    """The final answer, without what the model said before its calls."""
    error: str | None = None
    session: str | None = None
    steps: list[Json] = field(default_factory=list)
    """In order, what the model said, as `{text}`, and its calls, as `{name, ok}`.

    `ok` is None for a call that has not ended.
    """
    notices: list[str] = field(default_factory=list)
    usage: dict[str, int] = field(default_factory=dict)

    @property
    def said(self) -> str:
        return "\n\n".join(step["text"].strip() for step in self.steps if "text" in step)

    def add_text(self, text: str) -> None:
        if self.steps and "text" in self.steps[-1]:
            self.steps[-1]["text"] += text
        elif text.strip():
            self.steps.append({"text": text.lstrip("\n")})

    def end_call(self, name: str, *, ok: bool) -> Json:
        """Returns the call's step. A call that was refused before it could start gets a new one."""
        if (running := {"name": name, "ok": None}) not in self.steps:
            self.steps.append(running)
        step = self.steps[self.steps.index(running)]
        step["ok"] = ok
        return step

    def call_status(self, step: Json) -> str:
        if step["ok"] is None:
            return "running" if self.status == "running" else "unfinished"
        return "ok" if step["ok"] else "failed"

    def report(self) -> Json:
        """The turn as `chat --json` gives it."""
        text = self.text if self.status == "ok" else self.said
        tools = [step for step in self.steps if step.get("ok") is not None]
        return vars(self) | {"text": text, "tools": tools}


def _parse(body: bytes) -> StoredTurn:
    fields = decode(body)
    if "tools" in fields:  # Version 0.1.0 kept the calls and the last text, but not their order.
        fields["steps"] = fields.pop("tools") + ([{"text": fields["text"]}] if fields["text"] else [])
    return StoredTurn(**fields)


class Conversations:
    def __init__(self, ledger: Ledger, redactor: Redactor) -> None:
        self.changes = 0
        """Incremented whenever a page would look different."""
        self._ledger, self._db, self._redactor = ledger, ledger.db, redactor

    def add(self, id: str | None, project: Project | None, turn: StoredTurn) -> tuple[str, int]:
        """Append a turn, to a new conversation if `id` is None. Returns that id and the turn's key."""
        id = id or secrets.token_hex(6)
        title = " ".join(self._redactor.records.apply(turn.prompt).split())
        if len(title) > TITLE_CHARACTERS:
            title = f"{title[:TITLE_CHARACTERS]}…"
        with self._db as db:
            db.execute(
                "INSERT INTO conversations VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET updated = ?4",
                (id, project and project.key, well_formed(title), turn.at),
            )
            query = "INSERT INTO exchanges (conversation, body) VALUES (?, ?) RETURNING key"
            key = db.execute(query, (id, self._body(turn))).get
        self.changes += 1
        return id, key

    def update(self, key: int, turn: StoredTurn) -> None:
        self.changes += 1
        self._db.execute("UPDATE exchanges SET body = ? WHERE key = ?", (self._body(turn), key))

    def _body(self, turn: StoredTurn) -> bytes:
        """Only free text is masked, so a secret that is a common word cannot garble a key or a status."""
        mask = self._redactor.records.apply
        masked = {name: mask(getattr(turn, name)) for name in _FREE_TEXT}
        steps = [{"text": mask(step["text"])} if "text" in step else step for step in turn.steps]
        return encode(vars(turn) | masked | {"steps": steps})

    def newest_first(self, id: str) -> Iterator[StoredTurn]:
        """A conversation's turns, newest first, read lazily."""
        query = "SELECT key, body FROM exchanges WHERE conversation = ? AND key < ? ORDER BY key DESC LIMIT 1"
        key = 2**63 - 1
        while row := self._db.execute(query, (id, key)).get:
            key = row[0]
            yield _parse(row[1])

    def find(self, prefix: str) -> str:
        """The id with this prefix, in any project."""
        query = "SELECT id FROM conversations WHERE instr(id, ?1) = 1 AND ?1 != '' LIMIT 2"
        found = self._db.execute(query, (well_formed(prefix),)).fetchall()
        if not found:
            raise Refusal("unknown_conversation", f"There is no conversation {prefix[:40]!r}.", _LIST)
        if found[1:]:
            raise Refusal("bad_arguments", f"Several conversations start with {prefix!r}.", _LIST)
        return str(found[0][0])

    def title(self, id: str) -> str:
        return str(self._db.execute("SELECT title FROM conversations WHERE id = ?", (id,)).get)

    def require_in(self, id: str, project: Project | None) -> None:
        """A conversation must not be resumed with another project's files and tools."""
        kept_in = self._db.execute("SELECT project FROM conversations WHERE id = ?", (id,)).get
        if kept_in != (project and project.key):
            remedy = f"Resume it from {next(self.newest_first(id)).checkout}."
            raise Refusal("other_project", f"The conversation {id} belongs to another project.", remedy)

    def count(self, project: Project | None, *, everywhere: bool = False) -> int:
        query = "SELECT count(*) FROM conversations WHERE ? OR project IS ?"
        return int(self._db.execute(query, (everywhere, project and project.key)).get)

    def listing(self, project: Project | None, offset: int = 0, *, everywhere: bool = False) -> list[Json]:
        """The latest first."""
        query = """SELECT id, title, updated, project,
                (SELECT count(*) FROM exchanges WHERE conversation = id)
            FROM conversations WHERE ? OR project IS ? ORDER BY updated DESC LIMIT ? OFFSET ?"""
        rows = self._db.execute(query, (everywhere, project and project.key, MAX_LISTED, offset))
        return [
            {"id": id, "title": title, "updated": at, "turns": turns, "project": key and os.fsdecode(key)}
            for id, title, at, key, turns in rows
        ]

    def latest(self, project: Project | None) -> str:
        """The project's latest conversation, skipping those in which every turn was refused outright."""
        for each in self.listing(project):
            if any(turn.status != "failed" or turn.steps for turn in self.newest_first(each["id"])):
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
        self.changes += 1
        return turns + await erase_bodies(db, "transcripts", ("text", "calls"), passage)

    async def delete(self, id: str) -> None:
        """Gateway sessions are copies of the conversation, so they are deleted too."""
        sessions = [turn.session.partition(":")[2] for turn in self.newest_first(id) if turn.session]
        with self._db as db:
            Transcripts(db, self._redactor).forget(sessions)
            db.execute("DELETE FROM conversations WHERE id = ?", (id,))
        self.changes += 1
        await prune.require_empty_log(self._ledger, "The conversation is deleted")

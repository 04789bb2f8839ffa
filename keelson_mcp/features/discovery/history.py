"""Searches the ledger's previews for the earlier calls that an agent may see."""

import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import apsw

from keelson_mcp.contract.json import Json, decode, to_text
from keelson_mcp.ledger.chain import label
from keelson_mcp.tools.redaction.masks import MASK
from keelson_mcp.tools.redaction.passwords import names_a_password

SECONDS = 1.0
"""The ledger has no index, as that would slow every call. So it is read backwards for this long."""
STRIDE = 5000
SHOWN_CHARACTERS = 300

_CALLS = """
    SELECT coalesce(last.closes, last.id), coalesce(first.at, last.at), last.name, last.actor,
        coalesce(last.status, 'running'), first.preview, iif(last.kind = 'outcome', last.preview, NULL)
    FROM ledger AS last LEFT JOIN ledger AS first ON first.id = coalesce(last.closes, last.id)
    WHERE last.id <= :top AND last.id > :top - :stride AND last.project = :project
        AND (last.kind = 'outcome' OR +last.id IN (SELECT value FROM json_each(:running)))
        AND :status IN ('', coalesce(last.status, 'running'))
        AND last.name IN (SELECT value FROM json_each(:tools))
        AND (:hint = '' OR instr(lower(first.preview), :hint) OR instr(lower(last.preview), :hint))
    ORDER BY last.id DESC
"""
# A preview is the start of some ASCII JSON, so it may end anywhere.
_STRING = r'((?:[^"\\]|\\u[0-9a-fA-F]{4}|\\[^u])*)'
_RESULT_TEXT = re.compile(rf'"(?:text|message|error)":"{_STRING}')
_MEMBER = re.compile(rf'"([\w -]+)":"{_STRING}')
_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')
_VERBATIM = re.compile(r"[a-z0-9_ .:/-]+")
"""Characters that JSON does not escape, so SQLite can search a preview for them."""


@dataclass(frozen=True)
class HistoryQuery:
    project: str
    tools: Sequence[str]
    status: str
    contains: str
    limit: int
    running: Sequence[int]
    """The intents that have no outcome yet."""


def search(db: apsw.Connection, query: HistoryQuery) -> Json:
    """Return the matching calls, most recently ended first."""
    deadline, calls = time.monotonic() + SECONDS, list[Json]()
    top = db.execute("SELECT max(id) FROM ledger").get
    while top and len(calls) < query.limit:
        calls += islice(_calls(db, query, top), query.limit - len(calls))
        # Pruning leaves wide gaps between the rows that it spares.
        top = db.execute("SELECT max(id) FROM ledger WHERE id <= ?", (top - STRIDE,)).get
        if top and len(calls) < query.limit and time.monotonic() > deadline:
            at = db.execute("SELECT at FROM ledger WHERE id > ? LIMIT 1", (top,)).get
            note = f"The ledger is long: calls before {_time(int(at or 0))} were not searched."
            return {"calls": calls, "note": note}
    return {"calls": calls}


def _calls(db: apsw.Connection, query: HistoryQuery, top: int) -> Iterator[Json]:
    wanted = query.contains.lower()
    bindings = {
        "top": top,
        "stride": STRIDE,
        "project": label(query.project),
        "running": to_text(query.running),
        "status": query.status,
        "tools": to_text(query.tools),
        "hint": max(_VERBATIM.findall(wanted), key=len, default=""),
    }
    rows: list[Any] = db.execute(_CALLS, bindings).fetchall()
    for id, at, tool, actor, status, arguments, result in rows:
        text = "\n".join(_RESULT_TEXT.findall(result or "")) or result
        texts = {
            "arguments": _unescaped(arguments and _MEMBER.sub(_without_password, arguments)),
            "result": _unescaped(text),
        }
        if any(wanted in (text or "").lower() for text in texts.values()):
            shown = {key: text and _excerpt(text, wanted) for key, text in texts.items()}
            yield {"id": id, "time": _time(at), "tool": tool, "caller": actor, "status": status} | shown


def _without_password(member: re.Match[str]) -> str:
    """Mask a password. Rows from earlier versions may hold one, and a sealed preview cannot be edited."""
    return f'"{member[1]}":"{MASK}' if names_a_password(member[1]) else member[0]


def _unescaped(preview: str | None) -> str | None:
    return preview and _ESCAPES.sub(lambda escapes: decode(f'"{escapes[0]}"'), preview)


def _excerpt(text: str, wanted: str) -> str:
    """The start of the text, or else the part that holds `wanted`."""
    at = text.lower().find(wanted)
    start = max(0, at - SHOWN_CHARACTERS // 3) if at + len(wanted) > SHOWN_CHARACTERS else 0
    end = start + SHOWN_CHARACTERS
    return f"{'…' * (start > 0)}{text[start:end]}{'…' * (end < len(text))}"


def _time(microseconds: int) -> str:
    return datetime.fromtimestamp(microseconds / 1e6, UTC).isoformat(timespec="seconds")

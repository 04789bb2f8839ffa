"""Entries as JSON Lines. A line is what `Entry.for_operator` gives, and only its `text` is required."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from keelson_mcp.contract.memory import EntryType, Scope, Standing
from keelson_mcp.contract.refusal import Refusal, nearest
from keelson_mcp.contract.tool import Call
from keelson_mcp.features.memory.entries import USER, Entry, scope_of
from keelson_mcp.ledger.chain import label

_Time = Annotated[
    AwareDatetime, Field(ge=datetime(1970, 1, 1, tzinfo=UTC), le=datetime(9000, 1, 1, tzinfo=UTC))
]
_Id = Annotated[str, Field(pattern="^[0-9a-f]{10}$")]


class Line(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)

    text: str
    id: _Id | None = None
    type: EntryType = "lesson"
    standing: Standing = "evidence"
    scope: Scope | None = None
    project: Annotated[str, Field(pattern="^/")] | None = None
    """If it is absent, a project's entry goes to the importing project."""
    section: str | None = None
    actor: str | None = None
    trace: str | None = None
    created: _Time | None = None
    updated: _Time | None = None
    expires: _Time | None = None
    repeats: Annotated[int, Field(ge=0, lt=2**31)] = 0
    sources: tuple[str, ...] = ()
    confidence: Annotated[float, Field(ge=0, le=1)] | None = None
    superseded_by: _Id | None = None


def numbered(text: str) -> Iterator[tuple[int, str]]:
    """Not `splitlines`, which also splits at characters that a JSON string may hold."""
    return ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())


def parse(text: str, call: Call) -> Entry:
    """The entry on one line. Raises `Refusal`."""
    try:
        line = Line.model_validate_json(text)
    except ValidationError as error:
        raise _explain(error) from None
    scope = USER if line.scope == "user" else label(line.project or scope_of(call.caller.project))
    if scope == USER and (line.scope == "project" or line.section):
        raise Refusal("no_project", "It is a project's entry, and has no project to go to.")
    created = int(first.timestamp() if (first := line.created or line.updated) else time.time())
    return Entry(
        line.id or "",
        scope,
        line.type,
        line.text,
        line.section or "",
        line.standing,
        label(line.actor or call.caller.actor),
        label(line.trace or call.trace),
        created,
        int(line.updated.timestamp()) if line.updated else created,
        line.repeats,
        line.sources,
        line.confidence,
        int(line.expires.timestamp()) if line.expires else None,
        line.superseded_by,
    )


def _explain(error: ValidationError) -> Refusal:
    fault = error.errors()[0]
    if not fault["loc"]:
        cause = fault["msg"].replace("line 1 column", "column")
        return Refusal("bad_arguments", f"{cause}.", 'Each line must be one object, such as {"text": "…"}.')
    name = str(fault["loc"][0])[:100]
    if fault["type"] == "extra_forbidden":
        return Refusal("bad_arguments", f"There is no field {name!r}.", nearest(name, Line.model_fields))
    return Refusal("bad_arguments", f"{name}: {fault['msg']}.")

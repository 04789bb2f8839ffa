"""The views of the Chat page."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from keelson_mcp.contract.json import Json
from keelson_mcp.contract.views import (
    MAX_TEXT,
    Action,
    Actions,
    Board,
    Link,
    Row,
    Rows,
    Table,
    TableRow,
    Text,
    Tone,
)
from keelson_mcp.features.chat.store import StoredTurn
from keelson_mcp.view_parts import moment, trace_link

_TONES: dict[str, Tone] = {"running": "busy", "failed": "error", "cancelled": "warn", "interrupted": "warn"}


def link(id: str) -> Link:
    return Link(surface="chat-one", params={"id": id})


def listing(conversations: Sequence[Json], running: Collection[str]) -> Board:
    def row(found: Json) -> TableRow:
        id = found["id"]
        when = Text(text="running", tone="busy") if id in running else moment(found["updated"])
        delete = Action(name="chat/delete", arguments={"id": id})
        return TableRow(cells=[found["title"], found["turns"], when], link=link(id), actions=[delete])

    earlier = Table(
        title="In this project",
        columns=["Conversation", "Turns", "Last"],
        rows=list(map(row, conversations)),
        empty="No conversations yet.",
    )
    return Board(sections=[Actions(items=[Action(name="begin")]), earlier])


def conversation(id: str, turns: Sequence[StoredTurn], *, whole: bool) -> Board:
    rows = [] if whole else [Row(title="Earlier turns", body=f"`keelson-mcp chat --show {id}` prints them.")]
    rows += (row for turn in turns for row in _rows(turn))
    actions = ["send", "stop"] if turns[-1].status == "running" else ["send"]
    controls = Actions(items=[Action(name=name, arguments={"id": id}) for name in actions])
    return Board(sections=[Rows(items=rows), controls])


def _rows(turn: StoredTurn) -> Iterator[Row]:
    yield Row(title="You", note=moment(turn.at), body=_verbatim(turn.prompt))
    tone, tokens = _TONES.get(turn.status), sum(turn.usage.values())
    yield Row(
        title=turn.provider,
        badge=Text(text=turn.status, tone=tone) if tone else None,
        note=f"{tokens:,} tokens" if tokens else None,
        body=turn.text[:MAX_TEXT] or None,
    )
    trace = trace_link(turn.trace)
    for (name, ok), times in Counter((use["name"], use["ok"]) for use in turn.tools).items():
        badge = None if ok else Text(text="failed", tone="error")
        yield Row(title=name, badge=badge, note=f"{times} calls" if times > 1 else None, depth=1, link=trace)
    for note in dict.fromkeys(filter(None, [*turn.notices, turn.error])):
        yield Row(title="Error" if note == turn.error else "Note", body=_verbatim(note), depth=1)


def _verbatim(text: str) -> str:
    """Markdown that shows the text as it was typed."""
    text = text[: MAX_TEXT // 4]
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}\n{text}\n{fence}"
